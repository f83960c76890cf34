"""Reductions and running sums."""

import numpy as np
import pytest
import tensorflow as tf
from harness import check, integers, normal

REDUCERS = [tf.reduce_sum, tf.reduce_mean, tf.reduce_prod, tf.reduce_max, tf.reduce_min]


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.uint8, np.int32, np.int64])
@pytest.mark.parametrize("shape", [[2, 3, 4], [None, 3, None], None])
def test_reducers(dtype, shape):
    def function(x):
        return [op(x, axis, keep) for op in REDUCERS for axis, keep in [(-1, True), ([0, 2], False), ([], False)]]

    check(function, integers(-5, 6, 2, 3, 4, dtype=dtype), shapes=[shape])


@pytest.mark.parametrize("keep", [True, False])
def test_computed_axes(keep):
    def function(x, axes):
        return [tf.reduce_any(x > 1, axes, keep), *(op(x, axes, keep) for op in REDUCERS)]

    x = normal(2, 3, 4)
    check(function, x, np.int64([0, -1]), shapes=[x.shape, [None]], also=[[x, np.int64([1])], [x, np.int64([])]])


def test_over_nothing():
    check(lambda x: [op(x, 0) for op in REDUCERS], normal(0, 3))
    check(lambda x: [tf.reduce_sum(x, 0), tf.reduce_prod(x, 0)], normal(0, 3), shapes=[[None, 3]])


@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int64])
def test_cumsum(dtype):
    def function(x, axis):
        return [tf.cumsum(x, axis, exclusive, reverse) for exclusive in (False, True) for reverse in (False, True)]

    x = integers(0, 200, 3, 4, 2, dtype=dtype)
    check(function, x, np.int64(1), also=[[x, np.int64(-3)]])


@pytest.mark.parametrize("shape", [[None, 3], None])
def test_l2_loss(shape):
    check(tf.nn.l2_loss, normal(2, 3), shapes=[shape])
