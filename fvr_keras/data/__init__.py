"""Data set loading, splitting, augmentation and batching."""

from fvr_keras.data.dataset import Dataset, Split
from fvr_keras.data.loading import load, load_held_out

__all__ = ["Dataset", "Split", "load", "load_held_out"]
