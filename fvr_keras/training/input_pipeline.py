"""The stream of batches that `Objective` trains on."""

from collections.abc import Sequence
from typing import Any

import keras

from fvr_keras.data.batches import TrainingBatches
from fvr_keras.training.job import Job, Statistics

_KEYS = ("inputs", "targets", "target_inputs")


def create_batch_sources(job: Job, statistics: Statistics) -> list[TrainingBatches]:
    """Returns the batches of the training split and, for DDC, of the target domain."""
    splits = filter(None, (job.dataset.train, job.target_domain))
    return [job.create_batches(split, statistics) for split in splits]


def build_input_pipeline(job: Job, sources: Sequence[TrainingBatches], first_step: int) -> Any:
    """Returns the input of `fit`: this worker's shard of each batch from `first_step` on."""
    devices = job.devices
    replica_batch_size = job.config.batch_size // devices.replicas
    replicas = devices.local_replicas
    shard = slice(replicas.start * replica_batch_size, replicas.stop * replica_batch_size)
    streams = [source.stream(first_step, shard, as_floats=False) for source in sources]
    if keras.backend.backend() != "tensorflow":
        return ((to_batch_dict(*pairs),) for pairs in zip(*streams, strict=True))
    import tensorflow as tf

    combine_streams = tf.autograph.experimental.do_not_convert(to_batch_dict)
    batches = tf.data.Dataset.zip(tuple(streams)).map(combine_streams)
    if devices.strategy is None:
        return batches
    replica_batches = batches.rebatch(replica_batch_size, drop_remainder=True)
    return devices.strategy.distribute_datasets_from_function(lambda _: replica_batches)


def to_batch_dict(labeled: tuple[Any, Any], unlabeled: tuple[Any, ...] = ()) -> dict[str, Any]:
    return dict(zip(_KEYS, (*labeled, *unlabeled[:1]), strict=False))
