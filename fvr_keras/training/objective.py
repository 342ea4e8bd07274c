"""The Keras model that `fit` trains: a network with its loss and penalties."""

from typing import Any

import keras
import numpy as np
from keras import ops

from fvr_keras.attachment import attach
from fvr_keras.data.tasks import CLASSIFICATION, Task
from fvr_keras.internal.constants import Tensor
from fvr_keras.penalty.layer import find_regularizers, set_mask_function
from fvr_keras.training.distribution import Devices, average_over_replicas
from fvr_keras.training.segmentation_ops import compute_pixel_losses
from fvr_keras.training.settings import SITES, Settings
from fvr_keras.training.vat_ddc import VirtualAdversary, compute_domain_confusion_loss


class Objective(keras.Model):
    """Trains `network` through the built-in `train_step`, so no added loss is dropped.

    A batch is a dict of "inputs", "targets" and, for DDC, "target_inputs". Both sites always have
    a regularizer, and an unused one has gamma 0: runs that differ in gamma share one traced step,
    and a baseline logs its variances too.
    """

    def __init__(
        self,
        network: keras.Model,
        settings: Settings,
        devices: Devices,
        input_std: np.ndarray,
        task: Task = CLASSIFICATION,
        class_weights: np.ndarray | None = None,
        class_counts: np.ndarray | None = None,
    ) -> None:
        # Outside the strategy's scope: see `distribute_strategy`.
        super().__init__(autocast=False)
        self.devices = devices
        self.network = network
        self.label_smoothing = settings.label_smoothing
        self.ddc, self.adapts = settings.ddc, settings.adapts
        self.task = task
        self.class_weights = class_weights
        with devices.scope():
            self.attached = attach(network, gamma=0.0)
            # The loss only lets the regularizers infer their roles. Training uses `compute_loss`.
            self.attached.compile("sgd", keras.losses.CategoricalCrossentropy(from_logits=True))
            # A frozen backbone has no site for its features.
            self.sites = dict(
                zip(SITES[::-1], find_regularizers(self.attached)[::-1], strict=False)
            )
            for site, layer in self.sites.items():
                layer.infer_role(self.attached)
                layer.class_counts = class_counts
                layer.name = f"fvr_{site}"
            outputs = {"logits": self.attached.outputs[0]}
            outputs |= {"features": self.sites["features"].output} if settings.ddc else {}
            self.attached = keras.Model(self.attached.inputs[0], outputs)
            self.adversary = VirtualAdversary(settings.vat, input_std) if settings.vat else None
            self.cross_entropy = keras.metrics.Mean(name="cross_entropy")
            self.penalty = keras.metrics.Mean(name="penalty")
            self.accuracy = keras.metrics.Mean(name="accuracy")
        self.built = True

    def set_gamma(self, settings: Settings) -> None:
        for site, layer in self.sites.items():
            layer.gamma = settings.gamma if site in settings.sites else 0.0

    def call(self, batch: dict[str, Tensor], training: bool = False) -> dict[str, Tensor]:
        valid_mask = self.task.get_valid_mask(batch["targets"])
        source_inputs = ops.cast(batch["inputs"], "float32")  # Transferred as uint8.

        def append_target_inputs(inputs: Tensor) -> Tensor:
            # One pass, so BatchNorm trains on the mix that its moving statistics describe.
            if not self.adapts:
                return inputs
            return ops.concatenate([inputs, ops.cast(batch["target_inputs"], "float32")])

        def select_source_half(values: Tensor) -> Tensor:
            return ops.split(values, 2)[0] if self.adapts else values

        def get_penalty_mask(values: Tensor) -> Tensor | None:
            if self.adapts:
                return ops.arange(ops.shape(values)[0]) < ops.shape(source_inputs)[0]
            return _resize_mask(valid_mask, values)

        def run_regularized() -> dict[str, Tensor]:
            with set_mask_function(get_penalty_mask):
                outputs = self.attached(append_target_inputs(source_inputs), training=training)
            return outputs | {"logits": select_source_half(outputs["logits"])}

        def run_unregularized(inputs: Tensor) -> Tensor:
            return select_source_half(self.network(append_target_inputs(inputs), training=training))

        if self.adversary is None:
            outputs, auxiliary_loss = run_regularized(), ops.zeros(())
        else:
            outputs, auxiliary_loss = self.adversary.compute_outputs_and_loss(
                run_unregularized, run_regularized, source_inputs, self.network
            )
        if self.ddc:
            source, target = ops.split(outputs["features"], 2)
            auxiliary_loss += self.ddc * compute_domain_confusion_loss(source, target)
        return {"logits": outputs["logits"], "auxiliary_loss": auxiliary_loss}

    def compute_loss(
        self,
        x: dict[str, Tensor],
        y: None = None,
        y_pred: Any = None,
        sample_weight: None = None,
        training: bool = True,
    ) -> Tensor:
        targets, logits, weights = x["targets"], y_pred["logits"], 1.0
        if (valid_mask := self.task.get_valid_mask(targets)) is not None:
            targets = ops.where(valid_mask, targets, 0)
            weights = ops.where(valid_mask, ops.take(self.class_weights, targets), 0.0)
            weights = ops.divide_no_nan(weights, average_over_replicas(ops.mean(weights)))
        has_soft_targets = len(targets.shape) == len(logits.shape)
        predicted = None
        if has_soft_targets or self.label_smoothing:
            probabilities = targets if has_soft_targets else ops.one_hot(targets, logits.shape[-1])
            losses = keras.losses.categorical_crossentropy(
                probabilities, logits, from_logits=True, label_smoothing=self.label_smoothing
            )
        elif self.task.has_masks:
            losses, predicted = compute_pixel_losses(ops.cast(logits, "float32"), targets)
        else:
            losses = ops.sparse_categorical_crossentropy(targets, logits, from_logits=True)
        cross_entropy = ops.mean(losses * weights)
        penalty = sum(self.losses, y_pred["auxiliary_loss"])

        labels = ops.argmax(targets, axis=-1) if has_soft_targets else targets
        predicted = ops.argmax(logits, axis=-1) if predicted is None else predicted
        self.accuracy.update_state(predicted == labels, valid_mask)
        self.cross_entropy.update_state(cross_entropy)
        self.penalty.update_state(penalty)
        return (cross_entropy + penalty) / self.devices.replicas

    # Keras's `fit` fails under MultiWorkerMirroredStrategy in two ways. It probes the first batch
    # of a model that was made in the strategy's scope, and it averages each log over an axis.

    @property
    def distribute_strategy(self) -> Any:
        return self.devices.strategy or super().distribute_strategy

    def compute_metrics(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        logs = super().compute_metrics(*args, **kwargs)
        if self.devices.worker_count == 1:
            return logs
        return {name: ops.expand_dims(value, 0) for name, value in logs.items()}


def _resize_mask(valid_mask: Tensor | None, values: Tensor) -> Tensor | None:
    """Resizes `valid_mask` to the height and width of `values`, by nearest neighbor."""
    if valid_mask is None or tuple(values.shape[1:3]) == tuple(valid_mask.shape[1:]):
        return valid_mask
    rows, columns = (
        np.arange(values.shape[axis]) * valid_mask.shape[axis] // values.shape[axis]
        for axis in (1, 2)
    )
    return ops.take(ops.take(valid_mask, rows, axis=1), columns, axis=2)
