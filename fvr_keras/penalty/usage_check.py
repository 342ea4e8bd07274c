"""Detects a training step that leaves the penalty out of its loss."""

import inspect
from collections.abc import Callable
from typing import Any

import keras

from fvr_keras.internal.constants import Tensor
from fvr_keras.internal.custom_gradient import custom_gradient


class UsageCheck:
    """Records whether the backward pass reaches a site, and whether it reaches the penalty.

    A step may compute several gradients, of which only one includes the penalty, as in a GAN. The
    check therefore runs after a whole step, at the next call of the model's `train_function`.
    """

    def __init__(self) -> None:
        self._model_id: int | None = None
        self._has_site_gradient = self._has_penalty_gradient = False

    def track_gradients(
        self, model: keras.Model, site_name: str, outputs: Tensor, penalty: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns `outputs` and `penalty`, and schedules the check for the step of `model`."""
        if id(model) != self._model_id:
            self._model_id = id(model)
            self._has_site_gradient = self._has_penalty_gradient = False
        train_function = model.train_function

        def check_and_train(*args: Any) -> Any:
            if self._has_site_gradient and not self._has_penalty_gradient:
                raise ValueError(
                    f"The penalty of {site_name!r} is inactive: {type(model).__name__} computes "
                    "gradients through that layer from a loss that does not include it. Add "
                    "`sum(self.losses)` to the loss in `train_step` or `compute_loss`, or remove "
                    "the layer with `fvr.detach`."
                )
            model.train_function = train_function
            return train_function(*args)

        if train_function is not None:
            model.train_function = check_and_train
        return (
            _add_backward_hook(outputs, lambda: setattr(self, "_has_site_gradient", True)),
            _add_backward_hook(penalty, lambda: setattr(self, "_has_penalty_gradient", True)),
        )


def find_training_model() -> keras.Model | None:
    """Returns the model whose `train_step` is on the call stack, or None in a custom loop."""
    model, frame = None, inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "train_step":
            owner = frame.f_locals.get("self")
            model = owner if isinstance(owner, keras.Model) else model
        frame = frame.f_back
    return model


def _add_backward_hook(x: Tensor, hook: Callable[[], None]) -> Tensor:
    """Returns `x`, and calls `hook` whenever its gradient is computed or traced."""

    def gradient(*args: Tensor, upstream: Tensor | None = None) -> Tensor:
        hook()
        return args[0] if upstream is None else upstream  # PyTorch passes it by keyword.

    if keras.backend.backend() != "jax":
        return custom_gradient(lambda x: (x, gradient))(x)
    import jax

    # `jax.custom_gradient` traces `gradient` in the forward pass, even if it is never needed.
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, upstream: (gradient(upstream),))
    return identity(x)
