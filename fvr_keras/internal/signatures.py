"""Inspects the signatures of user-defined functions."""

import annotationlib
import inspect
from collections.abc import Callable
from typing import Any


def get_parameter_names(function: Callable[..., Any]) -> list[str]:
    """Does not evaluate annotations, which may use names imported under `TYPE_CHECKING`."""
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    return list(signature.parameters)
