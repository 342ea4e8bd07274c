"""Prints a review as tables."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fvr_keras.cli.output import print_table
from fvr_keras.experiments.confusion import find_largest_errors
from fvr_keras.experiments.review import LabelIssue, Review
from fvr_keras.experiments.segmentation_review import SegmentationReview

_MAX_PRINTED_ROWS = 5
_MAX_MATRIX_CLASSES = 6


def print_label_review(review: Review) -> None:
    rows = [
        [row["label"], f"{row['examples']:,}", *_format_percents(row["recall"], row["precision"])]
        for row in review.classes
    ]
    header = ["class", "test examples", "recall", "precision"]
    _print_class_scores(header, rows, review.confusion, "examples", str)
    print(f"\n{len(review.mistakes):,} test examples are misclassified.")
    _print_issues(review.mistakes, "predicted")
    mislabeled = review.likely_mislabeled
    print(f"\n{len(mislabeled):,} of {len(review.suspects):,} training labels are probably wrong.")
    _print_issues(mislabeled, "suggested")


def print_segmentation_review(review: SegmentationReview) -> None:
    rows = []
    for row in review.classes:
        scores = _format_percents(row["iou"], row["recall"], row["precision"])
        rows.append([row["label"], f"{row['pixels']:,}", *scores])
    header = ["class", "test pixels", "IoU", "recall", "precision"]
    confusion = review.normalized_confusion
    _print_class_scores(header, rows, confusion, "of its pixels", "{:.1%}".format)
    print("\nThe test images with the lowest mIoU:")
    image_rows = [
        [_remove_working_directory(image.path), *_format_percents(image.miou, image.accuracy)]
        for image in review.images[:_MAX_PRINTED_ROWS]
    ]
    print_table(["image", "mIoU", "accuracy"], image_rows)


def _print_class_scores(
    header: list[str],
    rows: list[list[str]],
    confusion: np.ndarray,
    value_name: str,
    format_value: Callable[[Any], str],
) -> None:
    """Prints `rows` beside the confusion matrix or, for many classes, above its largest errors."""
    class_names = [row[0] for row in rows]
    if len(rows) <= _MAX_MATRIX_CLASSES:
        cells = ([*map(format_value, values)] for values in confusion.tolist())
        extended_rows = (row + values for row, values in zip(rows, cells, strict=True))
        print_table([*header, *(f"as {name}" for name in class_names)], extended_rows)
        return
    print_table(header, rows)
    print("\nLargest confusions:")
    errors = find_largest_errors(confusion, class_names, _MAX_PRINTED_ROWS)
    error_rows = ([true, predicted, format_value(value)] for true, predicted, value in errors)
    print_table(["class", "predicted", value_name], error_rows)


def _print_issues(issues: Sequence[LabelIssue], column_name: str) -> None:
    rows = [
        [_remove_working_directory(issue.path), issue.label, issue.suggested, f"{issue.score:.1%}"]
        for issue in issues[:_MAX_PRINTED_ROWS]
    ]
    if rows:
        print_table(["example", "label", column_name, "probability"], rows)


def _remove_working_directory(path: str) -> str:
    return path.removeprefix(f"{Path.cwd()}{os.sep}")


def _format_percents(*fractions: float | None) -> list[str]:
    return ["" if fraction is None else f"{fraction:.1%}" for fraction in fractions]
