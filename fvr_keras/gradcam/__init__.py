"""Class activation maps for image models."""

from fvr_keras.gradcam.cam import GradCAM, Method

__all__ = ["GradCAM", "Method"]
