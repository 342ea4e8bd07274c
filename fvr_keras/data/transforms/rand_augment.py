"""keras-cv's RandAugment and cutout as pure functions of externally drawn random parameters.

Calling a keras-cv layer uses random generators whose state a resumed run cannot restore. Its public
`augment_images` method is deterministic and takes the parameters as an argument.
"""

import functools
from collections.abc import Callable

import keras
from keras import ops

from fvr_keras.internal.constants import Tensor
from fvr_keras.internal.optional_imports import import_optional

RAND_AUGMENT_ROUNDS = 2
"""The number of RandAugment operations applied to each image."""

_MAX_MAGNITUDE = 0.6  # Magnitudes are uniform, with a mean of 0.3: 9 on the paper's scale.


@functools.cache
def build_rand_augment(
    shape: tuple[int, ...], geometric: bool
) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a function of float32 images and uniform numbers of shape (n, ROUNDS, 3)."""
    operations = _build_operations(color=shape[-1] == 3, geometric=geometric)
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec((None, *shape)), tf.TensorSpec((None, 3))])
    def apply_round(images: Tensor, uniforms: Tensor) -> Tensor:
        choices = tf.cast(uniforms[:, 0] * len(operations), "int32")
        magnitudes = uniforms[:, 1] * _MAX_MAGNITUDE * tf.where(uniforms[:, 2] < 0.5, -1.0, 1.0)
        indices, groups, magnitudes = (
            tf.dynamic_partition(values, choices, len(operations))
            for values in (tf.range(tf.shape(images)[0]), images, magnitudes[:, None, None, None])
        )
        results = []
        for operation, group, magnitude in zip(operations, groups, magnitudes, strict=True):
            if tf.size(group) > 0:
                group = tf.ensure_shape(operation(group, magnitude), group.shape)
            results.append(group)
        return tf.dynamic_stitch(indices, results)

    def augment_images(images: Tensor, uniforms: Tensor) -> Tensor:
        batch_shape = images.shape
        for index in range(RAND_AUGMENT_ROUNDS):
            images = _call_tf_function(apply_round, images, uniforms[:, index])
        return ops.reshape(images, batch_shape)

    return augment_images


@functools.cache
def build_cutout(shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    """Returns a function from centers (n, 2) to boolean holes half as high and wide as `shape`."""
    layers = import_optional("keras_cv", "vision").layers
    layer = layers.RandomCutout(0.5, 0.5, fill_value=1.0, dtype="float32")
    height, width, _ = shape
    import tensorflow as tf

    @tf.function(input_signature=[tf.TensorSpec((None, 2), "int32")])
    def compute_holes(centers: Tensor) -> Tensor:
        count = tf.shape(centers)[0]
        rectangles = {
            "centers_y": centers[:, 0],
            "centers_x": centers[:, 1],
            "rectangles_height": tf.fill([count], height // 2),
            "rectangles_width": tf.fill([count], width // 2),
        }
        # The layer fills with a scalar. Returning a mask lets the caller fill per channel.
        return layer.augment_images(tf.zeros((count, height, width, 1)), rectangles) > 0

    return lambda centers: ops.reshape(
        _call_tf_function(compute_holes, centers), (centers.shape[0], height, width, 1)
    )


def _build_operations(color: bool, geometric: bool) -> list[Callable[[Tensor, Tensor], Tensor]]:
    """Returns keras-cv's standard policy as functions of images and signed magnitudes."""
    layers = import_optional("keras_cv", "vision").layers
    options = {"value_range": (0, 255), "dtype": "float32"}
    auto_contrast = layers.AutoContrast(**options).augment_images
    equalize = layers.Equalization(**options).augment_images
    solarize = layers.Solarization(**options).augment_images
    contrast = layers.RandomContrast(factor=0.5, **options).augment_images
    brightness = layers.RandomBrightness(factor=0.5, **options).augment_images
    desaturate = layers.RandomColorDegeneration(0.5, dtype="float32").augment_images
    shear = layers.RandomShear(0.5, 0.5, dtype="float32").augment_images
    translation = layers.RandomTranslation(0.5, 0.5, dtype="float32").augment_images

    def shift_images(images: Tensor, y_shift: Tensor, x_shift: Tensor) -> Tensor:
        fractions = {
            "height_translations": y_shift[:, 0, 0],
            "width_translations": x_shift[:, 0, 0],
        }
        return translation(images, fractions)

    operations = [
        lambda x, m: x,
        lambda x, m: auto_contrast(x),
        lambda x, m: equalize(x),
        lambda x, m: solarize(x, {"additions": 110 * abs(m), "thresholds": 255 * (1 - abs(m))}),
        lambda x, m: contrast(x, 1 + m),
        lambda x, m: brightness(x, 255 * m / 2),
    ]
    if color:
        operations.append(lambda x, m: desaturate(x, abs(m)))
    if geometric:
        operations += [
            lambda x, m: shear(x, {"shear_x": m[:, 0, 0] / 2, "shear_y": None}),
            lambda x, m: shear(x, {"shear_x": None, "shear_y": m[:, 0, 0] / 2}),
            lambda x, m: shift_images(x, m / 2, 0 * m),
            lambda x, m: shift_images(x, 0 * m, m / 2),
        ]
    return operations


def _call_tf_function(tf_function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Calls a TensorFlow function with the tensors of any Keras backend."""
    if keras.backend.backend() == "tensorflow":
        return tf_function(*tensors)
    return ops.convert_to_tensor(tf_function(*map(ops.convert_to_numpy, tensors)).numpy())
