"""Ops that XNNPACK takes from the built-in kernels, and then fails on or gets wrong."""

import numpy as np
import pytest
import runtime
import tensorflow as tf
from harness import check, convert, freeze, normal, save_data
from quantizing import fixed, snr


def chosen_rows(x):
    return tf.boolean_mask(x, x[:, 0] > 0)


def with_chosen(count):
    x = normal(6, 4)
    x[:, 0] = np.where(np.arange(6) < count, 1, -1)
    return x


def images(rows):
    return tf.reshape(rows, [-1, 2, 2, 1])


def head(rows):
    x = tf.nn.relu(tf.nn.conv2d(images(rows), fixed(2, 2, 1, 3), 1, "SAME") + 0.5)
    x = tf.nn.max_pool2d(tf.nn.conv2d(x, fixed(2, 2, 3, 3), 1, "SAME"), 2, 1, "VALID")
    return tf.reduce_sum(tf.reshape(x, [-1, 3]), 0)


def residual(x):
    x = tf.nn.conv2d(x, fixed(2, 2, 1, 3), 1, "SAME")
    return tf.nn.avg_pool2d(x + tf.tanh(tf.nn.conv2d(x, fixed(2, 2, 3, 3), 1, "SAME")), 2, 1, "VALID")


def in_a_loop(rows, x):
    def body(step, rows, total):
        return step + 1, rows[1:], total + tf.matmul(rows, rows, transpose_a=True)

    shapes = [tf.TensorShape([]), tf.TensorShape([None, 4]), tf.TensorShape([4, 4])]
    return tf.while_loop(lambda step, *_: step < 2, body, [0, rows, x[:4]], shape_invariants=shapes)[2]


ON_CHOSEN_ROWS = {
    "summed axis": lambda rows, x: tf.matmul(rows, rows, transpose_a=True),
    "both sides": lambda rows, x: tf.matmul(rows, rows, transpose_b=True),
    "left": lambda rows, x: tf.matmul(rows, x, transpose_b=True),
    "right": lambda rows, x: tf.matmul(x, rows, transpose_b=True),
    "broadcast batch": lambda rows, x: x[:2, :2] @ tf.reshape(rows, [-1, 2, 2]),
    "attention": lambda rows, x: tf.nn.softmax(tf.matmul(x, rows, transpose_b=True)) @ rows,
    "softmax": lambda rows, x: tf.nn.softmax(rows[:, 1]),
    "log softmax": lambda rows, x: tf.nn.log_softmax(rows[:, 1]),
    "convolution": lambda rows, x: tf.nn.conv2d(images(rows), fixed(2, 2, 1, 3), 1, "SAME"),
    "along the rows": lambda rows, x: tf.nn.conv1d(rows[None], fixed(3, 4, 2), 2, "SAME"),
    "depthwise": lambda rows, x: tf.nn.depthwise_conv2d(images(rows), fixed(2, 2, 1, 2), [1] * 4, "SAME"),
    "max pool": lambda rows, x: tf.nn.max_pool2d(images(rows), 2, 1, "SAME"),
    "average pool": lambda rows, x: tf.nn.avg_pool2d(images(rows), 2, 1, "VALID"),
    "depth to space": lambda rows, x: tf.nn.depth_to_space(rows[:, None, None], 2),
    "space to depth": lambda rows, x: tf.nn.space_to_depth(images(rows), 2),
    "head": lambda rows, x: head(rows),
    "residual": lambda rows, x: residual(images(rows)),
    "counted": lambda rows, x: head(x[: tf.shape(rows)[0]]),
    "sliced by data": lambda rows, x: head(x[: tf.reduce_sum(tf.cast(x[:, 0] > 0, tf.int32))]),
    "from a branch": lambda rows, x: head(tf.cond(x[0, 1] < 9, lambda: chosen_rows(x), lambda: x)),
    "in a loop": in_a_loop,
}


@pytest.mark.parametrize("name", ON_CHOSEN_ROWS)
def test_no_row_is_chosen(name):
    runs = [[with_chosen(count)] for count in (0, 1, 6, 0)]
    check(lambda x: ON_CHOSEN_ROWS[name](chosen_rows(x), x), with_chosen(3), also=runs)


def test_chain_of_layers_is_padded_once():
    ops = convert(*freeze(lambda x: head(chosen_rows(x)), with_chosen(3))).ops
    assert ops["PAD"] == ops["SLICE"] == 1


def test_open_batch_gets_no_guard():
    assert "PAD" not in convert(*freeze(head, normal(3, 4), shapes=[[None, 4]])).ops


@pytest.mark.parametrize("mode", ["int8", "int16x8"])
def test_no_row_is_chosen_in_a_quantized_model(mode):
    def model(x):
        return head(chosen_rows(x)) + x[0, 1:]

    samples = np.stack([with_chosen(count) for count in (3, 0, 6, 1)])
    path = convert(*freeze(model, samples[0]), "--quantize", mode, "--calibration", save_data(x0=samples)).path
    for xnnpack in (True, False):
        results = runtime.run(path, [(None, {"0": x}) for x in samples], xnnpack)
        assert snr(np.stack([result["0"] for result in results]), np.stack([model(x) for x in samples])) > 20


@pytest.mark.parametrize("order", [(1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)])
def test_transpose_times_itself(order):
    def model(x):
        moved = tf.transpose(x, order)
        return moved @ moved

    check(model, normal(4, 4, 4))


ON_SEVEN_AXES = {
    "concat": lambda x: tf.concat([x, x[:, :, :, :1]], 3),
    "split": lambda x: tf.split(x, 3, -1),
    "dense": lambda x: tf.nn.relu(x @ fixed(6, 5) + 1),
    "flattened dense": lambda x: tf.reshape(x, [-1, 6]) @ fixed(6, 5),
    "softmax": tf.nn.softmax,
    "mean": lambda x: tf.reduce_mean(x, -1, keepdims=True),
    "sum": lambda x: tf.reduce_sum(x, 1),
    "max": lambda x: tf.reduce_max(x, [1, 3]),
    "min": lambda x: tf.reduce_min(x, [0, 6]),
}


@pytest.mark.parametrize("batch", [2, None])
@pytest.mark.parametrize("name", ON_SEVEN_AXES)
def test_seven_axes(name, batch):
    check(ON_SEVEN_AXES[name], normal(2, 2, 1, 2, 2, 3, 6), shapes=[[batch, 2, 1, 2, 2, 3, 6]])
