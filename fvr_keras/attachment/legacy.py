"""Layer names in `.keras` files of version 0.1.0.

That version renamed a regularized output layer to `NAME_before_fvr`, and gave `NAME` to the
activation after the regularizer.
"""

from fvr_keras.internal.graph import GraphTensor, Operation

_SUFFIX = "_before_fvr"


def get_original_name(name: str) -> str:
    return name.removesuffix(_SUFFIX)


def find_renamed_tensors(tensors: list[GraphTensor], path: str) -> list[GraphTensor]:
    """Returns the outputs of the renamed layer whose original path is `path`, if there is one."""
    return [tensor for tensor in tensors if tensor.path == path + _SUFFIX]


def find_split_activation(operations: dict[str, Operation], path: str) -> Operation | None:
    """Returns the activation of the layer at `path`, or None if that layer was not renamed."""
    return operations.get(get_original_name(path)) if path.endswith(_SUFFIX) else None
