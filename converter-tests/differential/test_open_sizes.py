"""Arithmetic on open sizes is folded only where that is right for every size."""

import numpy as np
import pytest
import tensorflow as tf
import tflite_files
from harness import check, normal

FILTER = np.linspace(-1, 1, 6, dtype=np.float32).reshape(3, 1, 1, 2)


def length(x, axis=0, dtype=tf.int32):
    return tf.shape(x, out_type=dtype)[axis]


def halved_with_padding(rows):
    padded = tf.pad(rows[:, :, None, None], [[0, 0], [0, 1], [0, 0], [0, 0]])
    return tf.nn.conv2d(padded, FILTER, [2, 1], "VALID")


def halved_if_even(rows):
    is_even = length(rows, 1) % 2 == 0
    return tf.cond(is_even, lambda: tf.reduce_sum(tf.sin(tf.reshape(rows[0], [-1, 2]))), lambda: tf.reduce_max(rows))


ON_A_QUOTIENT = {
    "remainder": lambda rows: length(rows, 1) % 2,
    "cut to even": lambda rows: rows[:, : length(rows, 1) // 2 * 2],
    "every other": lambda rows: 2 * length(rows[:, ::2], 1) - length(rows, 1),
    "padded convolution": halved_with_padding,
    "guarded reshape": halved_if_even,
}


@pytest.mark.parametrize("name", ON_A_QUOTIENT)
def test_inferred_size_of_a_reshape_may_be_odd(name):
    def model(x, like):
        return ON_A_QUOTIENT[name](tf.reshape(x, [length(like), -1]))

    also = [[normal(5, 4), normal(4)], [normal(4, 4), normal(2)]]
    check(model, normal(3, 4), normal(4), shapes=[[None, 4], [None]], also=also)


def test_inferred_size_keeps_the_factors_that_did_not_cancel():
    def model(x):
        rows = tf.reshape(x, [length(x), -1])
        return x + tf.cast(length(rows, 1) % 4, tf.float32)

    assert "FLOOR_MOD" not in check(model, normal(2, 3, 4), shapes=[[None, None, 4]], also=[[normal(3, 1, 4)]]).ops


LARGE_PRODUCTS = {
    "wrapped remainder": lambda x: length(x) * 1_000_003 % 1_000_003,
    "wrapped quotient": lambda x: length(x) * 1_000_000 // 1_000_000 - length(x),
    "wrapped and widened": lambda x: tf.cast(length(x) * length(x), tf.int64) - square_in_int64(x),
    "int64 quotient": lambda x: square_in_int64(x) // 3,
    "int64 bound": lambda x: x[tf.constant(0, tf.int64) : square_in_int64(x)],
}


def square_in_int64(x):
    return length(x, dtype=tf.int64) * length(x, dtype=tf.int64)


@pytest.mark.parametrize("name", LARGE_PRODUCTS)
def test_product_of_sizes_may_exceed_int32(name):
    check(LARGE_PRODUCTS[name], normal(3), shapes=[[None]], also=[[normal(65_536)], [normal(50_001)]])


def test_a_file_allocates_as_it_is_stored():
    weights = normal(3, 3, 2, 2)

    def model(x):
        return tf.nn.conv2d(tf.nn.max_pool2d(x, 2, 2, "VALID"), weights, 1, "VALID")

    converted = check(model, normal(1, 9, 8, 2), shapes=[[None, None, None, 2]])
    graph = tflite_files.load(converted.path).subgraphs[0]
    image = graph.tensors[graph.inputs[0]]
    assert list(image.shapeSignature) == [-1, -1, -1, 2]
    assert image.shape[0] == 1 and min(image.shape[1:3]) >= 6
