"""Infinities, NaNs and zero divisors that a model turns into finite results, and models that cannot tell."""

import numpy as np
import pytest
import tensorflow as tf
import tflite_files
from consumers import micro
from harness import assert_close, check, check_saved, compare, convert, freeze, normal, refusal, save, save_data

INF, NAN, LARGEST = np.inf, np.nan, np.finfo(np.float32).max
m = tf.math

# Every pair of these is an input.
ORDINARY = np.float32([0, 1, -1, 0.125, 3, -100, 100])
SPECIAL = np.float32([0, 1, -1, 0.125, 3, LARGEST, -LARGEST, LARGEST / 2, 2e31, INF, -INF, NAN])
PLATFORMS = {
    "cpu": [],
    "gpu": ["--target", "gpu"],
    "micro": ["--target", "micro"],
    "old": ["--min-runtime", "2.3"],
    "float16": ["--quantize", "float16"],
}


def pairs(values):
    return [np.ascontiguousarray(grid) for grid in np.meshgrid(values, values)]


def kind(x):
    """A finite number that tells NaN, both infinities and the other numbers apart."""
    return tf.where(m.is_nan(x), 3.0, tf.where(tf.equal(x, INF), 1.0, tf.where(tf.equal(x, -INF), 2.0, 0.0)))


def check_finite(function, *inputs, flags=(), shapes=None):
    """Compares each element on its own scale, so that a huge one hides no other."""
    want = function(*map(tf.constant, inputs)).numpy()
    assert np.isfinite(want).all()
    converted = convert(*freeze(function, *inputs, shapes=shapes), *flags)
    compare(converted.path, [(None, {str(i): x for i, x in enumerate(inputs)})], [{"0": want}])
    return converted


def stacked(reduce):
    return lambda a, b: reduce(tf.stack([a, b], -1), -1)


def image(x):
    return x[None, :, :, None]


KERNELS = {
    "add": tf.add,
    "subtract": tf.subtract,
    "multiply": tf.multiply,
    "divide": tf.divide,
    "floor_divide": m.floordiv,
    "floor_mod": m.floormod,
    "add_n": lambda a, b: tf.add_n([a, b, tf.ones_like(a)]),
    "add_relu": lambda a, b: tf.nn.relu(a + b),
    "chain": lambda a, b: (a / b) * 0.001 - b,
    "broadcast": lambda a, b: a[:1] / b[:, :1],
    "cube": lambda a, b: a**3.0 + b,
    "rsqrt": lambda a, b: m.rsqrt(a) * b,
    "exp": lambda a, b: tf.exp(a) + b,
    "log": lambda a, b: m.log(a) + b,
    "sinh": lambda a, b: tf.sinh(a) + b,
    "atanh": lambda a, b: tf.atanh(a) + b,
    "expm1": lambda a, b: m.expm1(a) + b,
    "maximum": tf.maximum,
    "minimum": tf.minimum,
    "clip": lambda a, b: tf.clip_by_value(a / b, -5.0, 5.0),
    "reduce_max": stacked(tf.reduce_max),
    "reduce_min": stacked(tf.reduce_min),
    "divide_no_nan": m.divide_no_nan,
    "xdivy": m.xdivy,
    "dense": lambda a, b: tf.reshape(a / b, [-1, 1]) @ np.float32([[0.25, -2.5]]),
    "convolution": lambda a, b: tf.nn.conv2d(image(a / b), np.float32([[[[0.25, -2.5]]]]), 1, "SAME"),
    "average_pool": lambda a, b: tf.nn.avg_pool2d(image(tf.clip_by_value(a, 0.0, 1.0) / b), [1, 2], [1, 2], "VALID"),
}


@pytest.mark.parametrize("name", KERNELS)
def test_tests_see_what_tensorflow_sees(name):
    check_finite(lambda a, b: kind(KERNELS[name](a, b)), *pairs(SPECIAL))


def zero_unless_finite(x):
    return tf.where(m.is_finite(x), x, 0.0)


def masked_softmax(a, b):
    weights = tf.nn.softmax(a + tf.where(b > 0, 0.0, -INF))
    return tf.where(m.is_nan(weights), 0.0, weights)


def shifted_by_safe_maximum(a, b):
    scores = a + tf.where(b > 0, 0.0, -INF)
    return tf.exp(scores - zero_unless_finite(tf.reduce_max(scores, -1, keepdims=True)))


GUARDS = {
    "is_finite": lambda a, b: zero_unless_finite(a / b * 0.5),
    "is_inf_of_rsqrt": lambda a, b: tf.where(m.is_inf(m.rsqrt(tf.abs(a))), b, m.rsqrt(tf.abs(a))),
    "masked_floor_division": lambda a, b: tf.where(tf.not_equal(b, 0.0), a // b, -1.0),
    "clipped_floor_division": lambda a, b: tf.minimum((a * a + 1) // tf.abs(b), 7.0),
    "clipped_rsqrt": lambda a, b: tf.minimum(m.rsqrt(tf.abs(a)), 10.0) + b,
    "saturated_rsqrt": lambda a, b: tf.tanh(m.rsqrt(a * a + b * b)),
    "clipped_logarithm": lambda a, b: tf.minimum(m.log((a * a + 1) / tf.abs(b)), 500.0),
    "clipped_softplus": lambda a, b: tf.minimum(m.log(tf.exp(a) + 1), 95.0) + b,
    "small_power": lambda a, b: tf.minimum(((a * a + 1) / tf.abs(b)) ** 0.03125, 50.0),
    "reciprocal_is_zero": lambda a, b: tf.where(100.0 / ((a * a + 1) / b) > 0, 1.0, a),
    "nan_fails_a_comparison": lambda a, b: tf.where(tf.exp(tf.sqrt(a)) < b, 1.0, a),
    "fully_masked_softmax": masked_softmax,
    "safe_maximum": shifted_by_safe_maximum,
}


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("name", GUARDS)
def test_guarded_corner(name, platform):
    check_finite(GUARDS[name], *pairs(ORDINARY), flags=PLATFORMS[platform])


@pytest.mark.parametrize("name", GUARDS)
def test_guarded_corner_on_micro_itself(name):
    inputs = pairs(ORDINARY)
    converted = convert(*freeze(GUARDS[name], *inputs), *PLATFORMS["micro"])
    [[got]] = micro.run(converted.path, [inputs])
    assert_close(got, GUARDS[name](*map(tf.constant, inputs)))


HUGE = {
    "sigmoid_of_a_mask": lambda a, b: tf.sigmoid(a + tf.where(b > 0, 0.0, -1e30)),
    "sigmoid_of_an_exponential": lambda a, b: tf.sigmoid(tf.exp(a * 0.7) - b),
    "sigmoid_of_a_clamped_sum": lambda a, b: tf.sigmoid(tf.add_n([(a * a + 1) / b, a, b]) * 0.25),
    "root_of_the_largest": lambda a, b: tf.sqrt(tf.where(b > 0, tf.abs(a), LARGEST)),
    "logarithm_of_the_largest": lambda a, b: m.log(tf.where(b > 0, tf.abs(a) + 1, LARGEST)),
    "clip_to_the_largest": lambda a, b: tf.clip_by_value((a * a + 1) / b * 0.25, -LARGEST, LARGEST),
    "the_largest_is_finite": lambda a, b: zero_unless_finite(a + tf.cast(b > 0, tf.float32) * -LARGEST),
}


@pytest.mark.parametrize("name", HUGE)
def test_huge_numbers(name):
    check_finite(HUGE[name], *pairs(ORDINARY))


@pytest.mark.parametrize("shape", [[None, None], None])
def test_open_shapes(shape):
    check_finite(GUARDS["is_finite"], *pairs(ORDINARY), shapes=[shape, shape])


def test_high_rank():
    check_finite(GUARDS["is_finite"], *(x.reshape(1, 7, 1, 1, 7, 1) for x in pairs(ORDINARY)))


@pytest.mark.parametrize("reduce", [tf.reduce_max, tf.reduce_min])
@pytest.mark.parametrize("values", [[-1, -2], [-1, LARGEST], [-1, 2]])
def test_extreme_of_no_elements(reduce, values):
    check_finite(lambda x: zero_unless_finite(reduce(tf.boolean_mask(x, x > 0))), np.float32(values))


def test_corner_made_in_a_branch():
    def model(a, b):
        return zero_unless_finite(tf.cond(tf.reduce_sum(a) > 0, lambda: a / b, lambda: a * b))

    check_finite(model, *pairs(ORDINARY))


def test_corner_carried_around_a_loop():
    def model(a, b):
        def step(i, ratio, total):
            return i + 1, a / b * tf.cast(i + 1, tf.float32), total + zero_unless_finite(ratio)

        steps = tf.cast(tf.reduce_max(a) / 30, tf.int32)
        return tf.while_loop(lambda i, *_: i < steps, step, (0, a, a))[2]

    check_finite(model, *pairs(ORDINARY))


def test_corner_kept_in_a_variable():
    a, b = pairs(ORDINARY)
    last = tf.Variable(a)

    def model(a, b):
        before = zero_unless_finite(last.read_value())
        last.assign(a / b)
        return before

    call = {"x0": a, "x1": b}
    check_saved(save(model, a, b, holds=last), call, call)


def test_dense_layer_with_quantized_weights():
    weights = np.abs(normal(64, 64)) + 1
    x = np.float32([[1e37] * 64, [1] * 64])
    check_finite(lambda x: tf.cast(m.is_inf(x @ weights), tf.float32), x, flags=["--quantize", "dynamic"])


def test_maximum_of_a_constant_nan_is_folded_to_nan():
    check_finite(lambda x: x + kind(tf.reduce_max(tf.constant([1.0, NAN, 2.0]))), normal(2))


@pytest.mark.parametrize("function", [GUARDS["is_finite"], lambda a, b: zero_unless_finite(m.log(a)) + b])
def test_converting_again_adds_nothing(function):
    first = check_finite(function, *pairs(ORDINARY))
    assert convert(first.path).ops.total() <= first.ops.total()


def layer_norm(a, b):
    variance = tf.reduce_mean(a * a, -1, keepdims=True) - tf.square(tf.reduce_mean(a, -1, keepdims=True))
    return tf.nn.relu(a * m.rsqrt(variance + 1e-3) + b)


# A model that cannot tell, and all the choices that it makes itself.
UNGUARDED = {
    "quotient": (lambda a, b: a / b * 3 + a, 0),
    "layer_norm": (layer_norm, 0),
    "masked_rsqrt": (lambda a, b: tf.where(a > 0, m.rsqrt(a), b), 1),
    "clipped_quotient": (lambda a, b: tf.clip_by_value(a / b, -2.0, 2.0), 0),
    "threshold": (lambda a, b: tf.cast(a / b > 0.5, tf.float32), 0),
    "is_nan_of_a_quotient": (lambda a, b: tf.where(m.is_nan(a / b), 0.0, a / b), 1),
    "softmax_mask": (lambda a, b: tf.nn.softmax(a * 0.3 + tf.where(b > -9, 0.0, -INF)), 1),
    "logsumexp": (lambda a, b: tf.reduce_logsumexp(a * b + a, -1), 1),
    "log_spectrum": (lambda a, b: tf.maximum(m.log(a * a + b * b + 1e-6), -5.0), 0),
    "mish": (lambda a, b: b * tf.tanh(m.log(1 + tf.exp(a))), 0),
    "divide_no_nan": (m.divide_no_nan, 1),
    "floor_division": (m.floordiv, 0),
    "safe_divisor": (lambda a, b: tf.nn.relu(a // tf.where(tf.equal(b, 0.0), 1.0, b)), 1),
}


@pytest.mark.parametrize("name", UNGUARDED)
def test_no_repair_where_the_graph_cannot_tell(name):
    function, choices = UNGUARDED[name]
    ops = check(function, normal(3, 8), normal(3, 8)).ops
    assert ops["SELECT"] + ops["SELECT_V2"] == choices
    assert not ops["SQRT"] and not ops["FLOOR"]


def test_a_test_of_a_networks_result_repairs_only_its_ends():
    def network(depth):
        def model(x):
            for _ in range(depth):
                x = tf.nn.relu(x @ normal(8, 8))
            return zero_unless_finite(x)

        return convert(*freeze(model, normal(2, 8))).ops

    assert network(8).total() - network(3).total() == 5


@pytest.mark.parametrize("flags", [PLATFORMS["micro"], PLATFORMS["old"]], ids=["micro", "old"])
def test_sign_of_nan_where_there_is_no_sign_kernel(flags):
    ops = check(tf.sign, SPECIAL, flags=flags).ops
    assert not ops["SIGN"] and ops.total() <= 5


@pytest.mark.parametrize("shape", [[None], None])
def test_sign_of_an_open_shape_on_an_old_runtime(shape):
    check(tf.sign, ORDINARY, shapes=[shape], flags=["--min-runtime", "2.0"])


def test_sign_of_nan_on_micro_itself():
    converted = convert(*freeze(tf.sign, SPECIAL), *PLATFORMS["micro"])
    [[got]] = micro.run(converted.path, [[SPECIAL]])
    np.testing.assert_array_equal(got, tf.sign(SPECIAL))


def test_sign_in_integers_only_is_not_as_coarse_as_its_operand():
    x = np.float32([-90, -5, 0, 5, 90])
    flags = ["--quantize", "int8", "--integer-only", "--calibration", save_data(x0=x)]
    converted = convert(*freeze(tf.sign, x), *PLATFORMS["micro"], *flags)
    [[got]] = micro.run(converted.path, [[x]])
    np.testing.assert_allclose(got, np.sign(x), atol=0.01)


@pytest.mark.parametrize("dtype", [np.float32, np.bool_])
@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("has_rank", [True, False])
def test_unstacking_many_pieces_that_are_empty_only_at_run_time(has_rank, axis, dtype):
    def unstack(x):
        return tf.unstack(x, 6, axis)

    def shape(*other_sizes):
        sizes = list(other_sizes)
        sizes.insert(axis % 3, 6)
        return sizes

    runs = [np.maximum(normal(*shape(*sizes)), 0).astype(dtype) for sizes in [(2, 3), (0, 3), (2, 0), (1, 1)]]
    declared = shape(None, None) if has_rank else None
    converted = convert(*freeze(unstack, runs[0], shapes=[declared]))
    for x in runs:
        pieces = {str(i): piece for i, piece in enumerate(unstack(x))}
        compare(converted.path, [(None, {"0": x})], [pieces])


def test_a_select_that_lacks_an_operand_is_refused():
    def drop_operand(model):
        for op in tflite_files.ops_named(model, "SELECT") + tflite_files.ops_named(model, "SELECT_V2"):
            op.inputs = op.inputs[:2]

    whole = convert(*freeze(lambda x: tf.sign(1 / tf.where(x > 0, x, tf.sin(x))), normal(4))).path
    assert "cannot have 2 operands" in refusal(tflite_files.edited(whole, drop_operand))


def test_a_concatenation_with_an_absent_operand_is_refused():
    def leave_out_operand(model):
        (op,) = tflite_files.ops_named(model, "CONCATENATION")
        op.inputs = [op.inputs[0], -1]

    whole = convert(*freeze(lambda x: tf.concat([x, tf.sin(x)], 0), normal(4))).path
    assert "CONCATENATION lacks operand 1" in refusal(tflite_files.edited(whole, leave_out_operand))


@pytest.mark.parametrize("tested", [0, 50, 99])
def test_a_nan_is_seen_in_one_piece_of_a_long_split(tested):
    def test_one(x):
        pieces = tf.unstack(tf.maximum(x, 1.0))
        return tf.stack([kind(y) if place == tested else tf.zeros_like(y) for place, y in enumerate(pieces)])

    check_finite(test_one, np.tile(SPECIAL, (100, 1)))
