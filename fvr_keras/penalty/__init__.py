"""The penalty: the variance, the rule for "auto", and the layer that applies them."""
