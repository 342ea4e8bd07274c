"""ImageNet's augmentation on one core, from typical ImageNet-size JPEGs, without caching.

Every variant crops 8% to 100% of the area, resizes to 224 pixels, and flips half of the images.
"""

import os
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from harness import Case, Workload
from PIL import Image
from pipelines import read_batches

IMAGE_COUNT, BATCH_SIZE, BATCH_COUNT = 512, 64, 32


def prepare_core_and_jpegs() -> list[str]:
    """Pins the process to one core, and writes JPEGs of 500x375 pixels and about 110 kB."""
    from sklearn.datasets import load_sample_images

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    originals, paths = load_sample_images().images, []
    for index in range(IMAGE_COUNT):
        path = Path("train", f"{index % 2}/{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        image = np.roll(originals[index % 2], index, axis=1)[:375, :500]
        Image.fromarray(image).save(path, quality=96, subsampling=0)
        paths.append(str(path))
    return paths


def create_fvr_stream(paths: list[str]) -> Any:
    from fvr_keras.data.batches import TrainingBatches
    from fvr_keras.data.cache import EncodedFiles
    from fvr_keras.data.dataset import Split
    from fvr_keras.data.images import Images

    split = Split.whole(
        Images(EncodedFiles.from_paths(paths), (224, 224, 3)), np.arange(IMAGE_COUNT) % 2
    )
    augmentation = ("resized_crop:0.08", "flip")
    batches = TrainingBatches(
        split, num_classes=2, batch_size=BATCH_SIZE, seed=0, augmentation=augmentation
    )
    return batches.stream(as_floats=False)


def prepare_fvr_pipeline() -> Workload:
    return partial(read_batches, iter(create_fvr_stream(prepare_core_and_jpegs())), BATCH_COUNT)


def prepare_tf_data_pipeline() -> Workload:
    paths = prepare_core_and_jpegs()
    import tensorflow as tf

    def read_image(path: Any) -> Any:
        data = tf.io.read_file(path)
        # `sample_distorted_bounding_box` would give crops with a third less area.
        image_size = tf.cast(tf.image.extract_jpeg_shape(data)[:2], "float32")
        uniform = tf.random.uniform((4,))
        area = (0.08 + 0.92 * uniform[0]) * image_size[0] * image_size[1]
        aspect_exponent = 2 * uniform[1] - 1
        size = tf.minimum(tf.sqrt(area * (4 / 3) ** (aspect_exponent * [1.0, -1.0])), image_size)
        crop_box = tf.cast(tf.concat([uniform[2:] * (image_size - size), size], 0), "int32")
        image = tf.image.decode_and_crop_jpeg(data, crop_box, 3)
        return tf.image.random_flip_left_right(tf.image.resize(image, (224, 224)))

    files = tf.data.Dataset.from_tensor_slices(paths).shuffle(IMAGE_COUNT).repeat()
    return partial(
        read_batches,
        iter(files.map(read_image, tf.data.AUTOTUNE).batch(BATCH_SIZE).prefetch(2)),
        BATCH_COUNT,
    )


def prepare_torchvision_pipeline() -> Workload:
    prepare_core_and_jpegs()
    import torch
    from torchvision import datasets
    from torchvision.transforms import v2

    augmentation = v2.Compose(
        [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.PILToTensor()]
    )
    loader = torch.utils.data.DataLoader(
        datasets.ImageFolder("train", augmentation), BATCH_SIZE, shuffle=True
    )
    return lambda: [
        read_batches(loader, BATCH_COUNT) for _ in range(BATCH_SIZE * BATCH_COUNT // IMAGE_COUNT)
    ]


CASES = [
    Case(
        f"ImageNet's input, {BATCH_SIZE * BATCH_COUNT:,} images, one core",
        {
            "ours": prepare_fvr_pipeline,
            "`tf.data`": prepare_tf_data_pipeline,
            "torchvision `DataLoader`": prepare_torchvision_pipeline,
        },
        rounds=11,
    )
]
