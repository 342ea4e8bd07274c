import keras
import numpy as np
import pytest
from keras import layers

from fvr_keras.exporting import export

X = np.random.default_rng(0).normal(size=(3, 20)).astype("float32")


class Scale(keras.Layer):
    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return x * np.asarray(self.factor, "float32")

    def get_config(self):
        return {"name": self.name}  # Omits `factor`.


@keras.saving.register_keras_serializable("test_keras_file")
class RegisteredScale(Scale):
    pass


class LeakyScale(Scale):
    def call(self, x):
        return keras.ops.where(x < 0, x * self.factor, x)


class Threshold(Scale):
    def call(self, x):
        return x > self.factor


class RequiredScale(Scale):
    def __init__(self, factor, **kwargs):
        super().__init__(factor, **kwargs)


class SerializedScale(Scale):
    def get_config(self):
        return {"name": self.name, "factor": self.factor}


class Subclassed(keras.Model):
    def __init__(self, factor=1.0, **kwargs):
        super().__init__(**kwargs)
        self.scale, self.head = Scale(factor), layers.Dense(2)

    def call(self, x):
        return self.head(self.scale(x))

    def get_config(self):
        return {"name": self.name}


def double_values(x):
    return 2 * x


def build_model(*stack):
    return keras.Sequential([keras.Input((20,)), *stack])


@pytest.mark.parametrize(
    "create_model",
    [
        lambda: build_model(RegisteredScale(10.0)),
        lambda: build_model(Scale(10.0)),
        lambda: build_model(Scale(1.01)),
        lambda: build_model(Scale([2.0] + [1.0] * 19)),
        lambda: build_model(LeakyScale(0.1)),
        lambda: build_model(Threshold(0.5)),
        lambda: build_model(RequiredScale(1.0)),
        lambda: build_model(build_model(Scale(10.0)), layers.Lambda(lambda x: x + 1)),
        lambda: build_model(Scale(10.0), layers.Dense(2, double_values)),
        lambda: Subclassed(10.0),
    ],
)
def test_file_that_loads_differently_is_rejected(create_model, tmp_path):
    (path := tmp_path / "model.keras").write_text("earlier")
    model = create_model()
    model(X)
    with pytest.raises(ValueError, match="get_config"):
        export(model, path)
    assert path.read_text() == "earlier"


@pytest.mark.filterwarnings("error:.*not verified")
@pytest.mark.parametrize(
    "create_model",
    [
        lambda: build_model(SerializedScale(10.0), layers.Dense(2, double_values)),
        lambda: build_model(layers.Lambda(lambda x: x + 1), layers.Lambda(double_values)),
        Subclassed,
    ],
)
def test_serializable_user_code_is_exported(create_model, tmp_path):
    model = create_model()
    expected = model(X)
    export(model, path := tmp_path / "model.keras")
    objects = {x.__name__: x for x in (SerializedScale, Subclassed, double_values)}
    np.testing.assert_array_equal(keras.saving.load_model(path, objects, False, False)(X), expected)


def test_unknown_class_warns_that_file_is_not_verified(tmp_path):
    class Initializer(keras.Initializer):
        def __call__(self, shape, dtype=None):
            return keras.ops.ones(shape, dtype)

    class Wrapper(keras.Layer):
        def __init__(self, initializers, **kwargs):
            super().__init__(**kwargs)
            self.initializers = initializers

        def call(self, x):
            return x

        def get_config(self):
            return {"initializers": keras.saving.serialize_keras_object(list(self.initializers))}

        @classmethod
        def from_config(cls, config):
            return cls(keras.saving.deserialize_keras_object(config["initializers"]))

    with pytest.warns(UserWarning, match="not verified"):
        export(build_model(Wrapper([Initializer()])), tmp_path / "model.keras")
    assert (tmp_path / "model.keras").is_file()
