import keras
import numpy as np
import pytest

from fvr_keras.training import checkpoint


def create_variables(*extra):
    """Returns the variables of a new model, whose automatic layer names differ on each call."""
    stack = [keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dense(2)]
    return checkpoint.get_named_variables(network=[*extra, *keras.Sequential(stack).variables])


@pytest.fixture
def saved_checkpoint(tmp_path):
    checkpoint.save_checkpoint(
        tmp_path / "checkpoint.npz", saved_variables := create_variables(), [{"epoch": 1}]
    )
    return tmp_path / "checkpoint.npz", saved_variables


def test_missing_non_trainable_variable_keeps_initial_value(saved_checkpoint):
    path, saved_variables = saved_checkpoint
    new_variables = create_variables(added := keras.Variable(7.0, trainable=False, name="added"))
    assert checkpoint.restore_checkpoint(path, new_variables) == [{"epoch": 1}]
    assert added == 7
    for name, variable in saved_variables.items():
        np.testing.assert_array_equal(new_variables[name], variable)


def test_checkpoint_of_another_network_raises(saved_checkpoint):
    path, saved_variables = saved_checkpoint
    for other in (
        create_variables(keras.Variable(7.0, name="added")),
        dict(list(saved_variables.items())[1:]),
    ):
        with pytest.raises(ValueError, match="damaged"):
            checkpoint.restore_checkpoint(path, other)
