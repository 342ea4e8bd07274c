"""Runs a user's model on a few examples, to learn which data it accepts."""

import warnings
from typing import Any

import keras
import numpy as np

from fvr_keras.internal.array_data import Examples


def try_predict(model: keras.Model, examples: Examples, batch_size: int) -> Any:
    """Returns the outputs for a batch of `batch_size` examples, or None if the model rejects it."""
    inputs = examples.resize(batch_size).to_tensors().x
    try:
        with warnings.catch_warnings(action="ignore"):
            return model(inputs)
    except Exception:  # If the batch size is not the cause, `fit` raises the error again.
        return None


def can_train_on(model: keras.Model, examples: Examples, batch_size: int) -> bool:
    """Returns whether training on `examples` keeps the loss and the weights finite.

    Finite predictions would not prove it: a ReLU may map NaN to 0, while its gradient stays NaN.
    """
    if not model.built:
        try_predict(model, examples, batch_size)
    initial_weights = model.get_weights()  # Frozen layers may be shared with other models.
    try:
        for batch in examples.iter_batches(batch_size):
            logs = model.train_on_batch(*batch.resize(batch_size).to_step_data(), return_dict=True)
            if not np.isfinite(logs.get("loss", 0.0)).all():
                return False
        return all(np.isfinite(weight.numpy()).all() for weight in model.trainable_weights)
    except Exception:  # NaN becomes an invalid index in an embedding or a sparse loss.
        return False
    finally:
        model.set_weights(initial_weights)
