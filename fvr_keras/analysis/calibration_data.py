"""Converts the held-out data of `calibrate` to batches that the model accepts."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from fvr_keras.analysis.classifier_outputs import Predictions, collect_predictions
from fvr_keras.internal import array_data, data_frames, outputs
from fvr_keras.internal.array_data import Examples
from fvr_keras.internal.generators import convert_generator
from fvr_keras.internal.missing_values import create_missing_value_error, find_missing_values
from fvr_keras.internal.string_labels import LabelEncoder, get_unit_count, list_class_names

_BATCH_SIZE = 64
_SPLIT_NAME = "calibration"


class CalibrationData:
    """The arguments of `calibrate`, matched with the model's `column_names` and `class_names`.

    Attributes:
        sample: A batch of inputs.
        class_names: The label of each class ID if the labels are strings, and otherwise None.
    """

    def __init__(self, model: keras.Model, x: Any, y: Any, sample_weight: Any) -> None:
        self._fixed_batch_size = array_data.get_declared_batch_size(model)
        self._layouts = Examples(None)
        x = convert_generator(x)
        self._stream = x if array_data.is_stream(x) else None
        if self._stream is None:
            layout = data_frames.infer_input_layout(x, data_frames.get_input_names(model), [model])
            if isinstance(layout, data_frames.Columns) and hasattr(model, "column_names"):
                layout = data_frames.Columns(model.column_names)
            self._layouts = Examples(layout, data_frames.infer_layout(y))
            x = data_frames.apply_layout(x, layout, _SPLIT_NAME)
            self._examples = Examples.from_data(x, y, sample_weight)
        elif y is not None or sample_weight is not None:
            raise ValueError("`y` and `sample_weight` must be None if `x` is a dataset.")
        first_batch = next(self._iter_raw_batches())
        self._validate_labels_and_strings(
            first_batch if self._stream is not None else self._examples
        )
        self.sample = (
            first_batch.resize(self._fixed_batch_size or first_batch.size).to_step_data().x
        )
        self._encoder = None
        if array_data.is_string_array(keras.tree.flatten(first_batch.y)[0]):
            self._encoder = self._create_encoder(model, y)
        self.class_names = self._encoder and self._encoder.class_names

    def predict(self, model: keras.Model) -> Predictions:
        try:
            return collect_predictions(model, self._iter_batches(), self._fixed_batch_size)
        except FloatingPointError as error:
            chunks = [self._examples] if self._stream is None else self._iter_raw_batches()
            for chunk in chunks:
                if missing := list(find_missing_values(chunk, self._layouts)):
                    raise create_missing_value_error(_SPLIT_NAME, missing) from error
            raise ValueError(str(error)) from error

    def _iter_raw_batches(self) -> Iterator[Examples]:
        if self._stream is not None:
            return array_data.iter_batches(self._stream)
        return self._examples.iter_batches(self._fixed_batch_size or _BATCH_SIZE)

    def _iter_batches(self) -> Iterator[Examples]:
        for batch in self._iter_raw_batches():
            if self._stream is not None:
                self._validate_labels_and_strings(batch)
            if self._encoder:
                labels = keras.tree.flatten(batch.y)[0]
                batch = batch._replace(y=self._encoder.encode_labels(labels, _SPLIT_NAME))
            yield batch

    def _validate_labels_and_strings(self, examples: Examples) -> None:
        """Rejects the missing values that no model handles. Numeric inputs depend on the model."""
        missing = [
            m for m in find_missing_values(Examples(examples.x), self._layouts) if m.is_string
        ]
        missing += find_missing_values(examples._replace(x=None), self._layouts)
        if missing:
            raise create_missing_value_error(_SPLIT_NAME, missing)

    def _create_encoder(self, model: keras.Model, y: Any) -> LabelEncoder:
        units = get_unit_count(keras.tree.flatten(model.predict_on_batch(self.sample))[0].shape)
        class_names = list(getattr(model, "class_names", ()))
        if not class_names:
            labels = [keras.tree.flatten(batch.y)[0].ravel() for batch in self._iter_raw_batches()]
            class_names = list_class_names(np.concatenate(labels), y, units, _SPLIT_NAME)
            if len(class_names) < max(units, 2):
                raise ValueError(
                    f"String labels must include all {max(units, 2)} classes, or else set "
                    f"`model.class_names`. Received: {class_names[:20]}"
                )
        return LabelEncoder.from_loss(class_names, outputs.get_loss_names(model, [None])[0], units)
