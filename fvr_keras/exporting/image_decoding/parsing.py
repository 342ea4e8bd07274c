"""Reads the fields of binary file formats from scalar string tensors.

The helpers with many callers are `tf.function`s, so a SavedModel stores each of them once.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from fvr_keras.internal.constants import Tensor

STRING, INTEGER, BOOLEAN = (tf.TensorSpec([], dtype) for dtype in ("string", "int32", "bool"))
_INTEGERS = tf.TensorSpec(None, "int32")
_STRINGS = tf.TensorSpec([None], "string")


def define_subgraph(*input_signature: tf.TensorSpec) -> Any:
    """Returns a decorator that traces a function once, with `input_signature`."""
    return tf.function(input_signature=input_signature, autograph=False)


def assert_supported(condition: Tensor, rule: str, value: Tensor) -> Tensor:
    """Returns `value`, or raises InvalidArgumentError with `rule` if `condition` is false."""
    with tf.control_dependencies([tf.debugging.Assert(condition, [f"serve_encoded: {rule}"])]):
        return tf.identity(value)


def is_one_of(value: Tensor, *candidates: int | bytes) -> Tensor:
    return tf.reduce_any(tf.equal(value, candidates))


def has_prefix(content: Tensor, prefix: bytes) -> Tensor:
    return tf.strings.substr(content, 0, len(prefix)) == prefix


def read_bytes(content: Tensor, offset: Tensor, size: Tensor) -> Tensor:
    """Returns up to `size` bytes at each `offset`. An offset past the end gives no bytes."""
    return tf.strings.substr(content, tf.clip_by_value(offset, 0, tf.strings.length(content)), size)


def read_integer(content: Tensor, offset: Tensor, size: int, little_endian: Any = False) -> Tensor:
    """Returns the integer of `size` bytes at each `offset`. Only 4-byte integers are signed."""
    offset = tf.convert_to_tensor(offset)
    return tf.ensure_shape(_read_integer(content, offset, size, little_endian), offset.shape)


@define_subgraph(STRING, _INTEGERS, INTEGER, BOOLEAN)
def _read_integer(content: Tensor, offset: Tensor, size: Tensor, little_endian: Tensor) -> Tensor:
    fields = read_bytes(content, offset, tf.fill(tf.shape(offset), size))
    values = tf.cast(tf.io.decode_raw(fields, "uint8", fixed_length=4), "int32")
    positions = tf.where(little_endian, [0, 1, 2, 3], tf.maximum(size - [1, 2, 3, 4], 0))
    return tf.reduce_sum(tf.bitwise.left_shift(values, 8 * positions), -1)


def list_offsets(
    content: Tensor, start: Tensor, get_record_size: Callable[[Tensor], Tensor]
) -> Tensor:
    """Returns the offset of each consecutive record from `start` to the end of `content`."""
    end = tf.strings.length(content)

    def append_offset(offset: Tensor, offsets: Any) -> tuple[Tensor, Any]:
        size = tf.clip_by_value(get_record_size(offset), 1, end)  # A damaged size may be negative.
        return offset + size, offsets.write(offsets.size(), offset)

    initial = start, tf.TensorArray("int32", 0, dynamic_size=True, element_shape=())
    return tf.while_loop(lambda offset, _: offset < end, append_offset, initial)[1].stack()


@define_subgraph(_STRINGS, STRING)
def find_payloads(chunks: Tensor, prefix: Tensor) -> Tensor:
    """Returns the remainder of each of `chunks` that starts with `prefix`."""
    size = tf.strings.length(prefix)
    matches = tf.gather_nd(chunks, tf.where(tf.strings.substr(chunks, 0, size) == prefix))
    return tf.strings.substr(matches, size, -1)


def join_payloads(chunks: Tensor, prefix: bytes) -> Tensor:
    return tf.strings.reduce_join(find_payloads(chunks, prefix), 0)
