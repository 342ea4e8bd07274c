"""`fvr.compare` and `fvr.tune`, which train a user-defined model with its own `fit`."""
