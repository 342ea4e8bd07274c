"""The 19 evaluated classes and the official directory layout of Cityscapes."""

from pathlib import Path

from fvr_keras.data.cache import EncodedFiles
from fvr_keras.data.dataset import Split
from fvr_keras.data.files import find_images
from fvr_keras.data.images import Images
from fvr_keras.data.masks import Masks
from fvr_keras.data.source import Source
from fvr_keras.data.tasks import IGNORED_LABEL

_CLASSES = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
CLASS_NAMES = tuple(_CLASSES.values())
LABEL_IDS = tuple(_CLASSES)
"""The label id of each training id. The evaluation server expects label ids."""

_TRAINING_IDS = dict.fromkeys([*range(34), IGNORED_LABEL], IGNORED_LABEL) | {
    label_id: training_id for training_id, label_id in enumerate(LABEL_IDS)
}
_INPUT_SHAPE = (512, 1024, 3)


def read_cityscapes(root: Path) -> Source:
    """Reads the fine annotations. The test images have none, so val is the test split."""
    splits = {}
    for split_name, directory in (("train", "train"), ("test", "val")):
        images = find_images([root / "leftImg8bit" / directory])
        masks = [
            root / "gtFine" / directory / path.parent.name / _get_mask_name(path.name)
            for path in images
        ]
        if not (root / "gtFine" / directory).is_dir():
            raise FileNotFoundError(f"there is no gtFine/{directory}")
        splits[split_name] = build_cityscapes_split(
            EncodedFiles.from_paths(images), EncodedFiles.from_paths(masks)
        )
    return Source("cityscapes", CLASS_NAMES, splits)


def build_cityscapes_split(image_files: EncodedFiles, label_id_files: EncodedFiles) -> Split:
    """Pairs images with their masks, and maps label ids to training ids."""
    images = Images(image_files, _INPUT_SHAPE, stretch=True)
    return Split.whole(images, Masks(label_id_files, images, _TRAINING_IDS))


def _get_mask_name(image_name: str) -> str:
    return image_name.replace("_leftImg8bit", "_gtFine_labelIds")
