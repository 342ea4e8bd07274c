"""Class and category IoU, and predictions for the Cityscapes evaluation server."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fvr_keras.data import cityscapes
from fvr_keras.data.files import find_images
from fvr_keras.data.source import raise_if_invalid
from fvr_keras.data.tasks import compute_class_iou
from fvr_keras.experiments.comparison import Comparison
from fvr_keras.experiments.mask_files import write_mask
from fvr_keras.experiments.papers.experiment import Table
from fvr_keras.training import evaluation
from fvr_keras.training.image_prediction import iter_image_logits
from fvr_keras.training.predictor import Predictor
from fvr_keras.training.run import Run

# The training ids are sorted by category, so each category is a contiguous range.
_CATEGORY_SIZES = {
    "flat": 2,
    "construction": 3,
    "object": 3,
    "nature": 2,
    "sky": 1,
    "human": 2,
    "vehicle": 6,
}


def compute_category_iou(confusion: np.ndarray) -> np.ndarray:
    """Returns the IoU of Cityscapes' seven categories from the confusion of its 19 classes."""
    membership = np.repeat(np.eye(len(_CATEGORY_SIZES)), list(_CATEGORY_SIZES.values()), axis=0)
    return compute_class_iou(membership.T @ confusion @ membership)


def build_iou_table(comparison: Comparison) -> Table:
    """Lists each class's IoU and, for Cityscapes, each category's, as means over the seeds."""
    first_run = next(iter(comparison.get_first_seed_runs().values()))
    test, columns = first_run.dataset().test, {}
    for method in comparison.results["methods"]:
        by_seed = []
        for run in comparison.runs(method):
            confusion = evaluation.evaluate_split(Predictor(run.model()), test).counts
            by_seed.append(_compute_iou_rows(confusion, run.class_names))
        names = [name for name, _ in by_seed[0]]
        columns[method] = np.mean([[iou for _, iou in seed] for seed in by_seed], axis=0)
    rows = [
        [name, *("absent" if np.isnan(iou) else f"{iou:.2%}" for iou in ious)]
        for name, *ious in zip(names, *columns.values(), strict=True)
    ]
    return Table("Intersection over union", ["", *columns], rows)


def write_submissions(run: Run) -> None:
    """Writes label ids at full size to `submission/val` and `submission/test` in the run directory.

    Does nothing unless the run trained on Cityscapes in its official layout.
    """
    for split_name in ("val", "test"):
        images = Path(run.settings.data, "leftImg8bit", split_name)
        if run.class_names != cityscapes.CLASS_NAMES or not images.is_dir():
            continue
        paths = find_images([images])
        problems: list[str] = []
        for path, logits in iter_image_logits(run, paths, problems):
            target = run.path / "submission" / split_name / f"{path.stem}.png"
            write_mask(logits.argmax(axis=-1), cityscapes.LABEL_IDS, path, target)
        raise_if_invalid(problems, "Every image of a submission must be readable.")


def _compute_iou_rows(confusion: np.ndarray, class_names: Sequence[str]) -> list[tuple[str, float]]:
    classes = compute_class_iou(confusion)
    rows = [*zip(class_names, classes, strict=True), ("mean of classes", np.nanmean(classes))]
    if tuple(class_names) == cityscapes.CLASS_NAMES:
        categories = compute_category_iou(confusion)
        rows += zip((f"category {name}" for name in _CATEGORY_SIZES), categories, strict=True)
        rows.append(("mean of categories", np.nanmean(categories)))
    return rows
