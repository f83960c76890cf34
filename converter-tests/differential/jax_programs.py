"""Builds random JAX programs.

A step takes a float array of at least two axes, draws its options, and gives a function of such an array and a vector
of integers, some of which are out of range as indices.
"""

from collections.abc import Callable
from typing import Any

import harness
import jax
import jax.numpy as jnp
import numpy as np
from harness import flag, normal, number, pick
from jax import lax, nn

Function = Callable[[Any, Any], Any]
Shape = tuple[int, ...]
INDEX_COUNT = 3


def some_axis(shape: Shape) -> int:
    return number(0, len(shape) - 1)


def shuffled(count: int) -> list[int]:
    return [int(axis) for axis in harness.rng.permutation(count)]


def elementwise(shape: Shape) -> Function:
    smooth: list[Callable[[Any], Any]] = [nn.relu, nn.gelu, nn.silu, nn.elu, nn.softplus, nn.hard_swish, jnp.tanh]
    smooth += [jnp.sin, jnp.arctan, jnp.arcsinh, jax.scipy.special.erf, lambda x: nn.gelu(x, approximate=False)]
    function = pick(smooth)
    bias = normal(*[size if flag() else 1 for size in shape[number(0, len(shape)) :]])
    combine: Any = pick([jnp.add, jnp.multiply, jnp.maximum, lambda x, y: jnp.where(x > y, x, -y)])
    return lambda x, _: combine(function(x), bias)


def along_axis(shape: Shape) -> Function:
    axis = some_axis(shape)
    functions: list[Callable[..., Any]] = [nn.softmax, nn.log_softmax, jnp.cumsum, jnp.sort, jnp.flip]
    functions += [lambda x, axis: lax.cummax(x, axis, reverse=True), lambda x, axis: lax.cumprod(jnp.tanh(x), axis)]
    function = pick(functions)
    return lambda x, _: function(x, axis=axis)


def reduction(shape: Shape) -> Function:
    axes = tuple(shuffled(len(shape))[: number(1, 2)])
    function: Any = pick([jnp.sum, jnp.mean, jnp.max, jnp.min, jnp.var, nn.logsumexp])
    return lambda x, _: x - 0.5 * function(x, axis=axes, keepdims=True)


def own_reduction(shape: Shape) -> Function:
    axis = some_axis(shape)
    return lambda x, _: x + jnp.expand_dims(lax.reduce(abs(x), 0.0, lambda a, b: jnp.sqrt(a * a + b * b), [axis]), axis)


def product(shape: Shape) -> Function:
    """Contracts one axis and keeps another in step, wherever the two are."""
    depth, batch = shuffled(len(shape))[:2]
    order = shuffled(3)
    weights = normal(shape[depth], shape[batch], number(1, 4)).transpose(order) / 2
    numbers = (([depth], [order.index(0)]), ([batch], [order.index(1)]) if flag() else ([], []))
    return lambda x, _: lax.dot_general(x, weights, numbers).reshape(shape[batch], -1, 1)


def convolution(shape: Shape) -> Function:
    rank = len(shape) - 2
    if rank == 0:
        return product(shape)
    roles = tuple(shuffled(len(shape)))
    groups = pick([1, shape[roles[1]]])
    kernel = normal(2 * groups, shape[roles[1]] // groups, *[number(1, 2) for _ in range(rank)]) / 2
    numbers = lax.ConvDimensionNumbers(roles, tuple(range(len(shape))), tuple(shuffled(len(shape))))
    strides, spread, dilations = ([pick([1, 1, 2]) for _ in range(rank)] for _ in range(3))
    padding = [(number(2, 3), number(0, 2)) for _ in range(rank)]
    return lambda x, _: lax.conv_general_dilated(
        x, jnp.asarray(kernel), strides, padding, spread, dilations, numbers, groups
    )


def windows(shape: Shape) -> Function:
    sizes, strides, dilations = ([pick(choices) for _ in shape] for choices in ([1, 1, 2], [1, 1, 2], [1] * 7 + [2]))
    start, combine = pick([(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)])
    return lambda x, _: jnp.clip(lax.reduce_window(x, start, combine, sizes, strides, "SAME", None, dilations), -9, 9)


def padding(shape: Shape) -> Function:
    amounts = [(number(-1 if size > 2 else 0, 2), number(0, 1), pick([0, 0, 1])) for size in shape]
    filler = pick([0.0, 1.5])
    return lambda x, _: lax.pad(x, filler, amounts)


def rearranged(shape: Shape) -> Function:
    order = shuffled(len(shape))
    key = tuple(slice(number(0, size - 1) // 2, None, pick([1, 2])) for size in shape)
    return lambda x, _: jnp.concatenate([x[key], -x[key]], order[0]).transpose(order)


def index_key(shape: Shape) -> Callable[[Any], tuple[Any, ...]]:
    """One of NumPy's mixtures of slices, index arrays and computed single indices."""
    kinds = [pick(["all", "all", "part", "array", "single"]) for _ in shape]
    kinds[some_axis(shape)] = "array"
    entries: dict[str, Callable[[Any], Any]] = {
        "all": lambda i: slice(None),
        "part": lambda i: slice(0, 2),
        "array": lambda i: i,
        "single": lambda i: i[0],
    }
    return lambda i: tuple(entries[kind](i + axis) for axis, kind in enumerate(kinds))


def gather(shape: Shape) -> Function:
    key, mode = index_key(shape), pick(["clip", "fill"])
    return lambda x, i: jnp.atleast_2d(x.at[key(i)].get(mode=mode, fill_value=0.5))


def scatter(shape: Shape) -> Function:
    key, name, mode = index_key(shape), pick(["set", "add", "subtract", "min", "max"]), pick(["drop", "clip"])
    # XLA leaves open which of two updates of one element is set.
    update = (lambda old: 0.25) if name == "set" else jnp.cos
    return lambda x, i: getattr(x.at[key(i)], name)(update(x[key(i)]), mode=mode)


def batched_slices(shape: Shape) -> Function:
    size = number(1, shape[1])

    def one(row: Any, start: Any) -> Any:
        return lax.dynamic_update_slice_in_dim(row, lax.dynamic_slice_in_dim(row, start, size) * 2, start + 1, 0)

    return lambda x, i: jax.vmap(one)(x, jnp.resize(i, shape[:1]))


def control(shape: Shape) -> Function:
    inner = elementwise(shape)
    return pick(
        [
            lambda x, i: lax.fori_loop(0, i[0] % 3, lambda step, y: inner(y, i) + step, x),
            lambda x, i: lax.scan(lambda total, row: (total + row, jnp.sin(total)), x[0], x)[1],
            lambda x, i: lax.cond(i[1] > 0, lambda: inner(x, i), lambda: -x),
            lambda x, i: lax.switch(i[2], [jnp.cos, lambda y: inner(y, i), jnp.abs], x),
        ]
    )


STEPS = [elementwise, along_axis, reduction, own_reduction, product, convolution, windows, padding, rearranged]
STEPS += [gather, gather, scatter, scatter, batched_slices, control]


def program() -> tuple[Callable[[Any, Any], list[Any]], Shape]:
    """A function of floats and indices, and the shape of the floats. It gives every step's result."""
    first = tuple(number(1, 5) for _ in range(number(2, 4)))
    shape = first
    functions: list[Function] = []
    for _ in range(3):
        functions.append(pick(STEPS)(shape))
        shape = jax.eval_shape(functions[-1], normal(*shape), indices()).shape

    def run(x: Any, i: Any) -> list[Any]:
        results = [x]
        for function in functions:
            results.append(function(results[-1], i))
        # A result that cancels to zero leaves no room for rounding.
        return [result + 0.125 for result in results[1:]]

    return run, first


def indices() -> harness.Array:
    return harness.integers(-3, 7, INDEX_COUNT)
