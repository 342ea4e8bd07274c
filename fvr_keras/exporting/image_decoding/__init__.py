"""Decodes image files inside a TensorFlow graph, to the pixels that `fvr predict` reads.

TensorFlow's decoders ignore orientation, color profiles, BMP palettes and GIF transparency. These
modules add them with built-in operators, and reject each file whose pixels would still differ.
"""

from fvr_keras.exporting.image_decoding.signature import build_encoded_image_signature

__all__ = ["build_encoded_image_signature"]
