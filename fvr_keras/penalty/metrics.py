"""The values that a regularizer adds to the logs of `fit`."""

import warnings

import keras
from keras import ops

from fvr_keras.internal.constants import Tensor


class SiteMetrics:
    """Hides a site's metric from Keras's saving. On JAX a layer cannot update a metric."""

    def __init__(self) -> None:
        self.metrics = [] if keras.backend.backend() == "jax" else [_SiteMeans(self)]
        self.name: str | None = None
        """The prefix of the log keys. None disables them, as in evaluation."""
        self._has_warned = False

    def record_forward(self, variance: Tensor) -> None:
        for metric in self.metrics:
            metric.accumulate_values(metric.forward_sums, 1.0, variance)

    def record_backward(self, gamma: Tensor, sample_count: Tensor, is_enabled: Tensor) -> None:
        for metric in self.metrics:
            metric.accumulate_values(metric.backward_sums, gamma, is_enabled, sample_count > 1)

    def warn_of_single_samples(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "A batch of one example has no variance, so the penalty is zero. Use larger "
                "batches; accumulating gradients does not help.",
                stacklevel=2,
            )


class _SiteMeans(keras.Metric):
    def __init__(self, site: SiteMetrics) -> None:
        super().__init__(name="fvr", dtype="float32")
        self.site = site
        self.forward_sums = self.add_variable((2,), "zeros", name="forward")
        self.backward_sums = self.add_variable((3,), "zeros", name="backward")

    def accumulate_values(self, sums: keras.Variable, *values: Tensor) -> None:
        sums.assign_add(ops.stack([ops.cast(value, "float32") for value in values]))

    def result(self) -> dict[str, Tensor]:
        if (name := self.site.name) is None:
            return {}
        steps, variance = ops.unstack(ops.convert_to_tensor(self.forward_sums))
        backward_sums = ops.convert_to_tensor(self.backward_sums)
        gamma, enabled_steps, multi_sample_steps = ops.unstack(backward_sums)
        # The batch size may be unknown while tracing, but `fit` calls this eagerly after an epoch.
        if hasattr(steps, "numpy") and enabled_steps > 0 and multi_sample_steps == 0:
            self.site.warn_of_single_samples()
        steps = ops.maximum(steps, 1)
        return {f"{name}_variance": variance / steps, f"{name}_gamma": gamma / steps}
