"""Measures the penalty's overhead in a training step, on the TensorFlow or JAX backend.

Steps with and without FVR alternate in one process, because the timing difference between two
processes exceeds the overhead.
"""

import time
from functools import partial
from typing import Any

import keras
import numpy as np
import scipy.stats
import synthetic_data
import training
import tyro
from harness import Workload

# Input shape, class count and batch size.
FULL_SIZE = {
    "resnet18": ((32, 32, 3), 100, 128),
    "mobilenet_v2": ((32, 32, 3), 100, 128),
    "resnet50": ((224, 224, 3), 1000, 128),
    "enet": ((512, 1024, 3), 19, 6),
}


def make_jax_step(model: keras.Model, batch: Any) -> Workload:
    """Bypasses Keras's training loop, whose Python time could hide the overhead on a GPU."""
    import jax

    model.optimizer.build(model.trainable_variables)
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    state = tuple(
        [variable.value for variable in group] for group in (*groups, model.metrics_variables)
    )
    step, batch = jax.jit(model.train_step, donate_argnums=0), jax.device_put(batch)

    def run_step() -> None:
        nonlocal state
        state = jax.block_until_ready(step(state, batch)[1])

    return run_step


def make_training_step(model: keras.Model, batch: Any) -> Workload:
    is_jax = keras.backend.backend() == "jax"
    run_step = make_jax_step(model, batch) if is_jax else partial(model.train_on_batch, *batch)
    for _ in range(3):
        run_step()
    return run_step


def measure_milliseconds(run_step: Workload) -> float:
    start = time.perf_counter()
    run_step()
    return 1000 * (time.perf_counter() - start)


def main(gpu: bool = False, rounds: int = 200) -> None:
    """Prints a Markdown table, with the median overhead over the rounds.

    Args:
        gpu: Use the recipes' sizes, in mixed bfloat16.
        rounds: The number of timed steps for each model.
    """
    keras.config.set_dtype_policy("mixed_bfloat16" if gpu else "float32")
    print("| Network | Batch | ms without FVR | Overhead | 95% interval |\n|---|---|---|---|---|")
    for name, (shape, class_count, batch_size) in (FULL_SIZE if gpu else training.NETWORKS).items():
        batch = synthetic_data.generate_examples(
            batch_size, shape, class_count, masks=name == "enet"
        )
        models = [
            training.build_compiled_model(name, shape, class_count, attached)
            for attached in (False, True)
        ]
        steps = [make_training_step(model, batch) for model in models]
        plain, attached = np.array(
            [list(map(measure_milliseconds, steps)) for _ in range(rounds)]
        ).T
        overheads = attached / plain - 1
        low, high = scipy.stats.quantile_test(overheads).confidence_interval()
        print(
            f"| `{name}` | {batch_size} of {shape[0]}x{shape[1]} | {np.median(plain):.1f} "
            f"| {np.median(overheads):+.1%} | {low:+.1%} to {high:+.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
