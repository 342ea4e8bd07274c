"""Input pipelines: CIFAR augmentation, and a directory of JPEG files."""

import collections
import itertools
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import synthetic_data
from harness import Case, Workload
from PIL import Image

BATCH_SIZE, BATCH_COUNT = 128, 100
JPEG_COUNT, JPEG_BATCH_SIZE, EPOCHS = 320, 32, 5


def generate_cifar_examples() -> tuple[np.ndarray, np.ndarray]:
    return synthetic_data.generate_examples(BATCH_SIZE * BATCH_COUNT, (32, 32, 3), 100, masks=False)


def read_batches(batches: Any, count: int) -> None:
    collections.deque(itertools.islice(batches, count), maxlen=0)


def prepare_fvr_augmentation(mixing: str | None) -> Workload:
    from fvr_keras.data.batches import TrainingBatches
    from fvr_keras.data.dataset import Split

    options: dict[str, Any] = {"augmentation": ("crop", "flip"), "mixing": mixing, "seed": 0}
    batches = TrainingBatches(
        Split.whole(*generate_cifar_examples()), num_classes=100, batch_size=BATCH_SIZE, **options
    )
    return partial(read_batches, iter(batches.stream()), BATCH_COUNT)


def prepare_tf_image(between_class: bool) -> Workload:
    import tensorflow as tf

    def augment_images(image: Any, label: Any) -> Any:
        image = tf.image.random_crop(tf.pad(image, [[4, 4], [4, 4], [0, 0]]), (32, 32, 3))
        return tf.cast(tf.image.random_flip_left_right(image), "float32"), label

    def mix_pair(first: Any, second: Any) -> Any:
        ratio = tf.random.uniform(())
        (x1, g1), (x2, g2) = (
            (x - tf.reduce_mean(x), tf.math.reduce_std(x)) for x in (first[0], second[0])
        )
        p = ratio * g2 / (ratio * g2 + (1 - ratio) * g1)
        target = ratio * tf.one_hot(first[1], 100) + (1 - ratio) * tf.one_hot(second[1], 100)
        return (p * x1 + (1 - p) * x2) / tf.sqrt(p**2 + (1 - p) ** 2), target

    source = (
        tf.data.Dataset.from_tensor_slices(generate_cifar_examples())
        .shuffle(BATCH_SIZE * BATCH_COUNT)
        .repeat()
    )
    examples = source.map(augment_images, tf.data.AUTOTUNE)
    if between_class:
        examples = tf.data.Dataset.zip(examples, examples).map(mix_pair, tf.data.AUTOTUNE)
    return partial(read_batches, iter(examples.batch(BATCH_SIZE).prefetch(2)), BATCH_COUNT)


def prepare_keras_cv() -> Workload:
    import tensorflow as tf

    from fvr_keras.internal.optional_imports import import_optional

    keras_cv = import_optional("keras_cv", "vision")
    crop, flip = keras_cv.layers.RandomCrop(32, 32), keras_cv.layers.RandomFlip("horizontal")

    def augment_images(images: Any, labels: Any) -> Any:
        return flip(crop(tf.pad(images, [[0, 0], [4, 4], [4, 4], [0, 0]]))), labels

    source = (
        tf.data.Dataset.from_tensor_slices(generate_cifar_examples())
        .shuffle(BATCH_SIZE * BATCH_COUNT)
        .repeat()
    )
    batches = source.batch(BATCH_SIZE, drop_remainder=True).map(augment_images, tf.data.AUTOTUNE)
    return partial(read_batches, iter(batches.prefetch(2)), BATCH_COUNT)


def prepare_data_loader() -> Workload:
    import torch
    from torchvision import transforms

    images, labels = generate_cifar_examples()
    augment_images = transforms.Compose(
        [transforms.RandomCrop(32, 4), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    )

    class Examples(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return len(labels)

        def __getitem__(self, index: int) -> Any:
            return augment_images(Image.fromarray(images[index])), labels[index]

    options = {"shuffle": True, "num_workers": 2, "persistent_workers": True}
    return partial(
        read_batches, torch.utils.data.DataLoader(Examples(), BATCH_SIZE, **options), BATCH_COUNT
    )


def write_jpegs() -> None:
    """Writes crops of scikit-learn's two sample images, at 1024x768 pixels."""
    from sklearn.datasets import load_sample_images

    originals = load_sample_images().images
    for index in range(JPEG_COUNT + 2):
        path = Path("train" if index < JPEG_COUNT else "test", f"{index % 2}/{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        box = (index / 4, 0, 540 + index / 4, 420)
        Image.fromarray(originals[index % 2]).resize((1024, 768), box=box).save(path, quality=90)


def prepare_fvr_jpegs() -> Workload:
    from fvr_keras.data import load
    from fvr_keras.data.batches import TrainingBatches

    write_jpegs()

    def read_epochs() -> None:
        data = load(".")
        batches = TrainingBatches(
            data.train,
            num_classes=2,
            batch_size=JPEG_BATCH_SIZE,
            seed=0,
            augmentation=("resized_crop", "flip"),
        )
        read_batches(batches.stream(), EPOCHS * batches.steps_per_epoch)

    return read_epochs


def prepare_keras_jpegs(cached: bool, zoom: bool = True) -> Workload:
    import keras
    import tensorflow as tf

    write_jpegs()
    # `resized_crop` rescales each image independently, and RandomZoom is its Keras equivalent.
    steps = [keras.layers.RandomCrop(224, 224), keras.layers.RandomFlip("horizontal")]
    if zoom:
        steps.append(keras.layers.RandomZoom((-0.4, 0)))
    augment_images = keras.layers.Pipeline(steps)

    def read_epochs() -> None:
        data = keras.utils.image_dataset_from_directory(
            "train", batch_size=JPEG_BATCH_SIZE, verbose=False
        )
        data = data.cache() if cached else data
        data = data.map(lambda x, y: (augment_images(x), y), tf.data.AUTOTUNE)
        read_batches(data.repeat(EPOCHS).prefetch(2), EPOCHS * JPEG_COUNT // JPEG_BATCH_SIZE)

    return read_epochs


CASES = [
    Case(
        f"Crop and flip, {BATCH_SIZE * BATCH_COUNT:,} CIFAR images",
        {
            "ours": partial(prepare_fvr_augmentation, None),
            "per-image `tf.image`": partial(prepare_tf_image, False),
            "keras-cv": prepare_keras_cv,
            "torchvision `DataLoader`": prepare_data_loader,
        },
        rounds=3,
    ),
    Case(
        "Crop and flip with BC+",
        {
            "ours": partial(prepare_fvr_augmentation, "bc_plus"),
            "per-image `tf.image`": partial(prepare_tf_image, True),
        },
        rounds=3,
    ),
    Case(
        f"Photos, {JPEG_COUNT} JPEGs of 1024x768, five epochs",
        {
            "ours": prepare_fvr_jpegs,
            "`image_dataset_from_directory`": partial(prepare_keras_jpegs, False),
            "the same with `cache()`": partial(prepare_keras_jpegs, True),
            "the same without the zoom": partial(prepare_keras_jpegs, True, zoom=False),
        },
        rounds=3,
        warm_up=False,
    ),
]
