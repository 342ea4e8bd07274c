"""The hyperparameters of a job after all defaults have been applied."""

import dataclasses

from fvr_keras.training.settings import OptimizerName, Precision, Settings


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    name: OptimizerName
    learning_rate: float
    weight_decay: float


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    """The values that `Settings` may leave unset. `optimizer` is None to use the model's own."""

    model: str
    epochs: int
    batch_size: int
    steps_per_epoch: int
    optimizer: OptimizerConfig | None
    augmentation: tuple[str, ...]
    precision: Precision
    synchronizes_batch_norm: bool

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def fill_settings(self, settings: Settings) -> Settings:
        """Returns `settings` with the resolved values, as a run stores them."""
        settings = settings.replace(augmentation=self.augmentation)
        if settings.unfreeze == "auto":  # The other values depend on the result of the search.
            return settings
        if self.optimizer:
            settings = settings.replace(
                optimizer=self.optimizer.name,
                learning_rate=self.optimizer.learning_rate,
                weight_decay=self.optimizer.weight_decay,
            )
        return settings.replace(
            epochs=self.epochs, batch_size=self.batch_size, precision=self.precision
        )
