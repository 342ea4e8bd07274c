"""Trains a configuration of a user's model on a fold: in a compiled loop, or else with `fit`."""

import copy
import gc
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import scipy.sparse

from fvr_keras.attachment.graph_rewrite import get_strategy_scope
from fvr_keras.experiments.tuning import compiled_loop, hyperparameters
from fvr_keras.experiments.tuning.trials import Configuration
from fvr_keras.experiments.tuning.variable_model import VariableModel
from fvr_keras.experiments.user_model.callbacks import copy_callbacks, restore_variables
from fvr_keras.experiments.user_model.cross_validation import Folds
from fvr_keras.experiments.user_model.hashing import compute_digest
from fvr_keras.experiments.user_model.held_out import HeldOutData
from fvr_keras.experiments.user_model.output_directory import TRIALS_DIRECTORY
from fvr_keras.experiments.user_model.scoring import Scorer, is_library_code
from fvr_keras.experiments.user_model.variant import (
    ModelBuilder,
    ReusableModel,
    Variant,
    raise_if_weights_shared,
)
from fvr_keras.internal import private_keras
from fvr_keras.internal.array_data import Examples, is_ragged_tensor, is_stream, predict_batch
from fvr_keras.internal.graph import is_dense_network
from fvr_keras.training.regularizers import optimizer
from fvr_keras.training.regularizers.calibrated_losses import (
    CalibratedLosses,
    compute_calibrated_losses,
)

_LOOP_ARGUMENTS = {"x", "y", "sample_weight", "class_weight", "batch_size", "epochs", "shuffle"}
_STEP_METHODS = ("train_step", "test_step", "compute_loss", "compute_metrics", "fit")
_MAX_VALIDATION_BATCH_SIZE = 1024
_MAX_VALIDATION_BATCH_VALUES = 1 << 19


class Validation(NamedTuple):
    """The held-out score after one epoch, and for a classifier its calibrated losses."""

    score: float
    losses: CalibratedLosses | None


@private_keras.restore_name_counters()  # Else "auc" becomes "auc_1".
def build_model(build: ModelBuilder, folds: Folds, seed: int) -> keras.Model:
    return Variant(build).build_model(seed, folds.sample, {})


def count_batches(stream: Any) -> int:
    if isinstance(stream, keras.utils.PyDataset):
        return stream.num_batches
    count = int(stream.cardinality())
    return count if count > 0 else sum(1 for _ in stream)


def supports_compiled_loop(model: keras.Model, folds: Folds) -> bool:
    """Returns whether `CompiledTrainer` trains as `fit` would."""
    arguments = folds.get_fit_arguments(None)
    if "steps_per_epoch" not in folds.fit_arguments:
        arguments.pop("steps_per_epoch", None)
    return (
        keras.backend.backend() in ("tensorflow", "jax")
        and not is_stream(arguments["x"])
        and not any(map(_is_sparse_or_ragged, keras.tree.flatten([arguments["x"], arguments["y"]])))
        and {name for name, value in arguments.items() if value is not None} <= _LOOP_ARGUMENTS
        and all(is_library_code(getattr(model, name)) for name in _STEP_METHODS)
        and not hasattr(model, "preprocess_samples")  # keras-hub preprocesses inside `fit`.
        and not folds.fixed_batch_size
        and not model.run_eagerly
        and not getattr(getattr(model, "distribute_strategy", None), "num_replicas_in_sync", 1) > 1
        and keras.distribution.distribution() is None
        and optimizer.get_inner_optimizer(model) is model.optimizer
        and not model.optimizer.ema_overwrite_frequency
    )


class CompiledTrainer:
    """Trains all configurations on one traced model, with the data in memory.

    Attributes:
        evaluator: A model from `build`, whose weights `scorer` reads.
    """

    def __init__(
        self, build: ModelBuilder, built: Configuration, folds: Folds, metric: Any
    ) -> None:
        self.build, self.folds = build, folds
        with private_keras.restore_name_counters():
            self._variable_model = VariableModel(build_model(build, folds, 0), built)
            model = self.model = self._variable_model.model
            self.evaluator, self.scorer = (
                self._variable_model.base,
                Scorer(model, metric, folds.sample),
            )
        self._loop: compiled_loop.JaxLoop | compiled_loop.TensorFlowLoop
        if keras.backend.backend() == "jax":
            self._loop = compiled_loop.JaxLoop(self._variable_model)
        else:
            use_xla = model.jit_compile or _is_faster_with_xla(model, folds.sample)
            self._loop = compiled_loop.TensorFlowLoop(self._variable_model, use_xla)
        self._initial_state = _read_state([*model.variables, *model.optimizer.variables])
        self._seed_states: dict[int, list[tuple[keras.Variable, np.ndarray]]] = {}
        self._row_count = self._get_examples(None).size

    def iter_validations(
        self, configuration: Configuration, fold: int, epochs: int
    ) -> Iterator[Validation]:
        batches = _split_batches(self.folds.get_test_data(fold))
        tensors = [tuple(batch.to_tensors()) for batch in batches]
        for _ in self._iter_epochs(configuration, fold, epochs):
            logs, predictions = self._loop.evaluate_batches(tensors)
            yield _create_validation(self.model, logs[self.scorer.name], predictions, batches)

    def fit_weights(
        self, configuration: Configuration, fold: int | None = None
    ) -> list[np.ndarray]:
        """Trains on a fold or on all the data, and returns the weights for a model from `build`."""
        for _ in self._iter_epochs(configuration, fold, configuration["epochs"]):
            pass
        with optimizer.use_average_weights(self.model):
            return self.evaluator.get_weights()

    def _iter_epochs(
        self, configuration: Configuration, fold: int | None, epochs: int
    ) -> Iterator[None]:
        self._reset_state(fold or 0)
        examples = self._get_examples(fold)
        batch_size = min(self.folds.batch_size, self._row_count)
        # Every fold is padded to the full size, and every last batch is filled with other rows,
        # because XLA compiles again for each new shape.
        padded = examples.resize(self._row_count)
        data = tuple(padded.to_tensors())
        step_count, max_steps = (math.ceil(n / batch_size) for n in (examples.size, padded.size))
        values = self._variable_model.encode_values(configuration, max_steps / step_count)
        arguments = list(map(keras.ops.convert_to_tensor, (np.int32(step_count), values)))
        generator, order = np.random.default_rng(fold or 0), np.arange(examples.size, dtype="int32")
        for _ in range(epochs):
            if self.folds.fit_arguments.get("shuffle", True):
                generator.shuffle(order)
            rows = keras.ops.convert_to_tensor(np.resize(order, (max_steps, batch_size)))
            self._loop.train_epoch(data, rows, *arguments)
            yield

    def _get_examples(self, fold: int | None) -> Examples:
        arguments = self.folds.get_fit_arguments(fold)
        weights = arguments["sample_weight"]
        if class_weight := arguments.get("class_weight"):
            if weights is not None:
                raise ValueError("`sample_weight` and `class_weight` cannot both be set.")
            weights = private_keras.convert_class_weight(arguments["y"], class_weight)
        return Examples.from_data(arguments["x"], arguments["y"], weights)

    def _reset_state(self, seed: int) -> None:
        if seed not in self._seed_states:
            base, new_model = self._variable_model.base, build_model(self.build, self.folds, seed)
            raise_if_weights_shared(base, new_model)
            values = (np.array(variable.numpy()) for variable in new_model.variables)
            self._seed_states[seed] = list(zip(base.variables, values, strict=True))
        for variable, value in (*self._initial_state, *self._seed_states[seed]):
            variable.assign(value)


class FitTrainer:
    """Trains with `fit`, and traces each configuration anew.

    Attributes:
        evaluator: A model from `build` that scores every trial, so a loss is the user's own.
    """

    def __init__(
        self, build: ModelBuilder, built: Configuration, folds: Folds, metric: Any, directory: Path
    ) -> None:
        self.build, self.built, self.folds = build, built, folds
        self.metric, self.directory = metric, directory
        self._reusable: ReusableModel | None = None
        self._key = ""
        with private_keras.restore_name_counters():
            self.evaluator = build_model(build, folds, 0)
            self.scorer = Scorer(self.evaluator, metric, folds.sample)
        self._base = self.evaluator  # The model from `build` that has the last trial's weights.

    def iter_validations(
        self, configuration: Configuration, fold: int, epochs: int
    ) -> Iterator[Validation]:
        model, validations = self._prepare_model(configuration, fold), []
        evaluator = self.evaluator
        data = copy.copy(self.folds.get_test_data(fold))
        data.blocks = np.arange(data.size) * 2 // data.size  # Each jackknife block takes a call.
        batches = _split_batches(data)

        def validate_model() -> Validation:
            evaluator.set_weights(self._base.get_weights())
            score = self.scorer(data, batches[0].size)[0]
            predictions = [predict_batch(evaluator, b, data.fixed_batch_size) for b in batches]
            return _create_validation(evaluator, score, predictions, batches)

        class ValidationCallback(keras.callbacks.Callback):
            def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
                with optimizer.use_average_weights(self.model):
                    validations.append(validate_model())

        self._fit_model(model, configuration, fold, epochs, [ValidationCallback()])
        # A callback may have stopped the run, and restored earlier weights.
        yield from validations[:-1]
        yield from [validate_model()] * (epochs - len(validations[:-1]))

    def fit_weights(
        self, configuration: Configuration, fold: int | None = None
    ) -> list[np.ndarray]:
        """As in `CompiledTrainer`."""
        model = self._prepare_model(configuration, fold or 0)
        self._fit_model(model, configuration, fold, configuration["epochs"], [])
        return self._base.get_weights()

    @private_keras.restore_name_counters()
    def _prepare_model(self, configuration: Configuration, seed: int) -> keras.Model:
        variant = Variant(self.build)
        base = variant.build_model(seed, self.folds.sample, {})
        raise_if_weights_shared(self._base, base)
        with get_strategy_scope(base):
            changes = hyperparameters.get_changes(configuration, self.built)
            model = hyperparameters.apply_changes(base, changes)
        key = compute_digest(configuration)
        can_reuse = key == self._key
        if not (
            can_reuse and self._reusable and self._reusable.reset_if_compatible(variant, model)
        ):
            self._base, self._key = base, key
            self._reusable = ReusableModel(variant, model, self.metric, self.folds.sample)
            gc.collect()  # A traced model is freed only by the cycle collector.
        return self._reusable.model

    def _fit_model(
        self,
        model: keras.Model,
        configuration: Configuration,
        fold: int | None,
        epochs: int,
        callbacks: list[keras.callbacks.Callback],
    ) -> None:
        arguments = self.folds.get_fit_arguments(fold)
        name = "refit" if fold is None else f"fold_{fold}"
        path = self.directory / TRIALS_DIRECTORY / compute_digest(configuration) / name
        callbacks = [*copy_callbacks(arguments.get("callbacks"), path), *callbacks]
        keras.utils.set_random_seed(fold or 0)
        with restore_variables(arguments.get("callbacks")):
            model.fit(**arguments | {"callbacks": callbacks, "epochs": epochs, "verbose": 0})


def _is_sparse_or_ragged(array: Any) -> bool:
    return scipy.sparse.issparse(array) or is_ragged_tensor(array)


def _read_state(variables: list[keras.Variable]) -> list[tuple[keras.Variable, np.ndarray]]:
    return [(variable, np.array(variable.numpy())) for variable in variables]


def _is_faster_with_xla(model: keras.Model, sample: Examples) -> bool:
    """XLA removes the overhead of small ops, but its CPU convolutions are slower in a loop."""
    layers = private_keras.list_all_layers(model)
    return (
        is_dense_network(model)
        and all(layer.supports_jit and is_library_code(layer.__class__) for layer in layers)
        and not any(isinstance(layer, keras.layers.Lambda) for layer in layers)
        and all(keras.backend.standardize_dtype(a.dtype) != "string" for a in sample.arrays)
    )


def _split_batches(data: HeldOutData) -> list[Examples]:
    example_size = sum(math.prod(array.shape[1:]) for array in data.chunks[0].arrays)
    batch_size = min(_MAX_VALIDATION_BATCH_VALUES // example_size + 1, _MAX_VALIDATION_BATCH_SIZE)
    batch_size = data.fixed_batch_size or batch_size
    return [batch for chunk in data.chunks for batch in chunk.iter_batches(batch_size)]


def _create_validation(
    model: keras.Model, score: Any, predictions: list[Any], batches: list[Examples]
) -> Validation:
    # NaN outputs can still give a finite accuracy.
    if not all(
        np.isfinite(np.asarray(x, "float32")).all() for x in keras.tree.flatten(predictions)
    ):
        raise FloatingPointError("The model's predictions are not finite.")
    losses = compute_calibrated_losses(model, batches, predictions)
    return Validation(float(np.squeeze(score)), losses)
