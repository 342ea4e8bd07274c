"""Every use of private Keras APIs. Importing this module fails if one is missing."""

import collections
import contextlib
import functools
import inspect
import pkgutil
import sys
import threading
from collections.abc import Iterator
from typing import Any, Protocol

import keras

TESTED_VERSIONS = "Keras 3.16.0, keras-hub 0.34.1 and keras-cv 0.9.0"


def _create_version_error(name: str) -> ImportError:
    return ImportError(
        f"fvr_keras uses {name}, which is missing from the installed Keras {keras.__version__}. "
        f"The tested versions are {TESTED_VERSIONS}."
    )


def import_private_name(name: str) -> Any:
    """Returns the object at `name`, given as "module" or "module:attribute"."""
    try:
        return pkgutil.resolve_name(name if ":" in name else f"{name}:")
    except (ImportError, AttributeError) as error:
        raise _create_version_error(name) from error


def check_private_attributes(cls: type, *names: str) -> None:
    """Raises an ImportError unless `cls` or a base class defines or assigns each of `names`."""
    assigned = {name for base in cls.__mro__ for name in getattr(base, "__static_attributes__", ())}
    for name in names:
        if name not in assigned and not hasattr(cls, name):
            raise _create_version_error(f"{cls.__name__}.{name}")


def add_keras_cv_aliases() -> None:
    """Restores the five names that keras-cv imports and Keras 3.16 moved into `ops`."""
    package = "keras.src.backend.tensorflow"
    for name in ("core", "math", "nn", "numpy"):
        sys.modules[f"{package}.{name}"] = import_private_name(f"{package}.ops.{name}")
    convert_to_numpy = import_private_name(f"{package}.ops.core:convert_to_numpy")
    import_private_name(package).convert_to_numpy = convert_to_numpy


global_state = import_private_name("keras.src.backend.common.global_state")
get_tensor_mask = import_private_name("keras.src.backend.common.masking:get_keras_mask")
set_tensor_mask = import_private_name("keras.src.backend.common.masking:set_keras_mask")
convert_class_weight = import_private_name(
    "keras.src.trainers.data_adapters.data_adapter_utils:class_weight_to_sample_weights"
)
Functional = import_private_name("keras.src.models.functional:Functional")

check_private_attributes(keras.Layer, "_layers", "_losses", "_metrics", "_trainable")
check_private_attributes(keras.Layer, "_inbound_nodes", "_outbound_nodes")
check_private_attributes(keras.Model, "_compile_config", "_compile_loss", "_compile_metrics")
check_private_attributes(Functional, "_loss_tracker", "_nodes_by_depth")
check_private_attributes(keras.Optimizer, "_learning_rate", "_model_variables_moving_average")
check_private_attributes(keras.Sequential, "_functional")
check_private_attributes(keras.metrics.MeanMetricWrapper, "_direction", "_fn")


class Node(Protocol):
    """The attributes that this package reads from a Keras node: one call of an operation."""

    operation: Any
    input_tensors: list[keras.KerasTensor]
    outputs: list[keras.KerasTensor]


def list_all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns `layer` and its sublayers recursively, without duplicates, in topological order.

    The sublayers of a subclassed layer are in creation order.
    """
    sublayers = (sublayer for child in layer._layers for sublayer in list_all_layers(child))
    return list({id(sublayer): sublayer for sublayer in (layer, *sublayers)}.values())


def get_outermost_call() -> tuple[keras.Layer, bool | None]:
    """Returns the outermost layer on the call stack, and the `training` value of that call.

    The `training` argument of an inner layer is unreliable: Keras propagates the False of
    `backbone(x, training=False)` to later layers, and passes no value to a subclassed model whose
    `call` lacks the parameter. Keras does not store the outermost value, so this function inspects
    the call stack. In a compiled step, that happens only during tracing.
    """
    layer, training = None, None
    frame = inspect.currentframe()
    while frame is not None:
        function = frame.f_code.co_name
        if function in ("__call__", "stateless_call", "train_step"):
            owner, kwargs = frame.f_locals.get("self"), frame.f_locals.get("kwargs")
            if function == "train_step" and isinstance(owner, keras.Model):
                return layer, training is not False
            if isinstance(owner, keras.Layer) and kwargs is not None:
                layer, training = owner, kwargs.get("training")
        frame = frame.f_back
    return layer, training


def make_losses_thread_local(cls: type) -> type:
    """Makes the added losses of a layer class thread-local, so each replica has its own list.

    Keras shares one list between replica threads. After synchronized BatchNorm switches threads,
    a replica would also count the losses of other replicas.
    """

    def get_losses(layer: Any) -> list[Any]:
        return vars(layer._thread_state).setdefault("losses", [])

    def reset_losses(layer: Any, losses: list[Any]) -> None:
        layer._thread_state = threading.local()

    cls._losses = property(get_losses, reset_losses)  # type: ignore[attr-defined]
    return cls


@contextlib.contextmanager
def record_layer_outputs(layers: list[keras.Layer]) -> Iterator[list[tuple[keras.Layer, Any]]]:
    """Yields a list to which each call of one of `layers` appends (layer, output)."""
    record = []

    def patch_call(layer: keras.Layer) -> None:  # Keras has no forward hooks.
        call = layer.call

        @functools.wraps(call)
        def call_and_record(*args: Any, **kwargs: Any) -> Any:
            output = call(*args, **kwargs)
            record.append((layer, output))
            return output

        if "call" in vars(layer):
            restore.callback(vars(layer).update, call=call)
        else:
            restore.callback(vars(layer).pop, "call")
        vars(layer)["call"] = call_and_record

    with contextlib.ExitStack() as restore:
        for layer in layers:
            patch_call(layer)
        yield record


def set_layer_class(layer: keras.Layer, cls: type) -> None:
    """Changes the class of a built layer in place, so graphs that contain it stay valid."""
    layer.__class__ = cls


def get_nodes_by_depth(model: keras.Model) -> list[list[Node]]:
    """Returns the nodes of a Functional or built Sequential model, grouped by decreasing depth."""
    by_depth = (getattr(model, "_functional", None) or model)._nodes_by_depth
    levels = (by_depth[depth] for depth in sorted(by_depth, reverse=True))
    return [[node for node in level if not node.is_input] for level in levels]


def get_node_arguments(node: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    return node.arguments.args, node.arguments.kwargs


def create_layer_view(layer: Any, **overrides: Any) -> Any:
    """Returns a view of `layer` that overrides some attributes and shares its `__dict__`.

    A copy would become stale, because freezing, LoRA and quantization rebind layer attributes.
    """
    # Keras serializes an object under the name of its `__class__`.
    overrides = {"__class__": layer.__class__, **getattr(layer, "_overrides", {}), **overrides}
    # Keras rejects `quantize` on a subclass, so bind it to the original layer.
    attributes = overrides | {"_overrides": overrides, "quantize": layer.quantize}
    properties = {name: _create_constant_property(value) for name, value in attributes.items()}
    cls = overrides["__class__"]
    view: Any = object.__new__(type(cls.__name__, (cls,), properties))
    object.__setattr__(view, "__dict__", vars(layer))
    return view


def _create_constant_property(value: Any) -> property:
    return property(lambda _: value)


def create_uncompiled_view(model: keras.Model) -> keras.Model:
    """Returns a view of `model` that is saved without optimizer, loss and metrics."""
    state = ("optimizer", "loss", "_compile_loss", "_compile_metrics", "_loss_tracker")
    return create_layer_view(model, compiled=False, _metrics=[], **dict.fromkeys(state))


def get_compile_arguments(model: keras.Model) -> dict[str, Any]:
    """Returns the objects passed to `compile`. `get_compile_config` returns serialized copies."""
    if not getattr(model, "compiled", False):
        return {}
    return {**model._compile_config.config, "optimizer": model.optimizer}


def get_compiled_metrics(model: keras.Model) -> dict[str, keras.Metric]:
    """Returns the compiled metrics by log name. They exist only after the first step."""
    if not (compiled := model._compile_metrics):
        return {}
    return dict(zip(compiled.result(), compiled.metrics, strict=False))


@contextlib.contextmanager
def restore_name_counters() -> Iterator[None]:
    """Restores Keras's automatic name counters on exit, so repeated builds get the same names."""
    counts = global_state.get_global_attribute(
        "object_name_uids", collections.defaultdict(int), True
    )
    saved_counts = dict(counts)
    try:
        yield
    finally:
        counts.clear()
        counts.update(saved_counts)


def is_lower_better(metric: keras.Metric) -> bool | None:
    """Returns the direction that Keras callbacks use for `metric`, or None if it is unknown."""
    return {"down": True, "up": False}.get(getattr(metric, "_direction", None) or "")


def get_learning_rate_source(optimizer: keras.Optimizer) -> Any:
    """Returns the variable, schedule or function behind `optimizer.learning_rate`."""
    return optimizer._learning_rate


def get_moving_averages(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Returns the average of each trainable variable, for a built optimizer with `use_ema`."""
    return optimizer._model_variables_moving_average


def get_metric_definition(metric: keras.Metric) -> Any:
    """Returns the function that a metric averages, or else its class."""
    return getattr(metric, "_fn", type(metric))


def rebuild_model(
    original: keras.Model, graph: list[Any], replacements: dict[Any, Any]
) -> keras.Model:
    """Returns a model with the class and state of `original`, and a new graph.

    Args:
        original: A Functional or Sequential model.
        graph: The arguments of Keras's constructor: inputs and outputs, or a list of layers.
        replacements: Maps old layers to new ones, for attributes of `original` that hold layers.
    """

    def replace_layers(value: Any) -> Any:
        if isinstance(value, list) and any(isinstance(item, keras.Layer) for item in value):
            return [replace_layers(item) for item in value]
        return (replacements.get(value) or value) if isinstance(value, keras.Layer) else value

    cls: Any = type(original)
    model = cls.__new__(cls)  # The subclass constructor would create new layers.
    base = keras.Sequential if isinstance(original, keras.Sequential) else Functional
    base.__init__(model, *graph, name=original.name)
    model.dtype_policy = original.dtype_policy
    if base is Functional:
        model.output_names = list(original.output_names)
    if compiled := get_compile_arguments(original):
        keras.Model.compile(model, **compiled, auto_scale_loss=False)
    for name, value in vars(original).items():
        if not (name in vars(model) or name.startswith("_self_") or inspect.isroutine(value)):
            setattr(model, name, None if name == "predict_function" else replace_layers(value))
    # The public `trainable` setter would overwrite the flag of every sublayer.
    vars(model).update(_trainable=original.trainable, _auto_config=original._auto_config)
    return model
