"""Selects the sites of a built model, and rewrites its graph to regularize them."""

from fvr_keras.attachment.api import attach, detach

__all__ = ["attach", "detach"]
