"""Comparisons, hyperparameter searches and reports over several runs."""
