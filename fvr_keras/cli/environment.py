"""Process setup for commands: TensorFlow environment variables, logging and exit codes."""

import atexit
import contextlib
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

_DEFAULT_ENVIRONMENT = {
    "TF_ENABLE_ONEDNN_OPTS": "1",  # TensorFlow disables it on many CPUs where it is faster.
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "NO_GCE_CHECK": "true",
    # Otherwise TensorFlow and JAX reserve most of each GPU's memory at startup.
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
}
_GC_THRESHOLD = 100_000
_USER_ERRORS = (ValueError, OSError, ImportError, FloatingPointError)


@contextlib.contextmanager
def configure_process() -> Iterator[None]:
    """Sets default environment variables, and converts exceptions to messages and exit codes."""
    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # TensorFlow creates millions of long-lived objects, which each full collection traverses.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    # Without a configured handler, logging writes to standard error through `lastResort`.
    logging.getLogger("fvr_keras.data").setLevel(logging.INFO)
    if logging.lastResort:
        logging.lastResort.setLevel(logging.INFO)
    if os.environ.get("FVR_DEBUG"):
        yield
        return
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
    warnings.formatwarning = lambda message, *_, **__: f"fvr: Warning: {message}\n"
    try:
        yield
    except KeyboardInterrupt:
        print("fvr: Interrupted. Repeat the command to resume.", file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:  # The reader, such as `head`, closed the pipe.
        os._exit(1)
    except _USER_ERRORS as error:
        sys.exit(f"fvr: {error}")
    except Exception as error:
        sys.exit(f"fvr: {type(error).__name__}: {error}\nSet FVR_DEBUG=1 for a traceback.")


def limit_visible_gpus(count: int) -> None:
    """Hides all but the first `count` visible GPUs. It takes effect only before CUDA starts."""
    all_devices = ",".join(map(str, range(count)))  # CUDA ignores indices past the last GPU.
    devices = os.environ.get("CUDA_VISIBLE_DEVICES", all_devices).split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(devices[:count])


def load_keras(gpu_count: int | None = 1) -> None:
    """Imports Keras, suppressing what TensorFlow prints before its log level applies.

    Args:
        gpu_count: The number of GPUs that the process may use, or None for all. The workers of a
            cluster use all.
    """
    if gpu_count is not None and not os.environ.get("TF_CONFIG"):
        limit_visible_gpus(gpu_count)
    if os.environ.get("FVR_DEBUG") or "keras" in sys.modules:
        return
    sys.stderr.flush()
    stderr_copy = os.dup(2)
    try:
        with Path(os.devnull).open("w") as null_file:
            os.dup2(null_file.fileno(), 2)
        import keras  # noqa: F401
    finally:
        os.dup2(stderr_copy, 2)
        os.close(stderr_copy)
