"""Applies standard regularizers to a user's compiled model."""
