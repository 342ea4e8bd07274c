"""The user's request: every setting that determines the result of a run."""

import dataclasses
import math
from typing import Any, Literal, Self, get_args, get_origin

from fvr_keras.internal.constants import FOLD_COUNT, MIXINGS, Mixing
from fvr_keras.penalty.config import Gamma, check_gamma

Site = Literal["features", "logits"]
SITES: tuple[Site, ...] = get_args(Site)
OptimizerName = Literal["sgd", "muon", "adamw"]
Precision = Literal["float32", "mixed_float16", "mixed_bfloat16"]
READER_OPTIONS = ("split_file", "masks_directory", "label_column", "split_column", "group_column")
SEARCHED_SETTINGS = (
    "gamma",
    "sites",
    "learning_rate",
    "weight_decay",
    "dropout",
    "label_smoothing",
    "ema",
    "epochs",
    "augmentation",
    "mixing",
)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The settings of a run. Those that are None get a default for the data and the model."""

    data: str
    """digits, moons, a tensorflow-datasets name, an .npz, a CSV list or a directory."""
    model: str | None = None
    """mlp, convnet, resnet18, enet, ..., or your own as FILE.py:FUNCTION. Default: by data."""
    weights: str | None = None
    """imagenet, a keras-hub preset, or none. Large images, also with masks, default to DINOv2."""
    start: str | None = dataclasses.field(default=None, kw_only=True)
    """An earlier run to start from, for more epochs, more examples or new classes."""
    unfreeze: int | Literal["auto"] | None = dataclasses.field(default=None, kw_only=True)
    """The number of final backbone blocks to fine-tune. By default selected on validation data."""
    metric: Literal["accuracy", "balanced_accuracy", "miou"] | None = dataclasses.field(
        default=None, kw_only=True
    )
    """The score that is compared and tuned, and that the class biases are adjusted for."""
    gamma: Gamma = "auto"
    """The weight of the variance penalty at each site. 0 turns it off."""
    sites: tuple[Site, ...] = SITES
    """The layers whose variance is penalized."""
    epochs: int | None = None
    seed: int = 0
    """Seeds the initial weights, the batch order, the augmentation and the validation split."""

    image_size: tuple[int, ...] | None = None
    """The side, or the height and width, that images are resized to."""
    channels: Literal[1, 3] | None = None
    validation_fraction: float = 0.1
    """The fraction of the training set held out, if the data has no validation split."""
    fraction: float = 1.0
    """The fraction of each class to train on."""
    first_classes: int | None = None
    """Use only the first N classes."""
    label_noise: float = 0.0
    """The fraction of training labels to permute."""
    test_data: str | None = None
    """Test on this data instead, to measure a domain shift."""
    test_fold: int = 0
    """The fold to test on, from 0 to 4, if the data has no test split."""
    split_file: str | None = dataclasses.field(default=None, kw_only=True)
    """A file that assigns examples to splits, relative to the data directory."""
    masks_directory: str | None = dataclasses.field(default=None, kw_only=True)
    """The directory of the segmentation masks, relative to the data directory."""
    label_column: str | None = dataclasses.field(default=None, kw_only=True)
    """The CSV column that holds the labels."""
    split_column: str | None = dataclasses.field(default=None, kw_only=True)
    """The CSV column that assigns examples to splits."""
    group_column: str | None = dataclasses.field(default=None, kw_only=True)
    """The CSV column of group IDs, such as patients. A group stays within one split."""
    augmentation: tuple[str, ...] | None = None
    """Any of crop, flip, resized_crop, rand_augment and cutout. An empty list disables it."""

    batch_size: int | None = None
    """The global batch size, rounded up to a multiple of the device count."""
    optimizer: OptimizerName | None = None
    learning_rate: float | None = None
    momentum: float = 0.9
    nesterov: bool = True
    weight_decay: float | None = None
    """L2 as in PyTorch for sgd, and for muon outside convolutions; decoupled for adamw."""
    schedule: Literal["cosine", "step", "poly", "constant"] = "cosine"
    drops: tuple[float, ...] = (0.5, 0.75)
    """When the step schedule divides the learning rate by ten, as fractions of the run."""
    warmup: float = 0.05
    """The fraction of the run over which the learning rate rises linearly."""
    precision: Precision | None = None
    """By default mixed where the device and the model are faster with it."""
    batch_norm: Literal["per_device", "synchronized"] | None = dataclasses.field(
        default=None, kw_only=True
    )
    """By default per device if each has 16 examples. Synchronized gives one device's result."""
    calibrate: bool = True
    """Fit a temperature on the validation split and fold it into the model."""

    l1: float = 0.0
    dropout: float = 0.0
    """The rate of a dropout layer before the logits."""
    label_smoothing: float = 0.0
    ema: float = dataclasses.field(default=0.0, kw_only=True)
    """The momentum of an exponential moving average of the weights. 0 turns it off."""
    early_stopping: int = dataclasses.field(default=0, kw_only=True)
    """Stop after this many epochs without a better validation score. 0 turns it off."""
    mixing: Mixing | None = None
    vat: float = 0.0
    """The radius of virtual adversarial training, as for a normalized 32x32 color image."""
    ddc: float = 0.0
    """The weight of deep domain confusion with the unlabeled training images of test_data."""
    ddc_control: bool = dataclasses.field(default=False, kw_only=True)
    """Include those images in each batch even at ddc=0, to isolate the effect of BatchNorm."""

    def __post_init__(self) -> None:
        check_gamma(self.gamma)
        for field in dataclasses.fields(self):
            _check_choice(field, getattr(self, field.name))
        for name, (rule, is_valid) in _RULES.items():
            value = getattr(self, name)
            if value is not None and not is_valid(value):
                raise ValueError(f"{name} must be {rule}. Received: {value}")
        if self.adapts and self.test_data is None:
            raise ValueError("ddc needs test_data: the domain to adapt to.")
        if self.vat and self.precision not in (None, "float32"):
            raise ValueError(f"vat needs float32 precision. Received: {self.precision}")
        if self.l1 and self.optimizer not in (None, "sgd"):
            raise ValueError(f"l1 needs the sgd optimizer. Received: {self.optimizer}")

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in values.items()
        }
        return cls(**fields)

    @property
    def adapts(self) -> bool:
        """Whether each batch also holds unlabeled images of `test_data`."""
        return bool(self.ddc) or self.ddc_control

    @property
    def removes_image_mean(self) -> bool:
        """Whether the mixing method requires a network that subtracts each image's mean."""
        return self.mixing is not None and MIXINGS[self.mixing].removes_image_mean

    @property
    def data_settings(self) -> Settings:
        """A copy with only the settings that determine which data is loaded."""
        names = ("data", "image_size", "channels", "first_classes", "test_data")
        return Settings(**{name: getattr(self, name) for name in (*names, *READER_OPTIONS)})

    @property
    def traced_settings(self) -> Self:
        """A copy without the settings that can change without retracing the training step."""
        return self.replace(
            seed=0, test_fold=0, gamma=0.0, sites=SITES, augmentation=None, early_stopping=0
        )

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)


_FRACTION = ("at least 0 and below 1", lambda value: 0 <= value < 1)
_NON_NEGATIVE = ("finite and not negative", lambda value: 0 <= value < math.inf)
_POSITIVE = ("finite and above 0", lambda value: 0 < value < math.inf)
_RULES: dict[str, tuple[str, Any]] = {
    **dict.fromkeys(["epochs", "batch_size", "learning_rate"], _POSITIVE),
    **dict.fromkeys(["weight_decay", "l1", "vat", "ddc", "early_stopping"], _NON_NEGATIVE),
    **dict.fromkeys(
        ["validation_fraction", "momentum", "warmup", "dropout", "label_smoothing", "ema"],
        _FRACTION,
    ),
    "seed": ("from 0 to 2147483647", lambda seed: 0 <= seed < 2**31),
    "unfreeze": ("auto or at least 0", lambda blocks: blocks == "auto" or blocks >= 0),
    "test_fold": (f"from 0 to {FOLD_COUNT - 1}", lambda fold: 0 <= fold < FOLD_COUNT),
    "first_classes": ("at least 2", lambda count: count >= 2),
    "fraction": ("above 0 and at most 1", lambda value: 0 < value <= 1),
    "label_noise": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "drops": (
        "fractions of the run, from 0 to 1",
        lambda drops: all(0 < drop < 1 for drop in drops),
    ),
    "sites": ("features, logits or both", lambda sites: sites and set(sites) <= set(SITES)),
    "image_size": ("one or two sizes above 0", lambda size: len(size) in (1, 2) and min(size) > 0),
}


def _check_choice(field: dataclasses.Field[Any], value: object) -> None:
    if field.name in ("gamma", "unfreeze") or value is None:
        return
    for annotation in (field.type, *get_args(field.type)):
        if (
            get_origin(annotation) is Literal
            and field.name != "sites"
            and value not in get_args(annotation)
        ):
            raise ValueError(
                f"{field.name} must be one of {get_args(annotation)}. Received: {value!r}"
            )
