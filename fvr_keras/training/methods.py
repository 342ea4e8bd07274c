"""The table of methods that a comparison can train. Importable without Keras."""

import dataclasses
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from fvr_keras.internal.constants import MIXINGS
from fvr_keras.training.settings import Settings, Site

if TYPE_CHECKING:
    import keras


@dataclasses.dataclass(frozen=True)
class Method:
    """The definition of a method. In "dropout:0.2", the strength 0.2 replaces `value`.

    Attributes:
        setting: The field of `Settings` that receives `value`. Methods joined by "+" must differ
            in it.
        value: The strength or choice. None keeps the value of the shared settings.
        takes_strength: Whether the name accepts a ":strength" suffix.
        is_additive: Whether `value` is added to the shared setting instead of replacing it.
        sites: The sites to penalize. Empty keeps the shared sites.
        control_setting: A boolean field of `Settings` that a strength of 0 turns on.
        shared_defaults: Settings that the method needs. If unset, all compared methods get them.
        apply_to_model: For `fvr.compare`: takes a new compiled model, the arguments of `fit` (to
            update in place) and `value`, and returns the compiled model to train.
    """

    setting: str | None = None
    value: Any = None
    takes_strength: bool = True
    is_additive: bool = False
    sites: tuple[Site, ...] = ()
    control_setting: str | None = None
    shared_defaults: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    apply_to_model: Callable[[keras.Model, dict[str, Any], Any], keras.Model] | None = None

    @property
    def supports_user_models(self) -> bool:
        return self.setting in (None, "gamma") or self.apply_to_model is not None

    def get_changes(self, settings: Settings) -> dict[str, Any]:
        """Returns the fields of `settings` that this method replaces, with their new values."""
        if self.setting is None:
            return {}
        shared_value = getattr(settings, self.setting)
        changes = {self.setting: shared_value if self.value is None else self.value}
        if self.is_additive:
            changes[self.setting] += shared_value or 0.0
        if self.sites:
            changes["sites"] = self.sites
        if self.control_setting and self.value == 0:
            changes[self.control_setting] = True
        return changes


def _import_lazily(name: str) -> Callable[..., keras.Model]:
    """Returns a function that calls `name`, given as "module:function" within `regularizers`."""
    return lambda *args: pkgutil.resolve_name(f"fvr_keras.training.regularizers.{name}")(*args)


METHOD_TABLE: dict[str, Method] = {
    "baseline": Method(takes_strength=False),
    "fvr": Method("gamma"),
    "fvr_features": Method("gamma", sites=("features",)),
    "fvr_logits": Method("gamma", sites=("logits",)),
    "l1": Method("l1", 1e-6, shared_defaults={"optimizer": "sgd"}),
    "l2": Method("weight_decay", 5e-4, is_additive=True, shared_defaults={"optimizer": "sgd"}),
    "weight_decay": Method(
        "weight_decay", 0.01, apply_to_model=_import_lazily("optimizer:apply_weight_decay")
    ),
    "dropout": Method("dropout", 0.5, apply_to_model=_import_lazily("dropout:apply_dropout")),
    "label_smoothing": Method(
        "label_smoothing",
        0.1,
        apply_to_model=_import_lazily("label_smoothing:apply_label_smoothing"),
    ),
    "early_stopping": Method(
        "early_stopping", 5, apply_to_model=_import_lazily("early_stopping:apply_early_stopping")
    ),
    "ema": Method("ema", 0.99, apply_to_model=_import_lazily("optimizer:apply_ema")),
    "vat": Method("vat", 8.0, shared_defaults={"precision": "float32"}),
    "ddc": Method("ddc", 0.25, control_setting="ddc_control"),
    **{name: Method("mixing", name, takes_strength=False) for name in MIXINGS},
}
METHODS = tuple(METHOD_TABLE)


def parse_method(method: str) -> list[Method]:
    """Returns the parts of a name such as "mixup+fvr:0.02", each with its strength."""
    parts = [_parse_part(part) for part in method.split("+")]
    changed_settings = [part.setting for part in parts if part.setting]
    if len(set(changed_settings)) < len(changed_settings):
        raise ValueError(f"The parts of a method must not set the same thing. Received: {method!r}")
    return parts


def apply_method(settings: Settings, method: str) -> Settings:
    """Returns `settings` as changed by `method`. Gamma is 0 unless it has an FVR part."""
    changes: dict[str, Any] = {"gamma": 0.0}
    for part in parse_method(method):
        changes |= part.get_changes(settings)
    return settings.replace(**changes)


def reset_method_settings(settings: Settings) -> Settings:
    """Resets the fields that vary between the runs of a comparison to their defaults."""
    names = {"seed", "sites"}
    for method in METHOD_TABLE.values():
        names.update(filter(None, (method.setting, method.control_setting)))
    # An additive method depends on the shared value.
    names -= {method.setting for method in METHOD_TABLE.values() if method.is_additive}
    if settings.removes_image_mean:  # This mixing changes the network.
        names.remove("mixing")
    defaults = {field.name: field.default for field in dataclasses.fields(Settings)}
    return settings.replace(**{name: defaults[name] for name in names})


def resolve_shared_settings(settings: Settings, methods: Sequence[str]) -> Settings:
    """Applies the `shared_defaults` of every method, so that all train under equal conditions."""
    defaults: dict[str, Any] = {}
    for method in methods:
        apply_method(settings, method)  # Validates the method before any data is read.
        for part in parse_method(method):
            if part.value:
                defaults |= part.shared_defaults
    return settings.replace(
        **{name: getattr(settings, name) or value for name, value in defaults.items()}
    )


def _parse_part(part: str) -> Method:
    name, _, strength = part.partition(":")
    if name not in METHOD_TABLE:
        raise ValueError(f"A method must be one of {', '.join(METHOD_TABLE)}. Received: {name!r}")
    if not strength:
        return METHOD_TABLE[name]
    if not METHOD_TABLE[name].takes_strength:
        raise ValueError(f"{name} takes no strength. Received: {part!r}")
    takes_integer = isinstance(METHOD_TABLE[name].value, int)
    try:
        value = int(strength) if takes_integer else float(strength)
    except ValueError:
        kind = "a whole number" if takes_integer else "a number"
        raise ValueError(f"A method's strength must be {kind}. Received: {part!r}") from None
    return dataclasses.replace(METHOD_TABLE[name], value=value)
