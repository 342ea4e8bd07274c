"""Feature Variance Regularization for Keras."""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

if TYPE_CHECKING:
    from fvr_keras import analysis, between_class, data, models, optimizers
    from fvr_keras.analysis.temperature_scaling import calibrate
    from fvr_keras.attachment import attach, detach
    from fvr_keras.experiments.tuning.api import tune
    from fvr_keras.experiments.user_model.compare import compare
    from fvr_keras.exporting import export
    from fvr_keras.gradcam import GradCAM
    from fvr_keras.penalty.layer import FeatureVarianceRegularizer, GammaScheduler
    from fvr_keras.penalty.variance import feature_variance
    from fvr_keras.training.run import Run

__version__ = "0.3.0"
__all__ = [
    "FeatureVarianceRegularizer",
    "GammaScheduler",
    "GradCAM",
    "Run",
    "analysis",
    "attach",
    "between_class",
    "calibrate",
    "compare",
    "data",
    "detach",
    "export",
    "feature_variance",
    "models",
    "optimizers",
    "tune",
]

# Names are imported lazily, so the CLI can print help and configure TensorFlow before loading it.
_DEFINED_IN = {
    "FeatureVarianceRegularizer": "penalty.layer",
    "GammaScheduler": "penalty.layer",
    "GradCAM": "gradcam",
    "Run": "training.run",
    "attach": "attachment",
    "calibrate": "analysis.temperature_scaling",
    "compare": "experiments.user_model.compare",
    "detach": "attachment",
    "export": "exporting",
    "feature_variance": "penalty.variance",
    "tune": "experiments.tuning.api",
}


def __getattr__(name: str) -> Any:
    if name in _DEFINED_IN:
        return getattr(importlib.import_module(f"{__name__}.{_DEFINED_IN[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


_SAVED_CLASSES = {
    "penalty.layer": ["FeatureVarianceRegularizer"],
    "attachment.serialization": ["Attached"],
    "models.layers": ["ShakeShake", "CroppedConv2DTranspose"],
    "optimizers": ["SGD", "Muon", "LinearWarmup"],
}


class _LazyClass:
    """A placeholder in Keras's registry that imports the real class on deserialization."""

    def __init__(self, module: str, name: str) -> None:
        self.module, self.name = f"{__name__}.{module}", name

    def from_config(self, config: dict[str, Any]) -> Any:
        return getattr(importlib.import_module(self.module), self.name).from_config(config)


@wrapt.when_imported("keras")
def _register_with_keras(keras: Any) -> None:
    """Registers the saved classes for `load_model`, regardless of the import order."""
    for module, names in _SAVED_CLASSES.items():
        for name in names:
            keras.saving.get_custom_objects()[f"fvr_keras>{name}"] = _LazyClass(module, name)


@wrapt.when_imported("keras_cv.src.backend.config")
def _add_keras_cv_aliases(_: Any) -> None:
    """Runs while keras-cv is being imported, before it imports Keras's private modules."""
    from fvr_keras.internal.private_keras import add_keras_cv_aliases

    add_keras_cv_aliases()
