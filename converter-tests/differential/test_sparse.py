"""Sparse and ragged tensors, and greedy CTC decoding."""

import numpy as np
import pytest
import tensorflow as tf
from harness import check, freeze, integers, normal, refusal, rng


def holed(*shape):
    """Half zeros, with an empty first row."""
    x = normal(*shape) * (rng.random(shape) < 0.5)
    x[0] = 0
    return x.astype(np.float32)


def parts(sparse):
    return [sparse.indices, sparse.values, sparse.dense_shape]


def backwards(sparse):
    return tf.SparseTensor(sparse.indices[::-1], sparse.values[::-1], sparse.dense_shape)


SPARSE = {
    "reshape": lambda s, y: parts(tf.sparse.reshape(s, [-1, 2, 3])),
    "reorder": lambda s, y: parts(tf.sparse.reorder(backwards(s))),
    "transpose": lambda s, y: parts(tf.sparse.transpose(s, [2, 0, 1])),
    "slice": lambda s, y: parts(tf.sparse.slice(s, [1, 1, 0], [9, 2, 3])),
    "add": lambda s, y: tf.sparse.add(y, s),
    "multiply": lambda s, y: [(s * y).values, (s * y[0, :, :1]).values, (s * 3.0).values],
    "sum": lambda s, y: [tf.sparse.reduce_sum(s, 1), tf.sparse.reduce_sum(s, [0, -1], keepdims=True)],
}


@pytest.mark.parametrize("name", SPARSE)
def test_sparse(name):
    def function(x, y):
        return SPARSE[name](tf.sparse.from_dense(x), y)

    runs = [[holed(n, 3, 4), normal(n, 3, 4)] for n in (3, 5)]
    check(function, *runs[0], shapes=[[None, 3, 4]] * 2, also=runs[1:])


@pytest.mark.parametrize("order", [lambda sparse: sparse, backwards])
def test_empty_rows_are_filled_in_place(order):
    def function(x):
        s = order(tf.sparse.from_dense(x))
        return list(
            tf.raw_ops.SparseFillEmptyRows(
                indices=s.indices, values=s.values, dense_shape=s.dense_shape, default_value=7.0
            )
        )

    check(function, holed(9, 2), shapes=[[None, 2]], also=[[normal(3, 2)], [np.zeros((2, 2), np.float32)]])


@pytest.mark.parametrize("adjoint_a", [False, True])
@pytest.mark.parametrize("adjoint_b", [False, True])
def test_sparse_product(adjoint_a, adjoint_b):
    a, b = holed(*(5, 4)[:: -1 if adjoint_a else 1]), normal(*(4, 3)[:: -1 if adjoint_b else 1])
    check(lambda a, b: tf.sparse.sparse_dense_matmul(tf.sparse.from_dense(a), b, adjoint_a, adjoint_b), a, b)


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_bag_of_embeddings(combiner):
    table, (first, second) = normal(6, 3), (integers(-2, 6, n, 3, dtype=np.int64) for n in (4, 7))
    first[1] = 0

    def function(ids):
        return tf.nn.safe_embedding_lookup_sparse(table, tf.sparse.from_dense(ids), combiner=combiner)

    check(function, first, shapes=[[None, 3]], also=[[second]])


def nested(x, lengths):
    inner = tf.RaggedTensor.from_tensor(x, lengths)
    return tf.RaggedTensor.from_row_splits(inner, tf.cast([0, 1, 1, tf.shape(x)[0]], inner.row_splits.dtype))


RAGGED = {
    "pad": lambda x, n: tf.RaggedTensor.from_tensor(x, n).to_tensor(-1.0),
    "pad_and_cut": lambda x, n: tf.RaggedTensor.from_tensor(x, n).to_tensor([8.0, 9.0], shape=[5, 2, 2]),
    "pad_by_row_ids": lambda x, n: tf.RaggedTensor.from_value_rowids(x, tf.sort(n), nrows=5).to_tensor(),
    "pad_nested": lambda x, n: nested(x, n).to_tensor(3.0),
    "mask": lambda x, n: tf.ragged.boolean_mask(x, x[..., 0] > 0).to_tensor(),
    "range": lambda x, n: [tf.ragged.range(n, 5, 2).to_tensor(), tf.ragged.range(x[:, 0, 0], -1.0, -0.5).values],
    "gather": lambda x, n: tf.gather(nested(x, n), [[2, 0], [1, 2]]).to_tensor(),
    "slice": lambda x, n: tf.RaggedTensor.from_tensor(x, n)[:, 1:].to_tensor(),
}


@pytest.mark.parametrize("name", RAGGED)
def test_ragged(name):
    runs = [[normal(len(lengths), 3, 2), np.int32(lengths)] for lengths in ([2, 0, 3, 1], [0, 3, 3, 2, 1, 0])]
    check(RAGGED[name], *runs[0], shapes=[[None, 3, 2], [None]], also=runs[1:])


@pytest.mark.parametrize("merge_repeated", [False, True])
@pytest.mark.parametrize("blank", [None, 0])
def test_greedy_ctc(merge_repeated, blank):
    def function(logits, lengths):
        (paths,), costs = tf.nn.ctc_greedy_decoder(logits, lengths, merge_repeated, blank)
        return [*parts(paths), costs]

    also = [[normal(7, 2, 3), np.int32([7, 4])]]
    check(function, normal(20, 3, 3), np.int32([20, 0, 11]), shapes=[[None, None, 3], [None]], also=also)


@pytest.mark.parametrize("inner", [(), (2,)], ids=str)
def test_a_function_mapped_over_ragged_rows(inner):
    def model(values, lengths):
        rows = tf.RaggedTensor.from_row_lengths(values, lengths, validate=False)
        return tf.map_fn(lambda row: tf.reduce_sum(tf.exp(row)), rows, fn_output_signature=tf.float32)

    runs = [[normal(sum(lengths), *inner), np.int64(lengths)] for lengths in ([2, 0, 3], [1, 4, 2, 0], [1])]
    check(model, *runs[0], shapes=[[None, *inner], [None]], also=runs[1:])


def test_a_mapped_function_that_gives_ragged_rows():
    def model(x):
        rows = tf.map_fn(lambda row: row[row > 0], x, fn_output_signature=tf.RaggedTensorSpec([None], tf.float32, 0))
        return rows.values, rows.row_splits

    x = np.float32([[1, -2, 3], [-1, -1, -1], [4, 5, 6]])
    check(model, x, shapes=[[None, 3]], also=[[x[::-1]], [x[:1]]])


def test_ragged_values_without_an_axis_are_refused():
    def coordinates(values):
        return tf.raw_ops.RaggedTensorToSparse(rt_nested_splits=[tf.constant([0, 1])], rt_dense_values=values)[0]

    assert "must have an axis" in refusal(*freeze(coordinates, normal(1), shapes=[None]), "--shape", "x0=")
