"""Inverses, solves, determinants and factorizations of small matrices."""

import numpy as np
import pytest
import tensorflow as tf
from harness import check, freeze, normal, refusal, rng

la = tf.linalg
SHAPES = [((), 1), ((), 2), ((3,), 3), ((2, 3), 5), ((2,), 12)]


def needing_pivots(batch, size):
    """Well conditioned, with the large entries off the diagonal and a zero in the corner."""
    matrices = 0.3 * normal(*batch, size, size)
    for index in np.ndindex(batch):
        matrices[index] += 4 * np.roll(np.eye(size), 1, 0) * rng.choice([-1, 1], size)
    matrices[..., 0, 0] *= size == 1
    return matrices


def open_batch(*inputs):
    return [[None] * (x.ndim - 2) + list(x.shape[-2:]) for x in inputs]


@pytest.mark.parametrize("adjoint", [False, True])
@pytest.mark.parametrize(("batch", "size"), SHAPES)
def test_elimination(batch, size, adjoint):
    def function(a, y):
        return [la.inv(a, adjoint), la.solve(a, y, adjoint), la.det(a), *la.slogdet(a)]

    inputs = needing_pivots(batch, size), normal(*batch, size, 2)
    check(function, *inputs, shapes=open_batch(*inputs) if adjoint else None)


def test_determinant_of_singular_matrices():
    check(la.det, np.float32([[[0, 1, 2], [0, 3, 4], [0, 5, 7]], [[1, 2, 3], [2, 4, 6], [1, 0, 1]]]))


@pytest.mark.parametrize(("batch", "size"), SHAPES)
def test_triangles_ignore_the_other_half(batch, size):
    def function(a, y):
        flags = [(lower, adjoint) for lower in (False, True) for adjoint in (False, True)]
        return [la.cholesky(a), *[la.triangular_solve(a, y, *pair) for pair in flags]]

    inputs = normal(*batch, size, size) + 9 * np.eye(size, dtype=np.float32), normal(size, 3)
    check(function, *inputs, shapes=open_batch(*inputs))


def test_unknown_size_is_refused():
    assert "--shape" in refusal(*freeze(la.inv, normal(2, 2), shapes=[[None, None]]))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_cross(dtype):
    check(la.cross, *(9 * normal(2, 4, 3)).astype(dtype), shapes=[[None, 3]] * 2)
