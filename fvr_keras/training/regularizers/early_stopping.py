"""Stops a user's `fit` early, on examples that are held out from its training data."""

from typing import Any

import keras
import numpy as np

from fvr_keras.internal.array_data import (
    Examples,
    is_stream,
    iter_batches,
    predict_batch,
)
from fvr_keras.internal.constants import KERAS_DEFAULT_BATCH_SIZE
from fvr_keras.training.regularizers.calibrated_losses import compute_calibrated_losses
from fvr_keras.training.regularizers.optimizer import use_average_weights

STOPPING_DATA = "stopping_data"
"""The key under which the arguments of `fit` carry the examples that early stopping monitors."""


class CalibratedEarlyStopping(keras.callbacks.EarlyStopping):
    """Restores the epoch with the lowest validation loss: for a classifier, after calibration."""

    def __init__(self, validation: Any, epoch_count: int, batch_size: int) -> None:
        super().__init__("stopping_loss", patience=epoch_count, mode="min")
        self.restore_best_weights = True
        self.validation, self.batch_size = validation, batch_size

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        with use_average_weights(self.model):
            super().on_epoch_end(epoch, {self.monitor: self._compute_loss()})

    def _compute_loss(self) -> float:
        model, batches = self.model, self._list_batches()
        predictions = [predict_batch(model, batch) for batch in batches]
        if losses := compute_calibrated_losses(model, batches, predictions):
            return losses.log_loss
        logs = [model.test_on_batch(*batch.to_step_data(), return_dict=True) for batch in batches]
        sizes = [batch.size for batch in batches]
        return float(np.average([values["loss"] for values in logs], weights=sizes))

    def _list_batches(self) -> list[Examples]:
        if is_stream(self.validation):
            return list(iter_batches(self.validation))
        return list(Examples.from_data(*self.validation).iter_batches(self.batch_size))


def apply_early_stopping(
    model: keras.Model, fit_arguments: dict[str, Any], epoch_count: float
) -> keras.Model:
    """Replaces the `STOPPING_DATA` of `fit_arguments` with a callback that monitors it."""
    if epoch_count < 0 or epoch_count % 1:
        raise ValueError(f"early_stopping takes a whole number of epochs. Received: {epoch_count}")
    validation = fit_arguments.pop(STOPPING_DATA, None)
    if validation is None:
        return model
    batch_size = fit_arguments.get("batch_size") or KERAS_DEFAULT_BATCH_SIZE
    callback = CalibratedEarlyStopping(validation, int(epoch_count), batch_size)
    fit_arguments["callbacks"] = [*(fit_arguments.get("callbacks") or ()), callback]
    return model
