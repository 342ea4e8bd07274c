"""Shared low-level code: Keras graphs and private APIs, file output and optional imports."""
