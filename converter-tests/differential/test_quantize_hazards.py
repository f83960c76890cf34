"""Models that quantize badly without the converter's own measurement showing it, unless it takes care."""

import numpy as np
import pytest
import runtime
import tensorflow as tf
from consumers import micro, old_runtime
from harness import convert, freeze, integers, normal, refusal, rng, save_data, scratch_path
from quantizing import fixed, flags_for, integer_modes, quantized, snr, stacked, worst_snr

MICRO, OLD = ["--target", "micro"], ["--min-runtime", "2.14"]


def folder_of(runs):
    (folder := scratch_path()).mkdir()
    for number, (x,) in enumerate(runs):
        np.save(folder / f"{number}.npy", x)
    return folder


def test_a_vector_of_open_length_is_one_sample():
    def energy(x):
        return tf.reduce_sum(tf.square(tf.signal.frame(x, 16, 8, pad_end=True)), 1)

    wave = normal(200)
    converted = convert(*freeze(energy, wave, shapes=[[None]]), *flags_for("int8", save_data(arr_0=wave)))
    assert worst_snr(converted.path, energy, [[wave]]) >= 30


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - tf.reduce_mean(x, 0),
        tf.cumsum,
        lambda x: tf.matmul(x, x, transpose_b=True) @ x,
        lambda x: x[2] + x,
        lambda x: x * tf.cast(tf.shape(x)[0], tf.float32),
    ],
    ids=["centred", "cumsum", "attention", "row", "count"],
)
def test_each_file_is_one_sample_where_rows_meet(function):
    runs = [[normal(length, 4)] for length in (9, 20, 14)]
    converted = convert(*freeze(function, *runs[0], shapes=[[None, 4]]), *flags_for("int16x8", folder_of(runs)))
    assert all(worst_snr(converted.path, function, [run]) >= 50 for run in runs)


@pytest.mark.parametrize(("mode", "least"), [("int8", 30), ("int16x8", 55)])
def test_softplus_of_a_wide_range(mode, least):
    quantized(tf.nn.softplus, lambda: 6 * normal(256), mode, least=least)


@pytest.mark.parametrize("function", [tf.math.log, tf.math.rsqrt, lambda x: tf.exp(-x)], ids=["log", "rsqrt", "exp"])
def test_the_report_counts_the_error_of_int16_tables(function):
    runs = [[np.exp(rng.uniform(-2, 7, 512)).astype(np.float32)] for _ in range(4)]
    flags = [*flags_for("int16x8", stacked(runs)), "--integer-only", "--min-snr", "-inf"]
    converted = convert(*freeze(function, *runs[0]), *flags)
    (reported,) = converted.report["snr_db"].values()
    assert worst_snr(converted.path, function, runs) == pytest.approx(reported, abs=1)


@pytest.mark.parametrize("flags", [MICRO, ["--keep-float", "LOG"]], ids=["micro", "kept"])
def test_a_float_logarithm_of_a_rounded_zero_saturates(flags):
    def function(x):
        return tf.math.log(x + 0.3) + 1

    runs = [[np.append(rng.uniform(0, 200, 255), 0).astype(np.float32)]]
    converted = convert(*freeze(function, *runs[0]), *flags_for("int8", stacked(runs)), *flags)
    ((on_micro,),) = micro.run(converted.path, runs)
    assert on_micro[-1] == pytest.approx(np.log(0.3) + 1, abs=0.1)
    assert worst_snr(converted.path, function, runs) >= 30


@integer_modes
def test_whole_numbers_come_back_exact(mode):
    def function(x):
        real = tf.cast(x, tf.float32)
        return tf.cast((real[1:] + real[:-1]) / 3, tf.int32)

    x = integers(0, 700, 64)
    converted = convert(*freeze(function, x), *flags_for(mode, stacked([[x]])))
    np.testing.assert_array_equal(runtime.run(converted.path, [(None, {"0": x})])[0]["0"], function(x))


def test_an_integer_product_stays_exact_on_micro():
    x = integers(0, 30, 5, 8)
    converted = convert(*freeze(lambda x: x @ tf.transpose(x), x), *flags_for("int8", stacked([[x]])), *MICRO)
    np.testing.assert_array_equal(micro.run(converted.path, [[x]])[0][0], x @ x.T)


def test_quantized_top_k_on_micro():
    x = rng.permutation(72).reshape(9, 8).astype(np.float32)
    flags, (values, places) = [*flags_for("int8", stacked([[x]])), *MICRO], tf.nn.top_k(x, 3)
    converted = convert(*freeze(lambda x: list(tf.nn.top_k(x, 3)), x), *flags)
    np.testing.assert_array_equal(micro.run(converted.path, [[x]])[0][1], places)
    converted = convert(*freeze(lambda x: tf.nn.top_k(x, 3)[0], x), *flags, "--integer-only")
    assert snr(micro.run(converted.path, [[x]])[0][0], values) >= 35


def test_an_old_runtime_gets_no_int4_convolution():
    def function(x):
        return tf.nn.conv2d(x, fixed(2, 2, 16, 16), 1, "SAME")

    x = normal(1, 5, 5, 16)
    converted = convert(*freeze(function, x), "--quantize", "int4", *OLD)
    for ((got,),) in old_runtime.run(converted.path, [[x]]):
        assert snr(got, function(x)) >= 15


def test_an_old_runtime_may_fail_to_resize_a_branch():
    def function(x):
        return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.tanh(x), lambda: x + 1)

    assert "may fail to resize" in convert(*freeze(function, normal(2, 3), shapes=[[None, 3]]), *OLD).warnings


@pytest.mark.parametrize("operator", [tf.add, tf.multiply, tf.divide])
def test_a_constant_number_adds_its_axes(operator):
    quantized(lambda x: tf.nn.relu(operator(x, [[[0.6]]])), lambda: normal(4, 8), "int8", "--integer-only", least=35)


@pytest.mark.parametrize("counts", [[3, 1], [200]], ids=["open", "long"])
def test_products_of_one_factor_or_of_many(counts):
    def function(x):
        return tf.reduce_prod(x, 1)

    runs = [[rng.uniform(0.01, 3, (32, count)).astype(np.float32)] for count in counts]
    shape = [32, None if len(counts) > 1 else counts[0]]
    converted = convert(*freeze(function, *runs[0], shapes=[shape]), *flags_for("int16x8", folder_of(runs)))
    assert all(worst_snr(converted.path, function, [run]) >= 50 for run in runs)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_small_dividend_over_a_large_divisor(sign):
    def grid():
        return list(np.meshgrid(*np.float32([np.linspace(-15, 15, 256), sign * np.linspace(1, 16, 256)])))

    quantized(tf.divide, grid, "int8", "--integer-only", least=25, samples=1)


@pytest.mark.parametrize("batch", [2, None])
def test_a_divisor_of_six_axes_is_clamped(batch):
    """MAXIMUM broadcasts over at most five."""
    x = np.abs(normal(2, 2, 3, 2, 3, 2)) + np.float32(1)

    def model(x):
        return tf.reduce_sum(x / (x + 1), -1)

    source = freeze(model, x, shapes=[[batch, *x.shape[1:]]])
    converted = convert(*source, "--quantize", "int8", "--calibration", save_data(x0=x), "--integer-only")
    assert converted.ops["MAXIMUM"] == 1 and worst_snr(converted.path, model, [[x]]) > 30


def officially_quantized(function, x):
    path, traced = scratch_path(".tflite"), tf.function(function).get_concrete_function(tf.TensorSpec(x.shape))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced])
    converter.optimizations, converter.representative_dataset = [tf.lite.Optimize.DEFAULT], lambda: [[x]]
    path.write_bytes(converter.convert())
    return path


def test_a_coarse_comparison_in_an_official_file_runs_on_micro():
    x = np.float32([-900, -40, 35, 800])
    converted = convert(officially_quantized(lambda x: x > 0, x), *MICRO)
    assert "GREATER (1)" in converted.warnings
    np.testing.assert_array_equal(micro.run(converted.path, [[x]])[0][0], x > 0)


def test_a_vanishing_difference_in_an_official_file_runs_on_old_kernels():
    x = np.float32([-9, 4, 4, -9])
    source = officially_quantized(lambda x: x - x[::-1], x)
    np.testing.assert_array_equal(micro.run(convert(source, *MICRO).path, [[x]])[0][0], x - x[::-1])
    for ((got,),) in old_runtime.run(convert(source, *OLD).path, [[x]]):
        np.testing.assert_array_equal(got, x - x[::-1])


def test_each_array_of_a_series_is_one_sample_where_rows_meet():
    arrays = [normal(length, 4) for length in (9, 20)]
    data = save_data(arr_0=arrays[0], arr_1=arrays[1])
    converted = convert(*freeze(tf.cumsum, arrays[0], shapes=[[None, 4]]), *flags_for("int16x8", data))
    assert all(worst_snr(converted.path, tf.cumsum, [[x]]) >= 50 for x in arrays)


def test_the_reported_ratio_counts_the_rounding_of_an_integer_input():
    x = 100 * normal(1, 64)
    flags = ["--quantize", "int8", "--calibration", save_data(x0=x), "--input-type", "int8", "--keep-float", "SIN"]
    assert "collapses" in refusal(*freeze(tf.sin, x), *flags)
