import gc
import weakref

import numpy as np
import tensorflow as tf

import fvr_keras as fvr


def test_gradient_lives_exactly_as_long_as_its_graph():
    function = tf.function(lambda x: fvr.feature_variance(x))
    x = tf.constant([[0.0], [2.0]])
    graph = weakref.ref(function.get_concrete_function(x).graph)
    gc.collect()
    with tf.GradientTape() as tape:
        tape.watch(x)
        variance = function(x)
    np.testing.assert_allclose(tape.gradient(variance, x), [[-2], [2]])
    del function, tape, variance
    gc.collect()
    assert graph() is None
