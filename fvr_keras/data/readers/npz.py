"""Reads NumPy archives of inputs and labels."""

import dataclasses
import zipfile
import zlib
from pathlib import Path

import numpy as np

from fvr_keras.data import pixel_range
from fvr_keras.data.dataset import Split
from fvr_keras.data.readers.context import DISABLED, ReaderContext
from fvr_keras.data.readers.labels import assign_class_ids, validate_labels
from fvr_keras.data.readers.name_patterns import SPLIT_ALIASES, search_split_name, strip_split_words
from fvr_keras.data.readers.split_columns import read_split_columns
from fvr_keras.data.source import Source, format_items

_KEY_PAIRS = (("x", "y"), ("images", "labels"))
_MAX_SERIES_WIDTH = 32
# An array such as is_test or train_idx defines a split, and is not a column of that split.
_SPLIT_MARKER_WORDS = ("", "is", "mask", "idx", "index", "indices")


def read_npz(path: Path, context: ReaderContext) -> Source:
    """Reads `x_train`, `y_train`, `x_test`, ... or `x` and `y`, and `class_names` if present."""
    arrays = _read_arrays(path)
    keys = _find_split_keys(path, arrays)
    inputs = _convert_inputs({x: arrays[x] for x, _ in keys.values()})
    labels = {name: _convert_labels(y, arrays[y]) for name, (_, y) in keys.items()}
    for split_name, (x, y) in keys.items():
        if len(inputs[x]) != len(labels[split_name]):
            raise ValueError(
                f"Each example needs one label. {x} has {len(inputs[x])} rows and {y} has "
                f"{len(labels[split_name])}."
            )
    if len({values.dtype.kind for values in labels.values()}) > 1:
        raise ValueError(f"Labels must be all numbers or all text. {path} has both.")
    names, ids = assign_class_ids(labels)
    if "class_names" not in arrays:
        Source(path.stem, names, {})  # Validates the class count and names first.
        validate_labels(names, sum(map(len, ids.values())))
    else:
        distinct_labels = names
        names = tuple(_decode_text("class_names", arrays["class_names"]).ravel().tolist())
        is_text = next(iter(labels.values())).dtype.kind == "U"
        class_ids = {name if is_text else str(i): i for i, name in enumerate(names)}
        if unknown := [label for label in distinct_labels if label not in class_ids]:
            raise ValueError(
                f"Labels must be among the {len(names)} class_names, or be indices into them. "
                f"{path} has {format_items(unknown)}."
            )
        table = np.array([class_ids[label] for label in distinct_labels])
        ids = {name: table[values] for name, values in ids.items()}
    used = {"class_names", *(key for pair in keys.values() for key in pair)}
    others = {key: values for key, values in arrays.items() if key not in used}
    columns = {name: _extract_columns(others, name, len(ids[name])) for name in keys}
    unread = [key for key in others if search_split_name(key) and others[key].size > 8]
    if unread and not context.split_column:
        raise ValueError(
            f"{format_items(unread)} in {path} looks like a split. Name splits x_train, y_train, "
            "x_val and so on, or give an array called split of train, val or test. Otherwise "
            "pass --split-column none."
        )
    context.unread_columns += [f"array {key}" for key in others]
    if list(keys) != ["train"]:
        context = dataclasses.replace(context, split_column=DISABLED)
    splits = {}
    for name, (x, _) in keys.items():
        split_names, groups = read_split_columns(columns[name], path, context)
        splits[name] = Split.whole(inputs[x], ids[name], groups=groups)
    if split_names:
        splits = {
            name: splits["train"].subset(np.equal(split_names, name))
            for name in sorted(set(split_names))
        }
    return Source(path.stem, names, splits)


def _extract_columns(
    arrays: dict[str, np.ndarray], split_name: str, count: int
) -> dict[str, list[str]]:
    """Pops and returns the arrays that hold one value per example of the split."""
    columns = {}
    for key, values in list(arrays.items()):
        key_split = search_split_name(key)
        name = strip_split_words(key)
        is_flag = values.dtype.kind in "biu" and values.max(initial=0) <= 1
        if values.size == count and values.dtype.kind != "V":
            if key_split == split_name and name not in _SPLIT_MARKER_WORDS:
                columns[name] = _convert_to_cells(key, arrays.pop(key))
            elif split_name == "train" and (key_split is None or is_flag):
                columns[key] = _convert_to_cells(key, arrays.pop(key))
    return columns


def _convert_to_cells(key: str, values: np.ndarray) -> list[str]:
    return [cell.removesuffix(".0") for cell in _decode_text(key, values.ravel()).tolist()]


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return {key.lower(): np.asarray(archive[key]) for key in archive}
    except MemoryError as error:
        raise ValueError(
            f"An .npz must fit in memory; larger data goes in directories. {path} does not "
            f"({error})."
        ) from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"{path} must be written by numpy.savez and hold arrays of numbers or text; arrays of "
            f"objects are pickles and are never loaded ({error})."
        ) from error


def _find_split_keys(path: Path, arrays: dict[str, np.ndarray]) -> dict[str, tuple[str, str]]:
    patterns = {"{}": "train"}
    for name, split_name in SPLIT_ALIASES.items():
        for separator in ("_", ""):
            patterns |= {f"{{}}{separator}{name}": split_name, f"{name}{separator}{{}}": split_name}
    keys: dict[str, tuple[str, str]] = {}
    for pattern, split_name in patterns.items():
        for x, y in ((pattern.format(x), pattern.format(y)) for x, y in _KEY_PAIRS):
            if x not in arrays:
                continue
            if y not in arrays:
                raise ValueError(
                    f"{path} has {x} but no {y}. It holds {format_items(list(arrays))}."
                )
            if split_name in keys:
                raise ValueError(
                    f"{path} must hold one {split_name} set. Received: {keys[split_name][0]} and "
                    f"{x}."
                )
            keys[split_name] = x, y
    if not keys:
        raise ValueError(
            f"{path} must hold x_train and y_train (x_test and y_test are optional), or x and y. "
            f"It holds {format_items(list(arrays))}."
        )
    return keys


def _convert_inputs(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Converts to float32 vectors or channels-last images."""
    for key, x in arrays.items():
        if x.dtype.kind not in "buif" or x.ndim not in (2, 3, 4) or x.size == 0:
            raise ValueError(
                f"{key} must hold numbers, as vectors (n, features) or images (n, height, width) "
                f"with or without channels. Received: {x.dtype} of shape {x.shape}."
            )
        if not np.abs([float(x.min()), float(x.max())]).max() <= np.finfo(np.float32).max:
            raise ValueError(
                f"{key} must hold numbers that are finite as float32, and no NaN. It ranges from "
                f"{x.min():g} to {x.max():g}."
            )
    if all(x.ndim == 2 for x in arrays.values()):
        arrays = {key: x.astype(np.float32, copy=False) for key, x in arrays.items()}
    else:
        arrays = {key: _convert_images(key, x) for key, x in arrays.items()}
        _require_one_scale(arrays)
    if len({x.shape[1:] for x in arrays.values()}) > 1:
        shapes = ", ".join(f"{key} {x.shape[1:]}" for key, x in arrays.items())
        raise ValueError(f"All examples must have one shape. Received: {shapes}.")
    return arrays


def _require_one_scale(arrays: dict[str, np.ndarray]) -> None:
    ranges = map(pixel_range.measure_pixel_range, arrays.values())
    if len({value_range for value_range in ranges if value_range.is_standard}) > 1:
        peaks = ", ".join(f"{key} reaches {x.max():g}" for key, x in arrays.items())
        raise ValueError(f"All pixels must be on one scale, but {peaks}.")


def _convert_images(key: str, x: np.ndarray) -> np.ndarray:
    if x.ndim == 3 and _is_series_candidate(x):
        raise ValueError(
            f"{key} of shape {x.shape} looks like time series, not images. Save it as vectors, "
            f"{(len(x), x[0].size)}, or if it does hold images as {(*x.shape, 1)}. `fvr.compare` "
            "takes series with a custom model."
        )
    if x.ndim < 4:
        x = x[..., None]
    elif x.shape[-1] not in (1, 3) and x.shape[1] in (1, 3):
        x = np.moveaxis(x, 1, -1)
    if x.ndim != 4 or x.shape[-1] not in (1, 3):
        raise ValueError(f"Images must have 1 or 3 channels. {key} has shape {x.shape}.")
    return np.ascontiguousarray(x, np.uint8 if x.dtype == bool else None)


def _is_series_candidate(x: np.ndarray) -> bool:
    short, long = sorted(x.shape[1:])
    if short >= _MAX_SERIES_WIDTH or long < 1.5 * short:
        return False
    return (short <= 16 and long >= 4 * short) or short < 8 or x.dtype != np.uint8


def _convert_labels(key: str, y: np.ndarray) -> np.ndarray:
    """Converts to a vector of integers or strings."""
    if y.ndim == 2 and y.shape[1] == 1:
        y = y.ravel()
    if y.ndim == 2 and _is_one_hot(y):
        return y.argmax(1)
    if y.ndim != 1:
        raise ValueError(
            f"{key} must hold one class for each example: a vector, a column or one-hot rows. "
            f"Received shape {y.shape}. Masks go in a directory of images and masks, and several "
            "labels for one example need `fvr.compare`."
        )
    if y.dtype.kind in "SU":
        return _decode_text(key, y)
    invalid = y
    if y.dtype.kind in "buif":
        floats = y.astype(float)
        invalid = y[~(np.abs(floats) < 2**63) | (y != np.floor(floats))]
    if invalid.size:
        raise ValueError(
            f"Labels must be whole numbers or text. {key} has {invalid[0]}. Regression needs "
            "`fvr.compare`."
        )
    return y.astype(np.int64)


def _decode_text(key: str, values: np.ndarray) -> np.ndarray:
    try:
        return np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values.astype(str)
    except UnicodeDecodeError as error:
        raise ValueError(f"Text in {key} must be UTF-8 ({error}).") from error


def _is_one_hot(y: np.ndarray) -> bool:
    return y.dtype.kind in "buif" and bool(np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all())
