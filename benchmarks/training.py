"""Training steps and inference."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import synthetic_data
from harness import Case, Workload

# Input shape, class count and batch size.
NETWORKS = {
    "resnet18": ((32, 32, 3), 100, 32),
    "mobilenet_v2": ((32, 32, 3), 100, 32),
    "enet": ((128, 256, 3), 19, 4),
}
STEPS = 4


def generate_batch(name: str) -> tuple[np.ndarray, np.ndarray]:
    shape, class_count, size = NETWORKS[name]
    images, targets = synthetic_data.generate_examples(
        size, shape, class_count, masks=name == "enet"
    )
    return images.astype("float32"), targets


def build_compiled_model(
    name: str, shape: synthetic_data.Shape, class_count: int, attached: bool
) -> Any:
    import keras

    import fvr_keras as fvr

    model = fvr.models.create(name, class_count, shape)
    model = fvr.attach(model) if attached else model
    optimizer = keras.optimizers.SGD(0.01, 0.9, weight_decay=5e-4)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def build_benchmark_model(name: str, attached: bool) -> Any:
    return build_compiled_model(name, *NETWORKS[name][:2], attached)


def prepare_fvr_steps(name: str) -> Workload:
    """Returns the training steps of `fvr train`, including its input pipeline and FVR."""
    from fvr_keras.training import input_pipeline
    from fvr_keras.training.engine import Engine
    from fvr_keras.training.settings import Settings

    shape, class_count, size = NETWORKS[name]
    data = synthetic_data.write_dataset(
        Path("data"), 3 * class_count, shape, class_count, masks=name == "enet"
    )
    settings = Settings(data, name, batch_size=size, optimizer="sgd", learning_rate=0.01)
    engine = Engine()
    job = engine.prepare(settings.replace(image_size=shape[:2]))
    compiled = engine.compile(job)
    compiled.objective.set_gamma(job.settings)
    sources = input_pipeline.create_batch_sources(job, compiled.statistics)
    batches = iter(input_pipeline.build_input_pipeline(job, sources, 0))
    compiled.objective.make_train_function()
    return lambda: [compiled.objective.train_function(batches) for _ in range(STEPS)]


def prepare_keras_steps(name: str) -> Workload:
    del os.environ["TF_ENABLE_ONEDNN_OPTS"]  # Restores TensorFlow's CPU-dependent default.
    step = partial(
        build_benchmark_model(name, attached=False).train_on_batch, *generate_batch(name)
    )
    return lambda: [step() for _ in range(STEPS)]


def prepare_torch_steps(name: str, bfloat16: bool) -> Workload:
    import torch
    import torch_networks

    model = torch_networks.create_network(name, NETWORKS[name][1])
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=5e-4)
    images, labels = map(torch.from_numpy, generate_batch(name))
    images, labels = images.permute(0, 3, 1, 2) / 255, labels.long()

    def run_steps() -> None:
        for _ in range(STEPS):
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=bfloat16):
                loss = torch.nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()

    return run_steps


def prepare_inference(attached: bool) -> Workload:
    return partial(
        build_benchmark_model("resnet18", attached).predict_on_batch, generate_batch("resnet18")[0]
    )


def prepare_scoring(on_device: bool) -> Workload:
    """Scores precomputed logits, so that the timing excludes the network."""
    import keras

    from fvr_keras.analysis.calibration import Calibration
    from fvr_keras.data.dataset import Split
    from fvr_keras.training.evaluation import evaluate_split
    from fvr_keras.training.predictor import Predictor

    rng = np.random.default_rng(0)
    logits = rng.standard_normal((8, 512, 1024, 19), "float32")
    masks = rng.integers(19, size=logits.shape[:3], dtype="uint8")

    def score_in_numpy() -> None:
        Calibration().update(logits, masks)
        np.bincount((masks.astype(int) * 19 + logits.argmax(axis=-1)).ravel())

    logits_variable = keras.Variable(logits)
    predictor = Predictor(lambda _: logits_variable.value.read_value())
    score_on_device = partial(evaluate_split, predictor, Split.whole(np.zeros((8, 1)), masks))
    return score_on_device if on_device else score_in_numpy


def prepare_export(attached: bool) -> Workload:
    import fvr_keras as fvr

    return partial(fvr.export, build_benchmark_model("resnet18", attached), "saved_model")


SIZE_LABELS = {
    name: f"batch of {size} at {shape[0]}x{shape[1]}" for name, (shape, _, size) in NETWORKS.items()
}
CASES = [
    *(
        Case(
            f"Training, {STEPS} steps, {name}, {size}",
            {
                "`fvr train`": partial(prepare_fvr_steps, name),
                "plain Keras": partial(prepare_keras_steps, name),
                "PyTorch": partial(prepare_torch_steps, name, False),
                "PyTorch, bfloat16": partial(prepare_torch_steps, name, True),
            },
        )
        for name, size in SIZE_LABELS.items()
    ),
    *(
        Case(
            title,
            {"without FVR": partial(prepare, False), "with FVR": partial(prepare, True)},
            rounds,
        )
        for title, prepare, rounds in [
            ("Inference, resnet18, batch of 32", prepare_inference, 21),
            ("Export, resnet18", prepare_export, 3),
        ]
    ),
    Case(
        "Scoring, 8x512x1024x19",
        {
            "on the device": partial(prepare_scoring, True),
            "in NumPy": partial(prepare_scoring, False),
        },
        rounds=3,
    ),
]
