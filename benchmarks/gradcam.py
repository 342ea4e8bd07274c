"""Grad-CAM on ResNet-50 at 224 pixels, with random weights."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from harness import Case, Workload

IMAGE_COUNT, BATCH_SIZE = 256, 16


def generate_images() -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(IMAGE_COUNT, 224, 224, 3)).astype("float32")


def make_batched_workload(explain_batch: Callable[[Any], Any], inputs: Any) -> Workload:
    explain_batch(inputs[:BATCH_SIZE])  # Warmup.
    return lambda: [
        explain_batch(inputs[start : start + BATCH_SIZE])
        for start in range(0, IMAGE_COUNT, BATCH_SIZE)
    ]


def build_resnet50() -> Any:
    import fvr_keras as fvr

    return fvr.models.create("resnet50", 1000)


def prepare_fvr_gradcam() -> Workload:
    import fvr_keras as fvr

    explain_batch = fvr.GradCAM(build_resnet50())
    explain_batch(generate_images()[:BATCH_SIZE])
    return partial(explain_batch, generate_images())


def prepare_keras_example() -> Workload:
    """Returns the Keras documentation's Grad-CAM example, batched and in a `tf.function`."""
    import keras
    import tensorflow as tf

    model = build_resnet50()
    feature_model = keras.Model(model.input, [model.get_layer("feature_map").output, model.output])

    @tf.function
    def explain_batch(batch: Any) -> Any:
        with tf.GradientTape() as tape:
            maps, logits = feature_model(batch)
            scores = tf.reduce_max(logits, axis=-1)
        weights = tf.reduce_mean(tape.gradient(scores, maps), (1, 2), keepdims=True)
        heatmaps = tf.nn.relu(tf.reduce_sum(maps * weights, -1, keepdims=True))
        return tf.image.resize(heatmaps, (224, 224))

    return make_batched_workload(explain_batch, generate_images())


def prepare_tf_keras_vis() -> Workload:
    from tf_keras_vis.gradcam import Gradcam
    from tf_keras_vis.utils.scores import CategoricalScore

    options = {"penultimate_layer": "feature_map", "seek_penultimate_conv_layer": False}
    cam = partial(
        Gradcam(build_resnet50(), clone=False), CategoricalScore([0] * BATCH_SIZE), **options
    )
    return make_batched_workload(cam, generate_images())


def prepare_pytorch_grad_cam() -> Workload:
    import torch
    import torchvision
    from pytorch_grad_cam import GradCAM

    model = torchvision.models.resnet50().to(memory_format=torch.channels_last)
    inputs = torch.from_numpy(generate_images()).permute(0, 3, 1, 2)
    return make_batched_workload(partial(GradCAM(model, [model.layer4[-1]]), targets=None), inputs)


CASES = [
    Case(
        f"Grad-CAM, {IMAGE_COUNT} images, ResNet-50",
        {
            "ours": prepare_fvr_gradcam,
            "the Keras example, compiled": prepare_keras_example,
            "tf-keras-vis": prepare_tf_keras_vis,
            "pytorch-grad-cam": prepare_pytorch_grad_cam,
        },
        rounds=1,
        warm_up=False,
    )
]
