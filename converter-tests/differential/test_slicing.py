"""Shapes, slices and joins, and the same at ranks past the kernels' limits."""

import numpy as np
import pytest
import tensorflow as tf
from harness import check, compare, convert, freeze, integers, normal, refusal, rng


def words(*shape):
    return integers(0, 1000, *shape).astype("S")


def random_index(rank):
    """Valid for any extents of two or more."""

    def bound():
        return rng.choice([None, *range(-5, 6)])

    def item():
        return (
            int(rng.integers(-2, 2)) if rng.random() < 0.3 else slice(bound(), bound(), rng.choice([-2, -1, 1, 1, 3]))
        )

    items = [item() for _ in range(rng.integers(max(rank - 2, 0), rank + 1))]
    for extra in [None] * rng.integers(3) + [...] * rng.integers(2):
        items.insert(rng.integers(len(items) + 1), extra)
    return tuple(items) or (...,)


@pytest.mark.parametrize("rank", [1, 3, 7])
@pytest.mark.parametrize("known", ["shape", "rank", "nothing"])
def test_strided_slices(rank, known):
    indices, x = [random_index(rank) for _ in range(16)], normal(*integers(2, 5, rank))
    shape = {"shape": x.shape, "rank": [None] * rank, "nothing": None}[known]
    check(lambda x: [x[index] for index in indices], x, shapes=[shape])


@pytest.mark.parametrize("shape", [[3, 4], None])
def test_ellipsis_for_no_axes(shape):
    check(
        lambda x, i: [x[i, ..., i:], x[..., 1, ::-1], x[None, 1:, ..., None, i]],
        normal(3, 4),
        np.int32(2),
        shapes=[shape, []],
    )


@pytest.mark.parametrize("shape", [[4, None], [None, 2], None])
def test_end_of_zero(shape):
    """XNNPACK takes it for the end of the axis."""
    check(lambda x: [tf.concat([x[:0], -x], 0), x[1:0, 1:], x[-3:-1, :0]], normal(4, 2), shapes=[shape])


def test_index_ignores_its_masks():
    def index(x, begin):
        return tf.strided_slice(x, begin, begin + 1, [1], begin_mask=1, end_mask=1, shrink_axis_mask=1, new_axis_mask=2)

    check(index, normal(4, 3), np.int32([2]))


def test_computed_bounds_past_int32():
    check(lambda x, begin, end: tf.strided_slice(x, begin, end), normal(5), np.int64([1]), np.int64([2**63 - 1]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_high_ranks(dynamic):
    x, order = normal(2, 3, 2, 1, 2, 2, 3, 2, 1, 2), rng.permutation(10)
    amounts = integers(0, 2, 10, 2) * (np.arange(10) % 3 != 1)[:, None]

    def ops(x, y):
        return [
            tf.transpose(x, order),
            tf.transpose(x, [7, 8, 9, 0, 1, 2, 5, 6, 3, 4]),
            tf.broadcast_to(y, tf.shape(x)),
            tf.squeeze(x, [3, -2]),
            tf.reduce_mean(x, [1, 5, -1], keepdims=True),
            tf.reduce_max(x, [0, 4]),
            x * y,
            tf.pad(x, amounts, constant_values=3),
            tf.slice(x, [1, 1, 0, 0, 1, 0, 1, 0, 0, 1], [1, -1, 2, 1, 1, 1, 2, -1, 1, 1]),
        ]

    # TensorFlow's own kernels stop short of this rank, so NumPy gives the expected values.
    y = normal(3, 2, 1, 1, 2, 3, 1, 1, 2)
    expected = [
        x.transpose(order),
        x.transpose(7, 8, 9, 0, 1, 2, 5, 6, 3, 4),
        np.broadcast_to(y, x.shape),
        x.squeeze((3, -2)),
        x.mean((1, 5, -1), keepdims=True),
        x.max((0, 4)),
        x * y,
        np.pad(x, amounts, constant_values=3),
        x[1:, 1:, :, :, 1:, :1, 1:, :, :, 1:],
    ]
    shapes = [[None, None, *x.shape[2:]], [None, *y.shape[1:]]] if dynamic else None
    compare(
        convert(*freeze(ops, x, y, shapes=shapes)).path,
        [(None, {"0": x, "1": y})],
        [{str(i): value for i, value in enumerate(expected)}],
    )


def test_high_rank_with_computed_operands():
    def ops(x, begin, amounts):
        return [tf.slice(x, begin, [-1] * 6), tf.pad(x, amounts), tf.strided_slice(x, begin, begin + 2)]

    x = normal(2, 3, 2, 3, 2, 3)
    check(ops, x, integers(0, 2, 6), integers(0, 2, 6, 2), shapes=[[None] * 6, [6], [6, 2]])


@pytest.mark.parametrize("known", ["shape", "rank", "one rank"])
def test_broadcasts_that_do_not_merge(known):
    x, y = normal(2, 1, 2, 1, 2), normal(3, 1, 2, 1)
    shapes = {"shape": None, "rank": [[None] * 5, [None] * 4], "one rank": [x.shape, None]}[known]
    check(lambda x, y: [x < y, tf.math.squared_difference(x, y), tf.where(x > 0, y, 2.0)], x, y, shapes=shapes)


def test_every_dtype_fills():
    dtypes = [tf.float16, tf.float64, tf.int8, tf.uint8, tf.int16, tf.bool]
    check(
        lambda x: [tf.fill(tf.shape(x), tf.cast(x[0], dtype)) for dtype in dtypes], np.float32([3, 1]), shapes=[[None]]
    )


def test_empty_at_run_time():
    def ops(x):
        moved = [
            tf.roll(x, 1, 0),
            tf.reverse(x, [0]),
            tf.tile(x, [2, 2]),
            tf.pad(x, [[1, 0], [0, 1]]),
            x[::-1, None, 1],
        ]
        found = [
            tf.where(x),
            tf.argmax(x, 1),
            tf.math.top_k(x, 2)[1],
            tf.linalg.diag(x, k=1),
            tf.gather(x, [1], axis=1),
        ]
        return [*moved, *found, *tf.split(x, 3, 1), tf.stack([x, x], 1), tf.concat([x, x], 1), tf.transpose(x)]

    check(ops, normal(2, 3), shapes=[[None, 3]], also=[[normal(0, 3)]])


def test_strings_move():
    def ops(x):
        moved = [tf.transpose(x), tf.reverse(x, [1]), tf.gather(x, [2, 0], axis=1), tf.roll(x, 1, 1), tf.zeros_like(x)]
        return [*moved, tf.broadcast_to(x, [2, 2, 4]), *tf.split(x, 2, 1), *tf.unstack(x, axis=1), x[:, ::-2]]

    check(ops, words(2, 4), shapes=[[None, 4]])


def test_joining_strings_is_refused():
    assert "string" in refusal(*freeze(lambda x, y: tf.concat([x, y], 0), words(2), words(3)))


@pytest.mark.parametrize("dtype", [np.bool_, np.int16, np.int64, np.float16])
def test_dtypes_that_kernels_lack(dtype):
    def ops(x, filler):
        padded = tf.pad(x, [[1, 0], [0, 2]], constant_values=filler)
        return [
            *tf.unstack(x),
            tf.stack([x, x]),
            *tf.split(x, [1, 2], 1),
            padded,
            tf.one_hot([1, 0], 3, filler, x[0, 0]),
        ]

    x = integers(0, 3, 2, 3, dtype=np.int64) * (2**40 + 1 if dtype == np.int64 else 1)
    check(ops, x.astype(dtype), dtype(1))


def test_computed_axis():
    def ops(x, axis):
        picked = tf.raw_ops.GatherV2(params=x, indices=[[1, 0, 1], [0, 0, 1]], axis=axis)
        batched = tf.raw_ops.GatherV2(params=x, indices=[[1, 0, 1], [0, 0, 1]], axis=axis, batch_dims=1)
        return [tf.concat([x, x + 1, -x], axis), picked, batched, tf.reverse(x, [0, axis])]

    check(ops, normal(2, 3, 4), np.int32(1), also=[[normal(2, 3, 4), np.int32(-1)]])


def test_shape_helpers():
    def ops(x, y):
        offsets = tf.raw_ops.ConcatOffset(concat_dim=-1, shape=[x, x, x])
        return [*tf.raw_ops.BroadcastGradientArgs(s0=x, s1=y), *offsets]

    runs = [[np.int32(x), np.int32(y)] for x, y in [([2, 1, 1], [3, 1]), ([2, 1, 3], [2, 1, 3]), ([1, 1, 3], [1, 3])]]
    check(ops, *runs[0], shapes=[[3], [None]], also=runs[1:])


def test_evenly_spaced():
    ends = [np.float32(0.5), np.float32(-3)]
    check(lambda a, b, n: tf.raw_ops.LinSpace(start=a, stop=b, num=n), *ends, np.int32(7), also=[[*ends, np.int32(1)]])


def test_xla_dynamic_slice_stays_inside():
    from tensorflow.compiler.tf2xla.python import xla

    slice_at = tf.function(lambda x, start: xla.dynamic_slice(x, start, [2, 3]), jit_compile=True)
    check(slice_at, normal(4, 5), np.int32([1, 1]), also=[[normal(4, 5), np.int32([9, -2])]])


@pytest.mark.parametrize("batch", [2, None])
@pytest.mark.parametrize("write", [tf.nn.softmax, lambda view: view * 3, lambda view: 1 - view])
def test_a_write_through_a_view_spares_the_tensor_behind_it(write, batch):
    """Each of these kernels works in place, and the runtime overlooks the second reader of `shared`."""

    def model(x):
        shared = tf.sin(x) + 2
        return tf.concat([tf.reshape(tf.cos(write(tf.reshape(shared, [-1, 2, 3]))), [-1, 6]), shared], 0)

    check(model, normal(2, 6), shapes=[[batch, 6]])
