"""NumPy statistics of features and logits.

The classes accumulate one batch at a time in bounded memory; the functions take whole arrays.
Plots are in `fvr_keras.analysis.figures`.
"""

from fvr_keras.analysis.bounds import Bound, deviation_bound, risk_bound, total_deviation_bound
from fvr_keras.analysis.calibration import Calibration, calibration_error, fit_temperature
from fvr_keras.analysis.embedding import Sample, nearest_neighbor_accuracy, pca, tsne
from fvr_keras.analysis.fisher import Fisher, fisher_criterion
from fvr_keras.analysis.moments import (
    ClassMeans,
    Moments,
    class_logit_matrix,
    feature_deviation,
    feature_variance,
)

__all__ = [
    "Bound",
    "Calibration",
    "ClassMeans",
    "Fisher",
    "Moments",
    "Sample",
    "calibration_error",
    "class_logit_matrix",
    "deviation_bound",
    "feature_deviation",
    "feature_variance",
    "fisher_criterion",
    "fit_temperature",
    "nearest_neighbor_accuracy",
    "pca",
    "risk_bound",
    "total_deviation_bound",
    "tsne",
]
