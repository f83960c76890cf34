"""The ops that a gradient tape records."""

import pytest
import tensorflow as tf
from harness import check, normal

FORWARD = {
    "relu": tf.nn.relu,
    "relu6": lambda x: tf.nn.relu6(5 * x),
    "leaky_relu": lambda x: tf.nn.leaky_relu(x, 0.3),
    "elu": tf.nn.elu,
    "selu": tf.nn.selu,
    "softplus": tf.nn.softplus,
    "softsign": tf.nn.softsign,
    "sigmoid": tf.sigmoid,
    "tanh": tf.tanh,
    "reciprocal": lambda x: tf.math.reciprocal(x + 9),
    "slice": lambda x: x[:, None, ::-2, 1],
    "reflect": lambda x: tf.pad(x, [[0, 0], [2, 1], [0, 2]], "REFLECT"),
    "symmetric": lambda x: tf.pad(x, [[1, 0], [0, 3], [3, 1]], "SYMMETRIC"),
}


@pytest.mark.parametrize("name", FORWARD)
def test_gradient(name):
    def gradient(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.sin(FORWARD[name](x) + 1)
        return tape.gradient(loss, x)

    check(gradient, normal(2, 5, 3), shapes=[[None, 5, 3]], also=[[normal(3, 5, 3)]])
