"""Integer kernels have limits that they do not check. A file stays within them, and prints a true figure."""

import numpy as np
import pytest
import runtime
import tensorflow as tf
from harness import convert, freeze, normal, refusal, rng
from quantizing import fixed, flags_for, integer_modes, quantized, stacked, worst_snr
from tflite_files import operand_types


def uniform(low, high, *shape):
    return rng.uniform(low, high, shape).astype(np.float32)


def honest(function, runs, mode, *flags, shapes=None):
    """Returns the file and its real ratio, which the printed one may not flatter."""
    converted = convert(*freeze(function, *runs[0], shapes=shapes), *flags_for(mode, stacked(runs)), *flags)
    real = worst_snr(converted.path, function, runs)
    assert min(*converted.report["snr_db"].values(), 60) <= real + 3
    return converted, real


SUMS = {
    "MEAN": lambda x: tf.reduce_mean(x, [1, 2]),
    "SUM": lambda x: tf.reduce_sum(x, [1, 2]),
    "AVERAGE_POOL_2D": lambda x: tf.nn.avg_pool2d(x, x.shape[1], x.shape[1], "VALID"),
    "SOFTMAX": lambda x: tf.nn.softmax(tf.reshape(x, [-1]) / 100),
}


@pytest.mark.parametrize("side", [255, 300])
@pytest.mark.parametrize("name", SUMS)
def test_an_int16_sum_stays_integer_only_while_it_fits(name, side):
    converted, real = honest(SUMS[name], [[uniform(0.8, 1, 1, side, side, 1)]], "int16x8", "--min-snr=-99")
    assert (operand_types(converted.path, name)[0][0] == "int16") == (side == 255)
    assert real > 60 or name == "SOFTMAX"


def test_an_int16_mean_over_open_sizes_takes_a_large_image():
    converted, _ = honest(SUMS["MEAN"], [[uniform(0.8, 1, 1, 8, 8, 1)]], "int16x8", shapes=[[1, None, None, 1]])
    assert worst_snr(converted.path, SUMS["MEAN"], [[uniform(0.8, 1, 1, 400, 400, 1)]]) > 60


def test_a_sum_that_cannot_fit_is_refused_where_it_must_be_integer():
    x = uniform(0.8, 1, 1, 300, 300, 1)
    assert "MEAN" in refusal(*freeze(SUMS["MEAN"], x), *flags_for("int16x8", stacked([[x]])), "--integer-only")


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("shape", [[2, 100, 100], [2, None, None]], ids=str)
@pytest.mark.parametrize("reduce", [tf.reduce_sum, tf.reduce_mean], ids=lambda f: f.__name__)
def test_an_int8_sum_along_long_rows(reduce, shape, keepdims):
    runs = [[uniform(-1, -0.9, 2, 100, 100)]]
    assert honest(lambda x: reduce(x, [1, -1], keepdims), runs, "int8", "--integer-only", shapes=[shape])[1] > 40


@pytest.mark.parametrize(
    ("function", "mode", "sign"),
    [
        (lambda x: 3 / x, "int8", 1),
        (lambda x: 3 / x, "int8", -1),
        (tf.sqrt, "int16x8", 1),
        (tf.math.rsqrt, "int16x8", 1),
    ],
)
def test_an_operand_outside_the_samples_does_not_fail_the_run(function, mode, sign):
    x = sign * uniform(1, 4, 64)
    converted, _ = honest(function, [[x]], mode, "--integer-only")
    x[:2] = 0, -sign * 0.01
    for xnnpack in (True, False):
        got = runtime.run(converted.path, [(None, {"0": x})], xnnpack)[0]["0"]
        np.testing.assert_allclose(got[2:], function(x[2:]), atol=0.05)


def test_an_int8_sum_of_no_elements_is_zero():
    def model(x):
        return tf.reduce_sum(tf.boolean_mask(x, x[:, 0] > 0.5), 0)

    converted, _ = honest(model, [[uniform(0.6, 1, 6, 4)]], "int8")
    for xnnpack in (True, False):
        assert not runtime.run(converted.path, [(None, {"0": uniform(0, 0.4, 6, 4)})], xnnpack)[0]["0"].any()


def test_an_int16_dense_layer_without_a_bias():
    weights = uniform(0.9, 1, 700, 2)
    _, real = honest(lambda x: x @ weights, [[uniform(0.9, 1, 4, 700)]], "int16x8", "--integer-only")
    assert real > 60


@pytest.mark.parametrize("mode", ["int8", "dynamic"])
@pytest.mark.parametrize("low", [0.9, -1], ids=["alike", "cancelling"])
def test_a_very_deep_dense_layer(low, mode):
    weights = uniform(low, 1, 150_000, 2)
    converted = quantized(lambda x: x @ weights, lambda: uniform(0.9, 1, 1, 150_000), mode, least=25)
    assert (operand_types(converted.path, "FULLY_CONNECTED")[0][1] == "int8") == (low < 0)


def test_a_very_deep_product_of_activations():
    runs = [[uniform(0.9, 1, 2, 40_000), uniform(0.9, 1, 40_000, 2)]]
    assert honest(tf.matmul, runs, "int8")[1] > 40


@integer_modes
@pytest.mark.parametrize(
    ("size", "new_size", "stays_integer"), [(20, 40, True), (20, 300, True), (20, 430, False), (3, 1200, False)]
)
def test_an_upscale(size, new_size, stays_integer, mode):
    def model(x):
        return tf.compat.v1.image.resize_bilinear(x, [new_size, 4])

    converted, real = honest(model, [[normal(1, size, 4, 2)]], mode)
    assert (operand_types(converted.path, "RESIZE_BILINEAR")[0][0] != "float32") == stays_integer and real > 20


CLAMPED = {
    "MUL": lambda x: x * -0.5,
    "FULLY_CONNECTED": lambda x: x @ -np.abs(fixed(4, 4)),
    "MAX_POOL_2D": lambda x: tf.nn.max_pool2d(-1e-6 * x, 2, 2, "VALID"),
    "RELU6": lambda x: tf.transpose(tf.tanh(-x)),
}


@pytest.mark.parametrize("name", CLAMPED)
def test_a_relu6_that_no_sample_opens(name):
    x = uniform(0.1, 1, 1, 4, 4, 4)
    source = freeze(lambda x: tf.nn.relu6(CLAMPED[name](x)), x)
    converted = convert(*source, *flags_for("int16x8", stacked([[x]])))
    for xnnpack in (True, False):
        assert not runtime.run(converted.path, [(None, {"0": x})], xnnpack)[0]["0"].any()


@pytest.mark.parametrize("divisor", [lambda x: 3 * x, lambda x: tf.transpose(tf.tanh(x))], ids=["direct", "distant"])
def test_a_divisor_that_rounds_to_zero_does_not_fail_the_run(divisor):
    x = uniform(1, 10, 16, 1) * np.float32([[1], [-1]] * 8)
    source = freeze(lambda x: tf.math.floordiv(70.0, divisor(x)), x)
    converted = convert(*source, *flags_for("int8", stacked([[x]])))
    x[0] = 0.01
    for xnnpack in (True, False):
        assert runtime.run(converted.path, [(None, {"0": x})], xnnpack)[0]["0"][0, 0] >= 70 // 0.0301


def test_a_running_product_over_an_open_axis():
    runs = [[uniform(0.5, 1, 1, 5)] for _ in range(8)]
    assert honest(lambda x: tf.math.cumprod(x, 1), runs, "int16x8", shapes=[[1, None]])[1] > 16


def test_a_hard_swish_that_is_nearly_always_zero():
    def model(x):
        return x * tf.nn.relu6(x + 3) * (1 / 6) + 1

    assert honest(model, [[uniform(-200, -2, 500)]], "int8", "--integer-only")[1] > 25


AFTER_THE_MASK = {
    "epsilon": lambda scores: scores + 1e-9,
    "temperature": lambda scores: scores * 0.5,
    "bias": lambda scores: scores + fixed(12, 12),
    "all": lambda scores: tf.reshape(scores * 0.7 + fixed(12), [1, 12, 12]) + 1e-9,
}


@pytest.mark.parametrize("name", AFTER_THE_MASK)
def test_a_mask_saturates_through_later_arithmetic(name):
    def attention(x, keep):
        scores = tf.matmul(x @ (0.3 * fixed(16, 16)), x, transpose_b=True) * 0.25
        return tf.nn.softmax(AFTER_THE_MASK[name](scores + (1 - keep) * -1e9)) @ x

    runs = [[normal(12, 16), np.float32(np.arange(12) < rng.integers(4, 13))] for _ in range(16)]
    assert honest(attention, runs, "int8", "--integer-only")[1] > 25
