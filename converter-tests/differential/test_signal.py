"""Complex numbers, Fourier transforms and random numbers."""

import numpy as np
import pytest
import runtime
import tensorflow as tf
from harness import check, convert, freeze, normal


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


def transforms(x, z):
    length = tf.shape(x)[-1:]
    return [tf.signal.rfft(x), tf.signal.fft(z), tf.signal.ifft(z), tf.signal.irfft(z, length)]


@pytest.mark.parametrize(
    "shape", [(2, 1), (2,), (7,), (2, 3, 12), (3, 64), (2, 400), (2, 1024), (2, 1031), (2, 2, 1200), (20011,)]
)
def test_transforms_of_any_length(shape):
    check(transforms, normal(*shape), complex_normal(*shape), tolerance=2e-5)


def test_transforms_of_unknown_length():
    first, *others = [[normal(2, length), complex_normal(2, length)] for length in (6, 1, 16, 77)]
    check(transforms, *first, shapes=[[None, None]] * 2, also=others, tolerance=2e-5)
    check(transforms, *first, shapes=[None, None], tolerance=2e-5)


@pytest.mark.parametrize("lengths", [[3, 4, 5], [2, 7, 4], [4, 1, 10]])
def test_transforms_of_several_axes(lengths):
    def function(x, z):
        s = tf.signal
        real = [s.rfft2d(x, lengths[1:]), s.rfft3d(x, lengths), s.irfft2d(z, lengths[1:]), s.irfft3d(z, lengths)]
        return [*real, s.fft2d(z), s.ifft2d(z), s.fft3d(z), s.ifft3d(z)]

    check(function, normal(2, 3, 4, 6), complex_normal(2, 3, 4, 6), shapes=[[None, 3, 4, 6]] * 2)


def test_double_transforms_warn():
    z = complex_normal(2, 6, dtype=np.complex128)
    converted = check(lambda z: [tf.signal.fft(z), tf.signal.irfft(z, [8])], z, flags=["--allow-narrowing"])
    assert "float32" in converted.warnings


def test_inverse_stft_stores_no_matrix():
    def function(x):
        return tf.signal.inverse_stft(tf.signal.stft(x, 1024, 256), 1024, 256)

    converted = check(function, normal(1, 4096), shapes=[[1, None]], also=[[normal(1, 3000)]])
    assert converted.path.stat().st_size < 100_000


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_functions(dtype):
    weights = complex_normal(3, 2, dtype=dtype)

    def function(x, y):
        unary = [tf.math.conj, tf.math.angle, tf.exp, tf.math.log, tf.sqrt, tf.sign, tf.math.reciprocal, tf.cumsum]
        sums = [tf.reduce_sum(x, 1), tf.reduce_mean(x), tf.math.reduce_euclidean_norm(x, 0)]
        products = [tf.matmul(x, x, adjoint_a=True), tf.matmul(x, x, transpose_b=True), x[0] @ weights, x * y]
        others = [x / y, x == x[:1], x != y, tf.complex(tf.math.real(x), tf.math.imag(y)), tf.linalg.adjoint(x)]
        others += [x**y, (0 * x) ** 2, tf.math.rsqrt(x), tf.math.squared_difference(x, y)]
        return [op(x) for op in unary] + sums + products + others

    inputs = complex_normal(2, 4, 3, dtype=dtype), complex_normal(3, dtype=dtype)
    # tf.sign widens complex64 too.
    check(function, *inputs, shapes=[[None, 4, 3], [3]], flags=["--allow-narrowing"])


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_numbers_move_exactly(dtype):
    def function(x):
        picked = [x[:, ::-2], tf.gather(x, [2, 0], axis=1), *tf.unstack(x, axis=1), tf.where(tf.abs(x) > 1, x, 0)]
        grown = [tf.pad(x, [[1, 0], [0, 2]]), tf.tile(x, [2, 1]), tf.stack([x, x]), tf.ones_like(x), tf.zeros_like(x)]
        return picked + grown

    check(function, complex_normal(2, 3, dtype=dtype), shapes=[[None, 3]], tolerance=0)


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


@pytest.mark.parametrize(("low", "high"), [(-3, 4), (-(2**31), 2**31 - 1)])
def test_uniform_integers_cover_their_range(low, high):
    [[values], _] = samples(lambda shape: tf.random.uniform(shape, low, high, tf.int32), np.int32([20000]))
    assert low <= values.min() < low + (high - low) / 7 and high - (high - low) / 7 <= values.max() < high
    assert np.bincount(values % 7).min() > 2500 and (values % 2).mean() > 0.4


def test_truncated_normal():
    [[values], _] = samples(tf.random.truncated_normal, np.int32([20000]))
    assert 1.95 < np.abs(values).max() < 2.00001 and abs(values.mean()) < 0.04 and abs(values.std() - 0.8796) < 0.03


@pytest.mark.parametrize("shape", [[None], None], ids=["vector", "unranked"])
def test_a_single_signal_of_open_length(shape):
    def model(x):
        return tf.math.real(tf.signal.fft(tf.complex(x, x * x)))

    for length in (5, 8, 1):
        check(model, normal(length), shapes=[shape], tolerance=1e-3)
