"""A method applied to a user's model, and the reuse of a traced training step between runs."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, Self

import keras
import numpy as np

from fvr_keras.attachment import attach
from fvr_keras.attachment.graph_rewrite import get_strategy_scope
from fvr_keras.experiments.user_model.hashing import compute_digest, hash_model_config
from fvr_keras.experiments.user_model.scoring import Scorer, is_library_code
from fvr_keras.internal import graph, heads, private_keras
from fvr_keras.internal.array_data import Examples
from fvr_keras.penalty.config import Gamma, check_gamma
from fvr_keras.penalty.layer import FeatureVarianceRegularizer, find_regularizers
from fvr_keras.training.compilation import copy_variables
from fvr_keras.training.methods import METHOD_TABLE, Method, parse_method
from fvr_keras.training.settings import SITES, Site

ModelBuilder = Callable[[], keras.Model]


@dataclasses.dataclass(frozen=True)
class Variant:
    """A build function and the method to apply. With `gamma=None` the model trains as built."""

    build: ModelBuilder
    gamma: Gamma | None = None
    sites: tuple[Site, ...] = SITES
    model_changes: tuple[Method, ...] = ()

    @classmethod
    def from_method(cls, build: ModelBuilder, method: str) -> Self:
        parts = list_user_model_parts(method)
        changes = tuple(part for part in parts if part.apply_to_model)
        penalty = next((part for part in parts if part.setting == "gamma"), Method("gamma", 0.0))
        gamma: Gamma = "auto" if penalty.value is None else penalty.value
        check_gamma(gamma)
        return cls(build, gamma, penalty.sites or SITES, changes)

    @property
    def stops_early(self) -> bool:
        return any(part.setting == "early_stopping" and part.value for part in self.model_changes)

    def build_model(
        self, seed: int, sample: Examples, fit_arguments: dict[str, Any]
    ) -> keras.Model:
        """Returns a new model with `model_changes`, which may also update `fit_arguments`."""
        keras.utils.set_random_seed(seed)
        model = None if isinstance(self.build, keras.Layer) else self.build()
        if not (isinstance(model, keras.Model) and model.compiled):
            raise ValueError("`build` must be a function that returns a new, compiled keras.Model.")
        if not model.built:
            model(sample.x)
        for change in self.model_changes:
            assert change.apply_to_model is not None
            model = change.apply_to_model(model, fit_arguments, change.value)
        return model

    def apply_penalty(self, model: keras.Model) -> keras.Model:
        """Returns `model` with this variant's gammas, attaching regularizers if it has none."""
        has_regularizers = bool(find_regularizers(model))
        if self.gamma is None or (has_regularizers and (self.gamma, self.sites) == ("auto", SITES)):
            return model
        if self.gamma and not has_regularizers:
            model = attach(model)
        self.set_gammas(model)
        return model

    def set_gammas(self, model: keras.Model) -> None:
        for layer in find_regularizers(model):
            layer.gamma = (self.gamma or 0.0) if get_site(layer, model) in self.sites else 0.0

    @private_keras.restore_name_counters()
    def raise_if_inactive(self, method: str, sample: Examples) -> None:
        """Raises a `ValueError` if the method requests a penalty that no site can apply."""
        if not self.gamma:
            return
        model = self.apply_penalty(self.build_model(0, sample, {}))
        sites = find_regularizers(model)
        for site in sites:
            site.infer_role(model)
        if not any(site.is_active for site in sites):
            roles = {site.name: site.role for site in sites}
            raise ValueError(
                f"The method {method!r} has no effect on this model, whose sites have the roles "
                f'{roles}. Features need trainable layers before them, and gamma="auto" does not '
                'penalize "outputs". Choose another method, or a number as in "fvr_logits:0.01".'
            )


class ReusableModel:
    """Trains consecutive runs on one model, because tracing takes longer than a small run.

    Attributes:
        base: The model from `Variant.build_model`.
        model: The model to train. It shares its weights with `base`.
    """

    def __init__(self, variant: Variant, base: keras.Model, metric: Any, sample: Examples) -> None:
        self.base = base
        self._trace_key = _compute_trace_key(base)
        self._initial_gammas = {layer: layer.gamma for layer in find_regularizers(base)}
        self.model = variant.apply_penalty(base)
        self._metric, self._sample = metric, sample
        self._trainable_ids = list(map(id, self.model.trainable_variables))
        self._compile_arguments = private_keras.get_compile_arguments(self.model)
        # A custom `train_step` may keep state that cannot be reset, such as a second optimizer.
        self._is_resettable = is_library_code(self.model.train_step)
        if self._is_resettable:
            optimizer = self.model.optimizer
            if not optimizer.built:
                with get_strategy_scope(self.model):
                    optimizer.build(self.model.trainable_variables)
            self._optimizer_state = [(v, np.array(v.numpy())) for v in optimizer.variables]

    @functools.cached_property
    def scorer(self) -> Scorer:
        """Traces a test step, and may compile the metric into `model`."""
        return Scorer(self.model, self._metric, self._sample)

    def raise_if_weights_shared(self, new_model: keras.Model) -> None:
        raise_if_weights_shared(self.model, new_model)

    def reset_if_compatible(self, variant: Variant, new_model: keras.Model) -> bool:
        """Copies the state of `new_model`. Returns False if it needs its own traced step."""
        # A callback may have recompiled the model or frozen layers during the last run.
        arguments = private_keras.get_compile_arguments(self.model)
        if (
            not self._is_resettable
            or any(arguments[k] is not self._compile_arguments[k] for k in ("optimizer", "loss"))
            or self._trainable_ids != list(map(id, self.model.trainable_variables))
            or self._trace_key != _compute_trace_key(new_model)
        ):
            return False
        copy_variables(new_model, self.base)
        for variable, value in self._optimizer_state:
            variable.assign(value)
        for layer, gamma in self._initial_gammas.items():
            layer.gamma = gamma
        for layer in find_regularizers(self.model):
            layer.reset_prediction_counts()
        if self.model is self.base:
            variant.apply_penalty(self.model)
        else:
            variant.set_gammas(self.model)
        return True


def list_user_model_parts(method: str) -> list[Method]:
    """Parses `method`, and raises a `ValueError` if it works only with the commands."""
    parts = parse_method(method)
    if not all(part.supports_user_models for part in parts):
        supported = [name for name, entry in METHOD_TABLE.items() if entry.supports_user_models]
        raise ValueError(
            f"For a user-defined model, a method must be one of {supported}. Received: "
            f"{method!r}. To compare other changes, pass a dict of build functions."
        )
    return parts


def raise_if_weights_shared(model: keras.Model, new_model: keras.Model) -> None:
    ids = set(map(id, model.trainable_variables))
    if shared := ids.intersection(map(id, new_model.trainable_variables)):
        raise ValueError(
            f"`build` must create new layers on every call, but it returned {len(shared)} "
            "trainable weights twice. Each run would continue from the previous one."
        )


def _compute_trace_key(model: keras.Model) -> str:
    """Hashes the config and the attributes that a trace captures, such as `Normalization.mean`."""
    constants = [
        value
        for layer in private_keras.list_all_layers(model)
        for value in vars(layer).values()
        if isinstance(value, numbers.Number | np.ndarray | list | tuple)
        or keras.ops.is_tensor(value)
    ]
    return compute_digest(hash_model_config(model), constants)


def get_site(layer: FeatureVarianceRegularizer, model: keras.Model) -> Site:
    if not graph.is_graph(model):
        return "features" if layer.role == "features" else "logits"
    outputs = graph.traverse_graph(model).outputs
    model_heads = [heads.find_head(output) for output in outputs if output]
    operations = [
        tensor.operation for head in model_heads for tensor in (*head.before, *head.after)
    ]
    return "logits" if layer in operations else "features"
