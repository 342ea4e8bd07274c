"""Verifies that an export computes the same outputs as its model."""

import contextlib
import dataclasses
import math
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from fvr_keras.data.pixel_range import UINT8_RANGE, UNIT_RANGE
from fvr_keras.exporting.input_specs import InputSpec
from fvr_keras.internal.constants import MIN_INFERENCE_BATCH_SIZE

Arrays = Mapping[str, Any]
Function = Callable[[Arrays], Arrays]

_DYNAMIC_AXIS_SIZES = (32, 224)
_MAX_SAMPLE_BATCH_SIZE = 2 * MIN_INFERENCE_BATCH_SIZE  # Equal parts then reach the minimum.
_TIMED_CALL_COUNT = 9
_SIGNED_RANGE = (-3, 3)
_MISSING_OPS = re.compile(r"(?:Select ops: |Custom ops: |No Op registered for )(\w+(?:, \w+)*)")


class Tolerance(NamedTuple):
    """The error allowed, relative to an output's largest magnitude, for a fraction of values."""

    relative_error: float
    min_close_fraction: float


# A reloaded Keras model runs the same kernels. TF32 changes logits by about 5e-4.
SAME_KERNELS = Tolerance(0.002, 1)
# In another runtime, rounding can change max-pooling indices, and so a few pixels.
OTHER_KERNELS = Tolerance(0.02, 0.9)
QUANTIZED = Tolerance(0.25, 0.9)


class Measurements(NamedTuple):
    """The fields of `ExportReport` that need `sample_inputs`."""

    sample_count: int = 0
    latency_seconds: float | None = None
    agreement: float | None = None


@dataclasses.dataclass(frozen=True)
class Verifier:
    """Compares a model with its export.

    Attributes:
        tolerance: The difference that is allowed.
        pixel_range: The lowest and highest value of generated images. None if it is unknown.
        samples: Real examples by input name. They replace the generated inputs.
    """

    tolerance: Tolerance
    pixel_range: tuple[float, float] | None = None
    samples: Arrays | None = None

    def compare_functions(
        self, original: Function, exported: Function, specs: Sequence[InputSpec]
    ) -> Measurements:
        """Raises ValueError if the outputs of the two functions differ."""
        if self.samples is not None:
            return self._compare_on_samples(original, exported, self.samples)
        for dynamic_size in _DYNAMIC_AXIS_SIZES:
            try:
                batches = self._generate_batches(specs, dynamic_size)
                expected = [original(batch) for batch in batches]
            except Exception:  # The model may reject this input size, with any exception type.
                continue
            for batch, outputs in zip(batches, expected, strict=True):
                self._check_fractions(
                    self._measure_outputs(outputs, exported(batch)), original, batch
                )
            return Measurements()
        warnings.warn(
            "The export was not verified, because the model rejects random inputs. "
            "Pass `sample_inputs`.",
            stacklevel=4,
        )
        return Measurements()

    def _generate_batches(self, specs: Sequence[InputSpec], dynamic_size: int) -> list[Arrays]:
        ranges: list[list[tuple[float, float]]] = [
            [(self.pixel_range or UINT8_RANGE) if _is_image(spec) else UNIT_RANGE for spec in specs]
        ]
        # The same kernels agree on any values, and the model may expect normalized inputs.
        if self.tolerance == SAME_KERNELS and self.pixel_range is None:
            ranges.append([_SIGNED_RANGE] * len(specs))
        return [
            {
                spec.name: _generate_input(spec, dynamic_size, *value_range)
                for spec, value_range in zip(specs, value_ranges, strict=True)
            }
            for value_ranges in ranges
        ]

    def _compare_on_samples(
        self, original: Function, exported: Function, samples: Arrays
    ) -> Measurements:
        sample_count = len(next(iter(samples.values())))
        agreements, close_fractions, weights = [], [], []
        batch_count = math.ceil(sample_count / _MAX_SAMPLE_BATCH_SIZE)
        for indices in np.array_split(np.arange(sample_count), batch_count):
            batch = {name: values[indices] for name, values in samples.items()}
            expected, actual = original(batch), exported(batch)
            weights.append(len(indices))
            close_fractions.append(self._measure_outputs(expected, actual))
            if "probabilities" in expected:
                agreements.append(_compute_agreement(expected, actual))
        mean_fractions = {
            name: statistics.fmean([fractions[name] for fractions in close_fractions], weights)
            for name in close_fractions[0]
        }
        self._check_fractions(mean_fractions, original, batch)
        agreement = statistics.fmean(agreements, weights) if agreements else None
        return Measurements(sample_count, _measure_latency(exported, samples), agreement)

    def _measure_outputs(self, expected: Arrays, actual: Arrays) -> dict[str, float]:
        """Returns the fraction of each output's values that is within the tolerance."""
        fractions = {}
        for name in expected:
            reference, values = _to_numpy(expected[name]), _to_numpy(actual[name])
            # With other kernels, a near tie may change a class, and quantization its probability.
            is_discrete = reference.dtype.kind in "OSUbiu"
            if is_discrete and self.tolerance != SAME_KERNELS:
                continue
            if self.tolerance == QUANTIZED and name == "probabilities" and "logits" in expected:
                continue
            fractions[name] = _compute_close_fraction(reference, values, self.tolerance)
        return fractions

    def _check_fractions(
        self, fractions: Mapping[str, float], original: Function, batch: Arrays
    ) -> None:
        """Raises if an output differs, unless it also differs between two calls of `original`."""
        for name, fraction in fractions.items():
            is_different = fraction < self.tolerance.min_close_fraction
            if is_different and _is_deterministic(original, batch, name):
                raise ValueError(f"its output {name!r} differs from the model's")


def parse_sample_inputs(sample_inputs: Any, specs: Sequence[InputSpec]) -> Arrays:
    """Returns the arrays of `sample_inputs` by input name, in the dtype of each input."""
    if len(specs) == 1 and not isinstance(sample_inputs, dict):
        arrays = [np.asarray(sample_inputs)]
    else:
        arrays = [np.asarray(values) for values in keras.tree.flatten(sample_inputs)]
    shapes = [array.shape for array in arrays]
    expected_shapes = [(None, *spec.shape[1:]) for spec in specs]
    is_valid = len(shapes) == len(specs) and all(
        map(_matches_shape, shapes, expected_shapes, strict=True)
    )
    if not is_valid or len({shape[0] for shape in shapes}) > 1 or shapes[0][0] == 0:
        raise ValueError(
            f"`sample_inputs` must be one or more examples with the shapes {expected_shapes}. "
            f"Received: {shapes}"
        )
    return {
        spec.name: array.astype(object if spec.dtype == "string" else spec.dtype)
        for spec, array in zip(specs, arrays, strict=True)
    }


@contextlib.contextmanager
def wrap_export_errors(format_name: str, advice: str = "choose another format") -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Converters and runtimes raise many types, with long messages.
        missing = _MISSING_OPS.search(str(error))
        first_line = str(error).strip().partition("\n")[0][:200]
        cause = f"it has no operator for {missing[1]}" if missing else first_line
        raise ValueError(
            f"This model cannot be exported to {format_name} ({cause}), so {advice}."
        ) from error


def _matches_shape(shape: tuple[int, ...], expected: tuple[int | None, ...]) -> bool:
    if len(shape) != len(expected):
        return False
    return all(other in (None, size) for size, other in zip(shape, expected, strict=True))


def _is_image(spec: InputSpec) -> bool:
    return len(spec.shape) == 4 and not {spec.shape[1], spec.shape[3]}.isdisjoint({1, 3})


def _generate_input(spec: InputSpec, dynamic_size: int, low: float, high: float) -> np.ndarray:
    shape = (spec.shape[0] or 2, *(size or dynamic_size for size in spec.shape[1:]))
    if spec.dtype == "string":
        return np.full(shape, "a", object)
    generator = np.random.default_rng(0)
    if "float" in spec.dtype:
        return generator.uniform(low, high, shape).astype(spec.dtype)
    # Other integers may be indices, of which 0 and 1 are always valid.
    return generator.integers(256 if _is_image(spec) else 2, size=shape).astype(spec.dtype)


def _to_numpy(values: Any) -> np.ndarray:
    return np.asarray(keras.ops.convert_to_numpy(values))


def _is_deterministic(function: Function, batch: Arrays, output_name: str) -> bool:
    first, second = (_to_numpy(function(batch)[output_name]) for _ in range(2))
    return _compute_close_fraction(first, second, SAME_KERNELS) == 1


def _measure_latency(function: Function, samples: Arrays) -> float:
    """Returns the median time for one example. The median ignores the first call's setup."""
    seconds = []
    for index in range(_TIMED_CALL_COUNT):
        batch = {name: values[[index % len(values)]] for name, values in samples.items()}
        start = time.perf_counter()
        function(batch)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def _compute_close_fraction(
    expected: np.ndarray, actual: np.ndarray, tolerance: Tolerance
) -> float:
    if expected.shape != actual.shape:
        return 0
    if expected.dtype.kind in "OSUbiu":
        return float(np.mean(expected == actual))
    expected, actual = expected.astype(float), actual.astype(float)
    max_error = tolerance.relative_error * np.abs(expected[np.isfinite(expected)]).max(initial=1e-4)
    return float(np.isclose(actual, expected, rtol=0, atol=max_error, equal_nan=True).mean())


def _compute_agreement(expected: Arrays, actual: Arrays) -> float:
    """Returns the fraction of equal decisions: one per example, pixel or independent label."""
    if "class_indices" in expected:
        return float(np.mean(_to_numpy(expected["class_indices"]) == actual["class_indices"]))
    reference, values = _to_numpy(expected["probabilities"]), _to_numpy(actual["probabilities"])
    for axis in (-1, 1):
        if reference.shape[axis] > 1 and np.allclose(reference.sum(axis), 1, atol=0.01):
            return float(np.mean(reference.argmax(axis) == values.argmax(axis)))
    return float(np.mean((reference > 0.5) == (values > 0.5)))
