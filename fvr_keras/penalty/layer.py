"""The layer that adds the feature variance penalty to a model's loss."""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from fvr_keras.internal import private_keras
from fvr_keras.internal.constants import Tensor
from fvr_keras.penalty import class_balance, gradient, roles, variance
from fvr_keras.penalty.config import Gamma, Role, check_gamma, check_role
from fvr_keras.penalty.metrics import SiteMetrics
from fvr_keras.penalty.usage_check import UsageCheck, find_training_model

MaskFunction = Callable[[Tensor], Tensor | None]

_MASK_FUNCTION: contextvars.ContextVar[MaskFunction] = contextvars.ContextVar("mask_function")


@keras.saving.register_keras_serializable(package="fvr_keras")
@private_keras.make_losses_thread_local
class FeatureVarianceRegularizer(keras.layers.Layer):
    """Returns its input, and in training adds `gamma * feature_variance(input)` to the loss.

    Under `tf.distribute` the gradient is that of the variance over the global batch. `fit` logs
    the variance as `<name>_variance`, and the gamma in effect as `<name>_gamma`.

    Args:
        gamma: The weight of the penalty in the paper's Eq. 13, or "auto", which is bounded so that
            the penalty cannot outweigh the task, and reduced on imbalanced classes. Assign to
            `layer.gamma` to change it during training.
        axis: The feature axis. Every other axis indexes samples.
        role: How "auto" treats the input: as the "logits" of a softmax cross-entropy, as other
            "outputs", which it does not penalize, or as "features", which is safe anywhere. It is
            inferred from the model's graph and loss where possible, so set it only in a subclassed
            model, or for a custom loss or training loop.

    Attributes:
        class_counts: The number of training examples in each class, if set before training. By
            default "auto" estimates the class frequencies from the model's predictions.

    Example:

    ```python
    model = keras.Sequential([
        keras.layers.Dense(256, activation="relu"),
        keras.layers.Dense(10),
        fvr.FeatureVarianceRegularizer(),
    ])
    ```
    """

    is_identity = True

    def __init__(
        self, gamma: Gamma = "auto", axis: int = -1, role: Role = "features", **kwargs: Any
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        self.axis = axis
        self.role = check_role(role)
        self.supports_masking = True
        # A Python float would be a constant in the traced step.
        self._gamma_variable = self.add_weight(
            shape=(), initializer="zeros", dtype="float32", trainable=False, name="gamma"
        )
        self.gamma = gamma
        self.class_counts: Any = None
        self._site_metrics = SiteMetrics()
        self._usage_check = UsageCheck()
        self._has_trained = False

    @property
    def gamma(self) -> Gamma:
        return self._gamma

    @gamma.setter
    def gamma(self, gamma: Gamma) -> None:
        self._gamma = check_gamma(gamma)
        self._gamma_variable.assign(gradient.AUTO if self._gamma == "auto" else self._gamma)

    @property
    def is_active(self) -> bool:
        """Whether the current `gamma` and `role` can give a nonzero penalty."""
        return self.role != "outputs" if self.gamma == "auto" else self.gamma > 0

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        rank = len(input_shape)
        if not -rank < self.axis < rank or self.axis == 0:
            raise ValueError(
                "`axis` must be the axis of the features, which follows the batch axis. "
                f"Received: axis={self.axis}, input_shape={input_shape}"
            )
        self._unit_count = input_shape[self.axis] or 0
        self._prediction_counts = self.add_weight(
            shape=(self._unit_count + 1,),
            initializer="zeros",
            dtype="float32",
            trainable=False,
            aggregation="none",  # Each replica counts its shard; the backward pass sums them.
            name="prediction_counts",
        )

    def call(self, inputs: Tensor, mask: Tensor | None = None, training: bool = False) -> Tensor:
        model, is_model_training = private_keras.get_outermost_call()
        if not (training or is_model_training):
            self._site_metrics.name = None
            return inputs
        sites = find_regularizers(model)
        for site in {self, *sites}:
            site.infer_role(model)
        self._site_metrics.name = self._get_log_name(sites)
        if mask is None and (compute_mask := _MASK_FUNCTION.get(None)):
            mask = compute_mask(inputs)
        if not self._has_trained:
            self._warn_if_inactive(sites, inputs)
            self._has_trained = True

        samples = variance.prepare_samples(inputs, mask, self.axis)
        self._count_predictions(model, *samples[:2])
        gamma = ops.convert_to_tensor(self._gamma_variable)
        outputs, penalty, batch_variance = gradient.apply_penalty(
            inputs,
            samples,
            self.axis,
            gamma,
            self.role,
            self._get_class_balance(model, sites),
            functools.partial(self._site_metrics.record_backward, is_enabled=gamma != 0),
        )
        if self.trainable and self.is_active and (trainer := find_training_model()) is not None:
            outputs, penalty = self._usage_check.track_gradients(
                trainer, self.name, outputs, penalty
            )
        self.add_loss(ops.cast(penalty, keras.config.floatx()))
        self._site_metrics.record_forward(batch_variance)
        return outputs

    def infer_role(self, model: keras.Layer) -> None:
        """Sets `role` from the graph and the losses of `model`, if they determine it."""
        self.role = roles.get_site_info(model, self).role or check_role(self.role)

    def reset_prediction_counts(self) -> None:
        """Discards the running counts of predicted classes."""
        if self.built:
            self._prediction_counts.assign(np.zeros(self._prediction_counts.shape, "float32"))

    def _get_running_counts(self, model: keras.Layer) -> class_balance.RunningCounts | None:
        """Returns None unless this site holds logits whose predicted classes are counted."""
        site_info = roles.get_site_info(model, self)
        activation = "softmax" if self.role == "logits" else site_info.activation
        if activation is None or not (self.built and self._unit_count):
            return None
        return class_balance.RunningCounts(
            ops.convert_to_tensor(self._prediction_counts), activation
        )

    def _count_predictions(self, model: keras.Layer, logits: Tensor, mask: Tensor | None) -> None:
        if self.class_counts is None and (counts := self._get_running_counts(model)):
            context = gradient.get_replica_context()
            replica_count = context.num_replicas_in_sync if context else 1
            self._prediction_counts.assign(
                class_balance.update_counts(ops.stop_gradient(logits), mask, counts, replica_count)
            )

    def _get_class_balance(
        self, model: keras.Layer, sites: list[FeatureVarianceRegularizer]
    ) -> Tensor | list[class_balance.RunningCounts]:
        """Returns the class balance factor, or the running counts that determine it."""
        if self.class_counts is not None:
            return class_balance.compute_balance_factor(np.asarray(self.class_counts))
        if counts := self._get_running_counts(model):
            return [counts]
        if all_counts := [counts for site in sites if (counts := site._get_running_counts(model))]:
            return all_counts
        is_regression = any(roles.get_site_info(model, site).is_regression for site in sites)
        return 1.0 if is_regression else class_balance.UNKNOWN_BALANCE_FACTOR

    def _warn_if_inactive(self, sites: list[FeatureVarianceRegularizer], batch: Tensor) -> None:
        is_single_sample = len(batch.shape) == 2 and batch.shape[0] == 1
        if is_single_sample and self.gamma and not gradient.get_replica_context():
            self._site_metrics.warn_of_single_samples()
        auto_sites = [site for site in sites if site.gamma == "auto"]
        if self in auto_sites[:1] and not any(site.is_active for site in sites):
            warnings.warn(
                'gamma="auto" has no effect here: it does not penalize a site with '
                'role="outputs". Add a site on trainable features, or set gamma to a number.',
                stacklevel=2,
            )

    def _get_log_name(self, sites: list[FeatureVarianceRegularizer]) -> str:
        # Layers in different nested models may have the same name.
        same_name = [site for site in sites if site.name == self.name]
        index = same_name.index(self) if self in same_name else 0
        return f"{self.name}_{index + 1}" if index else self.name

    def compute_output_spec(self, inputs: keras.KerasTensor, **kwargs: Any) -> keras.KerasTensor:
        return keras.KerasTensor(inputs.shape, inputs.dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "gamma": self.gamma, "axis": self.axis, "role": self.role}

    @property
    def metrics(self) -> list[keras.Metric]:
        return self._site_metrics.metrics

    # The variables are not saved, so that models with and without this layer share weight files.

    @property
    def weights(self) -> list[keras.Variable]:
        return []

    def save_own_variables(self, store: Any) -> None:
        pass

    def load_own_variables(self, store: Any) -> None:
        pass


class GammaScheduler(keras.callbacks.Callback):
    """Sets the gamma of every regularizer to `schedule(epoch)` at the start of each epoch.

    Example:

    ```python
    ramp = fvr.GammaScheduler(lambda epoch: 0.01 * min(epoch / 10, 1))  # a callback for `fit`
    ```
    """

    def __init__(self, schedule: Callable[[int], Gamma]) -> None:
        super().__init__()
        self.schedule = schedule

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        layers = find_regularizers(self.model)
        if not layers:
            raise ValueError("GammaScheduler needs a model with a FeatureVarianceRegularizer.")
        for layer in layers:
            layer.gamma = self.schedule(epoch)


def find_regularizers(model: keras.Layer) -> list[FeatureVarianceRegularizer]:
    """Returns the regularizers in `model` in order, nested ones included."""
    layers = private_keras.list_all_layers(model)
    return [layer for layer in layers if isinstance(layer, FeatureVarianceRegularizer)]


@contextlib.contextmanager
def set_mask_function(compute_mask: MaskFunction) -> Iterator[None]:
    """Makes the regularizers called in this thread use `compute_mask(inputs)` as their mask."""
    token = _MASK_FUNCTION.set(compute_mask)
    try:
        yield
    finally:
        _MASK_FUNCTION.reset(token)
