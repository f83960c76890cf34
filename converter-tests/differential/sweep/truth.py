"""What TensorFlow makes of a program: its graph, its results, and how much of each result is rounding.

No fixed tolerance suits a random program: `floor(x)` or `x - mean(x)` can magnify one rounding error without bound. So
the program runs again with each inexact step's operands and result moved by a little more than a kernel's rounding, and
each element is allowed a multiple of the furthest that it moves. Every perturbation also runs negated, so a value next
to a jump crosses it in one of the two runs.
"""

import functools
import itertools
import math
import re
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

import numpy as np
import tensorflow as tf
from harness import Array

from sweep.program import OPEN_SIZES, VALUE_NAME, Input, Program, Step

# Tensors by name, eager or in a graph.
Values = dict[str, Any]

# What TensorFlow raises for operands that do not suit an op.
REJECTED = (tf.errors.OpError, ValueError, TypeError, IndexError)

# Just above the largest error that docs/accuracy.md gives for a function.
ROUNDING = 1e-5
# Near the smallest normal float32, below which kernels may flush to zero.
UNDERFLOW = 1e-36
# Well short of where docs/accuracy.md says that kernels go wrong on huge numbers.
HUGE = 1e18
PERTURBATIONS = 8
MARGIN = 4


@functools.lru_cache(maxsize=256)
def weights(seed: int, *shape: int) -> Array:
    """A constant in a step's code."""
    return np.asarray(0.5 * np.random.default_rng(seed).normal(size=shape), np.float32)


@functools.lru_cache(maxsize=256)
def indices(seed: int, limit: int, *shape: int) -> Array:
    """A constant in a step's code, from 0 up to, and not including, `limit`."""
    return np.asarray(np.random.default_rng(seed).integers(limit, size=shape), np.int32)


@functools.lru_cache(maxsize=256)
def _compiled(code: str) -> CodeType:
    return compile(code, "<step>", "eval")


def evaluate(step: Step, values: Values) -> Any:
    names = {"tf": tf, "weights": weights, "indices": indices, **values}
    return tf.convert_to_tensor(eval(_compiled(step.code), names))


def run(program: Program, inputs: Values) -> Values:
    values = {name: tf.convert_to_tensor(value) for name, value in inputs.items()}
    for step in program.steps:
        values[step.name] = evaluate(step, values)
    return values


def graph_def(program: Program) -> Any:
    """Its nodes x0, x1, ... are the inputs, and out_v0, ... the outputs."""
    with tf.Graph().as_default() as graph:
        inputs = {}
        for port in program.inputs:
            shape = [None if isinstance(size, str) else size for size in port.shape]
            inputs[port.name] = tf.compat.v1.placeholder(port.dtype, shape, port.name)
        values = run(program, inputs)
        for name in program.outputs:
            tf.identity(values[name], f"out_{name}")
    return graph.as_graph_def()


def draw(port: Input, seed: int, number: int) -> Array:
    """The input's value in the sample of that number. It does not depend on other inputs, which shrinking drops."""
    rng = np.random.default_rng([seed, number, *port.name.encode()])
    shape = port.shape_at(OPEN_SIZES[number % len(OPEN_SIZES)])
    if port.dtype == "float32":
        return np.asarray(rng.normal(port.center, port.spread, shape), port.dtype)
    low = int(port.center - port.spread)
    high = int(port.center + port.spread)
    return np.asarray(rng.integers(low, high, shape, endpoint=True), port.dtype)


def is_tame(tensor: Any) -> bool:
    """Past an infinite, NaN or huge value, the runtimes are known to differ from TensorFlow."""
    return not tensor.dtype.is_floating or bool(np.all(np.abs(tensor.numpy()) < HUGE))


@dataclass
class Noise:
    rng: np.random.Generator
    sign: int

    def added_to(self, value: Array, size: Array) -> Any:
        shares = self.sign * self.rng.uniform(-1, 1, value.shape)
        away_from_zero = (shares + np.sign(shares)) / 2
        return tf.constant(np.asarray(value + away_from_zero * (size + UNDERFLOW), np.float32))


def _result_error(step: Step, result: Array, operands: Values) -> Array:
    size: Array = np.abs(result)
    if step.rounding == "absolute":
        size = size + 0.1
    elif step.rounding == "peak":
        size = size + size.max(initial=0)
    elif step.rounding == "sum":
        shape = max((tuple(tensor.shape) for tensor in operands.values()), key=math.prod)
        terms = max([math.prod(shape) // max(result.size, 1), *shape])
        # Adding like terms one by one rounds the same way each time, so the error grows with their number.
        size = size * (1 + terms / 2000)
    return ROUNDING * size


def perturbed(step: Step, values: Values, noise: Noise) -> Any:
    if step.rounding == "exact":
        return evaluate(step, values)

    # Each mention of an operand gets noise of its own. Shared noise would cancel in `x - mean(x)`; rounding does not.
    operands: Values = {}

    def noisy_copy(mention: re.Match[str]) -> str:
        tensor = values[mention[0]]
        if tensor.dtype.is_floating:
            tensor = noise.added_to(tensor.numpy(), ROUNDING * np.abs(tensor.numpy()))
        name = f"operand{len(operands)}"
        operands[name] = tensor
        return name

    code = VALUE_NAME.sub(noisy_copy, step.code)
    result = evaluate(replace(step, code=code), operands)
    if not result.dtype.is_floating:
        return result
    return noise.added_to(result.numpy(), _result_error(step, result.numpy(), operands))


@dataclass
class Allowances:
    # How far each element of each output may be from TensorFlow's. Infinite where rounding decides it.
    of: dict[str, Array]
    # The outputs whose shape rounding decides.
    unstable_shapes: set[str]


@dataclass
class Sample:
    program: Program
    inputs: dict[str, Array]
    outputs: dict[str, Array]

    @functools.cached_property
    def allowances(self) -> Allowances:
        found = Allowances({name: np.zeros(want.shape) for name, want in self.outputs.items()}, set())
        for number, sign in itertools.product(range(PERTURBATIONS), (1, -1)):
            values = self._run_perturbed(Noise(np.random.default_rng(number), sign))
            for name, want in self.outputs.items():
                moved = np.asarray(values[name])
                found.of[name] = np.maximum(found.of[name], MARGIN * _movement(moved, want))
                if moved.shape != want.shape:
                    found.unstable_shapes.add(name)
        return found

    def _run_perturbed(self, noise: Noise) -> Values:
        values = {name: tf.constant(value) for name, value in self.inputs.items()}
        for step in self.program.steps:
            values[step.name] = perturbed(step, values, noise)
        return values


def _movement(moved: Array, want: Array) -> Array:
    if moved.shape != want.shape:
        return np.full(want.shape, np.inf)
    if want.dtype.kind != "f":
        return np.where(moved == want, 0, np.inf)
    return np.where(np.isfinite(moved), np.abs(moved.astype(np.float64) - want), np.inf)


def samples(program: Program, count: int) -> list[Sample]:
    """Those of the first `count` samples on which every value is tame."""
    kept = []
    for number in range(count):
        inputs = {port.name: draw(port, program.seed, number) for port in program.inputs}
        values = run(program, inputs)
        if all(map(is_tame, values.values())):
            kept.append(Sample(program, inputs, {name: np.asarray(values[name]) for name in program.outputs}))
    return kept
