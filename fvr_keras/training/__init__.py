"""Training runs. `settings`, `methods` and `run` load without Keras."""
