"""Gathers, scatters, segments, diagonals and searches."""

import numpy as np
import pytest
import tensorflow as tf
from harness import check, integers, normal, rng
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2

raw = tf.raw_ops


@pytest.fixture(params=["static", "dynamic", "folded"])
def check_each_way(request):
    """With fixed sizes, with open ones, and with constant operands, which tests the evaluator."""

    def run(function, *inputs, flags=()):
        if request.param == "folded":
            return check(lambda x: [x + 1, function(*map(tf.constant, inputs))], normal(1))
        shapes = [[None, *x.shape[1:]] if x.ndim else [] for x in inputs]
        return check(function, *inputs, shapes=shapes if request.param == "dynamic" else None, flags=flags)

    return run


def test_reordering(check_each_way):
    def ops(x, indices, lengths):
        return [
            tf.gather_nd(x, indices),
            tf.reverse(x, [0, -1]),
            tf.reverse_sequence(x, lengths, seq_axis=2, batch_axis=0),
            tf.one_hot(indices - 1, 2, 3.0, -1.0, axis=1),
            tf.roll(x, [1, -7, 3], [0, -1, 2]),
            tf.roll(x, indices[0] - 9, indices[1]),
            tf.dynamic_partition(x, lengths % 2, 3),
            tf.math.invert_permutation(tf.argsort(x[0, 0])),
        ]

    check_each_way(ops, normal(3, 4, 5), integers(0, 3, 6, 2), np.int32([5, 0, 3]))


@pytest.mark.parametrize("depth", [1, 2])
def test_scatters_with_repeated_indices(check_each_way, depth):
    def ops(x, indices, updates):
        kinds = [raw.TensorScatterUpdate, raw.TensorScatterAdd, raw.TensorScatterSub, raw.TensorScatterMax]
        results = [kind(tensor=x, indices=indices, updates=updates) for kind in [*kinds, raw.TensorScatterMin]]
        return [*results, tf.scatter_nd(indices, updates, tf.shape(x, tf.int64))]

    x = normal(4, 3, 2)
    check_each_way(ops, x, integers(0, 3, 5, 2, depth, dtype=np.int64), normal(5, 2, *x.shape[depth:]))


def test_update_replaces_non_finite_values():
    x = np.float32([np.nan, np.inf, -np.inf, 1])
    check(tf.tensor_scatter_nd_update, x, np.int32([[0], [3], [1]]), np.float32([1, np.inf, 2]))


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64])
def test_segments_with_gaps(check_each_way, dtype):
    def ops(x, ids):
        kinds = ["sum", "prod", "max", "min"]
        ordered = [getattr(tf.math, f"segment_{kind}")(x, ids) for kind in [*kinds, "mean"]]
        return ordered + [getattr(tf.math, f"unsorted_segment_{kind}")(x, 3 - ids, 6) for kind in kinds]

    # Products of int64 are exact only where the sizes are known.
    flags = ["--allow-narrowing"] if dtype == np.int64 else []
    check_each_way(ops, integers(-4, 5, 6, 2, dtype=dtype), np.int32([1, 1, 3, 3, 3, 4]), flags=flags)


def test_int64_segment_sums_are_exact():
    x = integers(2**40, 2**50, 4, 2, dtype=np.int64)
    check(lambda x, ids: tf.math.unsorted_segment_sum(x, ids, 3), x, np.int32([2, -1, 0, 2]))


def test_no_segments():
    check(tf.math.segment_sum, normal(0, 2), integers(0, 1, 0), shapes=[[None, 2], [None]])


def test_counting(check_each_way):
    def ops(values, weights):
        row, ids = values[0], [0, 0, 2, 2, 2]
        return [
            raw.Bincount(arr=row, size=4, weights=weights[0]),
            raw.DenseBincount(input=values, size=4, weights=weights),
            raw.DenseBincount(input=values, size=4, weights=tf.zeros([0]), binary_output=True),
            tf.sparse.segment_mean(weights, row % 3, ids),
            tf.sparse.segment_sqrt_n(weights, row % 3, ids, num_segments=5),
        ]

    check_each_way(ops, integers(0, 6, 3, 5), normal(3, 5))


def test_stitch_and_densify(check_each_way):
    def ops(x, y, indices):
        def densify(rank):
            places = tf.stack([indices % 2] * (rank - 1) + [indices], 1)
            return raw.SparseToDense(
                sparse_indices=places,
                output_shape=[2] * (rank - 1) + [4],
                sparse_values=x[:, 0],
                default_value=y[0],
                validate_indices=False,
            )

        return [tf.dynamic_stitch([indices, 2, [1]], [x, y, -y[None]]), densify(2), densify(5)]

    check_each_way(ops, normal(3, 2), normal(2), np.int32([3, 0, 1]))


@pytest.mark.parametrize("align", ["LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"])
def test_diagonals(check_each_way, align):
    def ops(x):
        # TensorFlow's shape rule for a band fails unless the shapes are fully known.
        whole, results = tf.reshape(x, [2, rows, columns]), []
        for k in [0, 1, -2, (-2, 1), (1, 2), (-2, -1)]:
            part = tf.linalg.diag_part(x, k=k, padding_value=9, align=align)
            results += [part, tf.linalg.set_diag(whole, -tf.reshape(part, [2, *part.shape[1:]]), k=k, align=align)]
            results.append(tf.linalg.diag(part, k=k, padding_value=k == 1, align=align))
            results.append(tf.linalg.diag(part, k=k, num_rows=rows, num_cols=columns, padding_value=7, align=align))
        return results

    rows, columns = rng.permutation([3, 5]).tolist()
    check_each_way(ops, normal(2, rows, columns))


@pytest.mark.parametrize("shape", [[2, 4, 5], [None, 4, None], None])
def test_bands(shape):
    def ops(x, below, above):
        bands = [tf.linalg.band_part(x, *bounds) for bounds in [(below, above), (-1, 0), (1, 2), (-1, -1)]]
        return [*bands, tf.linalg.diag_part(x, k=(-1, 2)), tf.linalg.diag(x, k=(-2, 1))]

    x = np.where(normal(2, 4, 5) > 1, np.float32(np.inf), normal(2, 4, 5))
    check(ops, x, np.int64(-1), np.int64(1), shapes=[shape, [], []], also=[[x, np.int64(0), np.int64(-3)]])


def test_tensor_diagonals(check_each_way):
    check_each_way(lambda x: [raw.Diag(diagonal=x[0, 0]), raw.DiagPart(input=x)], normal(2, 3, 2, 3))


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int64])
def test_searches_with_ties(check_each_way, dtype):
    def ops(x):
        return [
            tf.argmax(x, 0),
            tf.argmin(x, -1, tf.int32),
            tuple(tf.math.top_k(x, 3, index_type=tf.int64)),
            tf.where(x),
            tuple(tf.unique_with_counts(x[0], tf.int64)),
            tuple(raw.ListDiff(x=x[0], y=x[1, :2])),
            raw.Bucketize(input=x, boundaries=[-1, 0, 0.5, 2]),
            [raw.LowerBound(sorted_inputs=tf.math.top_k(x, 6)[0][:, ::-1], values=x)],
            [raw.UpperBound(sorted_inputs=tf.math.top_k(x, 6)[0][:, ::-1], values=x)],
        ]

    check_each_way(ops, integers(-2, 3, 4, 6, dtype=dtype) * dtype(2**33 if dtype == np.int64 else 1))


def test_in_top_k():
    scores = integers(0, 3, 8, 4, dtype=np.float32)
    scores[0, 0] = np.inf
    check(lambda scores, targets: tf.math.in_top_k(targets, scores, 2), scores, np.int32([0, 4, -1, 0, 1, 2, 3, 1]))


def test_top_k_with_int16_operands():
    check(lambda x, k: tuple(tf.math.top_k(x, k, index_type=tf.int16)), normal(2, 5), np.int16(3))


def test_xla_ops():
    def gather(x, starts, sizes, **numbers):
        return xla.gather(x, starts, xla_data_pb2.GatherDimensionNumbers(**numbers), sizes)

    @tf.function(jit_compile=True, autograph=False)
    def ops(x, starts):
        return [
            gather(
                x,
                starts,
                [2, 1, 3],
                offset_dims=[0, 2],
                collapsed_slice_dims=[1],
                start_index_map=[2, 1],
                index_vector_dim=1,
            ),
            gather(
                x,
                starts,
                [1, 4, 2],
                offset_dims=[2, 3],
                collapsed_slice_dims=[0],
                start_index_map=[0],
                index_vector_dim=2,
            ),
            xla.dynamic_update_slice(x, -x[:2, :2, :3], starts[:3, 0]),
            tuple(tf.math.approx_min_k(x, 2, reduction_dimension=1)),
        ]

    check(ops, normal(3, 4, 5), integers(-2, 7, 6, 2))


@pytest.mark.parametrize("length", [65, 128, 1000])
def test_searchsorted_in_long_rows(length):
    def function(rows, values):
        return [tf.searchsorted(rows, values, side) for side in ("left", "right")]

    check(
        function, np.sort(integers(0, 90, 2, length)), integers(-3, 95, 2, 400), shapes=[[None, length], [None, None]]
    )


@pytest.mark.parametrize("binary", [False, True])
def test_sparse_and_ragged_bincount(binary):
    def function(values, weights, splits, indices):
        common = {"values": values, "size": 4, "weights": weights[:0] if binary else weights, "binary_output": binary}
        sparse = [tf.raw_ops.SparseBincount(indices=indices[:, -n:], dense_shape=[5, 9][-n:], **common) for n in (1, 2)]
        return [tf.raw_ops.RaggedBincount(splits=splits, **common), *sparse]

    indices = np.stack([np.sort(integers(0, 5, 9)), np.arange(9)], 1)
    inputs = integers(0, 6, 9), normal(9), np.int64([0, 0, 4, 4, 9, 9]), indices
    check(function, *inputs, shapes=[[None], [None], [None], [None, 2]])


@pytest.mark.parametrize("reverse", [False, True])
def test_nth_element(reverse):
    def function(x, n):
        return tf.raw_ops.NthElement(input=x, n=n, reverse=reverse)

    check(function, normal(2, 6), np.int32(1), shapes=[[None, None], []], also=[[normal(3, 5), np.int32(4)]])


def test_histogram():
    check(
        lambda x: tf.histogram_fixed_width(x, [-1.0, 1.5], 5), np.append(normal(50), np.float32([-1, 0.5, 1.5, 1e30]))
    )


def test_unravel_index():
    check(lambda places: [tf.unravel_index(places, [2, 3, 4]), tf.unravel_index(places[0], [6, 4])], integers(0, 24, 9))


def test_permuting_by_format():
    permute = tf.raw_ops.DataFormatVecPermute
    check(lambda x: [permute(x=x), permute(x=x[:2, 0], src_format="NCHW", dst_format="WNHC")], integers(0, 99, 4, 2))


@pytest.mark.parametrize("op", ["InplaceUpdate", "InplaceAdd", "InplaceSub"])
def test_in_place_rows(op):
    check(lambda x, v: getattr(tf.raw_ops, op)(x=x + 1, i=[3, 0], v=v), normal(4, 3), normal(2, 3))


def test_replacing_a_strided_slice():
    def function(x, start, new):
        bounds = dict(begin=[start, 0], end=[0, 0], strides=[1, -2], begin_mask=2, end_mask=3)
        return tf.raw_ops.TensorStridedSliceUpdate(input=x, value=new, **bounds)

    also = [[normal(2, 5), np.int32(-1), normal(3)]]
    check(function, normal(4, 5), np.int32(2), normal(3), shapes=[[None, 5], [], [3]], also=also)
