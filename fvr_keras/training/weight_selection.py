"""Determines the weights that a run is scored and saved with."""

import keras
import numpy as np

from fvr_keras.data.dataset import Split
from fvr_keras.training import batch_norm, checkpoint, compilation, evaluation
from fvr_keras.training.compilation import CompiledObjective
from fvr_keras.training.early_stopping import EarlyStopping
from fvr_keras.training.job import Job


class WeightSelector:
    """Applies `ema` and `early_stopping`, and recomputes BatchNorm statistics that are stale.

    Args:
        job: The job in training.
        compiled: Its objective.
        single_device_network: A copy of the network, whose weights are overwritten.

    Attributes:
        variables: All variables that a checkpoint must hold.
    """

    def __init__(
        self, job: Job, compiled: CompiledObjective, single_device_network: keras.Model
    ) -> None:
        self._job, self._compiled = job, compiled
        self._network = compiled.objective.network
        self._single_device_network = single_device_network
        self._early_stopping: EarlyStopping | None = None
        self.variables = dict(compiled.variables)
        if max_stale_epochs := job.settings.early_stopping:
            metric = job.settings.metric or job.dataset.task.metrics[0]
            self._early_stopping = EarlyStopping(self._network, metric, max_stale_epochs)
            self.variables |= checkpoint.get_named_variables(best=self._early_stopping.variables)

    @property
    def should_stop(self) -> bool:
        return self._early_stopping is not None and self._early_stopping.should_stop

    def restore_history(self, history: checkpoint.History) -> None:
        if self._early_stopping:
            self._early_stopping.restore_scores(history)

    def evaluate_epoch(self, epoch: int, split: Split) -> dict[str, float]:
        """Returns the scores on `split` after the 0-based `epoch`, leaving the weights unchanged.

        With `early_stopping`, they are the scores of the weights that would be saved.
        """
        if self._early_stopping is None:
            return evaluation.evaluate_split(self._compiled.predict, split).result()
        training_weights = self._network.get_weights()
        self._finalize_weights((epoch + 1) * self._job.steps_per_epoch)
        scores = evaluation.evaluate_split(self._compiled.predict, split).result()
        self._early_stopping.record_epoch(scores)
        self._network.set_weights(training_weights)
        return scores

    def assign_final_weights(self) -> None:
        if self._early_stopping:
            self._early_stopping.restore_best_weights()
        else:
            self._finalize_weights(self._job.config.total_steps)

    def _finalize_weights(self, step_count: int) -> None:
        objective = self._compiled.objective
        objective.optimizer.finalize_variable_values(objective.trainable_variables)
        # The moving statistics describe the training weights, not their average.
        is_mismatched = self._job.settings.ema and batch_norm.find_batch_norm_layers(self._network)
        if is_mismatched or batch_norm.has_stale_statistics(self._network, step_count):
            self._recompute_batch_norm()

    def _recompute_batch_norm(self) -> None:
        job, network = self._job, self._single_device_network
        splits = filter(None, (job.dataset.train, job.target_domain))
        streams = [job.create_batches(split, self._compiled.statistics) for split in splits]

        def read_inputs(step: int) -> np.ndarray:
            return np.concatenate([stream.batch(step)[0] for stream in streams])

        compilation.copy_variables(self._network, network)
        batch_norm.recompute_batch_norm_statistics(network, read_inputs, len(job.dataset.train))
        self._network.set_weights(network.get_weights())  # Excludes the random state of dropout.
