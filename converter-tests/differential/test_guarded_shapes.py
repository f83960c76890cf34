"""LiteRT prepares branches that are not taken and loops that never start, with shapes that the condition rules out."""

import numpy as np
import pytest
import tensorflow as tf
from consumers import old_runtime
from harness import assert_close, check, convert, freeze, normal, save

WEIGHTS = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
FILTER = np.linspace(-1, 1, 36, dtype=np.float32).reshape(4, 3, 3)


def rows(x):
    return tf.shape(x)[0]


def image(x):
    return x[None, :, :, None]


# Each takes a matrix of 4 rows and 3 columns, and fails or may fail with 3 rows, or with none.
NEEDS_FOUR_ROWS = {
    "reshape": lambda x: tf.reshape(x, [-1, 2]),
    "fixed reshape": lambda x: tf.reshape(x, [2, 6]),
    "computed reshape": lambda x: tf.reshape(x, [rows(x) // 2, 6]),
    "squeeze": lambda x: tf.squeeze(x[3:], 0),
    "split": lambda x: tf.subtract(*tf.split(x, 2)),
    "uneven split": lambda x: tf.split(x, [1, 3])[1],
    "unstack": lambda x: tf.multiply(*tf.unstack(x, 4)[::3]),
    "concat": lambda x: tf.concat([x, WEIGHTS], 1),
    "stack": lambda x: tf.stack([x, WEIGHTS]),
    "broadcast": lambda x: x * WEIGHTS,
    "broadcast_to": lambda x: tf.broadcast_to(x, [2, 4, 3]),
    "add_n": lambda x: tf.add_n([x, WEIGHTS, x * x]),
    "where": lambda x: tf.where(WEIGHTS > 0, x, 0.0),
    "dense": lambda x: tf.transpose(x) @ WEIGHTS,
    "product": lambda x: x[:, :1] @ x[3:],
    "convolution": lambda x: tf.nn.conv1d(x[None], FILTER, 1, "VALID"),
    "pool": lambda x: tf.nn.max_pool2d(image(x), [4, 1], 1, "VALID"),
    "blocks": lambda x: tf.nn.space_to_depth(image(x[:, :2]), 2),
    "slice": lambda x: tf.slice(x, [1, 0], [3, 3]),
    "pad": lambda x: tf.pad(x, [[0, rows(x) - 4], [1, 1]]),
    "reflect": lambda x: tf.pad(x, [[3, 3], [0, 0]], "REFLECT"),
    "fill": lambda x: tf.fill([rows(x) - 4, 2], x[0, 0]),
    "tile": lambda x: tf.tile(x, [rows(x) - 3, 1]),
    "range": lambda x: tf.cast(tf.range(4, rows(x) + 0), tf.float32),
    "top_k": lambda x: tf.math.top_k(tf.transpose(x), 4).values,
    "promise": lambda x: tf.ensure_shape(x, [4, 3]) + WEIGHTS,
    "inner loop": lambda x: tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, y + total(x * WEIGHTS)), (0, 0.0))[
        1
    ],
}

# Each takes any number of rows in TensorFlow, but perhaps not none.
NEEDS_A_ROW = {
    "elementwise": lambda x: tf.tanh(x) * x + WEIGHTS[0],
    "dense": lambda x: tf.nn.relu(x @ WEIGHTS.T),
    "product": lambda x: tf.transpose(x) @ x,
    "largest": lambda x: tf.reduce_max(x, 0) + tf.reduce_mean(x),
    "argmax": lambda x: tf.cast(tf.argmax(x), tf.float32),
    "softmax": lambda x: tf.nn.softmax(tf.transpose(x)) + tf.transpose(tf.nn.log_softmax(x)),
    "first and last": lambda x: x[0] * x[-1],
    "gather": lambda x: tf.gather(x, [0, 0]) + tf.gather_nd(x, [[0, 1]]),
    "join": lambda x: tf.concat([tf.pad(x, [[1, 0], [0, 0]]), tf.tile(x, [2, 1]), tf.cumsum(x[::-1])], 0),
    "flatten": lambda x: tf.reshape(x, [-1]),
    "batch of images": lambda x: tf.nn.avg_pool1d(tf.nn.conv1d(x[..., None], FILTER[:2, :1], 1, "VALID"), 2, 1, "SAME"),
    "same padding": lambda x: tf.nn.conv1d(x[None], FILTER, 1, "SAME"),
    "resize": lambda x: tf.image.resize(image(x), [2, 2]),
}


def total(x):
    return tf.reduce_sum(tf.sin(x))


def in_a_branch(work, is_fit):
    return lambda x: tf.cond(is_fit(x), lambda: total(work(x)), lambda: tf.cast(rows(x), tf.float32))


def in_a_loop(work, is_fit):
    def model(x):
        goes_on = lambda i, _: tf.logical_and(is_fit(x), i < 2)  # noqa: E731
        return tf.while_loop(goes_on, lambda i, y: (i + 1, total(work(x + y))), (0, 0.5))[1]

    return model


def check_rows(model, *counts):
    first, *others = [[normal(count, 3)] for count in counts]
    return check(model, *first, shapes=[[None, 3]], also=others, tolerance=1e-3)


guards = pytest.mark.parametrize("guarded", [in_a_branch, in_a_loop])


@guards
@pytest.mark.parametrize("name", NEEDS_FOUR_ROWS)
def test_a_condition_rules_out_a_size(name, guarded):
    check_rows(guarded(NEEDS_FOUR_ROWS[name], lambda x: tf.equal(rows(x), 4)), 3, 4, 0, 7, 4, 2)


@guards
@pytest.mark.parametrize("name", NEEDS_A_ROW)
def test_a_condition_rules_out_an_empty_tensor(name, guarded):
    check_rows(guarded(NEEDS_A_ROW[name], lambda x: rows(x) > 0), 0, 3, 0, 1)


def test_a_flag_says_which_shape_comes():
    def model(x, case):
        return tf.switch_case(case, [lambda n=n: total(tf.reshape(x, [-1, n])[:, 0]) for n in (2, 3, 5)])

    others = [[normal(size), np.int32(case)] for size, case in [(9, 1), (25, 2), (2, 0)]]
    check(model, normal(4), np.int32(0), shapes=[[None], []], also=others)


def test_a_loop_halves_a_vector_while_it_can():
    def model(x):
        is_even = lambda x: tf.size(x) % 2 == 0  # noqa: E731
        halve = lambda x: [tf.reduce_max(tf.reshape(x, [-1, 2]), 1)]  # noqa: E731
        return tf.while_loop(is_even, halve, [x], [tf.TensorShape([None])])

    check(model, normal(5), shapes=[[None]], also=[[normal(12)], [normal(8)], [normal(3)]])


@pytest.mark.parametrize("walk", [lambda x: tf.map_fn(tf.tanh, x), lambda x: tf.scan(tf.add, x, tf.ones(3))])
def test_a_list_of_no_rows(walk):
    # The loop is nested in another that cuts out windows, and only that one is guarded.
    assert check_rows(lambda x: total(walk(x)), 0, 5, 0, 300).ops["UNIQUE"] == 1


@pytest.mark.parametrize("flags", [[], ["--quantize", "float16"]])
def test_the_guard_survives_another_conversion(flags):
    model = in_a_branch(NEEDS_FOUR_ROWS["reshape"], lambda x: tf.equal(rows(x), 4))
    assert convert(check_rows(model, 3, 4).path, *flags).ops["UNIQUE"] == 1


@guards
@pytest.mark.parametrize("name", ["elementwise", "dense", "flatten", "largest"])
def test_ops_that_take_every_size_need_no_guard(name, guarded):
    model = guarded(NEEDS_A_ROW[name], lambda x: tf.reduce_sum(x) > 0)
    assert "UNIQUE" not in convert(save(model, normal(4, 3), shapes=[[None, 3]])).ops


def test_fixed_sizes_and_loops_that_always_start_need_no_guard():
    work = NEEDS_FOUR_ROWS["reshape"]
    assert "UNIQUE" not in check(in_a_branch(work, lambda x: x[0, 0] > 0), normal(4, 3)).ops
    assert "UNIQUE" not in check_rows(in_a_loop(work, lambda x: True), 4, 2).ops


@guards
@pytest.mark.parametrize("name", ["reshape", "broadcast", "convolution"])
def test_a_size_that_is_fixed_later_and_ruled_out(name, guarded):
    model = guarded(NEEDS_FOUR_ROWS[name], lambda x: tf.equal(rows(x), 4))
    converted = check(lambda x: x + model(x), normal(3, 3), shapes=[[None, 3]], flags=["--shape", "x0=3,3"])
    assert converted.ops == {"ADD": 1}


RESIZED_ON_AN_OLD_RUNTIME = {
    "branch": in_a_branch(NEEDS_FOUR_ROWS["reshape"], lambda x: rows(x) % 2 == 0),
    "loop": in_a_loop(NEEDS_A_ROW["dense"], lambda x: rows(x) > 1),
    "halves": lambda x: tf.tanh(tf.cast(tf.cast(x, tf.float16), tf.float32) @ WEIGHTS.T),
    "weights": lambda x: tf.tanh(x @ np.tile(WEIGHTS.T, 128)),
}


@pytest.mark.parametrize("name", RESIZED_ON_AN_OLD_RUNTIME)
def test_an_old_runtime_resizes_the_inputs(name):
    model, inputs = RESIZED_ON_AN_OLD_RUNTIME[name], [normal(count, 3) for count in (3, 4, 1, 6)]
    flags = ["--quantize", "float16"] if name == "weights" else []
    converted = convert(*freeze(model, inputs[0], shapes=[[None, 3]]), "--min-runtime", "2.14", *flags)
    # Weights in float16 do not upset it, so they keep XNNPACK.
    assert ("UNIQUE" in converted.ops) == ("without XNNPACK" in converted.warnings) == (name != "weights")
    for results in old_runtime.run(converted.path, [[x] for x in inputs]):
        for (got,), x in zip(results, inputs, strict=True):
            assert_close(got, model(tf.constant(x)), 1e-2)
