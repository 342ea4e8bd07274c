"""Checks for optional dependencies and for features that require the TensorFlow backend."""

import importlib.util
from types import ModuleType


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def require_tensorflow(feature: str) -> None:
    import keras

    if keras.backend.backend() != "tensorflow":
        raise ValueError(
            f"{feature} needs KERAS_BACKEND=tensorflow. A .keras file loads on any backend. "
            f"Received: KERAS_BACKEND={keras.backend.backend()}"
        )


def import_optional(module: str, extra: str) -> ModuleType:
    """Imports `module`, or raises an ImportError that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This feature requires {module}, from the '{extra}' extra. In the repository, run: "
            f'pip install ".[{extra}]" ({error})'
        ) from error
