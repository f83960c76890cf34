"""Elementwise math, casts, and the dtypes that the kernels lack."""

import math

import numpy as np
import pytest
import runtime
import tensorflow as tf
from harness import check, convert, freeze, integers, normal, refusal, rng, write_graph

raw = tf.raw_ops
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]
SPECIAL = [0.0, -0.0, 1.5, -2.5, np.inf, -np.inf, np.nan, 3e38]


def whole_range(dtype, *shape):
    """Of every magnitude."""
    info = np.iinfo(dtype)
    values = rng.integers(info.min, info.max, shape, dtype, endpoint=True)
    return values >> rng.integers(0, info.bits - 1, shape, dtype)


def magnitudes(low, high):
    return np.concatenate([np.geomspace(low, high, 2000), np.linspace(low, min(high, 12), 2000)])


def both_signs(low, high):
    return np.concatenate([magnitudes(low, high), [0], -magnitudes(low, high)])


def in_float64(function):
    return lambda x: float(function(np.float64(x)))


@pytest.mark.parametrize(
    ("function", "exact", "x", "relative", "absolute"),
    [
        (tf.math.erf, math.erf, both_signs(1e-30, 1e38), 1e-6, 0),
        (tf.math.erfc, math.erfc, both_signs(1e-30, 1e38), 1e-5, 1e-37),
        (tf.math.expm1, math.expm1, both_signs(1e-30, 10), 1e-6, 0),
        (tf.math.expm1, math.expm1, both_signs(10, 88), 5e-6, 0),  # the error of XNNPACK's own EXP
        (tf.math.log1p, math.log1p, np.append(magnitudes(1e-30, 1e38), -magnitudes(1e-30, 0.9999)), 1e-6, 0),
        (tf.math.softplus, lambda x: np.logaddexp(x, 0), both_signs(1e-30, 1e38), 5e-6, 1e-37),
        (tf.math.lgamma, math.lgamma, np.append(magnitudes(1e-30, 1e36), 1e-3 - magnitudes(2e-3, 30)), 2e-6, 3e-6),
        (tf.math.digamma, in_float64(tf.math.digamma), magnitudes(1e-30, 1e38), 1e-6, 1e-6),
        (tf.math.digamma, in_float64(tf.math.digamma), 1e-3 - magnitudes(2e-3, 30), 1e-6, 3e-6),
        (tf.math.bessel_i0e, in_float64(tf.math.bessel_i0e), both_signs(1e-30, 1e38), 2e-6, 0),
        (tf.math.bessel_i1e, in_float64(tf.math.bessel_i1e), both_signs(1e-30, 1e38), 2e-6, 0),
        (tf.math.erfinv, in_float64(tf.math.erfinv), both_signs(1e-8, 1 - 1e-7), 2e-6, 0),
        (tf.math.ndtri, in_float64(tf.math.ndtri), magnitudes(1e-37, 1 - 1e-7), 2e-6, 0),
        (tf.tan, math.tan, np.append(both_signs(1e-30, 1e4), np.arange(6000) * np.pi / 2), 1e-6, 0),
        (tf.asin, math.asin, np.append(both_signs(1e-30, 1), 1 - magnitudes(1e-8, 1)), 1e-6, 0),
        (tf.acos, math.acos, np.append(both_signs(1e-30, 1), 1 - magnitudes(1e-8, 1)), 1e-6, 0),
        (tf.atan, math.atan, both_signs(1e-30, 1e38), 1e-6, 0),
        (tf.sinh, math.sinh, both_signs(1e-30, 89.4), 5e-6, 0),
        (tf.cosh, math.cosh, both_signs(1e-30, 89.4), 5e-6, 0),
        (tf.asinh, math.asinh, both_signs(1e-30, 3e38), 1e-6, 0),
        (tf.acosh, math.acosh, 1 + magnitudes(1e-8, 3e38), 1e-6, 0),
        (tf.atanh, math.atanh, np.append(both_signs(1e-30, 0.999), 1 - magnitudes(1e-7, 1)), 1e-6, 0),
    ],
)
def test_expansions_are_accurate_across_the_float_range(function, exact, x, relative, absolute):
    x = x.astype(np.float32)
    path = convert(*freeze(function, x)).path
    for xnnpack in (True, False):
        [got] = runtime.run(path, [(None, {"0": x})], xnnpack)
        np.testing.assert_allclose(got["0"], [exact(float(value)) for value in x], rtol=relative, atol=absolute)


def test_poles():
    check(tf.math.lgamma, np.float32([0, -1, -7, -1e10, 0.5, 3]))
    check(tf.math.log1p, np.float32([-1, 0, 1]))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_unary(dtype):
    def function(x):
        ops = [tf.math.erf, tf.math.expm1, tf.nn.softplus, tf.nn.softsign, tf.nn.selu, tf.nn.elu, tf.nn.relu6]
        return [op(x) for op in [*ops, tf.math.reciprocal, tf.abs, tf.negative, tf.sign, tf.round]]

    flags = ["--allow-narrowing"] if dtype == np.float64 else []
    tolerance = 4e-3 if dtype == np.float16 else 1e-4
    check(function, normal(3, 5, dtype=dtype), shapes=[None], flags=flags, tolerance=tolerance)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_classification(dtype):
    x = np.array([*SPECIAL, np.finfo(dtype).max], dtype)
    check(lambda x: [tf.math.is_nan(x), tf.math.is_inf(x), tf.math.is_finite(x)], x)


def comparisons(x, y):
    return [x < y, x <= y, x > y, x >= y, tf.equal(x, y), tf.not_equal(x, y)]


def test_float64_compares_exactly():
    x = np.array([*SPECIAL, 1.5 + 1e-15, 1e300, -1e300, 1e-300])
    assert not check(comparisons, x[:, None], x).warnings


def test_uint64_is_exact():
    x, y = whole_range(np.uint64, 200, 1), whole_range(np.uint64, 20)
    assert not check(lambda x, y: [*comparisons(x, y), x + y, x * y, tf.maximum(x, y)], x, y).warnings


@pytest.mark.parametrize("dtype", INTEGERS[:-1])
def test_integer_arithmetic_is_exact(dtype):
    def function(x, y):
        bits = [tf.bitwise.bitwise_xor(x, y), tf.bitwise.right_shift(x, y % 70)]
        return [x // y, x % y, tf.truncatediv(x, y), x + y, x - y, tf.minimum(x, y), x < y, *bits]

    x, y = whole_range(dtype, 100, 1), whole_range(dtype, 60)
    y[y == 0] = 3
    assert not check(function, x, y, shapes=[[None, 1], [None]]).warnings


def test_int64_keeps_its_range():
    def function(x, base, exponent):
        powers = [base**exponent, base**3, tf.sign(base) ** (exponent + 100)]
        return [tf.abs(x), tf.sign(x), tf.nn.relu(x), tf.add_n([x, x, x]), *powers]

    x, base, exponent = whole_range(np.int64, 50) // 4, integers(-9, 9, 50), integers(0, 19, 50)
    assert not check(function, x, base.astype(np.int64), exponent.astype(np.int64)).warnings


def test_narrowing_warns():
    converted = check(tf.exp, normal(4, dtype=np.float64), flags=["--allow-narrowing"])
    assert "computed in float32" in converted.warnings


def test_moving_float64_is_exact():
    def function(x):
        return [tf.concat([x, x], 0), tf.pad(x, [[1, 0], [0, 2]], constant_values=1e200), tf.where(x > 0, x, -x)]

    assert not check(function, normal(2, 3, dtype=np.float64) * 1e100, tolerance=0).warnings


CASTABLE = [*INTEGERS, np.bool_, np.float16, np.float32, np.float64, np.complex64, np.complex128]


@pytest.mark.parametrize("source", CASTABLE)
def test_cast(source):
    x = (np.abs(normal(2, 6)) * 30 * integers(0, 2, 2, 6)).clip(0, 127).astype(source)
    check(lambda x: [raw.Cast(x=x, DstT=to) for to in CASTABLE if to != source], x, shapes=[[None, 6]])


def test_cast_above_the_range_of_int64():
    check(
        lambda x, y: [tf.cast(x, tf.float32), tf.cast(y, tf.uint64)], np.uint64([2**64 - 9, 5]), np.float32([1e19, 7])
    )


def test_truncating_cast_is_refused():
    model = freeze(lambda x: raw.Cast(x=x, DstT=tf.float16, Truncate=True), normal(2))
    assert "cannot truncate" in refusal(*model)


def test_bitcast():
    x = whole_range(np.int32, 3, 2)
    check(lambda x: [tf.bitcast(x, to) for to in (tf.uint8, tf.uint32, tf.int64)], x, shapes=[[None, 2]])


@pytest.mark.parametrize("shapes", [None, [[None, 1], [None]], [[None, 1], [4]], [None, None]])
def test_atan2_broadcasts(shapes):
    check(lambda y, x: [tf.atan2(y, x), tf.atan2(y, 2.0), tf.atan2(y, y)], normal(3, 1), normal(4), shapes=shapes)


def test_two_atan2_that_flatten_one_operand_of_unknown_rank():
    check(lambda y, x: [tf.atan2(y, x), tf.atan2(y, 2.0)], normal(3, 2), normal(), shapes=[None, []])


def test_zero_decides():
    def function(x, y):
        return [op(x, y) for op in (tf.math.xdivy, tf.math.xlogy, tf.math.xlog1py)] + [
            op(y, x) for op in (tf.math.divide_no_nan, tf.math.multiply_no_nan)
        ]

    check(function, np.float32([0, 0, 0, 0, 2, -3]), np.float32([0, np.inf, np.nan, -1, 0.5, 4]))


def test_truncate_div_of_floats():
    check(tf.truncatediv, normal(5, 4) * 9, normal(4))


@pytest.mark.parametrize("condition_shape", [(), (3,), (3, 3)])
@pytest.mark.parametrize("known", [True, False])
def test_select_picks_rows(condition_shape, known):
    condition = np.resize([True, False], condition_shape)
    shapes = None if known else [None] * 3
    check(lambda c, x, y: raw.Select(condition=c, x=x, y=y), condition, normal(3, 3), normal(3, 3), shapes=shapes)


def test_one_selected_element_keeps_its_unknown_rank():
    def function(c, x):
        return [tf.where(c, x, -x), raw.Select(condition=c, x=x, y=-x)]

    check(function, np.array([[True]]), normal(1, 1), shapes=[None, None])
    check(function, normal(2, 3) > 0, normal(2, 3), shapes=[None, None])


def test_shapes_that_do_not_broadcast_are_unequal():
    def function(x, y):
        return [op(x=x, y=y, incompatible_shape_error=False) for op in (raw.Equal, raw.NotEqual)]

    check(function, normal(2), normal(3))


def test_to_bool():
    def function(*inputs):
        return [raw.ToBool(input=x) for x in inputs]

    run, other = [np.float32(0), np.array(b"a"), normal(2, 1)], [np.float32(0.5), np.array(b"b"), normal(0, 1)]
    check(function, *run, shapes=[[], [], [None, 1]], also=[other])


@pytest.mark.parametrize("mode", ["MIN_COMBINED", "MIN_FIRST", "SCALED"])
@pytest.mark.parametrize(("stored", "quantized"), [(np.int8, tf.qint8), (np.uint8, tf.quint8), (np.int16, tf.qint16)])
def test_dequantize(mode, stored, quantized):
    def function(x):
        x = tf.bitcast(x, quantized)
        whole = tf.quantization.dequantize(x, -3.3, 2.1, mode, narrow_range=True)
        if mode == "MIN_FIRST":  # which TensorFlow has only for whole tensors
            return whole
        return [whole, tf.quantization.dequantize(x, [-1.0, -5.0], [2.0, 0.5], mode, axis=0)]

    check(function, whole_range(stored, 2, 9))


def test_unary_composition():
    x = normal(5)
    graph = tf.function(lambda x: tf.abs(x, name="y")).get_concrete_function(x).graph.as_graph_def()
    [node] = [node for node in graph.node if node.name == "y"]
    node.op = "_UnaryOpsComposition"
    node.attr["op_names"].list.s.extend([b"Abs", b"Log1p", b"Reciprocal"])
    [got] = runtime.run(convert(write_graph(graph), "--inputs", "x", "--outputs", "y").path, [(None, {"0": x})])
    np.testing.assert_allclose(got["0"], 1 / np.log1p(np.abs(x)), rtol=1e-5)


def test_gradients():
    def function(y, dy):
        ops = [raw.SigmoidGrad, raw.TanhGrad, raw.SqrtGrad, raw.RsqrtGrad]
        biases = [raw.BiasAddGrad(out_backprop=dy, data_format=layout) for layout in ("NHWC", "NCHW")]
        return [*(op(y=y, dy=dy) for op in ops), raw.SeluGrad(gradients=dy, outputs=y), *biases]

    check(function, normal(2, 3, 4, 5), normal(2, 3, 4, 5))


@pytest.mark.parametrize("logits_shape", [(4, 5), (1, 5), (4, 1)])
def test_cross_entropy(logits_shape):
    def function(logits, labels):
        return list(raw.SoftmaxCrossEntropyWithLogits(features=logits, labels=labels))

    check(function, normal(*logits_shape) * 9, np.abs(normal(4, 5)))


def test_sparse_cross_entropy_with_a_masked_class():
    def function(logits, labels):
        return list(raw.SparseSoftmaxCrossEntropyWithLogits(features=logits, labels=labels))

    logits = normal(4, 5)
    logits[:, 4] = -np.inf
    check(function, logits, integers(0, 4, 4, dtype=np.int64), shapes=[[None, None], [None]])


def test_constants_fold_to_what_tensorflow_computes():
    c, flags = normal(2, 3, 4), [True, False]

    def function(x):
        spectrum = tf.signal.rfft2d(c, [2, 4])
        results = [tf.math.real(spectrum), tf.math.imag(spectrum), tf.abs(spectrum), tf.bitcast(c, tf.uint8)]
        results += [tf.cumsum(c, 1, exclusive=True, reverse=True), raw.Select(condition=flags, x=c, y=-c)]
        return [x, *results, tf.math.lgamma(c), tf.math.softplus(c), tf.math.expm1(c), tf.math.log1p(c * c)]

    assert set(check(function, normal(1)).ops) <= {"RESHAPE"}


@pytest.mark.parametrize("dtype", INTEGERS)
def test_bitwise_ops_are_exact(dtype):
    def function(x, y, count):
        bit = tf.bitwise
        shifts = [bit.left_shift(x, count), bit.right_shift(x, count)]
        return [bit.bitwise_and(x, y), bit.bitwise_or(x, y), bit.invert(x), raw.PopulationCount(x=x), *shifts]

    x, y = whole_range(dtype, 60, 1), ~whole_range(dtype, 75)
    x[:2, 0] = np.iinfo(dtype).min, np.iinfo(dtype).max
    count = np.arange(-3, 72).astype(dtype)
    assert not check(function, x, y, count, shapes=[[None, 1], [75], [75]]).warnings


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_truncating_remainder_is_exact(dtype):
    x, y = whole_range(np.int64 if dtype == np.int64 else np.int32, 2, 40).astype(dtype)
    y = np.where(y == 0, 7, y).astype(dtype)
    check(lambda x, y: [raw.Mod(x=x, y=y), raw.TruncateMod(x=x, y=y)], x[:, None], y, tolerance=0)


def test_clip_and_approximate_equality():
    def function(x, low, high):
        clipped = raw.ClipByValue(t=x, clip_value_min=low, clip_value_max=high)
        return [clipped, raw.ApproximateEqual(x=x, y=low, tolerance=0.7), raw.ApproximateEqual(x=x, y=x + 2e-5)]

    check(function, *normal(3, 50))


def test_outside_the_domain():
    x = np.float32([-1e6, -3, -1.5, 2])
    check(lambda x: [tf.asin(x), tf.acos(x), tf.acosh(x), tf.atanh(x), tf.math.digamma(x)], x)


def test_constant_arguments_fold():
    ops = [tf.tan, tf.asin, tf.acos, tf.atan, tf.sinh, tf.cosh, tf.asinh, tf.atanh, tf.math.digamma]
    ops += [tf.math.erfinv, tf.math.bessel_i0, tf.math.bessel_i1, lambda x: tf.math.ndtri(tf.abs(x))]
    ops += [lambda x: tf.math.bessel_i0e(50 * x), lambda x: tf.math.bessel_i1e(50 * x)]
    converted = check(lambda x: [x + op(tf.constant([-0.7, 0.2])) for op in ops], np.zeros(2, "f"), tolerance=1e-6)
    assert set(converted.ops) == {"ADD"}


@pytest.mark.parametrize(("dtype", "tolerance"), [(tf.float16, 1e-2), (tf.bfloat16, 5e-2)])
def test_short_floats_compute_in_float32(dtype, tolerance):
    def function(x):
        x = tf.cast(x, dtype)
        results = [tf.tan(x), tf.sinh(x), tf.math.cumprod(x), tf.nn.softmax(x @ x), tf.pad(x, [[1, 0], [0, 1]])]
        return [tf.cast(result, tf.float32) for result in results]

    assert not check(function, 0.3 * normal(3, 3), tolerance=tolerance).warnings


def test_float64_moves_exactly():
    def function(x):
        return [*tf.unstack(x), x[:, ::-1], tf.concat([x, x], 0), tf.transpose(x), tf.pad(x, [[1, 0], [0, 1]])]

    assert not check(function, 1e200 * normal(2, 3, dtype=np.float64), tolerance=0).warnings
