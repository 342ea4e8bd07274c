"""Measures `is_unknown` on test images of known and unknown classes, beside maximum probability.

python benchmarks/unknown_images.py --flowers DIRECTORY --birds DIRECTORY --streets DIRECTORY
A repeated command reuses the finished runs.
"""

from pathlib import Path

import keras
import numpy as np
import tyro
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from fvr_keras.data import load
from fvr_keras.data.dataset import Split
from fvr_keras.data.images import find_images, read_images
from fvr_keras.internal.console import format_table
from fvr_keras.training.engine import Engine
from fvr_keras.training.run import Run
from fvr_keras.training.settings import Settings
from fvr_keras.training.transfer.feature_cache import FeatureCache

KNOWN_SPECIES_COUNT = 10
BLACK_FRAME_COUNT = 16


def create_unlabeled_split(images: np.ndarray) -> Split:
    return Split.whole(images, np.zeros(len(images), "int32"))


def create_black_frames(shape: tuple[int, ...]) -> Split:
    """Returns a pure black frame, and frames with sensor noise of up to 1, 2, 3 and so on."""
    rng = np.random.default_rng(0)
    frames = [rng.integers(0, level + 1, shape, "uint8") for level in range(BLACK_FRAME_COUNT)]
    return create_unlabeled_split(np.stack(frames))


def measure_run(run: Run, unknown_splits: dict[str, Split]) -> list[list[str]]:
    """Returns a table row for the run's test split, and one for each of `unknown_splits`."""
    cache, detector = FeatureCache(run.model(), quiet=True), run.unknown_detector
    kernel, bias = cache.network.get_layer("logits").get_weights()

    def compute_scores(split: Split) -> tuple[np.ndarray, np.ndarray]:
        features = cache.get_features(split)
        distances = keras.ops.convert_to_numpy(detector(features)["unknown_score"])
        logits = np.float64(features @ kernel + bias)
        return distances, -softmax(logits, axis=1).max(axis=1)

    known = compute_scores(run.dataset().test)
    name = f"{run.path.name} ({run.metrics['accuracy']:.1%} accuracy)"
    rows = [[name, "test split", str(len(known[0])), f"{np.mean(known[0] > 1):.1%}", "", ""]]
    for title, split in unknown_splits.items():
        unknown = compute_scores(split)
        is_unknown = np.repeat([False, True], [len(known[0]), len(split)])
        aurocs = [
            f"{roc_auc_score(is_unknown, np.concatenate(scores)):.3f}"
            for scores in zip(known, unknown, strict=True)
        ]
        rows.append(["", title, str(len(split)), f"{np.mean(unknown[0] > 1):.1%}", *aurocs])
    return rows


def main(flowers: str, birds: str, streets: Path, out: Path = Path("results")) -> None:
    """Trains three runs and prints the fraction of each image set that they flag, with AUROC.

    Args:
        flowers: A data set of flower photos.
        birds: A data set of bird photos with more than ten classes.
        streets: A directory of street photos.
        out: The output directory for the runs.
    """
    cases = {
        "flowers": Settings(flowers),
        "birds": Settings(birds, first_classes=KNOWN_SPECIES_COUNT),
        "flowers_from_scratch": Settings(flowers, weights="none", image_size=(64,), epochs=60),
    }
    header = ["run", "images", "count", "flagged", "AUROC", "AUROC of maximum probability"]
    for name, settings in cases.items():
        run = Engine(quiet=True).train(settings, out / name)
        shape = run.input_shape
        bird_split = load(birds, image_size=shape[:2], channels=shape[2]).test
        if name == "birds":
            is_unseen = bird_split.labels >= KNOWN_SPECIES_COUNT
            unknown_splits = {"other species": bird_split.subset(is_unseen)}
        else:
            unknown_splits = {
                "birds": bird_split,
                "streets": create_unlabeled_split(read_images(find_images([streets]), shape)),
                "black frames": create_black_frames(shape),
            }
        print(format_table(header, measure_run(run, unknown_splits)), end="\n\n", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
