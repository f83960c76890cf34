"""Training on the device: gradients of filters and of normalization, and the optimizers' steps."""

import numpy as np
import pytest
import tensorflow as tf
from harness import check, check_saved, integers, normal, save

ops = tf.raw_ops


def gradients_of(layer):
    def function(*operands):
        with tf.GradientTape() as tape:
            tape.watch(operands)
            loss = tf.reduce_sum(tf.sin(layer(*operands)))
        return tape.gradient(loss, operands)

    return function


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("convolve", [tf.nn.conv2d, tf.nn.depthwise_conv2d], ids=["dense", "depthwise"])
def test_gradients_of_a_convolution(convolve, stride, padding):
    function = gradients_of(lambda x, w: convolve(x, w, [1, stride, stride, 1], padding))
    check(function, normal(2, 7, 6, 3), normal(3, 2, 3, 2), tolerance=1e-3)


@pytest.mark.parametrize("training", [False, True])
def test_gradients_of_batch_normalization(training):
    mean, variance = normal(3), np.abs(normal(3)) + 0.5

    def layer(x, scale, offset):
        return tf.compat.v1.nn.fused_batch_norm(x, scale, offset, mean, variance, is_training=training)[0]

    check(gradients_of(layer), normal(2, 4, 5, 3), normal(3), normal(3), tolerance=1e-3)


ADAM = {"beta1_power": 0.8, "beta1": 0.9, "beta2": 0.95, "epsilon": 0.01}
RMS_PROP = {"rho": 0.9, "momentum": 0.6, "epsilon": 0.1}
# The op's name, what it remembers, and its settings.
STEPS = [
    ("Momentum", ["accum"], {"momentum": 0.7, "use_nesterov": True}),
    ("KerasMomentum", ["accum"], {"momentum": 0.7}),
    ("AdagradV2", ["accum"], {"epsilon": 0.1}),
    ("Adadelta", ["accum", "accum_update"], {"rho": 0.9, "epsilon": 0.1}),
    ("RMSProp", ["ms", "mom"], RMS_PROP),
    ("Adam", ["m", "v"], ADAM | {"beta2_power": 0.9}),
    ("AdamWithAmsgrad", ["m", "v", "vhat"], ADAM | {"beta2_power": 0.9}),
    ("AdaMax", ["m", "v"], ADAM),
]


@pytest.mark.parametrize("name, slots, settings", STEPS, ids=[step[0] for step in STEPS])
def test_an_optimizer_follows_tensorflow_step_by_step(name, slots, settings):
    variables = {key: tf.Variable(np.abs(normal(4, 3)) + 0.5) for key in ["var", *slots]}

    def step(gradient):
        handles = {key: variable.handle for key, variable in variables.items()}
        getattr(ops, f"ResourceApply{name}")(**handles, **settings, lr=0.3, grad=gradient)
        return {key: variable.read_value() for key, variable in variables.items()}

    check_saved(save(step, normal(4, 3), holds=variables), *({"x0": normal(4, 3)} for _ in range(3)))


def test_a_sparse_step_takes_a_repeated_row_twice():
    weights, velocity = tf.Variable(normal(4, 3)), tf.Variable(normal(4, 3))

    def step(gradient, rows):
        ops.ResourceSparseApplyMomentum(
            var=weights.handle, accum=velocity.handle, lr=0.3, grad=gradient, indices=rows, momentum=0.7
        )
        return weights.read_value()

    model = save(step, normal(3, 3), integers(0, 4, 3), holds=[weights, velocity])
    check_saved(model, *({"x0": normal(3, 3), "x1": np.int32(rows)} for rows in ([2, 0, 2], [1, 3, 0])))


def test_a_variable_is_read_once_between_writes():
    weights = tf.Variable(normal(3))

    def step(x):
        weights.assign(tf.sin(weights * x) + tf.cos(weights) * weights)
        return x * 2

    assert check_saved(save(step, normal(3), holds=weights), {"x0": normal(3)}).ops["READ_VARIABLE"] == 1
