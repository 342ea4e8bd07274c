"""Copies the mutable state of a user's object, and shares the resources that it holds."""

import collections
import copy
import sys
import sysconfig
import types
from typing import Any

import keras
import numpy as np

from fvr_keras.internal.array_data import is_stream

_SHARED_TYPES = (
    *(keras.Layer, keras.Loss, keras.Optimizer, keras.Metric, np.memmap),
    *(type, types.FunctionType, types.ModuleType),
)
_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def copy_state[T](instance: T, memo: dict[int, Any] | None = None) -> T:
    """Returns a deep copy of `instance`, in which some attributes refer to the original values.

    Those are models, variables, datasets, and objects that `copy.deepcopy` rejects or that own a
    resource, such as locks, open files and summary writers.

    Args:
        instance: An object with a `__dict__`.
        memo: As in `copy.deepcopy`. Pass the same dict to copy objects that refer to each other.
    """
    memo = {} if memo is None else memo
    if id(instance) not in memo:
        # `copy.copy` would call `__getstate__`, which often drops the resources.
        result = memo[id(instance)] = object.__new__(type(instance))
        vars(result).update({k: _copy_value(value, memo) for k, value in vars(instance).items()})
    return memo[id(instance)]


def is_installed_class(cls: type) -> bool:
    """Returns whether `cls` comes from the standard library or an installed package."""
    if cls.__module__.partition(".")[0] in sys.stdlib_module_names:
        return True
    path = getattr(sys.modules.get(cls.__module__), "__file__", None) or ""
    return path.startswith(_LIBRARY_DIRECTORIES)


def is_variable(value: Any) -> bool:
    """Returns whether `value` is a Keras or TensorFlow variable, which a traced step may read."""
    return hasattr(type(value), "assign_add")


def _copy_value(value: Any, memo: dict[int, Any]) -> Any:
    if isinstance(value, str | int | float | None):
        return value
    if id(value) in memo:
        return memo[id(value)]
    if isinstance(value, keras.callbacks.Callback):
        return copy_state(value, memo)
    if (
        isinstance(value, _SHARED_TYPES)
        or is_variable(value)
        or is_stream(value)
        or _is_resource(value)
    ):
        return memo.setdefault(id(value), value)
    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, _copy_value(value.__self__, memo))
    if type(value) is tuple:
        return tuple(_copy_value(item, memo) for item in value)
    if isinstance(value, dict | list | collections.deque):
        result: Any = memo.setdefault(id(value), copy.copy(value))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            result[key] = _copy_value(item, memo)
        return result
    if _is_plain_user_object(value):
        return copy_state(value, memo)
    try:
        return memo.setdefault(id(value), copy.deepcopy(value))
    except Exception:  # Each library raises its own type.
        return value


def _is_resource(value: Any) -> bool:
    return is_installed_class(type(value)) and any(
        hasattr(type(value), name) for name in ("close", "__enter__")
    )


def _is_plain_user_object(value: Any) -> bool:
    cls = type(value)
    return (
        hasattr(value, "__dict__") and cls.__new__ is object.__new__ and not is_installed_class(cls)
    )
