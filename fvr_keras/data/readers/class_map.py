"""Maps the values or colors of segmentation masks to class ids."""

import re
from collections.abc import Collection
from pathlib import Path

from fvr_keras.data.files import normalize_unicode
from fvr_keras.data.masks import MaskPixel, Masks, MaskValue, ValueGetter, to_mask_value
from fvr_keras.data.readers import name_patterns
from fvr_keras.data.source import format_items, read_lines
from fvr_keras.data.tasks import IGNORED_LABEL

_CLASS_FILE_NAMES = ("classes.txt", "labelmap.txt", "label_colors.txt")
_MAX_UNNAMED_CLASS = 63
_IGNORED_CLASS_NAMES = ("void", "ignore", "ignored", "unlabeled", "unlabelled")
_SEPARATOR = r"[\s,;:=]+"
_COLOR = (
    rf"(?:#(?P<hex>[0-9a-fA-F]{{6}})"
    rf"|[(\[]?(?P<red>\d{{1,3}}){_SEPARATOR}(?P<green>\d{{1,3}})"
    rf"{_SEPARATOR}(?P<blue>\d{{1,3}})[)\]]?)"
)
_LINE_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"{_COLOR}{_SEPARATOR}(?P<name>\D.*)",
        rf"(?:\d+{_SEPARATOR})?(?P<name>.+?){_SEPARATOR}{_COLOR}:*",
        rf"(?P<number>\d+){_SEPARATOR}(?P<name>.+)",
    )
]
_VOC_CLASSES = (
    "background aeroplane bicycle bird boat bottle bus car cat chair cow diningtable dog horse "
    "motorbike person pottedplant sheep sofa train tvmonitor"
)


def build_class_map(
    root: Path, mask_sets: Collection[Masks], read_files: list[Path]
) -> tuple[tuple[str, ...], dict[MaskValue, int], ValueGetter]:
    """Returns the class names, the id of each mask value, and the pixel-to-value function."""
    names, uses_colors = _read_class_file(root, read_files)
    pixels = {
        pixel for masks in mask_sets for palette in masks.palettes for pixel in palette.values()
    }
    get_value = MaskPixel.get_visible_color if uses_colors else _select_value_getter(root, pixels)
    values = set(map(get_value, pixels))
    if values <= {0, 255} and list(names) in ([], [0, 1]):
        # Binary masks: 255 is the foreground, not the ignored label.
        return tuple(names.values()) or ("0", "1"), {0: 0, 255: 1}, get_value
    numbers = sorted(value for value in values if isinstance(value, int))
    if not uses_colors and len(numbers) < len(values):
        raise _build_color_error(root, "hold colors", values - set(numbers))
    if not names:
        if max(set(numbers) - {IGNORED_LABEL}) > _MAX_UNNAMED_CLASS:
            raise ValueError(
                f"Masks must hold class numbers, and {format_items(numbers[::-1], 5)} look like "
                "gray levels. If they are classes, list them as 'VALUE NAME' lines in "
                f"{root / 'classes.txt'}."
            )
        names = {value: str(value) for value in numbers if value != IGNORED_LABEL}
    ignored = {IGNORED_LABEL} - names.keys() | {
        value
        for value, name in names.items()
        if name.lower() in _IGNORED_CLASS_NAMES and (uses_colors or value == IGNORED_LABEL)
    }
    kept = [value for value in names if value not in ignored]
    ids: dict[MaskValue, int] = dict.fromkeys(ignored, IGNORED_LABEL)
    return tuple(map(names.__getitem__, kept)), ids | {v: i for i, v in enumerate(kept)}, get_value


def _select_value_getter(root: Path, pixels: set[MaskPixel]) -> ValueGetter:
    alphas = {pixel.alpha for pixel in pixels}
    if len(alphas) > 1 or alphas == {0}:
        visible_colors = {pixel.color for pixel in pixels if pixel.alpha}
        is_class_id = visible_colors <= set(range(1, 64)) and alphas == {0, 255}
        if len(visible_colors) <= 1 and not is_class_id:
            return MaskPixel.get_alpha
        if 0 in visible_colors and 0 in alphas:
            raise ValueError(
                f"The masks in {root} have both black and transparent pixels beside other values, "
                "so the background is ambiguous. Save them without transparency."
            )
    entries = {
        (pixel.palette_index, pixel.color) for pixel in pixels if pixel.palette_index is not None
    }
    is_consistent = len(entries) == len(dict(entries))
    is_gray = all(isinstance(color, int) for _, color in entries)
    if is_gray and (not is_consistent or any(pixel.palette_index is None for pixel in pixels)):
        # PNG optimizers give each file a different palette.
        return MaskPixel.get_visible_color
    if not is_consistent:
        raise _build_color_error(root, "have inconsistent palettes", {c for _, c in entries})
    return MaskPixel.get_index


def _build_color_error(root: Path, problem: str, colors: Collection[MaskValue]) -> ValueError:
    return ValueError(
        f"The masks {problem}, such as {format_items(sorted(colors, key=str), 5)}. List each as a "
        f"line 'RED GREEN BLUE NAME' in {root / 'classes.txt'}."
    )


def _read_class_file(root: Path, read_files: list[Path]) -> tuple[dict[MaskValue, str], bool]:
    """Returns the name of each value, and whether the values are given as colors."""
    directories = [root, root.parent] if name_patterns.parse_split_name(root.name) else [root]
    paths = [path / name for path in directories for name in _CLASS_FILE_NAMES]
    path = next(filter(Path.exists, paths), None)
    if path is None:
        is_voc = re.fullmatch(r"VOC20\d\d", root.name)
        return dict(enumerate(_VOC_CLASSES.split() if is_voc else ())), False
    read_files.append(path)
    lines = [normalize_unicode(line.strip()) for line in read_lines(path)]
    lines = [line for line in lines if line and not line.startswith("# ")]
    names: dict[MaskValue, str] = dict(enumerate(lines))
    pattern = next((regex for regex in _LINE_PATTERNS if all(map(regex.fullmatch, lines))), None)
    if pattern:
        names = {
            _parse_mask_value(m.groupdict()): m["name"] for m in map(pattern.fullmatch, lines) if m
        }
    too_large = [v for v in names if (v if isinstance(v, int) else max(v)) > 255]
    if len(names) < len(lines) or len(names) > 255 or too_large:
        raise ValueError(
            f"Masks may have at most 255 classes, each with its own value from 0 to 255. {path} "
            f"has {len(lines)} lines for {len(names) - len(too_large)} such values."
        )
    return names, bool(lines) and pattern in _LINE_PATTERNS[:2]


def _parse_mask_value(fields: dict[str, str]) -> MaskValue:
    if "number" in fields:
        return int(fields["number"])
    if fields["hex"]:
        return to_mask_value(*bytes.fromhex(fields["hex"]))
    return to_mask_value(*(int(fields[band]) for band in ("red", "green", "blue")))
