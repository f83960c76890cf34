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


@pytest.mark.parametrize("scan", [tf.math.cumprod, tf.math.cumulative_logsumexp])
@pytest.mark.parametrize(("length", "declared"), [(1, 1), (8, 8), (9, 9), (70, 70), (70, None)])
def test_scans(scan, length, declared):
    def function(x):
        flags = [(exclusive, reverse) for exclusive in (False, True) for reverse in (False, True)]
        return [scan(x, -2, *pair) for pair in flags]

    x = 1 + 0.1 * normal(2, length, 3)
    x[0] *= np.sign(normal(length, 3))
    x[1, length // 2, 0] = 0
    check(function, x, shapes=[[None, declared, 3]])


def test_scans_of_extreme_values():
    check(tf.math.cumprod, np.float32([0] + [1e20] * 30))
    check(tf.math.cumprod, np.int64([3, -5, 7, 11] * 6))
    check(tf.math.cumulative_logsumexp, np.float32([-np.inf, -900, -901, 0, -np.inf, 500, 499, 1, 2, 1e4]))


def test_euclidean_norm():
    check(lambda x: [tf.math.reduce_euclidean_norm(x, axes, True) for axes in (None, [], -1)], normal(3, 4))
