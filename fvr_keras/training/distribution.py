"""Hardware detection, and distribution over GPUs and workers."""

import contextlib
import functools
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from fvr_keras.internal import private_keras
from fvr_keras.internal.constants import Tensor
from fvr_keras.penalty.gradient import get_replica_context
from fvr_keras.training.settings import Precision


class Devices:
    """One device, every local GPU, or every worker that TF_CONFIG lists.

    Args:
        count: The number of local devices. Defaults to every GPU. Without a GPU, a count above
            one uses logical CPU devices, which simulates a multi-GPU run.
    """

    def __init__(self, count: int | None = None) -> None:
        if count is not None and count < 1:
            raise ValueError(f"devices must be at least 1. Received: {count}")
        on_tensorflow = keras.backend.backend() == "tensorflow"
        if not on_tensorflow and count not in (None, 1):
            raise ValueError("Several devices need the TensorFlow backend.")
        count = None if os.environ.get("TF_CONFIG") else count
        self.gpus = list_gpus()[:count]
        self.strategy: Any = _create_strategy(count) if on_tensorflow else None
        self.is_single_cpu = on_tensorflow and not self.strategy and not self.gpus
        self.mixed_precision = select_mixed_precision(self.gpus)

    def __str__(self) -> str:
        count = self.replicas // self.worker_count
        if self.gpus:
            names = ", ".join(dict.fromkeys(gpu.name for gpu in self.gpus[:count]))
            text = f"1 GPU ({names})" if count == 1 else f"{count} GPUs ({names})"
        else:
            text = "the CPU" if count == 1 else f"the CPU as {count} devices"
        return text if self.worker_count == 1 else f"{text} of each of {self.worker_count} workers"

    @property
    def replicas(self) -> int:
        return self.strategy.num_replicas_in_sync if self.strategy else 1

    @property
    def worker_count(self) -> int:
        return self.replicas // len(self.strategy.extended.worker_devices) if self.strategy else 1

    @functools.cached_property
    def local_replicas(self) -> range:
        """The IDs of the replicas on this worker."""
        if self.strategy is None:
            return range(1)
        values = self.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        local = self.strategy.experimental_local_results(values)
        return range(int(local[0]), int(local[-1]) + 1)

    @property
    def is_chief(self) -> bool:
        """Whether this worker writes the run directory."""
        return self.strategy is None or self.strategy.extended.should_checkpoint

    def scope(self) -> contextlib.AbstractContextManager[Any]:
        return self.strategy.scope() if self.strategy else contextlib.nullcontext()

    def is_equal_on_all_workers(self, value: int) -> bool:
        if self.strategy is None:
            return True
        values = self.strategy.run(lambda: ops.convert_to_tensor([value], "int32"))
        return len(np.unique(self.strategy.gather(values, axis=0))) == 1

    def average_variables(self, variables: Sequence[keras.Variable]) -> None:
        """Sets each of the 1-D `variables` to its mean over all replicas."""
        if self.strategy is None or not variables:
            return
        copies = self.strategy.run(lambda: ops.concatenate(list(variables))[None])
        mean = np.mean(self.strategy.gather(copies, axis=0), axis=0, dtype=float)
        boundaries = np.cumsum([variable.shape[0] for variable in variables])
        for variable, values in zip(variables, np.split(mean, boundaries), strict=False):
            variable.assign(values.astype(variable.dtype))

    def set_replica_seeds(self, model: keras.Model) -> None:
        """Adds the replica ID to each seed, or all replicas would draw the same dropout mask."""
        if self.strategy is None:
            return
        import tensorflow as tf

        def add_replica_id() -> None:
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            for layer in private_keras.list_all_layers(model):
                if generator := getattr(layer, "seed_generator", None):
                    state = generator.state
                    state.assign(state + tf.cast([replica, 0], state.dtype))

        self.strategy.run(add_replica_id)


def average_over_replicas(values: Tensor) -> Tensor:
    """Returns the mean over replicas, with one all-reduce. Assumes shards of equal size."""
    context = get_replica_context()
    return context.all_reduce("SUM", values) / context.num_replicas_in_sync if context else values


@functools.cache  # A process can join a cluster only once.
def _create_strategy(count: int | None) -> Any:
    import tensorflow as tf

    device_type = "GPU" if list_gpus() else "CPU"
    if os.environ.get("TF_CONFIG"):
        experimental = tf.distribute.experimental
        implementation = experimental.CommunicationImplementation[
            "NCCL" if device_type == "GPU" else "AUTO"
        ]
        options = experimental.CommunicationOptions(implementation=implementation)
        return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    if device_type == "CPU":
        count = count or 1
        (cpu,) = tf.config.list_physical_devices("CPU")
        if count > 1 and not tf.config.get_logical_device_configuration(cpu):
            logical = [tf.config.LogicalDeviceConfiguration()] * count
            tf.config.set_logical_device_configuration(cpu, logical)
    names = [device.name for device in tf.config.list_logical_devices(device_type)]
    if count is not None and count > len(names):
        raise ValueError(f"There are {len(names)} {device_type} devices. Received: devices={count}")
    if len(names[:count]) == 1:
        return None
    # The default reduction crashes when a process has used another number of devices.
    reduction = (
        tf.distribute.NcclAllReduce if device_type == "GPU" else tf.distribute.ReductionToOneDevice
    )
    return tf.distribute.MirroredStrategy(names[:count], reduction())


_INSTALL_HINTS = {
    "tensorflow": 'the gpu extra: pip install ".[gpu]"',
    "jax": 'them: pip install "jax[cuda13]"',
}


class Gpu(NamedTuple):
    name: str
    major_version: int  # Of the compute capability.


def list_gpus() -> list[Gpu]:
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        details = map(
            tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU")
        )
        return [
            Gpu(gpu.get("device_name", "GPU"), gpu.get("compute_capability", (0,))[0])
            for gpu in details
        ]
    if keras.backend.backend() != "jax":
        return []
    import jax

    gpu = jax.local_devices()[0]  # Training on JAX uses one device.
    if gpu.platform != "gpu":
        return []
    major = str(getattr(gpu, "compute_capability", "")).partition(".")[0]
    return [Gpu(gpu.device_kind, int(major) if major.isdecimal() else 0)]


def select_mixed_precision(gpus: Sequence[Gpu]) -> Precision | None:
    """Returns the fastest mixed precision policy that all `gpus` support, if any."""
    min_version = min((gpu.major_version for gpu in gpus), default=0)
    return "mixed_bfloat16" if min_version >= 8 else "mixed_float16" if min_version == 7 else None


def has_bfloat16_cpu() -> bool:
    """Whether TensorFlow can use the CPU's bfloat16 instructions, through oneDNN on Linux."""
    cpu = Path("/proc/cpuinfo")
    onednn_is_off = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "").lower() in ("0", "false")
    return cpu.exists() and "avx512_bf16" in cpu.read_text() and not onednn_is_off


def describe_unusable_driver() -> str | None:
    """Returns a warning message if there is an NVIDIA driver but no usable GPU."""
    has_driver = Path("/proc/driver/nvidia/version").exists() or shutil.which("nvidia-smi")
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not has_driver or is_hidden or list_gpus() or keras.backend.backend() not in _INSTALL_HINTS:
        return None
    return (
        "This machine has an NVIDIA driver, but no GPU can be used, so training runs on the CPU. "
        f"If CUDA's libraries are missing, install {_INSTALL_HINTS[keras.backend.backend()]}. "
        "Set FVR_DEBUG=1 to see the cause."
    )
