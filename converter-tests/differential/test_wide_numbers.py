"""Float64, complex128 and 64-bit integers: computed exactly, narrowed where that is proven harmless, or refused."""

import harness
import numpy as np
import pytest
import runtime
import tensorflow as tf
import tf2lite
from consumers import micro
from harness import as_array, assert_close, check, convert, freeze, normal, refusal, save, scratch_path

FLAG = "--allow-narrowing"
MICRO = ["--target", "micro"]
INT32, INT64 = np.iinfo(np.int32), np.iinfo(np.int64)
CLOCK = np.float64([1_800_000_000.25, 1_800_000_001, 1_800_000_030])
TABLE = np.arange(18, dtype=np.float32).reshape(6, 3) % 7


def f32(x):
    return tf.cast(x, tf.float32)


def f64(x):
    return tf.cast(x, tf.float64)


def i32(x):
    return tf.cast(x, tf.int32)


def i64(x):
    return tf.cast(x, tf.int64)


def cases(**named):
    return pytest.mark.parametrize(("function", "x"), named.values(), ids=named)


def narrowed(x):
    return x.astype(np.int32) if x.dtype == np.int64 else x


@cases(
    difference_of_inputs=(lambda t: f32(t[1:] - t[:-1]), CLOCK),
    argmax_of_inputs=(tf.argmax, CLOCK),
    floor_of_inputs=(tf.floor, CLOCK),
    histogram_of_inputs=(lambda t: tf.histogram_fixed_width(t, [CLOCK[0], CLOCK[2]], 4), CLOCK),
    histogram_of_int64=(lambda t: tf.histogram_fixed_width(t, np.int64([0, 2**40]), 4), np.int64([2**38 - 1])),
    float64_output=(lambda x: f64(x) * 0.1, normal(3)),
    rounded_terms_that_cancel=(lambda x: f32(f64(x) * 1.000001 - f64(x)), normal(3)),
    small_term_that_is_lost=(lambda x: f32(f64(x) + 1e9 - 1e9), normal(3)),
    sum_of_both_signs=(lambda x: f32(tf.reduce_sum(f64(x))), normal(8)),
    long_sum=(lambda x: f32(tf.reduce_sum(tf.abs(f64(x)))), normal(100_000)),
    squares_that_overflow=(lambda x: f32(tf.sqrt(tf.square(f64(x)) + 1)), normal(3)),
    constant_that_overflows=(lambda x: f32(f64(x) * 1e50), normal(3)),
    product_cut_to_an_integer=(lambda x: i32(f64(x) * 0.1), normal(3)),
    product_that_is_compared=(lambda x: f64(x) * 0.1 > 0.3, normal(3)),
    large_integers_that_cancel=(lambda n: f32(f64(n[1:]) - f64(n[:-1])), np.int64([2**40, 2**40 + 1])),
    decimal_fraction_of_an_integer=(lambda n: i32(f64(n) * 0.7), np.int32([10])),
    complex128=(lambda z: z * z, np.complex128([1 + 2j])),
    loop=(lambda x: f32(tf.while_loop(lambda s: s < 9, lambda s: [s + 1e-3], [f64(x)])[0]), np.float32(8)),
    large_segment_product=(
        lambda n: tf.math.unsorted_segment_prod(n, tf.range(3000), 3000),
        np.ones(3000, np.int64),
    ),
)
def test_a_loss_is_refused_until_it_is_allowed(function, x):
    source = freeze(function, as_array(x))
    message = refusal(*source)
    assert FLAG in message and "node '" in message
    assert "is computed in" in convert(*source, FLAG).warnings


def test_the_refusal_names_only_the_nodes_at_fault():
    def function(x, t):
        return f32(tf.multiply(f64(x), 0.1, name="harmless")), tf.subtract(t[1], t[0], name="gap")

    message = refusal(*freeze(function, normal(3), CLOCK))
    assert "'gap'" in message and "harmless" not in message


def test_flex_takes_the_nodes_that_would_lose():
    source = freeze(lambda t: t[1:] - t[:-1], CLOCK)
    assert convert(*source, "--allow-flex").ops["FlexSub"] == 1
    assert FLAG in refusal(*source, "--allow-custom-ops")


def test_every_interface_takes_the_flag():
    model, out = save(lambda t: t * t, CLOCK), scratch_path(".tflite")
    for spelling in (FLAG, "--allow_narrowing"):
        done = harness.tf2lite(f"--saved_model_dir={model}", f"--output_file={out}", spelling)
        assert done.returncode == 0 and "computed in float32" in done.stderr, done.stderr
    assert harness.tf2lite("verify", model, out).returncode == 0
    assert harness.tf2lite("diff", model, out, FLAG).returncode == 0
    assert FLAG in harness.tf2lite("inspect", model).stdout
    assert FLAG not in harness.tf2lite("inspect", model, FLAG).stdout


def test_python_takes_the_flag():
    model = save(lambda t: t * t, CLOCK)
    converter = tf2lite.TFLiteConverter.from_saved_model(model)
    with pytest.raises(tf2lite.ConverterError, match=FLAG):
        converter.convert()
    converter.allow_narrowing = True
    with pytest.warns(UserWarning, match="computed in float32"):
        assert converter.convert() == tf2lite.convert(model, allow_narrowing=True).content


@cases(
    one_product=(lambda x: f32(f64(x) * 0.7), np.float32([1e-30, -3, 3e38])),
    one_difference=(lambda x: f32(f64(x[1:]) - f64(x[:-1])), np.float32([1000.001, 1000.002, -5])),
    one_function=(lambda x: f32(tf.exp(f64(x))), normal(4)),
    moved_afterwards=(lambda x: f32(tf.transpose(tf.maximum(f64(x) / 3, 0.1))), normal(2, 3)),
    exact_selection=(lambda x: (tf.argmax(f64(x)), tf.reduce_max(f64(x)), tf.floor(f64(x))), normal(5)),
    pixels=(lambda p: f32(tf.sqrt(f64(p) / 255 + 0.01) * 0.9), np.uint8([0, 7, 255])),
    small_whole_numbers=(lambda p: tf.reduce_sum(tf.square(f64(p) - 128)) - 5, np.uint8([0, 7, 255])),
    share_of_hits=(lambda x: f32(tf.reduce_mean(f64(x > 0))), normal(1000)),
    ratio_of_integers=(lambda n: f32(n[1:] / n[:-1]), np.int32([7, INT32.max, -3])),
)
def test_harmless_float64_needs_no_flag(function, x):
    assert not check(function, x, tolerance=1e-6).warnings


@pytest.mark.parametrize("rounding", [i32, lambda q: i32(tf.floor(q)), lambda q: i64(tf.math.ceil(q))])
def test_a_rounded_quotient_of_integers_is_exact(rounding):
    """Float32 cannot tell these numbers from their neighbours."""
    numbers = np.int32([2**30 + 1, 2**30 + 2, 2**30 + 3, -(2**30) - 1, 0])
    assert not check(lambda n: rounding(tf.maximum(n, -INT32.max) / 3), numbers).warnings


def test_sizes_divided_in_float64():
    def function(x):
        size = tf.shape(x)[0]
        return x[: i32(tf.math.ceil(size / 2))] * f32(1 / size)

    assert not check(function, normal(5), shapes=[[None]], also=[[normal(8)]]).warnings


def test_binary_fractions_of_integers_are_exact():
    def function(n):
        x = f64(n)
        rounded = [i64(op(x * 0.375 - 1.5)) for op in (tf.floor, tf.math.ceil, tf.round, tf.identity)]
        return [*rounded, i32(n / 2 + 1), x[1:] / 4 > x[:-1] / 4, f32(x[1:] - x[:-1]), i32(tf.round(n / -2))]

    numbers = np.int32([2**30 + 1, 2**30 + 3, 2**30 + 8, 2**30 + 16, INT32.max, INT32.min, -5, -8, 0, 3])
    assert not check(function, numbers, tolerance=0).warnings


def test_a_crop_of_open_size():
    def function(x):
        return tf.image.central_crop(x, 0.875), i32(tf.shape(x)[0] / tf.shape(x)[1])

    more = [[normal(37, 16, 1)], [normal(2, 49, 1)]]
    assert not check(function, normal(32, 15, 1), shapes=[[None, None, 1]], also=more).warnings


def test_float64_is_moved_with_all_its_bits():
    def function(t):
        image = tf.reshape(t, [1, 1, 3, 1])
        resized = tf.raw_ops.ResizeNearestNeighbor(images=image, size=[2, 5])
        return tf.linalg.diag(t), resized, tf.space_to_batch(image, [1, 2], [[0, 0], [0, 1]])

    assert not check(function, CLOCK, tolerance=0).warnings


def test_casts_between_uint64_and_float64_are_exact():
    ties = [2**63 + 1024, 2**63 + 1025, 2**63 + 3072]
    whole = np.array([0, 2**53 + 1, 2**63 - 1, 2**63, *ties, 2**64 - 1], np.uint64)
    assert not check(f64, whole, tolerance=0).warnings
    floats = np.float64([0.5, 2.0**62 + 1024, 2.0**63, 2.0**63 + 2048, 2.0**64 - 2048])
    assert not check(lambda x: tf.cast(x, tf.uint64), floats).warnings


WIDE = np.int64([2**40 + 5, 2**40 + 2**31, 2**40 + 2**32 - 1, -(2**40), -1, INT64.min, INT64.max, 3])


@pytest.mark.parametrize("reduce", [tf.math.unsorted_segment_max, tf.math.unsorted_segment_min])
def test_int64_segment_extremes_are_exact(reduce):
    rows, ids = np.stack([WIDE, WIDE[::-1]], 1), np.int32([0, 0, 0, 1, 1, 3, 3, -1])
    more = [[rows[:3], np.int32([2, 2, 4])]]
    converted = check(lambda x, ids: reduce(x, ids, 5), rows, ids, shapes=[[None, 2], [None]], also=more)
    assert not converted.warnings


@cases(
    sorted_maximum=(lambda x: tf.math.segment_max(x, [0, 0, 0, 2, 2, 2, 3, 3]), WIDE),
    scattered_minimum=(lambda x: tf.tensor_scatter_nd_min(x[:3], [[0], [2], [2], [0], [1]], x[3:]), WIDE),
    product=(lambda x: tf.math.unsorted_segment_prod(x, [0, 0, 2, -1], 3), np.int64([2**20 + 1, 2**30, -(2**35), 9])),
    one_hot=(lambda ids: tf.one_hot(ids, 4), np.int64([1, 2**32 + 2, 3 - 2**32, -1])),
    in_top_k=(lambda ids: tf.math.in_top_k(ids, TABLE[:2], 3), np.int64([1, 2**32 + 1])),
    dropped_segment=(lambda ids: tf.math.unsorted_segment_sum(TABLE[:2], ids, 2), np.int64([1, -(2**32)])),
    histogram=(
        lambda t: tf.histogram_fixed_width(t, np.int64([2**40, 2**40 + 8]), 4),
        2**40 + np.int64([-9, 0, 3, 5, 20]),
    ),
    nearest_pixels=(
        lambda x: tf.raw_ops.ImageProjectiveTransformV2(
            images=x, transforms=[[1.0, 0, 1, 0, 1, 0, 0, 0]], output_shape=[2, 4], interpolation="NEAREST"
        ),
        WIDE.reshape(1, 2, 4, 1),
    ),
)
def test_int64_keeps_its_high_bits(function, x):
    assert not check(function, x).warnings


def test_proven_ranges_cost_no_ops():
    assert check(lambda x: tf.one_hot(tf.argmax(x, 1), 3), normal(2, 3)).ops == {"ARG_MAX": 1, "ONE_HOT": 1}
    lengths = check(lambda n: tf.math.segment_max(i64(n), [0, 0, 1]), np.int32([INT32.max, 1, INT32.min]))
    assert lengths.ops["UNSORTED_SEGMENT_MAX"] == 1 and not lengths.warnings


def test_constants_fold_in_full_width():
    def function(x):
        gaps = tf.cumsum(tf.constant(CLOCK))[1:] - 2 * tf.constant(CLOCK[1:])
        return x + f32(gaps), tf.constant(2**62 + 1) // 3 - tf.range(2**60, 2**60 + 2, dtype=tf.int64)

    assert not check(function, normal(2)).warnings


def doubled(times, start):
    return tf.while_loop(lambda i, _: i < times, lambda i, n: (i + 1, n * 2), (0, start))[1]


@cases(
    energy=(lambda pcm: f32(tf.reduce_sum(tf.square(i64(pcm)))), np.int16([1, 2, 3])),
    scaled_input=(lambda ids: ids * 1000, np.int64([1])),
    sum_of_inputs=(tf.reduce_sum, np.int64([1, 2])),
    mean_whose_sum_overflows=(lambda n: i32(tf.reduce_mean(i64(n))), np.int32([1, 2])),
    product_then_remainder=(lambda n: i32(i64(n) * 31 % 1000), np.int32([1])),
    compared_sum=(lambda n: f32(i64(n) + i64(n) > 0), np.int32([1])),
    unsigned=(lambda n: f32(i64(n) // 2), np.uint32([1])),
    cast_float=(lambda x: i32(i64(x) % 7), normal(2)),
    loop=(lambda n: f32(doubled(n, tf.constant(1, tf.int64))), np.int32(3)),
    branch=(lambda n: f32(tf.cond(n > 0, lambda: i64(n) * i64(n), lambda: i64(n))), np.int32(3)),
)
def test_an_overflow_on_a_target_is_refused_until_it_is_allowed(function, x):
    source = freeze(function, as_array(x))
    message = refusal(*source, *MICRO)
    assert FLAG in message and "node '" in message
    assert "may overflow" in convert(*source, *MICRO, FLAG).warnings


def test_a_file_is_checked_for_overflow_too():
    wide = convert(*freeze(lambda n: n * n, np.int64([3])))
    assert FLAG in refusal(wide.path, *MICRO)


def test_a_variable_that_counts_may_overflow():
    steps = tf.Variable(np.int64([5]))
    model = save(lambda n: steps.assign_add(i64(n)) + 0, np.int16([2]), holds=[steps])
    assert FLAG in refusal(model, *MICRO)
    results = runtime.run(convert(model, *MICRO, FLAG).path, 2 * [("serving_default", {"x0": np.int16([2])})])
    assert [result["output_0"].tolist() for result in results] == [[7], [9]]


def counted(limit):
    return tf.while_loop(lambda i: i < i64(limit), lambda i: [i + 1], [tf.constant(0, tf.int64)])[0]


@cases(
    token_ids=(lambda ids: tf.gather(TABLE, ids) * f32(tf.not_equal(ids, 0))[:, None], np.int64([0, 5])),
    shifted_ids=(lambda ids: tf.gather(TABLE, ids + 2), np.int64([-2, 3])),
    ids_that_a_table_bounds=(lambda ids: (tf.gather(TABLE, ids), ids * 1000), np.int64([0, 5])),
    positions=(lambda ids: tf.cumsum(i64(ids > 0)) - 1, np.int64([INT32.max, 0, 4])),
    remainder=(lambda ids: ids % 10 * 1000 + ids // 1000, np.int64([INT32.max, -7])),
    negative_divisor=(lambda ids: ids // -3, np.int64([INT32.max, -7])),
    one_hot=(lambda ids: tf.one_hot(ids, 3), np.int64([2, -1])),
    flat_argmax=(lambda x: tf.argmax(x, 1) * 3 + tf.argmin(x, 1), normal(2, 3)),
    bytes=(lambda p: f32(tf.reduce_sum(tf.square(i64(p)))), np.int8([-128, 127, 127])),
    low_bits_only=(lambda n: i32(i64(n) * 1_000_003 + 7), np.int32([INT32.max, -5])),
    bounded_float=(lambda x: i64(tf.sigmoid(x) * 100), np.float32([-30, 0.1, 3])),
    loop_counter=(counted, np.int32(4)),
)
def test_int64_that_fits_needs_no_flag_on_a_target(function, x):
    x = as_array(x)
    converted = convert(*freeze(function, x), *MICRO)
    assert "may overflow" not in converted.warnings
    (results,) = micro.run(converted.path, [[narrowed(x)]])
    for got, want in zip(results, tf.nest.flatten(function(tf.constant(x))), strict=True):
        assert_close(got.reshape(want.shape), narrowed(as_array(want)))
