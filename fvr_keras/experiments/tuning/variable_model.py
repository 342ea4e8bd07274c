"""A user's model whose hyperparameters are tensors, so that one traced step serves every trial."""

import contextlib
import types
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from fvr_keras.experiments.tuning import hyperparameters
from fvr_keras.experiments.tuning.trials import Configuration
from fvr_keras.internal import private_keras
from fvr_keras.internal.constants import Tensor
from fvr_keras.penalty.layer import find_regularizers
from fvr_keras.training.regularizers import dropout, label_smoothing, optimizer

_TENSOR_NAMES = ("rate_factor", "step_factor", *hyperparameters.REGULARIZERS)
_AS_BUILT = -1.0


class VariableModel:
    """Applies every hyperparameter of `built` to `base`, as a value that `bind_values` supplies.

    Attributes:
        base: The user's model.
        model: The model to train. It shares its weights with `base`.
    """

    def __init__(self, base: keras.Model, built: Configuration) -> None:
        self.base, self.built = base, built
        # Holds tensors only while a training step is traced. Keras does not track this type.
        self._values = types.SimpleNamespace()
        model = base
        if "dropout" in built:
            model = dropout.replace_dropout(model, self._create_dropout)
        if "gamma" in built:
            is_attached = not find_regularizers(model)
            model = hyperparameters.attach_if_missing(model)
            self._built_gammas = {
                r: 0.0 if is_attached else r.gamma for r in find_regularizers(model)
            }
        if "label_smoothing" in built:
            label_smoothing.replace_crossentropies(model, self._create_loss)
        if "learning_rate" in built:
            source = private_keras.get_learning_rate_source(model.optimizer)
            rate = optimizer.get_schedule(model) or float(source.numpy())
            model.optimizer.learning_rate = _VariableSchedule(rate, self._values)
        model.optimizer.use_ema = "ema" in built  # At momentum 0 the average equals the weights.
        if not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        self.model = model

    def encode_values(self, configuration: Configuration, step_factor: float) -> np.ndarray:
        """Returns the argument of `bind_values`, and sets the gammas, which are variables.

        Args:
            configuration: The hyperparameters.
            step_factor: The speed of a learning rate schedule. An epoch on a fold has fewer steps
                than the user's schedule expects.
        """
        if "gamma" in self.built:
            for layer, gamma in self._built_gammas.items():
                layer.gamma = gamma
            if configuration["gamma"] is not None:
                hyperparameters.set_gammas(self.model, configuration)
        rate_factor = configuration.get("learning_rate", 1) / self.built.get("learning_rate", 1)
        values = configuration | {"rate_factor": rate_factor, "step_factor": step_factor}
        ordered = [values.get(name, 0.0) for name in _TENSOR_NAMES]
        return np.array([_AS_BUILT if value is None else value for value in ordered], "float32")

    @contextlib.contextmanager
    def bind_values(self, values: Tensor) -> Iterator[None]:
        """Makes a traced `train_step` read `values`, and skip the compiled metrics."""
        tensors = {name: values[index] for index, name in enumerate(_TENSOR_NAMES)}
        # Writing to `vars` bypasses the attribute tracking of Keras and TensorFlow.
        attributes, saved = vars(self.model.optimizer), dict(vars(self.model.optimizer))
        attributes.update(weight_decay=tensors["weight_decay"], ema_momentum=tensors["ema"])
        vars(self._values).update(tensors)
        vars(self.model)["compute_metrics"] = lambda *args, **kwargs: {}
        try:
            yield
        finally:
            del vars(self.model)["compute_metrics"]
            vars(self._values).clear()
            attributes.update({name: saved[name] for name in ("weight_decay", "ema_momentum")})

    def _create_dropout(self, site: dropout.DropoutSite, config: dict[str, Any]) -> keras.Layer:
        return _VariableDropout(self._values, **config | {"rate": site.rate or 0.0})

    def _create_loss(self, loss: keras.Loss) -> keras.Loss:
        """Returns a copy of `loss`. Cross-entropy is linear in the labels, and so in smoothing."""
        built_smoothing = loss.get_config()["label_smoothing"]
        copy, exact, uniform = (
            label_smoothing.create_smoothed_loss(loss, value) for value in (built_smoothing, 0, 1)
        )

        def compute_loss(y_true: Tensor, y_pred: Tensor) -> Tensor:
            if not vars(self._values):
                return loss.call(y_true, y_pred)
            smoothing = _resolve_value(self._values.label_smoothing, built_smoothing)
            exact_loss = exact.call(y_true, y_pred)
            result = (1 - smoothing) * exact_loss + smoothing * uniform.call(y_true, y_pred)
            private_keras.set_tensor_mask(result, private_keras.get_tensor_mask(exact_loss))
            return result

        copy.call = compute_loss
        return copy


class _VariableDropout(keras.layers.Dropout):
    def __init__(self, values: types.SimpleNamespace, rate: float, **kwargs: Any) -> None:
        super().__init__(0.5, **kwargs)  # With a rate of 0 the parent creates no seed generator.
        self.values, self.rate = values, rate

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not (training and vars(self.values)):
            return super().call(inputs, training)
        rate = _resolve_value(self.values.dropout, self.rate)
        sizes = zip(self.noise_shape or [None] * len(inputs.shape), ops.shape(inputs), strict=True)
        shape = [size or input_size for size, input_size in sizes]
        is_kept = _draw_uniform(shape, self.seed_generator) >= rate
        return inputs * ops.cast(ops.cast(is_kept, "float32") / (1 - rate), inputs.dtype)


class _VariableSchedule(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, rate: Any, values: types.SimpleNamespace) -> None:
        self.rate, self.values = rate, values

    def __call__(self, step: Tensor) -> Tensor:
        rate = self.rate
        if callable(rate):
            scaled_step = ops.cast(step, "float32") * getattr(self.values, "step_factor", 1.0)
            rate = rate(ops.cast(scaled_step, step.dtype))
        return ops.cast(rate, "float32") * getattr(self.values, "rate_factor", 1.0)


def _draw_uniform(shape: list[Any], seed_generator: keras.random.SeedGenerator) -> Tensor:
    if keras.backend.backend() != "tensorflow":
        return keras.random.uniform(shape, dtype="float32", seed=seed_generator)
    import tensorflow as tf

    # On a CPU, XLA's default generator takes longer than the rest of a small model's step.
    seed = tf.cast(seed_generator.next(), tf.int64)
    key, counter = tf.bitcast(seed[:1], tf.uint64), tf.bitcast(seed[1:] * [0, 1], tf.uint64)
    return tf.raw_ops.StatelessRandomUniformV2(
        shape=shape, key=key, counter=counter, alg=tf.random.Algorithm.PHILOX.value
    )


def _resolve_value(value: Tensor, built_value: float) -> Tensor:
    return ops.where(value == _AS_BUILT, float(built_value), value)
