"""A run directory. This module imports without Keras."""

import contextlib
import csv
import dataclasses
import functools
import io
import json
import logging
import os
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import fvr_keras
from fvr_keras.internal import file_io
from fvr_keras.penalty.config import RULE
from fvr_keras.training.run_directory import FORMAT_VERSION, get_default_directory, read_json
from fvr_keras.training.settings import Settings

if TYPE_CHECKING:
    import keras
    import numpy as np

    from fvr_keras.data.dataset import Dataset
    from fvr_keras.data.decoding import Decoding
    from fvr_keras.data.tasks import Task
    from fvr_keras.training.split_index import SplitHashes
    from fvr_keras.training.unknown_detector import UnknownDetector

CHOICES_FILE = "choices.json"
CONFIG_FILE = "config.json"
JACKKNIFE_FILE = "left_out.json"
METRICS_FILE = "metrics.json"
PROVISIONAL_FILE = "provisional.json"
UNKNOWN_DETECTOR_FILE = "unknown_detector.npz"
VALIDATION_FILE = "validation.json"
PIXEL_RANGE_LAYER = "fvr_levels"


class _JobDescription(Protocol):
    """The attributes of a `Job` that `config.json` stores."""

    settings: Settings
    dataset: Dataset
    fingerprint: str
    model_fingerprint: str | None


@dataclasses.dataclass(frozen=True)
class Run:
    """A run directory. The run is finished once it has `metrics.json`, which is written last.

    Example:

    ```python
    from fvr_keras.training.engine import Engine
    from fvr_keras.training.settings import Settings

    Engine().train(Settings("digits", epochs=1), "run")  # or `fvr train digits --out run`
    keras.utils.save_img("digit.png", np.eye(8)[..., None])
    print(fvr.Run.open("run").predict(["digit.png"]))
    ```
    """

    path: Path
    config: dict[str, Any]

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, allow_provisional: bool = False) -> Self:
        """Opens a finished run.

        Args:
            path: The run directory.
            allow_provisional: Whether to also open an unfinished transfer learning run that has
                saved its linear probe. It supports `model` and `predict`, and has no `metrics`.
        """
        path = Path(path)
        if not (path / CONFIG_FILE).is_file():
            nested_configs = sorted(path.glob(f"*/*/{CONFIG_FILE}"))
            hint = f" It holds runs such as {nested_configs[0].parent}." if nested_configs else ""
            raise FileNotFoundError(
                f"{path} is not a run directory: it has no {CONFIG_FILE}.{hint}"
            )
        run = cls.read(path)
        if run.finished:
            return run
        if not (allow_provisional and (path / PROVISIONAL_FILE).is_file()):
            raise ValueError(f"The run in {path} has not finished. Repeat its command to resume.")
        warnings.warn(
            f"The run in {path} has not finished, so its provisional model is used: a linear "
            "probe without test scores. Repeat the training command to finish the run.",
            stacklevel=2,
        )
        return run

    @classmethod
    def read(cls, path: Path) -> Self:
        """Opens a run that may be unfinished."""
        return cls(path, read_json(path / CONFIG_FILE))

    @classmethod
    def from_job(cls, out: str | os.PathLike[str] | None, job: _JobDescription, kind: str) -> Self:
        """Returns the run of `job` in `out`, or in a default directory named after `kind`.

        Nothing is written.
        """
        settings, dataset = job.settings, job.dataset
        splits = {"train": dataset.train, "validation": dataset.validation, "test": dataset.test}
        versions = {name: metadata.version(name) for name in ("keras", "numpy")}
        config = {
            "format_version": FORMAT_VERSION,
            "settings": dataclasses.asdict(resolve_paths(settings)),
            "model_fingerprint": job.model_fingerprint,
            "rule": RULE if settings.gamma == "auto" else None,
            "data": {
                "name": dataset.name,
                "fingerprint": job.fingerprint,
                "task": dataset.task,
                "input_shape": dataset.input_shape,
                "class_names": dataset.class_names,
                "examples": {name: len(split or ()) for name, split in splits.items()},
                "decoding": dataclasses.asdict(dataset.decoding),
                "mask_values": getattr(dataset.train.targets, "class_values", None),
            },
            "versions": {"fvr_keras": fvr_keras.__version__, **versions, **_get_backend_version()},
        }
        config = json.loads(json.dumps(config))
        path = Path(out) if out else get_default_directory(kind, config)
        for data in filter(None, (settings.data, settings.test_data)):
            if path.resolve().is_relative_to(Path(data).resolve()):
                raise ValueError(
                    f"{path} would be read as part of the data {data}. Choose another --out."
                )
        return cls(path, config)

    @property
    def settings(self) -> Settings:
        return Settings.from_json(self.config["settings"])

    @property
    def rule(self) -> str | None:
        """The rule for `gamma="auto"` during training, or several joined by "+"."""
        return self.config["rule"]

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(self.config["data"]["class_names"])

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.config["data"]["input_shape"])

    @property
    def decoding(self) -> Decoding:
        from fvr_keras.data.decoding import Decoding

        return Decoding.from_json(self.config["data"]["decoding"])

    @property
    def load_arguments(self) -> dict[str, Any]:
        """The arguments of `load` that convert other data to this run's input and classes."""
        from fvr_keras.training.data_setup import make_load_arguments

        return make_load_arguments(self.input_shape, self.class_names, self.decoding)

    @property
    def mask_values(self) -> list[Any]:
        """The value or color of each class in the training masks."""
        return self.config["data"]["mask_values"] or list(range(len(self.class_names)))

    @property
    def task(self) -> Task:
        from fvr_keras.data.tasks import TASKS

        return TASKS[self.config["data"]["task"]]

    @property
    def metric(self) -> str:
        """The name of the primary score."""
        return self.settings.metric or self.task.metrics[0]

    @property
    def choices(self) -> dict[str, Any]:
        """The statistics and selected hyperparameters of a transfer learning run."""
        return read_json(self.path / CHOICES_FILE) if (self.path / CHOICES_FILE).is_file() else {}

    @property
    def out_of_fold_path(self) -> Path:
        return self.path / "unseen.npz"

    def write_out_of_fold_logits(self, keys: np.ndarray, logits: np.ndarray) -> None:
        """Stores the logits of training examples under models that did not train on them."""
        import numpy as np

        with file_io.replace_atomically(self.out_of_fold_path) as temporary_path:
            np.savez(temporary_path, keys=keys, logits=logits.astype("float32"))

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "checkpoint.npz"

    @property
    def finished(self) -> bool:
        return (self.path / METRICS_FILE).is_file()

    @property
    def metrics(self) -> dict[str, Any]:
        return read_json(self.path / METRICS_FILE)

    @functools.cached_property
    def label_offsets(self) -> np.ndarray | None:
        """The per-class offsets that are added to the logits to select a label, if any."""
        import numpy as np

        stored = self.metrics if self.finished else read_json(self.path / PROVISIONAL_FILE)
        offsets = stored.get("label_offsets")
        return np.array([offsets[name] for name in self.class_names]) if offsets else None

    def serialize_label_offsets(self, offsets: np.ndarray | None) -> dict[str, dict[str, float]]:
        """Returns the JSON entry that stores `offsets` by class name, or no entry for None."""
        if offsets is None:
            return {}
        return {"label_offsets": dict(zip(self.class_names, offsets.tolist(), strict=True))}

    @property
    def jackknife_scores(self) -> list[float]:
        """The test score without each block of examples in turn; recomputed if not stored."""
        if (self.path / JACKKNIFE_FILE).is_file():
            return read_json(self.path / JACKKNIFE_FILE)[METRICS_FILE]
        from fvr_keras.training.evaluation import evaluate_split
        from fvr_keras.training.predictor import Predictor

        predict, test = Predictor(self.model()), self.dataset().test
        scores = evaluate_split(predict, test, self.metric, self.label_offsets)
        return scores.compute_jackknife_scores()

    @property
    def history(self) -> dict[str, list[float]]:
        """Each column of `history.csv`, with one value per epoch. Empty for a linear probe."""
        if self.choices.get("blocks") == 0:
            return {}
        with (self.path / "history.csv").open(encoding="utf-8", newline="") as file:
            names, *rows = csv.reader(file)
        return {name: [float(row[index]) for row in rows] for index, name in enumerate(names)}

    def model(self) -> keras.Model:
        """Loads the trained network: pixels from 0 to 255 in, calibrated logits out."""
        import keras

        path = self.path / "model.keras"
        if not zipfile.is_zipfile(path):
            raise ValueError(f"{path} is missing or damaged.")
        model = keras.saving.load_model(path, compile=False)
        return model.layers[-1] if model.layers[1].name == PIXEL_RANGE_LAYER else model

    @functools.cached_property
    def unknown_detector(self) -> UnknownDetector | None:
        """The detector behind `is_unknown`. None for segmentation, and before release 0.3."""
        from fvr_keras.training.unknown_detector import UnknownDetector

        path = self.path / UNKNOWN_DETECTOR_FILE
        return UnknownDetector.load(path) if path.is_file() else None

    @functools.cached_property
    def inference_model(self) -> keras.Model:
        """The result of `model`, loaded once."""
        return self.model()

    @functools.cached_property
    def prediction_model(self) -> keras.Model:
        """The model that `predict` reuses: "logits", and for a classifier "features"."""
        import keras

        model = self.inference_model
        outputs = {"logits": model.output}
        if not self.task.has_masks:
            outputs["features"] = model.get_layer("features").output
        return keras.Model(model.input, outputs)

    def predict(
        self, files: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
    ) -> list[dict[str, Any]]:
        """Classifies image files, as `fvr predict` does.

        Args:
            files: One or several paths, each of an image or of a directory of images.

        Returns:
            Each image's "path", "label", "probabilities" in the order of `class_names`, and
            "is_unknown": whether it is unlike the training images, or None if the run has no
            `unknown_detector`.

        Raises:
            ValueError: If a file is not a readable image.
        """
        from fvr_keras.data.files import find_images
        from fvr_keras.data.source import raise_if_invalid
        from fvr_keras.training.image_prediction import build_prediction, iter_image_outputs

        paths = find_images([files] if isinstance(files, str | os.PathLike) else files)
        problems: list[str] = []
        predictions = [
            build_prediction(self, path, outputs)
            for path, outputs in iter_image_outputs(self, paths, problems)
        ]
        raise_if_invalid(problems, "Every file must be a readable image.")
        return predictions

    def dataset(self) -> Dataset:
        """Reads the data again, with the splits that the run trained on."""
        from fvr_keras.data.cache import ScanCache
        from fvr_keras.data.readers.context import DISABLED
        from fvr_keras.data.splits import fingerprint
        from fvr_keras.training.data_setup import create_splits, load_source

        # A file that was added beside the data must not make the run unreadable.
        settings = self.settings.replace(split_file=self.settings.split_file or DISABLED)
        with ScanCache([self.path]).set_active(), _suppress_loading_log():
            source = load_source(settings, self.decoding)
        if fingerprint(source) == self.config["data"]["fingerprint"] and not self.settings.start:
            return create_splits(source, self.settings)
        if self.decoding.splits_by_content and (splits := self._restore_splits()):
            return dataclasses.replace(source, class_names=self.class_names, **splits)
        cause = "" if self.decoding.splits_by_content else ", or is read more strictly now"
        raise ValueError(
            f"{self.settings.data} has changed since the run in {self.path} trained on it{cause}, "
            "and its test examples cannot all be found."
        )

    def read_split_hashes(self) -> SplitHashes:
        """Returns the content hashes of the examples in each split."""
        from fvr_keras.training import split_index

        if not self.decoding.splits_by_content:
            return split_index.compute_split_hashes(self.dataset())
        return split_index.read_split_index(self.path)

    def _restore_splits(self) -> dict[str, Any] | None:
        from fvr_keras.data.readers.context import ReaderContext
        from fvr_keras.training.data_setup import get_reader_options
        from fvr_keras.training.split_index import restore_splits

        keys, settings = self.read_split_hashes(), self.settings

        def restore_from(data: str) -> dict[str, Any]:
            context = ReaderContext(**get_reader_options(settings, data))
            with _suppress_loading_log():
                return restore_splits(data, keys, self.load_arguments, context)

        splits = restore_from(settings.data)
        if settings.test_data:
            splits["test"] = restore_from(settings.test_data)["test"]
        is_complete = len(splits["train"]) and len(splits["test"]) >= len(keys["test"])
        return splits | {"validation": splits.get("validation") or None} if is_complete else None

    def write_history(self, rows: Sequence[Mapping[str, float]]) -> None:
        text = io.StringIO()
        columns = dict.fromkeys(name for row in rows for name in row)  # Rows can differ.
        writer = csv.DictWriter(text, columns, restval="nan", lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        file_io.write_text(self.path / "history.csv", text.getvalue())


def resolve_path_for_current_rule(path: Path) -> Path:
    """Returns `path`, or a sibling if the run there used another rule for `gamma="auto"`."""
    if (path / CONFIG_FILE).is_file() and Run.read(path).rule not in (None, RULE):
        return path.with_name(f"{path.name}_{RULE}")
    return path


def resolve_paths(settings: Settings) -> Settings:
    """Makes the paths in `settings` absolute, so that a run opens from any working directory."""
    specs = {"data": settings.data, "test_data": settings.test_data, "start": settings.start}
    paths = {name: Path(spec) for name, spec in specs.items() if spec}
    return settings.replace(
        **{name: str(path.resolve()) for name, path in paths.items() if path.exists()}
    )


@contextlib.contextmanager
def _suppress_loading_log() -> Iterator[None]:
    """Hides the messages about files that were read or skipped, which training has logged."""
    logger = logging.getLogger("fvr_keras.data")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(previous_level)


def _get_backend_version() -> dict[str, str]:
    import keras

    backend = keras.backend.backend()
    return {backend: __import__(backend).__version__}
