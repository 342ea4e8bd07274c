"""Splits a user's data into the training and test examples of each seed."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import keras
import numpy as np

from fvr_keras.experiments.user_model import streams
from fvr_keras.experiments.user_model.data_adapter import DataAdapter
from fvr_keras.experiments.user_model.hashing import compute_digest, compute_row_hashes
from fvr_keras.experiments.user_model.held_out import HeldOutData
from fvr_keras.experiments.user_model.splitting import (
    HELD_OUT_HINT,
    Splitter,
    exclude_test_examples,
)
from fvr_keras.internal.array_data import Examples, is_stream
from fvr_keras.internal.constants import FOLD_COUNT
from fvr_keras.internal.generators import convert_generator, take_batches
from fvr_keras.training.regularizers.early_stopping import STOPPING_DATA

type _Builder = Callable[[], keras.Model]

_STOPPING_FOLD_COUNT = 7  # Early stopping holds out one of these folds of a run's training rows.


class Folds:
    """A user's data, with either a fixed test set or folds that rotate with the seed.

    A dataset that yields the same examples in every epoch is read into memory. It can then be
    split, and all methods get the same order, which `tf.data.Dataset.shuffle` cannot guarantee.

    Args:
        x, y, test, groups: As in `fvr.compare`.
        arguments: The other arguments for `fit`.
        build: Returns the user's model, or is a list of such functions. Always pass it: the model
            determines how data frames and string labels are converted, whether missing values are
            valid, and whether the batch size is fixed.
        fold_count: The number of folds, if `test` is None.
        holdout: Whether all seeds test on the same fold, of `1 / fold_count` of the examples.
        final_test: Data like `test` that no fold tests on. Its duplicates are removed from `x`.

    Attributes:
        final_test_data: The converted `final_test`, or None.
        fit_arguments: `arguments` without the sample weights, and with converted validation data.
        class_names: The label of each class ID if the labels were strings, and otherwise None.
        fixed_batch_size: The only batch size that the model accepts, or None if it accepts any.
    """

    def __init__(
        self,
        x: Any,
        y: Any,
        test: Any,
        groups: Any,
        arguments: dict[str, Any],
        *,
        build: _Builder | Sequence[_Builder] | None = None,
        fold_count: int = FOLD_COUNT,
        holdout: bool = False,
        final_test: Any = None,
    ) -> None:
        self.fit_arguments = dict(arguments)
        self.rotates = test is None
        self._stream = None
        self._examples: Examples
        self._load_training_data(x, y, groups, build if isinstance(build, Sequence) else [build])
        self.class_names = self._adapter.class_names
        self.has_string_labels = self._adapter.has_string_labels
        self.fixed_batch_size = self.batch_size if self._adapter.has_fixed_batch_size else None
        self._convert_fit_arguments()
        self._groups = None if groups is None else self._validate_groups(np.asarray(groups))
        self.final_test_data = None if final_test is None else self._load_test_data(final_test)
        if not self.rotates:
            self._test_data = self._load_test_data(test)
        self._assign_folds(fold_count, holdout)
        self.fingerprint = compute_digest(
            hash_examples(self._examples) if self._stream is None else None,
            self._groups,
            None
            if self.rotates
            else [compute_row_hashes(c.arrays) for c in self._test_data.chunks],
        )

    @property
    def sample(self) -> Examples:
        """A small batch, to build a model on."""
        return self._examples.resize(self.fixed_batch_size or 2).to_step_data()

    @property
    def batch_size(self) -> int:
        return self._adapter.batch_size

    def with_fold_count(self, fold_count: int, holdout: bool = False) -> Self:
        """Returns another split of the same data, without reading it again."""
        folds = copy.copy(self)
        folds._assign_folds(fold_count, holdout)
        return folds

    def get_fold(self, seed: int) -> int:
        return seed % self.fold_count if self.rotates and not self.holdout else 0

    def get_fit_arguments(self, seed: int | None, stops_early: bool = False) -> dict[str, Any]:
        """Returns the arguments of one run. With `seed=None`, no fold is held out.

        With `stops_early`, they include `STOPPING_DATA`: the validation data, or else examples
        that are held out from training.
        """
        arguments = {name: streams.copy_stream(value) for name, value in self.fit_arguments.items()}
        if self._stream is None:
            arguments |= self._get_array_arguments(seed, stops_early)
        else:
            arguments["x"] = streams.copy_stream(self._stream)
        if (
            stops_early
            and arguments.setdefault(STOPPING_DATA, arguments.get("validation_data")) is None
        ):
            raise ValueError("early_stopping needs `validation_data` if `x` is a streamed dataset.")
        return arguments

    def get_test_data(self, seed: int) -> HeldOutData:
        if not self.rotates:
            return self._test_data
        rows = np.flatnonzero(self._folds == self.get_fold(seed))
        groups = self._splitter.get_jackknife_groups(rows)
        return HeldOutData([self._examples.select_rows(rows)], groups, self.fixed_batch_size)

    def count_examples(self, seed: int) -> dict[str, int]:
        """Returns the split sizes of one run. A streamed training set counts as 0."""
        counts = {"train": 0}
        if self._stream is None:
            train_rows, validation_rows = self._get_fit_rows(seed)
            counts = {"train": len(train_rows), "validation": len(validation_rows)}
        if isinstance(validation := self.fit_arguments.get("validation_data"), tuple):
            counts["validation"] = Examples(*validation).size
        if not counts.get("validation"):
            counts.pop("validation", None)
        if not self.rotates:
            return counts | {"test": self._test_data.size}
        return counts | {"test": int((self._folds == self.get_fold(seed)).sum())}

    def get_targets(self) -> Any:
        """Returns the training targets of all folds. For a streamed dataset, those of one batch."""
        return self._examples.y

    def annotate_model(self, model: keras.Model) -> keras.Model:
        """Sets the `class_names` and `column_names` that `calibrate` and `export` read."""
        self._adapter.annotate_model(model)
        return model

    @functools.cached_property
    def _splitter(self) -> Splitter:
        inputs = self._adapter.list_input_arrays(self._examples)
        return Splitter(self._examples, inputs, self._groups)

    def _get_array_arguments(self, seed: int | None, stops_early: bool) -> dict[str, Any]:
        rows, validation_rows = self._get_fit_rows(seed, stops_early)
        is_unchanged = np.array_equal(rows, np.arange(self._examples.size))
        examples = self._examples if is_unchanged else self._examples.select_rows(rows)
        x, y, weights = examples.to_fit_arguments()
        arguments = {"x": x, "y": y, "sample_weight": weights, "batch_size": self.batch_size}
        # Without `steps_per_epoch`, Keras starts its input pipeline twice in every epoch.
        step_count = math.ceil(examples.size / self.batch_size)
        arguments["steps_per_epoch"] = min(
            step_count, self.fit_arguments.get("steps_per_epoch") or step_count
        )
        if len(validation_rows):
            validation = tuple(self._examples.select_rows(validation_rows).to_fit_arguments())
            if self.fit_arguments.get("validation_split"):
                return arguments | {"validation_split": 0.0, "validation_data": validation}
            arguments[STOPPING_DATA] = validation
        return arguments

    def _load_training_data(self, x: Any, y: Any, groups: Any, builders: Sequence[Any]) -> None:
        has_full_epochs = not self.fit_arguments.get("steps_per_epoch")
        x = convert_generator(x, is_endless=not has_full_epochs)
        parts = x, y, self.fit_arguments.pop("sample_weight", None)
        if not is_stream(x):
            self._adapter = DataAdapter(builders, parts, self.fit_arguments.get("batch_size"))
            self._examples = self._adapter.train
            self._adapter.validate_values([self._examples], "training")
            return
        if any(value is not None for value in (*parts[1:], groups)):
            raise ValueError("`y`, `sample_weight` and `groups` must be None if `x` is a dataset.")
        contents = streams.read_training_stream(x, has_full_epochs)
        first_batch = contents.batches[0]
        self._adapter = DataAdapter(builders, contents.examples or first_batch, first_batch.size)
        self._examples = self._adapter.train
        if contents.examples:
            self._adapter.validate_values([self._examples], "training")
            shuffle = contents.is_shuffled or isinstance(x, keras.utils.PyDataset)
            self.fit_arguments.setdefault("shuffle", shuffle)
            self.fit_arguments["batch_size"] = first_batch.size
            return
        reason = (
            "it is augmented, infinite, padded per batch, or larger than "
            f"{streams.MAX_IN_MEMORY_GIB} GiB"
        )
        if self.rotates:
            raise ValueError(f"This dataset cannot be split into folds: {reason}. {HELD_OUT_HINT}")
        if self._adapter.has_string_labels:
            raise ValueError(f"This dataset must yield class IDs instead of strings: {reason}.")
        self._adapter.validate_values(contents.batches, "training")
        self._stream = x

    def _convert_fit_arguments(self) -> None:
        arguments = self.fit_arguments
        if arguments.get("class_weight"):
            arguments["class_weight"] = self._adapter.convert_class_weight(
                arguments["class_weight"]
            )
        validation = arguments.get("validation_data")
        if validation is not None:
            validation = take_batches(validation, arguments.get("validation_steps"))
            arguments["validation_data"] = validation
        if is_stream(validation) and self._adapter.has_string_labels:
            batches = streams.read_batches(streams.copy_stream(validation))
            validation = batches and Examples.concatenate_batches(batches)
        if isinstance(validation, tuple | list):
            examples = self._adapter.convert_split(validation, "validation")
            self._adapter.validate_values([examples], "validation")
            if self.fixed_batch_size:
                examples = examples.select_rows(self._trim_rows(np.arange(examples.size)))
            parts = keras.utils.pack_x_y_sample_weight(*examples.to_fit_arguments())
            arguments["validation_data"] = parts if examples.y is not None else (parts,)

    def _load_test_data(self, test: Any) -> HeldOutData:
        test = convert_generator(test)
        if not (is_stream(test) or isinstance(test, tuple | list)):
            raise ValueError(
                f"Held-out data must be (x, y) or a dataset. Received: {type(test).__name__}"
            )
        batches = streams.read_batches(streams.copy_stream(test)) if is_stream(test) else [test]
        chunks = [self._adapter.convert_split(batch, "test") for batch in batches or ()]
        if sum(chunk.size for chunk in chunks) < 2:
            raise ValueError(
                "Held-out data must have 2 or more examples, in "
                f"{streams.MAX_IN_MEMORY_GIB} GiB or less."
            )
        if is_stream(test) and (merged := Examples.concatenate_batches(chunks)):
            # A model with a fixed batch size may be stateful, and then depends on the order.
            chunks = [merged if self.fixed_batch_size else streams.sort_examples(merged)]
        self._adapter.validate_values(chunks, "test")
        test_data = HeldOutData(chunks, fixed_batch_size=self.fixed_batch_size)
        if self._stream is None and len(test_data.chunks) == 1:
            self._remove_test_duplicates(test_data.chunks[0])
        return test_data

    def _remove_test_duplicates(self, test: Examples) -> None:
        inputs = [self._adapter.list_input_arrays(split) for split in (self._examples, test)]
        rows = exclude_test_examples(self._examples, test, inputs)
        if len(rows) < self._examples.size:
            self._examples = self._examples.select_rows(rows)
            self._groups = None if self._groups is None else self._groups[rows]

    def _assign_folds(self, fold_count: int, holdout: bool) -> None:
        self.fold_count, self.holdout = fold_count, holdout
        if self.rotates:
            self._folds = self._splitter.assign_folds(fold_count)
        if self._stream is None:
            for seed in range(fold_count):
                self._get_fit_rows(seed)  # Raises before training if a fold leaves too few rows.

    def _get_fit_rows(
        self, seed: int | None, stops_early: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows to train on, and those for `validation_split` or early stopping."""
        rows = np.arange(self._examples.size)
        if self.rotates and seed is not None:
            rows = self._splitter.get_training_rows(self._folds == self.get_fold(seed))
        fraction = self.fit_arguments.get("validation_split")
        if not (fraction or stops_early) or self.fit_arguments.get("validation_data") is not None:
            return self._trim_rows(rows), rows[:0]
        if fraction or not self.fit_arguments.get("shuffle", True):
            parts = self._splitter.hold_out_last_rows(rows, fraction or 1 / _STOPPING_FOLD_COUNT)
        else:
            parts = self._splitter.hold_out_fold(rows, _STOPPING_FOLD_COUNT)
        return self._trim_rows(parts[0]), self._trim_rows(parts[1])

    def _trim_rows(self, rows: np.ndarray) -> np.ndarray:
        """Drops rows so that a fixed batch size divides their count."""
        if not self.fixed_batch_size:
            return rows
        count = len(rows) - len(rows) % self.fixed_batch_size
        if not count:
            raise ValueError(
                f"The model needs batches of exactly {self.fixed_batch_size} examples. "
                f"Received a split of {len(rows)}"
            )
        if not self.fit_arguments.get("shuffle", True):
            return rows[:count]
        return rows[np.arange(count) * len(rows) // count]  # The last rows may be one class.

    def _validate_groups(self, groups: np.ndarray) -> np.ndarray:
        if groups.shape != (self._examples.size,):
            raise ValueError(
                "`groups` needs one entry for each example. "
                f"Received: shape {groups.shape} for {self._examples.size} examples"
            )
        return groups.astype(str) if groups.dtype == object else groups


def hash_examples(examples: Examples) -> str:
    return compute_digest(keras.tree.flatten_with_path(tuple(examples)))
