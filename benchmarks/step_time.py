"""Times the training step of `fvr train`, with its input pipeline and FVR.

python benchmarks/step_time.py                                              # The host's time
python benchmarks/step_time.py --model resnet18 --side 32 --batch-size 128  # CIFAR, on a GPU

The default network is too small to matter, so its step time on a CPU is an upper bound on the
host's work: drawing the random parameters, transferring them and calling the compiled function.
"""

import dataclasses
import statistics
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tyro

from fvr_keras.training.compilation import CompiledObjective
from fvr_keras.training.engine import Engine
from fvr_keras.training.job import Job
from fvr_keras.training.settings import Settings


def measure_step_milliseconds(compiled: CompiledObjective, job: Job) -> list[float]:
    """Returns the mean step time of each epoch after the first, which compiles."""
    end_times: list[float] = []
    timer = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: end_times.append(time.perf_counter())
    )
    compiled.objective.set_gamma(job.settings)
    compiled.fit(job, range(job.config.epochs), [timer])
    return (1000 * np.diff(end_times) / job.steps_per_epoch).tolist()


def main(model: str = "mlp:4", side: int = 4, batch_size: int = 16, epochs: int = 11) -> None:
    """Prints the median step time with one call per epoch, and with one call per step.

    Args:
        model: The network.
        side: The height and width of the random images, which are shifted and flipped.
        batch_size: The examples per step. An epoch has 391 steps, as on CIFAR.
        epochs: The number of epochs, of which the first is not timed.
    """
    rng, count = np.random.default_rng(0), 391 * batch_size
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "data.npz")
        images = rng.integers(256, size=(count + 100, side, side, 3), dtype=np.uint8)
        labels = rng.integers(100, size=len(images))
        np.savez(
            path,
            x_train=images[:count],
            y_train=labels[:count],
            x_test=images[count:],
            y_test=labels[count:],
        )
        settings = Settings(str(path), model, epochs=epochs, batch_size=batch_size, optimizer="sgd")
        engine = Engine()
        job = engine.prepare(settings.replace(augmentation=("crop", "flip"), validation_fraction=0))
    compiled = engine.compile(job)
    variants = {"epoch": compiled, "step": dataclasses.replace(compiled, device_loop=None)}
    print(f"{model} on {job.devices}, {keras.backend.backend()}, {job.config.precision}")
    for unit, variant in variants.items():
        times = measure_step_milliseconds(variant, job)
        print(
            f"One call per {unit}: {statistics.median(times):.3f} ms per step "
            f"({min(times):.3f} to {max(times):.3f})",
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
