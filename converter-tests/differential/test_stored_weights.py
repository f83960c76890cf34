"""Weights stay as small as the source or the mode makes them, however they reach their layer."""

import numpy as np
import pytest
import runtime
import tensorflow as tf
from harness import assert_close, check, convert, freeze, integers, normal, save_data


def size(converted):
    return converted.path.stat().st_size


def test_int8_weights_that_the_model_widens_stay_int8():
    codes, scales = integers(-127, 128, 128, 128, dtype=np.int8), np.abs(normal(128)) / 100
    converted = check(lambda x: x @ (tf.cast(tf.constant(codes), tf.float32) * scales), normal(2, 128))
    assert size(converted) < 1.3 * codes.nbytes


def check_quantized(function, inputs, float_bytes):
    converted = convert(*freeze(function, *inputs), "--quantize", "dynamic")
    [got] = runtime.run(converted.path, [(None, {str(index): x for index, x in enumerate(inputs)})])
    assert_close(got["0"], function(*map(tf.constant, inputs)), 0.15)
    assert size(converted) < 0.4 * float_bytes


def test_weights_that_a_branch_picks_are_quantized():
    first, second = normal(128, 128), normal(128, 128)

    def model(x):
        return x @ tf.cond(x[0, 0] > 0, lambda: tf.constant(first), lambda: tf.constant(second))

    check_quantized(model, [normal(2, 128)], 2 * first.nbytes)


def test_a_3d_filter_is_quantized():
    weights = normal(3, 3, 3, 16, 32)
    check_quantized(lambda x: tf.nn.conv3d(x, weights, [1] * 5, "SAME"), [normal(1, 4, 4, 4, 16)], weights.nbytes)


def test_int4_is_no_larger_than_int8_for_a_narrow_embedding():
    table = normal(8192, 4)
    source = freeze(lambda ids: tf.gather(table, ids), integers(0, 8192, 5))
    assert size(convert(*source, "--quantize", "int4")) <= size(convert(*source, "--quantize", "dynamic"))


def test_a_product_of_int8_matrices_keeps_its_weights_and_its_exact_sums():
    codes = integers(-100, 101, 128, 96, dtype=np.int8)
    converted = check(lambda x: tf.matmul(x, codes, output_type=tf.int32), integers(-127, 128, 2, 128, dtype=np.int8))
    assert size(converted) < 1.3 * codes.nbytes


def test_weights_that_a_loop_swaps_are_both_quantized():
    first, second = normal(64, 64) / 8, normal(64, 64) / 8

    def model(x, steps):
        start = [0, x, tf.constant(first), tf.constant(second)]
        return tf.while_loop(lambda i, *_: i < steps, lambda i, x, a, b: [i + 1, x @ a, b, a], start)[1]

    check_quantized(model, [normal(2, 64), np.asarray(np.int32(3))], 2 * first.nbytes)


@pytest.mark.parametrize("padding, strides", [("SAME", [1, 2, 1, 2, 1]), ("VALID", [1] * 5)])
def test_a_3d_convolution_runs_in_integers(padding, strides):
    weights, bias, samples = normal(3, 2, 3, 4, 6), normal(6), normal(16, 6, 5, 5, 4)

    def model(x):
        return tf.nn.relu(tf.nn.conv3d(x, weights, strides, padding) + bias)

    flags = ["--quantize", "int8", "--integer-only", "--calibration", save_data(x0=samples)]
    converted = convert(*freeze(model, samples[:1]), *flags)
    [got] = runtime.run(converted.path, [(None, {"0": samples[:1]})])
    want = model(samples[:1]).numpy()
    assert np.linalg.norm(got["0"] - want) < 0.05 * np.linalg.norm(want)
