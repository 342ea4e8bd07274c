import keras
import numpy as np
import tensorflow as tf

import fvr_keras as fvr


def test_saved_model_exports_inside_a_strategy_scope(tmp_path):
    inputs = np.random.default_rng(0).random((4, 5), "float32")
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dense(3)]
        model = fvr.attach(keras.Sequential([keras.Input((5,)), *layers]))
        fvr.export(model, tmp_path / "model")
    exported = tf.saved_model.load(str(tmp_path / "model"))
    np.testing.assert_allclose(exported.serve(inputs)["logits"], model(inputs), atol=1e-6)
