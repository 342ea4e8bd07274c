"""Early stopping that resumes from a checkpoint, which Keras's callback cannot."""

import keras

from fvr_keras.training.checkpoint import History


class EarlyStopping:
    """Tracks the epoch with the best validation score. A lower log loss breaks ties.

    Args:
        network: The network in training.
        metric: The name of the score, for which higher is better.
        max_stale_epochs: The number of epochs without an improvement that ends training.

    Attributes:
        variables: The best epoch's weights, which the checkpoint must include.
    """

    def __init__(self, network: keras.Model, metric: str, max_stale_epochs: int) -> None:
        self._network, self._metric, self._max_stale_epochs = network, metric, max_stale_epochs
        self._ranks: list[tuple[float, float]] = []
        self.variables = [
            keras.Variable(values, trainable=False, name="weight")
            for values in network.get_weights()
        ]

    @property
    def should_stop(self) -> bool:
        return bool(self._ranks) and self._count_stale_epochs() >= self._max_stale_epochs

    def restore_scores(self, history: History) -> None:
        self._ranks = [(row[f"val_{self._metric}"], -row["val_nll"]) for row in history]

    def record_epoch(self, scores: dict[str, float]) -> None:
        """Adds the validation `scores` of the current weights, and stores them if they are best."""
        self._ranks.append((scores[self._metric], -scores["nll"]))
        if self._count_stale_epochs() == 0:
            for variable, values in zip(self.variables, self._network.get_weights(), strict=True):
                variable.assign(values)

    def restore_best_weights(self) -> None:
        self._network.set_weights([variable.numpy() for variable in self.variables])

    def _count_stale_epochs(self) -> int:
        return len(self._ranks) - 1 - self._ranks.index(max(self._ranks))
