"""Between-Class learning (Tokozume, Ushiku and Harada, 2018): BC and BC+."""

import math
from typing import Any

import numpy as np
from keras import ops

from fvr_keras.internal.constants import Tensor

_MIN_IMAGE_STD = 1e-5
_MAX_SEARCH_BATCHES = 100


def mix(first: Tensor, second: Tensor, ratios: Tensor) -> Tensor:
    """Returns `r * first + (1 - r) * second` in float32, with one ratio `r` per example.

    This is BC's rule for inputs, and the rule of both BC and BC+ for one-hot targets.
    """
    first, second = ops.cast(first, "float32"), ops.cast(second, "float32")
    ratios = ops.reshape(ops.cast(ratios, "float32"), (-1,) + (1,) * (len(first.shape) - 1))
    return second + ratios * (first - second)


def mix_plus(
    first: Tensor, second: Tensor, ratios: Tensor, mean: Any = 0.0, variance: Any = 1.0
) -> Tensor:
    """Mixes two batches of images by BC+'s rule, for a model that normalizes its own input.

    Subtracting each result's scalar mean and normalizing with `mean` and `variance` gives the BC+
    mix of the two images normalized in the same way. Results are not clipped to the pixel range.

    Args:
        first: Images of shape (n, height, width, channels).
        second: The images to mix them with, of the same shape.
        ratios: The weight of `first` in each target, of shape (n,).
        mean: The per-channel mean of the data, after subtracting each image's scalar mean.
        variance: The per-channel variance of the data, after the same subtraction.
    """
    shape = tuple(first.shape[1:])
    # Broadcasting is several times faster on flattened images than on a last axis of size 3.
    offset = _tile_channels(mean, math.prod(shape))
    scale = _tile_channels(np.asarray(variance) ** -0.5, math.prod(shape))

    def center_images(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        flat = ops.reshape(ops.cast(images, "float32"), (-1, math.prod(shape)))
        image_mean = ops.mean(flat, axis=1, keepdims=True)
        centered = flat - image_mean - offset
        return centered, image_mean, ops.std(centered * scale, axis=1, keepdims=True)

    (x1, mean1, std1), (x2, mean2, std2) = center_images(first), center_images(second)
    r = ops.reshape(ops.cast(ratios, "float32"), (-1, 1))
    # Matching the contrast of a constant image would erase the other one, so such pairs mix by r.
    has_constant_image = ops.minimum(std1, std2) < _MIN_IMAGE_STD
    std1, std2 = ops.where(has_constant_image, 1.0, std1), ops.where(has_constant_image, 1.0, std2)
    p = r * std2 / (r * std2 + (1 - r) * std1)
    norm = ops.sqrt(p * p + (1 - p) * (1 - p))
    mixed = x1 * (p / norm) + x2 * ((1 - p) / norm) + offset + mix(mean1, mean2, p)
    return ops.reshape(mixed, (-1, *shape))


def _tile_channels(per_channel: Any, size: int) -> Tensor:
    values = np.asarray(per_channel, "float32").reshape(-1)
    return ops.tile(values, [size // len(values)])


class Partners:
    """Samples a mixing partner for an example, uniformly from the examples of other classes."""

    def __init__(self, labels: np.ndarray) -> None:
        classes, self._classes, self._counts = np.unique(
            labels, return_inverse=True, return_counts=True
        )
        if len(classes) < 2:
            raise ValueError(
                "Between-class learning needs training examples of at least two classes. "
                f"Received only the classes {classes.tolist()}"
            )
        self._sorted_indices = np.argsort(labels, kind="stable")
        self._starts = np.cumsum(self._counts) - self._counts

    def draw(self, positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns the index of a partner for each example index in `positions`."""
        classes = self._classes[positions]
        starts, counts = self._starts[classes], self._counts[classes]
        offsets = rng.integers(len(self._sorted_indices) - counts)
        return self._sorted_indices[offsets + counts * (offsets >= starts)]


def mix_dataset(
    dataset: Any,
    num_classes: int,
    plus: bool = False,
    seed: int = 0,
    *,
    mean: Any = 0.0,
    variance: Any = 1.0,
) -> Any:
    """Applies BC or BC+ to a shuffled, batched `tf.data.Dataset` of (inputs, class ids).

    Each example is mixed with an example of another class from its batch. A single-class batch
    takes partners from the most recent batch with several classes, so no example is dropped. Pairs
    and ratios change every epoch. Requires the TensorFlow backend.

    Args:
        dataset: Batches of augmented inputs and integer labels.
        num_classes: The number of classes.
        plus: Whether to use BC+. The model must then subtract each image's scalar mean.
        seed: The random seed for pairs and ratios.
        mean: For BC+, as in `mix_plus`.
        variance: For BC+, as in `mix_plus`.

    Returns:
        A data set of float32 (inputs, targets), with targets of shape (n, num_classes).

    Example:

    ```python
    batches = tf.data.Dataset.from_tensor_slices((np.eye(4), [0, 1, 0, 1])).batch(4)
    mixed = fvr.between_class.mix_dataset(batches, num_classes=2)
    ```
    """
    import tensorflow as tf

    _check_element_spec(dataset.element_spec, plus)
    dataset = dataset.map(lambda x, y: (x, tf.reshape(tf.cast(y, "int32"), [-1])))

    def has_two_classes(inputs: Tensor, labels: Tensor) -> Tensor:
        return tf.reduce_min(labels) < tf.reduce_max(labels)

    first_pool = next(iter(dataset.take(_MAX_SEARCH_BATCHES).filter(has_two_classes)), None)
    if first_pool is None:
        raise ValueError(
            "Between-class learning needs at least two classes, shuffled before batching. "
            f"Received one class per batch throughout the first {_MAX_SEARCH_BATCHES} batches"
        )

    def update_pool(pool: Any, batch: Any) -> Any:
        pool = tf.cond(has_two_classes(*batch), lambda: batch, lambda: pool)
        return pool, (batch, pool)

    def mix_batch(batch_and_pool: Any, seeds: Tensor) -> tuple[Tensor, Tensor]:
        (inputs, labels), (pool_inputs, pool_labels) = batch_and_pool
        tf.debugging.Assert(
            tf.reduce_all((labels >= 0) & (labels < num_classes)),
            [f"Labels must be from 0 to {num_classes - 1}. Received:", labels],
        )
        is_other_class = labels[:, None] != pool_labels
        scores = tf.random.stateless_uniform(tf.shape(is_other_class), seeds[:2])
        partners = tf.argmax(tf.where(is_other_class, scores, -1.0), axis=1)
        ratios = tf.random.stateless_uniform(tf.shape(labels), seeds[2:])
        pair = inputs, tf.gather(pool_inputs, partners), ratios
        targets = [tf.one_hot(y, num_classes) for y in (labels, tf.gather(pool_labels, partners))]
        mixed = mix_plus(*pair, mean, variance) if plus else mix(*pair)
        return mixed, mix(targets[0], targets[1], ratios)

    seeds = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).batch(4, True)
    return tf.data.Dataset.zip(dataset.scan(first_pool, update_pool), seeds).map(
        mix_batch, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True
    )


def _check_element_spec(spec: Any, plus: bool) -> None:
    is_pair = isinstance(spec, tuple) and [hasattr(x, "shape") for x in spec] == [True, True]
    if not is_pair or spec[1].shape.rank is None or spec[0].shape.rank is None:
        raise ValueError(f"Elements must be (inputs, labels) of known rank. Received: {spec}")
    inputs, labels = (tuple(component.shape) for component in spec)
    if not labels or labels[1:] not in [(), (1,)] or not spec[1].dtype.is_integer:
        raise ValueError(
            f"The data set must be batched, with integer class ids as labels. Received: {spec[1]}"
        )
    if plus and (len(inputs) != 4 or None in inputs[1:]):
        raise ValueError(
            f"BC+ needs batches of images with a fixed size. Received the shape {inputs}"
        )
