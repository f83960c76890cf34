"""Ops that run for their effect are kept or refused, and what a model records of its shapes is not trusted blindly."""

import numpy as np
import pytest
import tensorflow as tf
from harness import check_saved, convert, normal, refusal, save

X, PATH = normal(2), np.array(b"unused")


def write(x, path):
    tf.io.write_file(path, "called")


def checkpoint(x, path):
    tf.raw_ops.SaveV2(prefix=path, tensor_names=["x"], shape_and_slices=[""], tensors=[x])


def call_python(x, path):
    tf.numpy_function(np.negative, [x], tf.float32)


def write_in_a_branch(x, path):
    tf.cond(x[0] > 0, lambda: write(x, path), lambda: None)


def write_in_a_loop(x, path):
    for_effect = lambda i: (write(x, path), [i + 1])[1]  # noqa: E731
    tf.while_loop(lambda i: i < x[0], for_effect, [0.0])


def with_effect(effect, holds=()):
    return save(lambda x, path: (effect(x, path), x + 1)[1], X, PATH, holds=holds)


@pytest.mark.parametrize(
    ("effect", "op"),
    [
        (write, "WriteFile"),
        (checkpoint, "SaveV2"),
        (call_python, "PyFunc"),
        (write_in_a_branch, "WriteFile"),
        (write_in_a_loop, "WriteFile"),
    ],
)
def test_an_effect_is_refused_or_kept(effect, op):
    model = with_effect(effect)
    assert op in refusal(model)
    kept = convert(model, "--allow-custom-ops")
    assert kept.ops[op] == 1
    assert convert(kept.path).ops[op] == 1


def test_an_effect_behind_a_predicate_that_does_not_convert():
    def effect(x, path):
        tf.cond(tf.math.igamma(x, x)[0] > 0.5, lambda: checkpoint(x, path), lambda: None)

    assert "Igamma" in refusal(with_effect(effect), "--allow-flex")


def test_an_insert_into_a_table_that_nothing_reads():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    model = with_effect(lambda x, path: table.insert(tf.cast(x, tf.int64), x), holds=[table])
    assert check_saved(model, {"x0": X, "x1": PATH}).ops["ASSIGN_VARIABLE"] > 0


def test_checks_and_prints_go_with_all_that_only_they_need():
    def effect(x, path):
        tf.debugging.assert_less(tf.math.igamma(tf.abs(x), 1.0), 2.0)
        tf.print(tf.timestamp(), tf.random.gamma([1], 1.0))

    assert check_saved(with_effect(effect), {"x0": X, "x1": PATH}).ops == {"ADD": 1}


def test_every_branch_has_its_unsupported_ops_listed():
    def branches(x, predicate):
        return tf.cond(predicate, lambda: tf.math.zeta(x, x), lambda: tf.linalg.sqrtm(x))

    for predicate in (lambda x: x[0, 0] > 0, lambda x: tf.math.igamma(x, x)[0, 0] > 0.5):
        message = refusal(save(lambda x: branches(x, predicate(x)), normal(3, 3)))  # noqa: B023
        assert "Zeta" in message and "MatrixSquareRoot" in message
    assert "Igamma" in message


@pytest.mark.parametrize(
    ("declared", "given", "expected"),
    [((2, 3, 3), "2,3,3", [2, 3, 3]), ((2, 3, 3), "5,3,3", [-1, -1, -1]), ((None, 3, 3), "5,3,3", [-1, 3, 3])],
)
def test_recorded_shapes_hold_only_for_the_declared_inputs(declared, given, expected):
    model = save(lambda x: tf.linalg.qr(x)[0], normal(2, 3, 3), shapes=[declared])
    report = convert(model, "--shape", given, "--allow-flex").report
    assert report["signatures"][0]["outputs"][0]["shape"] == expected
