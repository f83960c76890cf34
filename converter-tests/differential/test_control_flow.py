"""Conditionals, loops and lists, in TF2's form and in TF1's."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
from harness import as_array, check, compare, convert, normal, specs, write_graph

v1 = tf.compat.v1


@contextlib.contextmanager
def dataflow_graph():
    v1.disable_control_flow_v2()
    try:
        with tf.Graph().as_default() as graph:
            yield graph
    finally:
        v1.enable_control_flow_v2()


def check_dataflow(function, *inputs, shapes=None, also=()):
    """Like `check`, with Switch, Merge and TensorArray ops in place of functions and lists."""
    runs = [[as_array(x) for x in run] for run in (inputs, *also)]
    with dataflow_graph() as graph, v1.Session() as session:
        feeds = [v1.placeholder(spec.dtype, spec.shape, spec.name) for spec in specs(runs[0], shapes)]
        results = tf.nest.flatten(function(*feeds))
        expected = [session.run(results, dict(zip(feeds, run, strict=True))) for run in runs]
    assert not graph.as_graph_def().library.function
    names = [",".join(tensor.name for tensor in tensors) for tensors in (feeds, results)]
    converted = convert(write_graph(graph.as_graph_def()), "--inputs", names[0], "--outputs", names[1])
    numbered = lambda values: {str(i): x for i, x in enumerate(values)}  # noqa: E731
    compare(converted.path, [(None, numbered(run)) for run in runs], list(map(numbered, expected)))
    return converted


both_forms = pytest.mark.parametrize("verify", [check, check_dataflow], ids=["tf2", "tf1"])
count = np.int32


@both_forms
def test_nested_conditionals_with_results_of_different_shapes(verify):
    def model(x, n):
        inner = lambda: tf.cond(n > 5, lambda: (x, x[:1]), lambda: (x + 1, tf.concat([x, x], 0)))  # noqa: E731
        return tf.cond(n > 0, inner, lambda: (tf.ones_like(x), x * 2))

    verify(model, normal(2, 3), count(9), also=[(normal(2, 3), count(n)) for n in (1, -1, 7)])


@both_forms
def test_one_predicate_serves_two_conditionals_in_a_row(verify):
    def model(x, flag):
        y = tf.cond(flag, lambda: x + 1, lambda: x * 3)
        return tf.cond(flag, lambda: tf.tanh(y), lambda: y - x)

    verify(model, normal(3), np.True_, also=[(normal(3), np.False_)])


@both_forms
def test_a_constant_predicate_is_inlined(verify):
    assert verify(lambda x: tf.cond(tf.size(x) > 9, lambda: tf.sin(x), lambda: tf.cos(x)), normal(3)).ops == {"COS": 1}


def test_case_takes_the_last_branch_for_any_other_index():
    def model(x, index):
        return tf.switch_case(index, [lambda k=k: x * (k + 2.0) for k in range(5)])

    check(model, normal(2), count(0), also=[(normal(2), count(index)) for index in (1, 2, 3, 4, 5, -1)])


@both_forms
def test_variables_that_swap_places(verify):
    def model(a, b, n):
        return tf.while_loop(lambda i, *_: i < n, lambda i, a, b, c: (i + 1, b + c, a, b), (0, a, b, a))[1:]

    verify(model, normal(2), normal(2), count(3), also=[(normal(2), normal(2), count(n)) for n in (0, 1, 4)])


@both_forms
def test_a_variable_that_grows_from_nothing(verify):
    def model(x, n):
        grow = lambda i, rows: (i + 1, tf.concat([rows, x[None] * tf.cast(i + 1, tf.float32)], 0))  # noqa: E731
        shapes = (tf.TensorShape([]), tf.TensorShape([None, 3]))
        return tf.while_loop(lambda i, _: i < n, grow, (0, tf.zeros([0, 3])), shapes)[1]

    verify(model, normal(3), count(3), also=[(normal(3), count(n)) for n in (1, 0, 5)])


@both_forms
def test_nested_loops_keep_their_weights_constant(verify):
    weights = normal(3, 3)

    def model(x, n):
        captured = tf.constant(weights)
        inner = lambda i, x: tf.while_loop(lambda j, _: j < i, lambda j, x: (j + 1, tf.tanh(x @ captured)), (0, x))[1]  # noqa: E731
        return tf.while_loop(lambda i, _: i < n, lambda i, x: (i + 1, inner(i, x)), (0, x))[1]

    ops = verify(model, normal(2, 3), count(4), also=[(normal(2, 3), count(0))]).ops
    assert ops["FULLY_CONNECTED"] == 1 and ops["WHILE"] == 2


@both_forms
def test_unused_loop_variables_are_dropped(verify):
    def model(x, n):
        return tf.while_loop(lambda i, *_: i < n, lambda i, a, b: (i + 1, a * 2, tf.sin(b + a)), (0, x, x))[1]

    ops = verify(model, normal(2), count(3)).ops
    assert "SIN" not in ops and ops["ADD"] == 1


@both_forms
def test_map_and_scan_over_open_lengths_and_batches(verify):
    def model(x):
        return tf.scan(lambda total, row: tf.tanh(total + row), x, reverse=True), tf.map_fn(lambda row: row[:, 1:], x)

    ops = verify(model, normal(4, 2, 3), shapes=[[None, None, 3]], also=[[normal(1, 5, 3)], [normal(6, 1, 3)]]).ops
    assert ops["DYNAMIC_UPDATE_SLICE"] >= 2 and "CONCATENATION" not in ops


@both_forms
def test_a_list_that_grows_and_is_written_in_one_branch(verify):
    def model(x):
        def step(i, kept):
            return i + 1, tf.cond(x[i, 0] > 0, lambda: kept.write(kept.size(), x[i]), lambda: kept)

        empty = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[2])
        return tf.while_loop(lambda i, _: i < tf.shape(x)[0], step, (0, empty))[1].stack()

    check_inputs = [np.array([[1, 2], [-3, 4], [5, 6]], np.float32), np.abs(normal(5, 2))]
    verify(model, check_inputs[0], shapes=[[None, 2]], also=[[check_inputs[1]]])


@both_forms
def test_a_list_known_at_conversion_is_a_pack(verify):
    def model(x, y):
        return tf.TensorArray(tf.float32, 2).write(1, x).write(0, y).stack()

    assert verify(model, normal(3), normal(3)).ops == {"PACK": 1}


def test_known_elements_of_different_lengths_concatenate():
    check(
        lambda x, y: tf.TensorArray(tf.float32, 2, infer_shape=False).write(0, x).write(1, y).concat(),
        normal(3, 2),
        normal(1, 2),
    )


def uneven_list(x, lengths):
    """Element `i` is the first `lengths[i]` rows of `x + i`. The last is written first."""
    size = tf.size(lengths)
    step = lambda i, parts: (i - 1, parts.write(i, x[: lengths[i]] + tf.cast(i, x.dtype)))  # noqa: E731
    empty = tf.TensorArray(x.dtype, size, infer_shape=False, clear_after_read=False)
    return tf.while_loop(lambda i, _: i >= 0, step, (size - 1, empty))[1]


@both_forms
def test_elements_that_differ_in_length_are_read_and_concatenated(verify):
    def model(x, lengths):
        parts = uneven_list(x, lengths)
        return parts.concat(), parts.read(0), parts.read(1), parts.gather([1, 1])

    runs = [(normal(4, 2), count(lengths)) for lengths in ([2, 0, 4, 1], [0, 0], [1, 3, 2], [4, 1])]
    verify(model, *runs[0], shapes=[[4, 2], [None]], also=runs[1:])


def test_an_overwritten_element_leaves_no_padding():
    def model(x, lengths):
        return uneven_list(x, lengths).write(0, x[:2]).stack()

    check(model, normal(4, 2), count([4, 2, 2]), also=[(normal(4, 2), count([0, 2, 2]))])


def test_elements_that_differ_in_two_axes_are_pushed_and_popped():
    def model(x, n):
        def pop(i, parts, total):
            parts, last = tf.raw_ops.TensorListPopBack(input_handle=parts, element_shape=-1, element_dtype=x.dtype)
            return i + 1, parts, total * 2 + tf.reduce_sum(last + 1)

        push = lambda i, parts: (i + 1, tf.raw_ops.TensorListPushBack(input_handle=parts, tensor=x[:i, i:]))  # noqa: E731
        empty = tf.raw_ops.EmptyTensorList(element_shape=-1, max_num_elements=-1, element_dtype=x.dtype)
        parts = tf.while_loop(lambda i, _: i < n, push, (0, empty))[1]
        return tf.while_loop(lambda i, *_: i < n, pop, (0, parts, 0.0))[2]

    check(model, normal(3, 3), count(4), also=[(normal(3, 3), count(n)) for n in (2, 1)])


@both_forms
def test_nested_loops_and_a_branch_fill_one_uneven_list(verify):
    def model(x, n):
        def inner(i, j, parts):
            write = lambda: parts.write(parts.size(), x[j:i])  # noqa: E731
            return i, j + 1, tf.cond(tf.equal(j, 1), lambda: parts, write)

        outer = lambda i, parts: (i + 1, tf.while_loop(lambda i, j, _: j < i, inner, (i, 0, parts))[2])  # noqa: E731
        first = tf.TensorArray(tf.float32, 2, dynamic_size=True, infer_shape=False).write(0, x[:1]).write(1, x[:3])
        return tf.while_loop(lambda i, _: i < n, outer, (0, first))[1].concat()

    verify(model, normal(5, 2), count(5), also=[(normal(5, 2), count(n)) for n in (0, 2)])


def test_a_loop_that_replaces_its_list_by_an_unwritten_one():
    def model(x, n):
        new = lambda size: tf.TensorArray(tf.int32, size, element_shape=[])  # noqa: E731
        first = new(tf.size(x)).unstack(x)
        return tf.while_loop(lambda i, _: i < n, lambda i, _: (i + 1, new(i + 1)), (0, first))[1].stack()

    check(model, count([4, 5, 6]), count(2), shapes=[[None], []], also=[(count([4, 5, 6]), count(0))])


@pytest.mark.parametrize("shape", [[2, 3], [None, 3]])
def test_branch_results_that_are_constants_duplicates_inputs_or_shapes(shape):
    def model(x, y, flag):
        def yes():
            z, size = tf.sin(x), tf.shape(x)
            return z, z, y, x, tf.ones([2]), size, size[0] > 1, tf.reshape(y, [-1]), tf.cast(size[0], tf.float32)

        def no():
            z = tf.reshape(x + y, [-1])
            return y, x, x, x * 2, z[:2], tf.shape(y) * 2, x[0, 0] > 0, z, z[0]

        return tf.cond(flag, yes, no)

    runs = [(normal(2, 3), normal(2, 3), np.bool_(flag)) for flag in (1, 0, 1, 1)]
    check(model, *runs[0], shapes=[shape, shape, []], also=runs[1:])


def test_a_branch_that_returns_only_a_shape():
    model = lambda x, flag: tf.cond(flag, lambda: tf.shape(x), lambda: tf.shape(x) + 1)  # noqa: E731
    runs = [(normal(rows, 3), np.bool_(flag)) for rows, flag in ((2, 1), (2, 0), (2, 1), (5, 1))]
    check(model, *runs[0], shapes=[[None, 3], []], also=runs[1:])


@pytest.mark.parametrize("shape", [[3], [None]])
def test_loop_results_that_are_constants_duplicates_inputs_or_shapes(shape):
    def model(x, y, n):
        def step(i, a, b, c, d, size, k):
            z = tf.sin(a) + b * c + d * tf.cast(size[0] + k, tf.float32)
            return i + 1, z, z, y, a, tf.shape(z), 7

        return tf.while_loop(lambda i, *_: i < n, step, (0, x, x, x, y, tf.constant([9]), 1))

    runs = [(normal(3), normal(3), count(n)) for n in (3, 0, 1, 2)]
    check(model, *runs[0], shapes=[shape, shape, []], also=runs[1:])


def test_strings_as_loop_variables_and_branch_results():
    def model(words, n):
        def step(i, a, b, _):
            return i + 1, b, tf.cond(i > 1, lambda: a, lambda: words[i]), tf.constant("done")

        return tf.while_loop(lambda i, *_: i < n, step, (0, tf.constant("x"), words[2], tf.constant("")))[1:]

    words = np.array([b"a", b"long word", b"mid"])
    check(model, words, count(3), also=[(words, count(n)) for n in (0, 1, 4)])


@pytest.mark.parametrize(("shape", "axis"), [([None, 4], 1), ([None, 5, 2], 1), ([3, None], 0), ([None, None, 2], 2)])
def test_unstacking_what_is_empty_only_at_run_time(shape, axis):
    runs = [[normal(*(size or rows for size in shape))] for rows in (2, 0, 3)]
    ops = check(lambda x: tf.unstack(x, axis=axis), *runs[0], shapes=[shape], also=runs[1:]).ops
    assert ops.total() <= 3


def test_the_gradient_of_a_dataflow_loop_uses_stacks():
    def model(x, n):
        y = tf.while_loop(lambda i, _: i < n, lambda i, y: (i + 1, tf.sin(y) * x), (0, x))[1]
        return tf.gradients(y, x)

    check_dataflow(model, normal(2, 3), count(3), also=[(normal(2, 3), count(1))])


@pytest.mark.parametrize("rows", [None, 300])
def test_long_lists_are_filled_through_a_window(rows):
    """The loop starts inside the lists and stops early, so the rows around a window must survive it."""

    def fill(x, start, stop):
        def step(t, state, vectors, numbers):
            state = tf.sin(state + x[t])
            return t + 1, state, vectors.write(t, state), numbers.write(t, t * t)

        size = rows or tf.shape(x)[0]
        lists = [tf.TensorArray(y.dtype, size, element_shape=y.shape[1:]).unstack(y) for y in (x, tf.range(size))]
        _, state, *lists = tf.while_loop(lambda t, *_: t < stop, step, (start, tf.zeros([3]), *lists))
        return state, *(filled.stack() for filled in lists)

    spans = [(300, 0, 300), (300, 7, 290), (300, 299, 300), (300, 5, 5), (300, 0, 42), (300, 0, 43)]
    spans += [] if rows else [(1, 0, 1), (39, 1, 39), (41, 0, 41), (80, 0, 80)]
    first, *others = ([normal(n, 3), np.int32(start), np.int32(stop)] for n, start, stop in spans)
    converted = check(fill, *first, shapes=[[rows, 3], [], []], also=others, tolerance=1e-3)
    assert (converted.ops["WHILE"], converted.ops["DYNAMIC_UPDATE_SLICE"]) == (2, 4)


def test_a_loop_variable_that_has_no_lowering_matters_only_if_it_is_needed():
    def model(x):
        body = lambda i, unused, y: (i + 1, tf.math.zeta(unused + 2, unused), tf.tanh(y) + x)  # noqa: E731
        return tf.while_loop(lambda i, *_: i < 3, body, (0, tf.abs(x), x))[2]

    check(model, normal(2, 3))
