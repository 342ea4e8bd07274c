"""`attach`, `export` and `GradCAM` on the classifiers of keras-hub and keras-cv."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from fvr_keras.attachment import attach, detach
from fvr_keras.exporting import export
from fvr_keras.gradcam import GradCAM
from fvr_keras.penalty.layer import find_regularizers

IMAGES = np.random.default_rng(0).uniform(0, 255, (4, 16, 32, 3)).astype("float32")
LABELS = np.array([0, 1, 2, 0])


def build_hub_classifier():
    hub = pytest.importorskip("keras_hub")
    backbone = hub.models.ResNetBackbone([64], [3], [64], [1], [1], block_type="basic_block")
    converter = hub.layers.ResNetImageConverter(image_size=(16, 16), scale=1 / 255)
    preprocessor = hub.models.ResNetImageClassifierPreprocessor(converter)
    return hub.models.ResNetImageClassifier(backbone, 3, preprocessor, activation="softmax")


def build_cv_classifier():
    cv = pytest.importorskip("keras_cv")
    backbone = cv.models.ResNetBackbone(
        stackwise_filters=[64],
        stackwise_blocks=[1],
        stackwise_strides=[1],
        include_rescaling=True,
        block_type="basic_block",
    )
    model = cv.models.ImageClassifier(backbone, 3)
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


@pytest.mark.parametrize("build", [build_hub_classifier, build_cv_classifier])
def test_attached_task_keeps_class_preprocessing_and_weight_files(build, tmp_path):
    model = build()
    attached = attach(model)
    assert isinstance(attached, type(model))
    assert type(detach(attached)) is type(model)
    assert attached.backbone is model.backbone
    logs = attached.fit(IMAGES, LABELS, verbose=0).history
    assert sum(name.endswith("_variance") for name in logs) == 2
    expected = model.predict(IMAGES, verbose=0)
    np.testing.assert_allclose(attached.predict(IMAGES, verbose=0), expected, atol=1e-6)
    assert not find_regularizers(detach(attached))

    for source, target in ((model, attached), (attached, model)):
        source.save_weights(tmp_path / "model.weights.h5")
        target.set_weights([np.ones(weight.shape) for weight in target.weights])
        target.load_weights(tmp_path / "model.weights.h5")
    find_regularizers(attached)[0].gamma = 0.5
    attached.save(tmp_path / "attached.keras")
    reloaded = keras.saving.load_model(tmp_path / "attached.keras")
    assert isinstance(reloaded, type(model))
    assert [(site.gamma, site.role) for site in find_regularizers(reloaded)] == [
        (0.5, "features"),
        ("auto", "logits"),
    ]
    assert set(reloaded.fit(IMAGES, LABELS, verbose=0).history) == set(logs)
    export(attached, tmp_path / "exported.keras")
    for name in ("attached.keras", "exported.keras"):
        reloaded = keras.saving.load_model(tmp_path / name)
        np.testing.assert_allclose(reloaded.predict(IMAGES, verbose=0), expected, atol=1e-5)
    export(attached, tmp_path / "saved")
    loaded = tf.saved_model.load(tmp_path / "saved")
    np.testing.assert_allclose(loaded.serve(IMAGES)["probabilities"], expected, atol=1e-5)


def test_preset_of_attached_task_loads(tmp_path):
    attached = attach(model := build_hub_classifier())
    with pytest.warns(UserWarning, match="no regularizers"):
        attached.save_to_preset(str(tmp_path))
    loaded = type(model).from_preset(str(tmp_path))
    np.testing.assert_allclose(loaded(IMAGES), model(IMAGES), atol=1e-5)


def test_gradcam_covers_only_the_preprocessor_crop():
    maps = GradCAM(build_hub_classifier(), method="layercam")(IMAGES)
    assert not maps[..., :8].any()
    assert not maps[..., 24:].any()
    assert maps.max() == pytest.approx(1)
