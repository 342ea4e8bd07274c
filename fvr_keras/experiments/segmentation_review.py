"""Scores a segmentation run by class, and ranks its test images."""

import dataclasses
from typing import Any

import numpy as np

from fvr_keras.data.dataset import Split
from fvr_keras.data.tasks import compute_class_iou
from fvr_keras.experiments.confusion import compute_class_scores
from fvr_keras.training.evaluation import compute_iou_by_class_name
from fvr_keras.training.predictor import Predictor
from fvr_keras.training.run import Run
from fvr_keras.training.segmentation_ops import compute_pixel_counts


@dataclasses.dataclass(frozen=True)
class ImageScore:
    """The scores of the test image at `index`.

    `miou` is the mean over the classes in the image's mask. Otherwise a single pixel predicted as
    another class would add an IoU of 0 to the mean.
    """

    path: str
    miou: float
    accuracy: float
    index: int


@dataclasses.dataclass(frozen=True)
class SegmentationReview:
    """`confusion` counts pixels. `images` have labeled pixels, and are sorted by ascending mIoU."""

    run: Run
    test: Split
    confusion: np.ndarray
    images: list[ImageScore]

    @property
    def classes(self) -> list[dict[str, Any]]:
        class_iou = compute_iou_by_class_name(self.confusion, self.run.class_names)
        rows = compute_class_scores(self.confusion, self.run.class_names, count_key="pixels")
        return [row | {"iou": class_iou[row["label"]]} for row in rows]

    @property
    def normalized_confusion(self) -> np.ndarray:
        """The confusion matrix as fractions of each true class's pixels."""
        return self.confusion / self.confusion.sum(axis=1, keepdims=True).clip(min=1)

    def to_json(self) -> dict[str, Any]:
        return {
            "classes": self.classes,
            "confusion": self.confusion.tolist(),
            "images": [
                {"path": image.path, "miou": image.miou, "accuracy": image.accuracy}
                for image in self.images
            ],
        }


def review_segmentation(run: Run) -> SegmentationReview:
    test, class_count = run.dataset().test, len(run.class_names)
    batches = Predictor(run.inference_model)(test, compute_pixel_counts)
    image_confusions = (confusion for confusions, *_ in batches for confusion in confusions)
    total_confusion, images = np.zeros((class_count, class_count), np.int64), []
    for index, confusion in enumerate(image_confusions):
        total_confusion += confusion
        is_labeled_class = confusion.any(axis=1)
        if is_labeled_class.any():
            miou = float(compute_class_iou(confusion)[is_labeled_class].mean())
            accuracy = float(confusion.trace() / confusion.sum())
            images.append(ImageScore(test.get_example_name(index), miou, accuracy, index))
    if not images:
        raise ValueError(
            f"A review needs labeled test pixels. Received: {len(test):,} masks, all ignored"
        )
    images.sort(key=lambda image: image.miou)
    return SegmentationReview(run, test, total_confusion, images)
