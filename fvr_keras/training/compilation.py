"""Builds a job's network and optimizer, and compiles its objective."""

import dataclasses
import math
import random
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from fvr_keras import optimizers
from fvr_keras.data.batches import input_statistics
from fvr_keras.internal.graph import is_dense_network
from fvr_keras.models import vit
from fvr_keras.training import checkpoint
from fvr_keras.training.batch_norm import synchronize_batch_norm
from fvr_keras.training.cpu_kernels import optimize_for_cpu
from fvr_keras.training.data_setup import build_registered_network
from fvr_keras.training.device_loop import DeviceLoop
from fvr_keras.training.input_pipeline import build_input_pipeline, create_batch_sources
from fvr_keras.training.job import Job, Statistics
from fvr_keras.training.objective import Objective
from fvr_keras.training.predictor import Predictor
from fvr_keras.training.settings import Settings


@dataclasses.dataclass(frozen=True)
class CompiledObjective:
    """A compiled objective that can train several runs without retracing."""

    objective: Objective
    statistics: Statistics
    initial_optimizer_state: list[np.ndarray]
    float32_network: keras.Model
    predict: Predictor
    _predict_in_float32: Predictor
    device_loop: DeviceLoop | None

    @property
    def variables(self) -> checkpoint.Variables:
        return checkpoint.get_named_variables(
            network=self.objective.network.variables,
            adversary=getattr(self.objective.adversary, "variables", ()),
            optimizer=self.objective.optimizer.variables,
        )

    def get_float32_predictor(self) -> Predictor:
        """Returns a predictor with the current weights that matches the saved float32 model."""
        if self.float32_network is self.objective.network:
            return self.predict
        copy_variables(self.objective.network, self.float32_network)
        return self._predict_in_float32

    def reset(self, initial_network: keras.Model, settings: Settings) -> None:
        """Resets every variable to the start of a run of `settings` from `initial_network`."""
        objective = self.objective
        copy_variables(initial_network, objective.network)
        # Not `set_weights`, which misses the optimizer inside a LossScaleOptimizer.
        for variable, value in zip(
            objective.optimizer.variables, self.initial_optimizer_state, strict=True
        ):
            variable.assign(value)
        objective.set_gamma(settings)
        if objective.adversary is not None:
            objective.adversary.seed_generator.state.assign([settings.seed, 0])

    def fit(self, job: Job, epochs: range, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        """Trains `epochs` (0-based). The batches are the same with and without a `DeviceLoop`."""
        if not epochs:
            return
        arguments = {
            "initial_epoch": epochs.start,
            "epochs": epochs.stop,
            "callbacks": callbacks,
            "shuffle": False,
            "verbose": 0,
        }
        step_count, sources = job.steps_per_epoch, create_batch_sources(job, self.statistics)
        if self.device_loop and all(source.fits_on_device for source in sources):
            self.device_loop.fit(sources, epochs, step_count, **arguments)
        else:
            batches = build_input_pipeline(job, sources, epochs.start * step_count)
            self.objective.fit(batches, steps_per_epoch=step_count, **arguments)


def build_network(job: Job, statistics: Any, precision: str = "float32") -> keras.Model:
    previous_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(precision)
    if job.build is build_registered_network:
        # These networks draw only from Python's generator. Setting TensorFlow's seed would clear
        # its kernel cache, so that every run would optimize the shared training step again.
        random.seed(job.settings.seed)
    else:
        keras.utils.set_random_seed(job.settings.seed)
    try:
        return job.build(job.settings, job.source, statistics)
    finally:
        keras.config.set_dtype_policy(previous_policy)


def copy_variables(source: keras.Model, target: keras.Model) -> None:
    """Copies the weights and, unlike `set_weights`, the random state of dropout."""
    for value, variable in zip(source.variables, target.variables, strict=True):
        variable.assign(value.numpy())


def compile_objective(job: Job) -> CompiledObjective:
    settings, config, source, devices = job.settings, job.config, job.source, job.devices
    statistics = input_statistics(source.train, centred=settings.removes_image_mean)
    with devices.scope():
        network = build_network(job, statistics, config.precision)
        # Scores must be those of the float32 model that gets saved.
        is_mixed = config.precision != "float32"
        float32_network = build_network(job, statistics) if is_mixed else network
    if devices.is_single_cpu and config.precision != "mixed_float16":
        optimize_for_cpu(network)
    elif config.synchronizes_batch_norm:
        synchronize_batch_norm(network)
    class_counts = source.task.count_classes(source.train, source.num_classes)
    class_weights = source.task.compute_class_weights(class_counts)
    objective = Objective(
        network, settings, devices, np.sqrt(statistics[1]), source.task, class_weights, class_counts
    )
    with devices.scope():
        optimizer = _create_optimizer(job, network)
        if settings.ema:  # As attributes, because a user's model brings its own optimizer.
            optimizer.use_ema, optimizer.ema_momentum = True, settings.ema
        objective.compile(
            _add_loss_scaling(optimizer, job),
            jit_compile=False if devices.strategy else vit.count_blocks(network) > 1 or "auto",
            auto_scale_loss=False,
        )
        objective.optimizer.build(objective.trainable_variables)
    state = [variable.numpy() for variable in objective.optimizer.variables]
    predictors = Predictor(network, devices), Predictor(float32_network, devices)
    loop = None
    if _should_use_device_loop(job, network):
        loop = DeviceLoop(objective, create_batch_sources(job, statistics))
    return CompiledObjective(objective, statistics, state, float32_network, *predictors, loop)


def _create_optimizer(job: Job, network: keras.Model) -> keras.Optimizer:
    settings, config, steps = job.settings, job.config.optimizer, job.config.total_steps
    if config is None:
        optimizer = getattr(network, "optimizer", None) or keras.optimizers.Adam()
        return getattr(optimizer, "inner_optimizer", optimizer)
    schedule = optimizers.learning_rate_schedule(
        settings.schedule,
        config.learning_rate,
        steps,
        warmup_steps=math.floor(settings.warmup * steps),
        drop_steps=[round(fraction * steps) for fraction in settings.drops],
    )
    if config.name == "adamw":
        return keras.optimizers.AdamW(schedule, weight_decay=config.weight_decay)
    return {"sgd": optimizers.SGD, "muon": optimizers.Muon}[config.name](
        schedule, settings.momentum, settings.nesterov, l2=config.weight_decay, l1=settings.l1
    )


def _add_loss_scaling(optimizer: keras.Optimizer, job: Job) -> keras.Optimizer:
    if job.config.precision != "mixed_float16":
        return optimizer
    if job.devices.strategy:
        return _JointLossScale(optimizer)
    return keras.optimizers.LossScaleOptimizer(optimizer)


class _JointLossScale(keras.optimizers.LossScaleOptimizer):
    """Skips a step if any replica overflows. Keras checks only the first, and applies the NaN.

    The class name is part of the checkpoint keys.
    """

    def check_finite(self, grads: Any) -> Any:
        import tensorflow as tf

        overflows = tf.cast(~super().check_finite(grads), "float32")
        return tf.distribute.get_replica_context().all_reduce("SUM", overflows) == 0


def _should_use_device_loop(job: Job, network: keras.Model) -> bool:
    """Whether the job has one device, and calling a step takes a large part of the step's time."""
    if job.devices.strategy or keras.backend.backend() not in ("tensorflow", "jax"):
        return False
    # On a CPU, convolutions take far longer than the call, and XLA slows them down in a loop.
    return bool(job.devices.gpus) or is_dense_network(network)
