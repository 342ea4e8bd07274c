import gc
import os

import hypothesis
import numpy as np
import pytest
import wrapt

os.environ.setdefault("NO_GCE_CHECK", "true")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # The CLI sets this too.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# The test models are small, so XLA compilation takes longer than execution.
XLA_FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
os.environ.setdefault("XLA_FLAGS", " ".join(XLA_FLAGS))
# Each xdist worker has one core, and idle threads of these pools busy-wait.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 300:  # Very large timeouts raise OverflowError.
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"

hypothesis.settings.register_profile(
    "quick", max_examples=20, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")

gc.set_threshold(100_000)  # The CLI sets this too.


def pytest_collection_finish():
    gc.freeze()  # Excludes the imported modules from later garbage collections.


@wrapt.when_imported("tensorflow")
def split_cpu_into_four_devices(tf):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)


@pytest.fixture(scope="session")
def images_npz(tmp_path_factory):
    """An .npz of 8x8 RGB images whose class is their brightest channel: 45 train, 21 test."""
    rng = np.random.default_rng(0)
    labels = np.arange(66) % 3
    images = rng.integers(0, 160, (66, 8, 8, 3)) + 60 * np.eye(3, dtype=int)[labels, None, None]
    images = images.astype("uint8")
    path = tmp_path_factory.mktemp("data") / "pictures.npz"
    np.savez(
        path,
        x_train=images[:45],
        y_train=labels[:45],
        x_test=images[45:],
        y_test=labels[45:],
        class_names=["red", "green", "blue"],
    )
    return str(path)


@pytest.fixture(scope="session")
def create_pretrained_model():
    """Returns `models.create` for real weights. Skips the test only if the hub is unreachable."""
    pytest.importorskip("keras_hub")
    from fvr_keras import models

    def create_model(name, num_classes):
        try:
            return models.create(name, num_classes, weights="imagenet")
        except ConnectionError as error:
            pytest.skip(str(error))

    return create_model


@pytest.fixture(scope="session")
def imagenet_resnet18(create_pretrained_model):
    return create_pretrained_model("resnet18", 1000)


@pytest.fixture
def small_networks(monkeypatch):
    """Replaces every model with a fast single convolution that has the standard layer names."""
    import keras

    from fvr_keras import models

    def create_model(name, num_classes, input_shape, weights, **options):
        inputs = keras.Input(input_shape)
        x = keras.layers.Conv2D(6, 3, padding="same", use_bias=False)(inputs / 64 - 2)
        x = keras.layers.BatchNormalization(momentum=0.5, name="feature_map")(x)
        if name == "enet":
            x = keras.layers.AveragePooling2D(2, name="features")(x)
            head = keras.layers.Conv2DTranspose(num_classes, 2, 2, name="logits")
        else:
            x = keras.layers.GlobalAveragePooling2D(name="features")(x)
            head = keras.layers.Dense(num_classes, name="logits", dtype="float32")
        return keras.Model(inputs, head(x))

    monkeypatch.setattr(models, "create", create_model)


@pytest.fixture
def skip_saved_model(monkeypatch):
    """Makes a finished run export only `model.keras`, for tests that never read its SavedModel."""
    from fvr_keras.training import finalization

    export_run = finalization.export_run

    def export_keras_file(run, network, path, *arguments):
        if path.suffix == ".keras":
            export_run(run, network, path, *arguments)

    monkeypatch.setattr(finalization, "export_run", export_keras_file)
