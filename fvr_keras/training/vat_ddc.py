"""The VAT and DDC penalties."""

import math
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from fvr_keras.internal.constants import Tensor
from fvr_keras.training.distribution import average_over_replicas

_CIFAR_INPUT_SIZE = 32 * 32 * 3
# The usual probe of 1e-6 vanishes when it is added to raw float32 pixels.
_PROBE_RADIUS = 1e-2


class VirtualAdversary(keras.Layer):
    """Virtual adversarial training (Miyato et al., 2018) with one power iteration.

    Args:
        radius: The L2 norm of the perturbation of a normalized 32x32 color image. Other inputs
            get the same norm per value.
        input_std: Each channel's standard deviation, which converts `radius` to raw units.
    """

    def __init__(self, radius: float, input_std: np.ndarray) -> None:
        if keras.backend.backend() not in ("tensorflow", "jax"):
            raise ValueError("vat needs the TensorFlow or the JAX backend.")
        super().__init__()
        self.radius = radius
        self.input_std = input_std.astype("float32")
        self.seed_generator = keras.random.SeedGenerator()

    def compute_outputs_and_loss(
        self,
        compute_logits: Callable[[Tensor], Tensor],
        run_clean_pass: Callable[[], dict[str, Tensor]],
        inputs: Tensor,
        network: keras.Model,
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Returns the outputs of `run_clean_pass`, which calls `network`, and the VAT loss."""

        def compute_perturbed_logits(direction: Tensor, radius: float) -> Tensor:
            # The scope discards BatchNorm's updates and the advance of dropout's random state.
            on_jax = keras.backend.backend() == "jax"  # JAX holds values in an outer scope.
            with keras.StatelessScope([(v, v.value) for v in network.variables if on_jax]):
                return compute_logits(inputs + radius * self.input_std * direction)

        # All examples start from one direction, so the number of devices does not change it.
        shape = tuple(inputs.shape[1:])
        initial_direction = _normalize_directions(
            keras.random.normal((1, *shape), seed=self.seed_generator)
        )
        initial_direction = ops.broadcast_to(initial_direction, ops.shape(inputs))
        # Before the clean pass, so that both see the same dropout mask.
        probe_logits, vjp = _compute_vjp(
            lambda x: compute_perturbed_logits(x, _PROBE_RADIUS), initial_direction
        )
        outputs = run_clean_pass()
        clean_logits = ops.stop_gradient(outputs["logits"])
        upstream = ops.softmax(probe_logits) - ops.softmax(clean_logits)  # d(KL) / d(logits)
        direction = ops.stop_gradient(_normalize_directions(vjp(upstream)))
        radius = self.radius * math.sqrt(math.prod(shape) / _CIFAR_INPUT_SIZE)
        adversarial_logits = compute_perturbed_logits(direction, radius)
        log_ratio = ops.log_softmax(clean_logits) - ops.log_softmax(adversarial_logits)
        return outputs, ops.mean(ops.sum(ops.softmax(clean_logits) * log_ratio, axis=-1))


def compute_domain_confusion_loss(source: Tensor, target: Tensor) -> Tensor:
    """Returns the squared distance of two domains' mean features over the global batch."""
    difference = ops.cast(source, "float32") - ops.cast(target, "float32")
    return ops.sum(ops.square(average_over_replicas(ops.mean(difference, axis=0))))


def _compute_vjp(
    function: Callable[[Tensor], Tensor], x: Tensor
) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Returns `function(x)` and its vector-Jacobian product function."""
    if keras.backend.backend() == "jax":
        import jax

        y, vjp = jax.vjp(function, x)
        return y, lambda upstream: vjp(upstream)[0]
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    return y, lambda upstream: tape.gradient(y, x, upstream)


def _normalize_directions(directions: Tensor) -> Tensor:
    axes = tuple(range(1, len(directions.shape)))
    # Scaled first, because the square of a confident model's gradient underflows.
    directions = ops.divide_no_nan(directions, ops.max(ops.abs(directions), axes, keepdims=True))
    return ops.divide_no_nan(directions, ops.sqrt(ops.sum(directions**2, axes, keepdims=True)))
