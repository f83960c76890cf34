"""Complex numbers, Fourier transforms and random numbers."""

import numpy as np
import pytest
import runtime
import tensorflow as tf
from harness import check, convert, freeze, normal, refusal


def complex_normal(*shape, dtype=np.complex64):
    return (normal(*shape) + 1j * normal(*shape)).astype(dtype)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_parts(dtype):
    check(lambda x: [tf.math.real(x), tf.math.imag(x), tf.abs(x)], complex_normal(2, 3, dtype=dtype))


def test_complex_arithmetic():
    check(lambda x, y: [x + y, x - y, x * y, -x, tf.concat([x, x], 1)], complex_normal(2, 1), complex_normal(3))


@pytest.mark.parametrize("length", [1, 2, 7, 8, 12, 16])
@pytest.mark.parametrize("shape", [[3, 10], [None, None]])
def test_rfft(length, shape):
    check(lambda x: tf.signal.rfft(x, [length]), normal(3, 10), shapes=[shape])


@pytest.mark.parametrize("lengths", [[1, 2], [2, 2], [4, 8], [8, 4]])
def test_rfft2d(lengths):
    check(lambda x: tf.signal.rfft2d(x, lengths), normal(2, 5, 6), shapes=[[None, 5, 6]])


def test_rfft2d_of_other_lengths_is_refused():
    assert "powers of two" in refusal(*freeze(tf.signal.rfft2d, normal(3, 6)))


def samples(function, x):
    """The outputs of two runs."""
    runs = runtime.run(convert(*freeze(function, x)).path, [(None, {"0": x})] * 2)
    return [list(outputs.values()) for outputs in runs]


def test_random_ops_are_neither_folded_nor_merged():
    first, second = samples(lambda x: [x + tf.random.normal([4000]), x + tf.random.normal([4000])], np.float32(0))
    assert not np.array_equal(first[0], first[1]) and not np.array_equal(first[0], second[0])
    assert abs(first[0].mean()) < 0.15 and abs(first[0].std() - 1) < 0.15


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_uniform_stays_below_one(dtype):
    [[values], _] = samples(lambda shape: tf.random.uniform(shape, dtype=dtype), np.int64([50000]))
    assert values.dtype == dtype and 0 <= values.min() < 0.01 and 0.99 < values.max() < 1


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_multinomial(dtype):
    check(lambda logits: tf.random.categorical(logits, 5, dtype), np.float32([[0, 99, 0], [0, 0, 99]]))
