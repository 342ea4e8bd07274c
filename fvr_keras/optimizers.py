"""SGD as PyTorch and Chainer define it, Muon for convolutions, and schedules with warm-up."""

from collections.abc import Sequence
from typing import Any, Self

import keras
from keras import ops
from keras.optimizers import schedules

from fvr_keras.internal.constants import Tensor

SCHEDULES = ("step", "cosine", "poly", "constant")


@keras.saving.register_keras_serializable(package="fvr_keras")
class SGD(keras.optimizers.Optimizer):
    """Gradient descent that takes the same steps as `torch.optim.SGD`.

    Keras's SGD decouples weight decay and applies the learning rate inside the momentum buffer,
    so published hyperparameters do not transfer to it. For every variable, this class computes:

        g = gradient + l2 * w + l1 * sign(w)
        m = momentum * m + g
        w = w - learning_rate * (g + momentum * m if nesterov else m)

    Args:
        learning_rate: A float or a `LearningRateSchedule`.
        momentum: From 0 up to, but not including, 1.
        nesterov: Whether to use Nesterov momentum.
        l2: Coupled weight decay, PyTorch's `weight_decay`.
        l1: Strength of an L1 penalty on the weights.
        **kwargs: The arguments common to Keras optimizers, such as `clipnorm`.
    """

    def __init__(
        self,
        learning_rate: Any,
        momentum: float = 0.9,
        nesterov: bool = False,
        l2: float = 0.0,
        l1: float = 0.0,
        **kwargs: Any,
    ) -> None:
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be at least 0 and below 1. Received: {momentum}")
        if not (l2 >= 0 and l1 >= 0):
            raise ValueError(f"l2 and l1 must be at least 0. Received: l2={l2}, l1={l1}")
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.momentum = float(momentum)
        self.nesterov = nesterov
        self.l2 = float(l2)
        self.l1 = float(l1)

    def build(self, variables: Sequence[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        self.variable_indices = {_get_variable_key(v): i for i, v in enumerate(variables)}
        self.momentums = (
            self.add_optimizer_variables(variables, "momentum") if self.momentum else []
        )

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        step = ops.cast(gradient, variable.dtype)
        if self.l2:
            step = ops.add(step, variable * self.l2)
        if self.l1:
            step = ops.add(step, ops.sign(variable) * self.l1)
        step = self._apply_momentum(step, variable, self.momentum)
        self.assign_sub(variable, ops.multiply(step, ops.cast(learning_rate, variable.dtype)))

    def _apply_momentum(self, step: Tensor, variable: Any, momentum: float) -> Tensor:
        if not momentum:
            return step
        buffer = self.momentums[self.variable_indices[_get_variable_key(variable)]]
        velocity = ops.add(step, buffer * momentum)
        self.assign(buffer, velocity)
        return ops.add(step, velocity * momentum) if self.nesterov else velocity

    def get_config(self) -> dict[str, Any]:
        config = {
            "momentum": self.momentum,
            "nesterov": self.nesterov,
            "l2": self.l2,
            "l1": self.l1,
        }
        return super().get_config() | config


@keras.saving.register_keras_serializable(package="fvr_keras")
class Muon(SGD):
    """`SGD` with orthogonalized updates (Jordan et al., 2024) for 2-D convolution kernels.

    Keras's Muon updates those kernels with AdamW. Here each kernel keeps its norm, so it needs no
    weight decay and should be followed by BatchNorm. An update has a norm of about
    `0.2 * learning_rate` times the kernel's. Arguments and all other updates are those of `SGD`.
    """

    _KERNEL_RATE = 0.2
    _KERNEL_MOMENTUM = 0.75  # A multiplier of `momentum`.

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        if len(variable.shape) != 4:
            return super().update_step(gradient, variable, learning_rate)
        momentum = self._KERNEL_MOMENTUM * self.momentum
        step = self._apply_momentum(ops.cast(gradient, variable.dtype), variable, momentum)
        matrix = ops.reshape(step, (-1, step.shape[-1]))
        step = ops.reshape(_orthogonalize_matrix(matrix), step.shape)
        rate = ops.cast(learning_rate, variable.dtype) * self._KERNEL_RATE
        updated = _scale_to_unit_norm(variable) - rate * _scale_to_unit_norm(step)
        self.assign(variable, _scale_to_unit_norm(updated) * _compute_norm(variable))


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Moves every singular value toward 1 with three Newton-Schulz iterations."""
    matrix = _scale_to_unit_norm(matrix)
    for _ in range(3):
        gram = ops.transpose(matrix) @ matrix
        matrix = 3.4445 * matrix + matrix @ (2.0315 * (gram @ gram) - 4.7750 * gram)
    return matrix


def _compute_norm(x: Tensor) -> Tensor:
    return ops.sqrt(ops.sum(ops.square(x)))


def _scale_to_unit_norm(x: Tensor) -> Tensor:
    return x * ops.divide_no_nan(1.0, _compute_norm(x))


def _get_variable_key(variable: Any) -> int:
    """Returns a key that is equal for a Keras variable and its per-replica components."""
    if keras.backend.backend() != "tensorflow":
        return id(variable)
    import tensorflow as tf

    value = variable.value if isinstance(variable, keras.Variable) else variable
    return id(tf.distribute.get_strategy().extended.value_container(value))


@keras.saving.register_keras_serializable(package="fvr_keras")
class LinearWarmup(schedules.LearningRateSchedule):
    """Increases linearly to `peak` over `steps` steps, then runs the schedule `then` from 0."""

    def __init__(self, peak: float, steps: int, then: schedules.LearningRateSchedule) -> None:
        self.peak = peak
        self.steps = steps
        self.then = then

    def __call__(self, step: Tensor) -> Tensor:
        step = ops.convert_to_tensor(step)
        warmup_rate = ops.cast(step + 1, "float32") * (self.peak / self.steps)
        return ops.where(step < self.steps, warmup_rate, self.then(step - self.steps))

    def get_config(self) -> dict[str, Any]:
        return {"peak": self.peak, "steps": self.steps, "then": schedules.serialize(self.then)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config["peak"], config["steps"], schedules.deserialize(config["then"]))


def learning_rate_schedule(
    kind: str,
    peak: float,
    total_steps: int,
    warmup_steps: int = 0,
    drop_steps: Sequence[int] = (),
) -> schedules.LearningRateSchedule:
    """Returns a schedule that warms up linearly to `peak` and then decays.

    Args:
        kind: "step" (multiplies by 0.1 at each drop), "cosine" or "poly" (power 0.9), which both
            reach zero at `total_steps`, or "constant".
        peak: The maximum learning rate.
        total_steps: The number of training steps, including the warm-up.
        warmup_steps: The number of warm-up steps.
        drop_steps: For "step", the first step at each lower rate, counted from the start of
            training. A drop during the warm-up takes effect when the warm-up ends.
    """
    if kind not in SCHEDULES:
        raise ValueError(f"The schedule must be one of {', '.join(SCHEDULES)}. Received: {kind!r}")
    if not peak > 0:
        raise ValueError(f"The learning rate must be above 0. Received: {peak}")
    if total_steps < 1 or not 0 <= warmup_steps <= total_steps:
        raise ValueError(
            "total_steps must be at least 1, and warmup_steps must be from 0 to total_steps. "
            f"Received: total_steps={total_steps}, warmup_steps={warmup_steps}"
        )
    peak = float(peak)
    decay_steps = max(total_steps - warmup_steps, 1)
    if kind == "cosine":
        decay = schedules.CosineDecay(peak, decay_steps)
    elif kind == "poly":
        decay = schedules.PolynomialDecay(peak, decay_steps, end_learning_rate=0.0, power=0.9)
    elif kind == "step" and len(drop_steps):
        # Keras's boundaries are the last steps at the higher rate.
        boundaries = [int(drop) - warmup_steps - 1 for drop in sorted(drop_steps)]
        rates = [peak * 0.1**drop_count for drop_count in range(len(boundaries) + 1)]
        decay = schedules.PiecewiseConstantDecay(boundaries, rates)
    else:
        decay = schedules.PolynomialDecay(peak, decay_steps, end_learning_rate=peak)
    return LinearWarmup(peak, warmup_steps, decay) if warmup_steps else decay
