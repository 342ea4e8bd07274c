"""Reads paired directories of images and segmentation masks."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from fvr_keras.data.cache import EncodedFiles
from fvr_keras.data.dataset import Split
from fvr_keras.data.files import iter_image_paths, list_directory, normalize_unicode
from fvr_keras.data.images import Images
from fvr_keras.data.masks import Masks
from fvr_keras.data.readers import name_patterns
from fvr_keras.data.readers.class_map import build_class_map
from fvr_keras.data.readers.context import DISABLED, ReaderContext
from fvr_keras.data.readers.labels import Example, get_group_ids
from fvr_keras.data.readers.mask_detection import has_few_values
from fvr_keras.data.readers.split_files import partition_examples
from fvr_keras.data.source import Source, format_items, raise_if_invalid

_IMAGE_DIRECTORY_NAMES = ("images", "image", "imgs", "img", "jpegimages")
_MASK_DIRECTORY_NAMES = ("segmentationclass", "masks", "mask", "labels", "annotations")

DirectoryPair = tuple[Path, Path]


def find_image_mask_directories(root: Path, context: ReaderContext) -> dict[str, DirectoryPair]:
    """Returns the image and mask directories of each split, if `root` has any."""
    if context.masks_directory == DISABLED:
        return {}
    option = context.get_path("masks_directory")
    by_split: dict[str | None, list[Path]] = {}
    for directory in filter(_contains_images, list_directory(root)[1]):
        by_split.setdefault(name_patterns.search_split_name(directory.name), []).append(directory)
    pairs = {}
    for split_name, members in by_split.items():
        candidates = list_directory(members[0])[1] if split_name and len(members) == 1 else members
        candidates = list(filter(_contains_images, candidates))
        masks = _find_mask_directories(candidates, option)
        if option and option.is_dir() and len(by_split) == 1:
            masks = [option]
        others = [path for path in candidates if path not in masks[:1]]
        images = _select_by_name(others, _IMAGE_DIRECTORY_NAMES)
        if masks and len(others) == 1:
            images = others
        if images and context.is_strict and not option:
            _raise_if_unread_masks(images[0], masks[:1], others)
        if images and masks:
            pairs[split_name or "train"] = images[0], masks[0]
    if option and not pairs:
        raise ValueError(
            "--masks-directory must be a directory of masks, with a directory called images or one "
            f"other directory in {root}. Received: {context.masks_directory}."
        )
    if not pairs:
        return {}
    if unmasked := [members[0] for name, members in by_split.items() if name and name not in pairs]:
        raise ValueError(
            f"Every split needs images and masks. {format_items(unmasked)} lacks them. If its "
            f"images have no labels, move it out of {root}."
        )
    return pairs


def read_segmentation_source(
    root: Path, directories: Mapping[str, DirectoryPair], context: ReaderContext
) -> Source:
    examples = {}
    masks_by_image: dict[Path, Path] = {}
    problems: list[str] = []
    for split_name, (image_directory, mask_directory) in directories.items():
        images = _map_paths_by_name(image_directory, problems)
        masks = _map_paths_by_name(mask_directory, problems)
        if mask_directory.name != "SegmentationClass":  # In Pascal VOC, most images have no mask.
            problems += [f"{images[name]}: no mask" for name in images if name not in masks]
        problems += [f"{masks[name]}: no image" for name in masks if name not in images]
        paired = {path: masks[name] for name, path in images.items() if name in masks}
        examples[split_name] = [Example(path, label="") for path in paired]
        masks_by_image |= paired
    raise_if_invalid(
        problems, "Each image needs one mask of the same name, in the --masks-directory."
    )
    partition, mask_sets = partition_examples(examples, context, root), {}
    for split_name, members in partition.items():
        image_files = EncodedFiles.from_paths([example.path for example in members])
        mask_files = EncodedFiles.from_paths([masks_by_image[example.path] for example in members])
        mask_sets[split_name] = Masks(mask_files, Images(image_files, stretch=True), {})
    class_names, ids, get_value = build_class_map(root, mask_sets.values(), context.read_files)
    splits = {
        name: Split.whole(
            masks.images, masks.with_ids(ids, get_value), groups=get_group_ids(partition[name])
        )
        for name, masks in mask_sets.items()
    }
    return Source(root.name, class_names, splits)


def _contains_images(directory: Path) -> bool:
    return any(iter_image_paths(directory))


def _find_mask_directories(siblings: list[Path], option: Path | None) -> list[Path]:
    """Returns the directories that may hold masks, best first. `option` is `masks_directory`."""
    if option:  # train_masks also selects test_masks, and masks selects train/masks.
        return _select_by_name(siblings, [name_patterns.strip_split_words(option.name)])
    named = [path for path in siblings if name_patterns.contains_mask_word(path.name)]
    if _select_by_name(siblings, _IMAGE_DIRECTORY_NAMES):
        return _select_by_name(siblings, _MASK_DIRECTORY_NAMES) or named
    others = [path for path in siblings if path not in named]
    return named if len(named) == 1 == len(others) and _are_masks(named[0], others[0]) else []


def _raise_if_unread_masks(images: Path, masks: list[Path], others: list[Path]) -> None:
    """Raises if one of `others` has lossless files and a mask word or the images' names."""
    if [path.name for path in masks] == ["SegmentationClass"]:  # Pascal VOC has instance masks too.
        return
    for path in others:
        is_lossless = next(iter_image_paths(path)).suffix.lower() not in (".jpg", ".jpeg")
        if path == images or not is_lossless:
            continue
        if name_patterns.contains_mask_word(path.name) or _share_names(path, images):
            raise ValueError(
                f"{format_items([*masks, path])} may hold the masks of {images}. Select the masks "
                f"with --masks-directory, such as --masks-directory {[*masks, path][0].name}."
            )


def _select_by_name(directories: list[Path], names: Sequence[str]) -> list[Path]:
    base_names = {
        path: name_patterns.strip_split_words(path.name).replace("_", "") for path in directories
    }
    return [
        path for name in names for path in directories if base_names[path] == name.replace("_", "")
    ]


def _are_masks(directory: Path, image_directory: Path) -> bool:
    """Decides for a name with a mask word. In the singular it can be a class, as in with_mask."""
    if not _share_names(directory, image_directory):
        return False
    if {"mask", "label"}.isdisjoint(name_patterns.split_words(directory.name)):
        return True
    masks, images = (list(iter_image_paths(path)) for path in (directory, image_directory))
    return has_few_values(masks) and not has_few_values(images)


def _share_names(first: Path, second: Path) -> bool:
    first_names, second_names = (
        {name_patterns.strip_mask_words(path.stem) for path in iter_image_paths(directory)}
        for directory in (first, second)
    )
    return not first_names.isdisjoint(second_names)


def _map_paths_by_name(directory: Path, problems: list[str]) -> dict[str, Path]:
    """Keys files by relative path, without the suffix and words such as "_mask"."""
    paths: dict[str, Path] = {}
    for path in iter_image_paths(directory):
        stem = name_patterns.strip_mask_words(normalize_unicode(path.stem))
        name = f"{normalize_unicode(str(path.parent.relative_to(directory)))}/{stem}"
        if paths.setdefault(name, path) != path:
            problems.append(f"{path}: has the same name as {paths[name]}")
    return paths
