"""The hyperparameter search that `fvr.tune` and `fvr tune` share."""
