"""Writes a review as an HTML page, and as a CSV of ranked labels or test images."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

import keras
import numpy as np

from fvr_keras.data.tasks import IGNORED_LABEL
from fvr_keras.experiments import html_utils, label_editor
from fvr_keras.experiments.confusion import find_largest_errors
from fvr_keras.experiments.review import LabelIssue, Review
from fvr_keras.experiments.segmentation_review import SegmentationReview
from fvr_keras.internal import file_io
from fvr_keras.overlays import get_class_colors, overlay, overlay_mask
from fvr_keras.training.predictor import Predictor

_MAX_TEST_IMAGES = 12
_MAX_MATRIX_CLASSES = 30
_MAX_CONFUSIONS = 15
_MASK_TILE_SIZE = 480
_ERROR_COLOR = (255, 40, 40)


def write_review_csv(review: Review | SegmentationReview, path: Path) -> None:
    if isinstance(review, SegmentationReview):
        with file_io.open_csv_writer(path, ["path", "miou", "accuracy"]) as write:
            for image in review.images:
                write([image.path, f"{image.miou:.4g}", f"{image.accuracy:.4g}"])
        return
    with file_io.open_csv_writer(path, ["path", "label", "suggested", "score"]) as write:
        for suspect in review.suspects:
            write([suspect.path, suspect.label, suspect.suggested, f"{suspect.score:.4g}"])


def write_review_html(review: Review | SegmentationReview, path: Path) -> None:
    run, confusion = review.run, review.confusion
    if isinstance(review, SegmentationReview):
        template, variables = "review_masks.html", _get_mask_variables(review)
    else:
        template, variables = "review_labels.html", _get_label_variables(review)
    html = html_utils.load_template(template).render(
        title=f"{PurePath(str(run.settings.model)).name} on {run.config['data']['name']}",
        review=review,
        accuracy=confusion.trace() / confusion.sum(),
        matrix=confusion.tolist() if len(confusion) <= _MAX_MATRIX_CLASSES else None,
        shorten_path=html_utils.shorten_path,
        **variables,
    )
    file_io.write_text(path, html)


def _get_label_variables(review: Review) -> dict[str, Any]:
    class_names = review.run.class_names
    unlistable_example = label_editor.find_unlistable_example(review.dataset)
    return {
        "confusions": find_largest_errors(review.confusion, class_names, _MAX_CONFUSIONS),
        "mistakes": _build_mistake_cards(review),
        "editor_data": label_editor.build_editor_data(review, has_list=unlistable_example is None),
        "unlistable_example": unlistable_example,
        "applied_flags": label_editor.get_applied_flags(review.run.settings),
    }


def _build_mistake_cards(review: Review) -> list[dict[str, Any]]:
    mistakes = review.mistakes[:_MAX_TEST_IMAGES]
    cards = [vars(mistake) | {"thumbnail": None, "map": None} for mistake in mistakes]
    if not mistakes or len(review.run.input_shape) != 3:
        return cards
    images, _ = review.dataset.test.read(np.array([mistake.index for mistake in mistakes]))
    for card, image in zip(cards, images, strict=True):
        card["thumbnail"] = html_utils.encode_thumbnail(image)
    for card, image in zip(cards, _draw_gradcam_overlays(review, mistakes, images), strict=False):
        card["map"] = html_utils.encode_thumbnail(image)
    return cards


def _draw_gradcam_overlays(
    review: Review, mistakes: Sequence[LabelIssue], images: np.ndarray
) -> Sequence[np.ndarray] | np.ndarray:
    if keras.backend.backend() != "tensorflow":
        return []
    from fvr_keras.gradcam import GradCAM

    model = review.run.model()
    if not any(len(getattr(layer.output, "shape", ())) == 4 for layer in model.layers[2:]):
        return []
    classes = [review.run.class_names.index(mistake.suggested) for mistake in mistakes]
    return overlay(images, GradCAM(model)(images, classes))


def _get_mask_variables(review: SegmentationReview) -> dict[str, Any]:
    class_names, fractions = review.run.class_names, review.normalized_confusion
    colors = get_class_colors(len(class_names))
    return {
        "confusions": find_largest_errors(fractions, class_names, _MAX_CONFUSIONS),
        "miou": review.run.task.compute_scores(review.confusion)["miou"],
        "colors": [f"#{color.tobytes().hex()}" for color in colors],
        "worst_images": list(_render_worst_images(review)),
    }


def _render_worst_images(review: SegmentationReview) -> Iterator[dict[str, Any]]:
    """Yields each image's scores, the indices of its classes, and its "tiles" by caption."""
    scores = review.images[:_MAX_TEST_IMAGES]
    split = review.test.subset(np.array([score.index for score in scores]))
    batches = Predictor(review.run.inference_model)(
        split, lambda logits, _: keras.ops.argmax(logits, axis=-1)
    )
    predictions = np.concatenate(list(batches))
    images, masks = split.read(slice(None))
    for score, image, mask, predicted in zip(scores, images, masks, predictions, strict=True):
        is_labeled = mask != IGNORED_LABEL
        is_error = is_labeled & (predicted != mask)
        tiles = {
            "Label": overlay_mask(image, mask),
            "Prediction": overlay_mask(image, predicted),
            "Image": image,
            "Errors": np.where(is_error[..., None], _ERROR_COLOR, image // 2),
        }
        yield vars(score) | {
            "class_indices": np.union1d(mask[is_labeled], predicted).tolist(),
            "tiles": {
                caption: html_utils.encode_thumbnail(pixels, _MASK_TILE_SIZE)
                for caption, pixels in tiles.items()
            },
        }
