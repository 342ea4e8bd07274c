import importlib.util
import subprocess
import sys
import threading

import keras
import numpy as np
import pytest

from fvr_keras.internal import private_keras


def test_list_all_layers_includes_nested_models():
    dense = keras.layers.Dense(1)
    inner = keras.Sequential([dense])
    outer = keras.Sequential([inner])
    assert private_keras.list_all_layers(outer) == [outer, inner, dense]


def test_private_model_attributes_exist():
    dense = keras.layers.Dense(1, name="dense")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile("sgd", "mse")
    assert type(keras.Model(model.inputs, model.outputs)) is private_keras.Functional
    assert private_keras.get_nodes_by_depth(model)[-1][0].operation is dense
    assert private_keras.get_compile_arguments(model)["loss"] == "mse"
    # These attributes are only assigned, so a rename in Keras would raise no error.
    assert {"_inbound_nodes", "_outbound_nodes", "_trainable"} <= vars(dense).keys()
    assert {"_compile_loss", "_compile_metrics", "_loss_tracker", "_metrics"} <= vars(model).keys()


def test_outermost_call_ignores_inner_training_arguments():
    calls = []

    class Outer(keras.Layer):
        def build(self, shape):
            self.inner = keras.layers.Lambda(self.record_call)

        def record_call(self, x):
            calls.append(private_keras.get_outermost_call())
            return x

        def call(self, x, training=None):
            return self.inner(x, training=False)

    outer = Outer()
    outer(np.ones((1, 1)), training=True)
    assert calls[-1] == (outer, True)
    outer.stateless_call([], [], np.ones((1, 1)), training=False)
    assert calls[-1] == (outer, False)


def test_added_losses_are_thread_local():
    @private_keras.make_losses_thread_local
    class Penalty(keras.Layer):
        def call(self, x):
            self.add_loss(keras.ops.sum(x))
            return x

    layer = Penalty()
    layer(np.ones((1, 1)))
    thread = threading.Thread(target=layer, args=[np.full((1, 1), 5.0)])
    thread.start()
    thread.join()
    assert [float(loss) for loss in layer.losses] == [1.0]


@pytest.mark.parametrize("name", ["keras.src.removed", "keras.src.models.functional:Removed"])
def test_missing_private_name_reports_tested_versions(name):
    with pytest.raises(ImportError, match=rf"{name}.*{keras.__version__}.*tested.*Keras 3\.16"):
        private_keras.import_private_name(name)


def test_missing_private_attribute_reports_tested_versions():
    with pytest.raises(ImportError, match=r"Dense\._removed.*tested.*Keras 3\.16"):
        private_keras.check_private_attributes(keras.layers.Dense, "_losses", "_removed")


@pytest.mark.skipif(not importlib.util.find_spec("keras_cv"), reason="needs the vision extra")
def test_keras_cv_imports_after_fvr_keras():
    # Other tests use importorskip, which would skip them if the aliases were missing.
    command = [sys.executable, "-c", "import fvr_keras, keras_cv"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
