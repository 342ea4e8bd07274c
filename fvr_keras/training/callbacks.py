"""Keras callbacks for evaluation, checkpoints, TensorBoard and progress."""

import contextlib
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
from rich import progress
from rich.console import Console

from fvr_keras.training import checkpoint
from fvr_keras.training.run import Run

_CHECKPOINT_TIME_FRACTION = 0.02
_LOG_INTERVAL_SECONDS = 15


class HeldOutScoresCallback(keras.callbacks.Callback):
    """Adds held-out scores and the learning rate to the logs. Raises if the loss is not finite.

    Args:
        prefix: The prefix of the scores' names in the logs.
        compute_scores: Returns the scores after a 0-based epoch.
        should_stop: Returns whether to stop training after those scores.
    """

    def __init__(
        self,
        prefix: str,
        compute_scores: Callable[[int], dict[str, float]],
        should_stop: Callable[[], bool],
    ) -> None:
        super().__init__()
        self.prefix = prefix
        self.compute_scores = compute_scores
        self.should_stop = should_stop

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not math.isfinite(logs["loss"]):
            raise FloatingPointError(f"The loss became {logs['loss']} in epoch {epoch + 1}")
        # Reading `self.model` also makes JAX sync its state to the variables.
        learning_rate = keras.ops.convert_to_numpy(self.model.optimizer.learning_rate)
        logs["learning_rate"] = float(learning_rate)
        for name, score in self.compute_scores(epoch).items():
            logs[f"{self.prefix}_{name}"] = score
        self.model.stop_training = self.should_stop()


class CheckpointCallback(keras.callbacks.Callback):
    """Saves the checkpoint and the history after an epoch; less often if epochs are very short."""

    def __init__(
        self, run: Run, variables: checkpoint.Variables, history: checkpoint.History
    ) -> None:
        super().__init__()
        self.run = run
        self.variables = variables
        self.history = history
        self._next_save_time = -math.inf

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.history.append({"epoch": epoch + 1, **{name: float(logs[name]) for name in logs}})
        start = time.monotonic()
        if start >= self._next_save_time or _is_last_epoch(self, epoch):
            checkpoint.save_checkpoint(self.run.checkpoint_path, self.variables, self.history)
            self.run.write_history(self.history)
            self._next_save_time = start + (time.monotonic() - start) / _CHECKPOINT_TIME_FRACTION


class TensorBoardCallback(keras.callbacks.Callback):
    """Writes the epoch scalars of `keras.callbacks.TensorBoard`, with one operation per directory.

    That callback runs several eager operations per scalar, which is slow beside a short epoch.
    """

    def __init__(self, log_directory: Path) -> None:
        super().__init__()
        self.log_directory = log_directory

    def on_train_begin(self, logs: Any = None) -> None:
        import tensorflow as tf

        self._writers = {
            name: tf.summary.create_file_writer(str(self.log_directory / name))
            for name in ("train", "validation")
        }

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        import tensorflow as tf

        summaries = {name: tf.compat.v1.Summary() for name in self._writers}
        for name, value in logs.items():
            summary = summaries["validation" if name.startswith("val_") else "train"]
            summary.value.add(tag=f"epoch_{name.removeprefix('val_')}", simple_value=float(value))
        for name, writer in self._writers.items():
            with writer.as_default(epoch):
                tf.summary.experimental.write_raw_pb(summaries[name].SerializeToString())
            writer.flush()

    def on_train_end(self, logs: Any = None) -> None:
        for writer in self._writers.values():
            writer.close()


class ProgressCallback(keras.callbacks.Callback):
    """Shows a progress bar on standard error, or periodic log lines if that is not a terminal."""

    async_safe = True

    def __init__(self, title: str) -> None:
        super().__init__()
        self.title = title
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self.bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.fields[status]}", markup=False),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=self.console,
            disable=not (self.console.is_terminal or self.console.is_jupyter),
            refresh_per_second=4,
        )
        self._task = self.bar.add_task(title, status="")
        self._first_step = 0
        self._last_log_time = time.monotonic()

    def open_display(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.bar.disable else self.bar

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        steps = self.params["steps"] or 0  # None for a dataset of unknown length.
        self._first_step = epoch * steps
        self.bar.update(self._task, total=self.params["epochs"] * steps or None)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.bar.update(self._task, completed=self._first_step + batch + 1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        status = f"epoch {epoch + 1}/{self.params['epochs']}"
        held_out = [name for name in logs if name.startswith(("val_", "test_"))]
        for name in ["loss", *held_out[:1]]:
            if name in logs:
                status += f"  {name} {keras.ops.mean(logs[name]):.4g}"
        self.bar.update(self._task, status=status)
        is_due = time.monotonic() - self._last_log_time > _LOG_INTERVAL_SECONDS
        if self.bar.disable and (is_due or _is_last_epoch(self, epoch)):
            self.console.print(f"{self.title}  {status}", soft_wrap=True)
            self._last_log_time = time.monotonic()


def _is_last_epoch(callback: keras.callbacks.Callback, epoch: int) -> bool:
    return epoch + 1 == callback.params["epochs"] or callback.model.stop_training
