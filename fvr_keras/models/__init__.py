"""Models that take raw pixels and have layers named `feature_map`, `features` and `logits`."""

from fvr_keras.models.registry import NAMES, create

__all__ = ["NAMES", "create"]
