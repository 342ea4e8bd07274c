"""Converts a user's data to the `Examples` that the user's models expect, and validates it."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from fvr_keras.experiments.user_model.model_probes import can_train_on, try_predict
from fvr_keras.internal import data_frames, outputs, private_keras
from fvr_keras.internal.array_data import Examples, get_declared_batch_size, is_string_array
from fvr_keras.internal.constants import KERAS_DEFAULT_BATCH_SIZE
from fvr_keras.internal.missing_values import create_missing_value_error, find_missing_values
from fvr_keras.internal.string_labels import LabelEncoder, get_unit_count, list_class_names


class DataAdapter:
    """Gives every split the columns and the label encoding of the training data.

    Args:
        builders: Functions that return the user's models.
        parts: The training data as the user passed it: `x`, `y` and the sample weights.
        batch_size: The batch size that the user requested.

    Attributes:
        train: The converted training data.
        has_fixed_batch_size: Whether a model accepts only batches of `batch_size` examples.
        class_names: The label of each class ID, if `y` is one array of strings.
    """

    @private_keras.restore_name_counters()
    def __init__(
        self,
        builders: Sequence[Callable[[], keras.Model]],
        parts: Sequence[Any],
        batch_size: int | None,
    ) -> None:
        # `Variant` reports an invalid build function.
        built = {
            f: f()
            for f in dict.fromkeys(builders)
            if callable(f) and not isinstance(f, keras.Layer)
        }
        built = {f: m for f, m in built.items() if isinstance(m, keras.Model) and m.compiled}
        self._builders, models = list(built), list(built.values())
        declared_sizes = (size for model in models if (size := get_declared_batch_size(model)))
        self.batch_size = batch_size or next(declared_sizes, KERAS_DEFAULT_BATCH_SIZE)

        x, y, _ = parts
        self._input_names = _list_input_names(models)
        self._layouts = Examples(
            data_frames.infer_input_layout(x, self._input_names, models),
            data_frames.infer_layout(y, _list_target_columns(y, models)),
        )
        examples = self._convert_arrays(parts, "training")
        inputs = Examples(examples.x)
        predictions = [try_predict(model, inputs, self.batch_size) for model in models]
        other_size = 3 if self.batch_size == 2 else 2
        self.has_fixed_batch_size = any(
            prediction is not None and try_predict(model, inputs, other_size) is None
            for model, prediction in zip(models, predictions, strict=True)
        )
        sources = data_frames.apply_layout(y, self._layouts.y, "training")
        model, prediction = next(zip(models, predictions, strict=True), (None, None))
        self._encoders = _create_encoders(examples.y, sources, model, prediction)
        self.train = self._encode_labels(examples, "training")
        encoder, *others = self._encoders or [None]
        self.class_names = encoder.class_names if encoder and not others else None

    @property
    def has_string_labels(self) -> bool:
        return any(self._encoders)

    def annotate_model(self, model: keras.Model) -> None:
        encoder = self._encoders[0]
        # `export` needs a name for every output unit.
        if encoder and self.class_names and len(self.class_names) == encoder.class_count:
            model.class_names = list(self.class_names)
        if isinstance(self._layouts.x, data_frames.Columns):
            model.column_names = list(self._layouts.x)

    def list_input_arrays(self, examples: Examples) -> list[Any]:
        """Returns the arrays of `x` that a model reads, which excludes a key such as a row ID."""
        x = examples.x
        if isinstance(x, dict) and self._input_names:
            x = {key: value for key, value in x.items() if key in self._input_names} or x
        is_flat_dict = isinstance(x, dict) and not any(map(keras.tree.is_nested, x.values()))
        # `flatten` sorts by key, which would put "lag_10" before "lag_2".
        return Examples(list(x.values()) if is_flat_dict else x).arrays

    def convert_split(self, parts: Sequence[Any], name: str) -> Examples:
        """Converts the `(x, y)` or `(x, y, weights)` of the split `name`, such as "test"."""
        return self._encode_labels(self._convert_arrays(parts, name), name)

    def convert_class_weight(self, class_weight: dict[Any, float]) -> dict[Any, float]:
        for encoder in filter(None, self._encoders):
            class_weight = {encoder.get_class_id(key): w for key, w in class_weight.items()}
        return class_weight

    @private_keras.restore_name_counters()
    def validate_values(self, chunks: Sequence[Examples], name: str) -> None:
        """Raises a `ValueError` for NaN or infinite values, unless the models can train on them."""
        for chunk in chunks:
            if missing := list(find_missing_values(chunk, self._layouts)):
                rows = np.unique(np.concatenate([values.sample_rows for values in missing]))
                results = [
                    can_train_on(build(), chunk.select_rows(rows), self.batch_size)
                    for build in self._builders
                ]
                if not all(results):
                    raise create_missing_value_error(name, missing)
                return

    def _convert_arrays(self, parts: Sequence[Any], name: str) -> Examples:
        x, y, weights = keras.utils.unpack_x_y_sample_weight(tuple(parts))
        examples = Examples.from_data(
            data_frames.apply_layout(x, self._layouts.x, name),
            data_frames.apply_layout(y, self._layouts.y, name),
            weights,
        )
        missing = find_missing_values(Examples(examples.x), self._layouts)
        if missing_strings := [values for values in missing if values.is_string]:
            raise create_missing_value_error(name, missing_strings)
        return examples

    def _encode_labels(self, examples: Examples, name: str) -> Examples:
        if not self.has_string_labels or examples.y is None:
            return examples
        targets = [
            encoder.encode_labels(target, name) if encoder and is_string_array(target) else target
            for encoder, target in zip(self._encoders, keras.tree.flatten(examples.y), strict=True)
        ]
        return examples._replace(y=keras.tree.pack_sequence_as(examples.y, targets))


def _list_input_names(models: Sequence[keras.Model]) -> list[Any]:
    """Returns the input names of all models, or [] unless each of them takes named inputs."""
    names = [data_frames.get_input_names(model) for model in models]
    return list(dict.fromkeys(name for items in names for name in items)) if all(names) else []


def _list_target_columns(y: Any, models: Sequence[keras.Model]) -> list[str]:
    """Returns the output names, if the data frame `y` has a column for each of several outputs."""
    if not (data_frames.is_data_frame(y) and models and isinstance(models[0], keras.Function)):
        return []
    names = outputs.get_output_names(models[0], models[0].output)
    return names if len(names) > 1 and set(names) <= set(y.columns) else []


def _create_encoders(
    targets: Any, sources: Any, model: keras.Model | None, predictions: Any
) -> list[LabelEncoder | None]:
    """Returns an encoder for each flattened target that holds string labels, and otherwise None."""
    encoders: list[LabelEncoder | None] = []
    for index, (path, target) in enumerate(keras.tree.flatten_with_path(targets)):
        encoder = None
        if is_string_array(target):
            loss_name, units = _describe_output(model, predictions, path, index)
            # Without a compiled loss, a custom `train_step` reads the strings itself.
            if loss_name or model is None:
                source = functools.reduce(operator.getitem, path, sources)
                class_names = list_class_names(target, source, units, "training")
                encoder = LabelEncoder.from_loss(class_names, loss_name, units)
        encoders.append(encoder)
    return encoders


def _describe_output(
    model: keras.Model | None, predictions: Any, path: tuple[Any, ...], index: int
) -> tuple[str, int | None]:
    """Returns the loss name and the unit count of the output for the target at `path`."""
    if model is None:
        return "", None
    names = outputs.get_output_names(model, predictions)
    index = names.index(path[0]) if path and path[0] in names else min(index, len(names) - 1)
    output = keras.tree.flatten(predictions)[index]
    loss_name = outputs.get_loss_names(model, predictions)[index]
    return loss_name, None if output is None else get_unit_count(output.shape)
