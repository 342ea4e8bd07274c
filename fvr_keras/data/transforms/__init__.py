"""Random transforms of training examples."""
