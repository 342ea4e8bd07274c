"""A backbone's features for each example, computed once."""

import math
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops
from rich.console import Console
from rich.progress import track

from fvr_keras.data.dataset import Split
from fvr_keras.internal.constants import Tensor
from fvr_keras.models import vit
from fvr_keras.training.predictor import Predictor
from fvr_keras.training.transfer.disk_array import DiskArray

_BATCH_SIZE = 8
_MAX_FLOAT16 = float(np.finfo("float16").max)


class FeatureCache:
    """Caches the output of a network's `features` layer, by content hash or else by row index.

    Args:
        network: The frozen network.
        quiet: Whether to hide progress.
        unfrozen_blocks: The number of last blocks whose input `replace_inputs_with_tokens` returns.

    Attributes:
        token_shape: The shape of one example's tokens; empty without a transformer to unfreeze.
    """

    def __init__(self, network: keras.Model, quiet: bool, unfrozen_blocks: int = 0) -> None:
        self.network = network
        self.blocks = vit.count_blocks(network)
        self.token_shape: tuple[int, ...] = ()
        outputs = {"features": network.get_layer("features").output}
        if unfrozen_blocks and self.blocks > 1:
            tokens = vit.get_last_blocks_input(network, unfrozen_blocks)
            outputs["tokens"] = cast_to_float16(tokens)
            self.token_shape = tuple(tokens.shape[1:])
        backbone = keras.Model(network.input, outputs)
        # On a CPU, XLA speeds up transformers and slows down convolutions.
        self._predict = Predictor(backbone, batch_size=_BATCH_SIZE, jit_compile=self.blocks > 1)
        self._quiet = quiet
        self._features: dict[tuple[int, int], np.ndarray] = {}

    @property
    def is_empty(self) -> bool:
        return not self._features

    def get_features(self, split: Split) -> np.ndarray:
        keys = _list_keys(split)
        missing = [index for index, key in enumerate(keys) if key not in self._features]
        if missing:
            self._run_backbone(split.subset(np.array(missing)))
        return np.stack([self._features[key] for key in keys])

    def replace_inputs_with_features(self, split: Split) -> Split:
        return Split.whole(self.get_features(split), split.labels)

    def replace_inputs_with_tokens(self, split: Split) -> Split:
        """Computes the frozen blocks' outputs into a temporary file, and caches the features."""
        tokens = DiskArray(self.token_shape, "float16")
        self._run_backbone(split, tokens)
        return Split.whole(tokens, split.labels)

    def _run_backbone(self, split: Split, tokens: DiskArray | None = None) -> None:
        features = []
        for outputs, _ in track_batches(self._predict(split), split, _BATCH_SIZE, self._quiet):
            features.extend(outputs["features"])
            if tokens is not None:
                tokens.append(outputs["tokens"])
        self._features.update(zip(_list_keys(split), features, strict=True))


def cast_to_float16(tokens: Tensor) -> Tensor:
    return ops.cast(ops.clip(tokens, -_MAX_FLOAT16, _MAX_FLOAT16), "float16")


def track_batches(
    batches: Iterable[Any], split: Split, batch_size: int, quiet: bool
) -> Iterable[Any]:
    """Returns the `batches` of `split`, with a progress bar if standard error is a terminal."""
    console = Console(stderr=True)
    return track(
        batches,
        "Computing features",
        total=math.ceil(len(split) / batch_size),
        console=console,
        disable=quiet or not console.is_terminal,
    )


def _list_keys(split: Split) -> list[tuple[int, int]]:
    row_keys = split.keys if split.keys is not None else np.arange(split.inputs.shape[0])
    namespace = id(split.inputs) if split.keys is None else 0
    return [(namespace, key) for key in row_keys[split.rows].tolist()]
