"""Types and validation of `gamma` and `role`. This module does not import Keras."""

import math
import numbers
from typing import Literal, get_args

Gamma = float | Literal["auto"]
Role = Literal["features", "logits", "outputs"]

RULE = "balanced"
"""The name of the current rule for `gamma="auto"`. Runs store it, so a new rule needs a new one."""


def check_gamma(gamma: object) -> Gamma:
    """Returns `gamma` as "auto" or a float, or raises a `ValueError`."""
    if isinstance(gamma, str) and gamma == "auto":
        return "auto"
    if isinstance(gamma, numbers.Real) and not isinstance(gamma, bool):
        value = float(gamma)
        if math.isfinite(value) and value >= 0:
            return value
    raise ValueError(
        f'`gamma` must be "auto" or a finite number that is not negative. Received: gamma={gamma!r}'
    )


def check_role(role: Role) -> Role:
    """Returns `role`, or raises a `ValueError`."""
    if role not in get_args(Role):
        raise ValueError(f"`role` must be one of {get_args(Role)}. Received: role={role!r}")
    return role
