"""Turns a seed into a program.

It tries random recipes on the values so far, and keeps a step if TensorFlow runs it at every setting of the open sizes.
So no recipe has to know its op's rules for shapes.
"""

import math
from random import Random

import tensorflow as tf

from sweep import truth
from sweep.blanks import Blanks, Unsuitable, Value
from sweep.program import CALIBRATED_MODES, OPEN_SIZES, Input, Program, Step
from sweep.recipes import ENDINGS, FAMILIES, LONG_SUMS, REDUCTIONS, Recipe

# How often each is chosen.
MODES = {"float": 8, "float16": 1, "dynamic": 2, "int4": 1, "int8": 5, "int16x8": 3, "int8x4": 1}
PLATFORMS = {"default": 10, "2.14": 3, "micro": 4, "gpu": 2, "edgetpu": 1}
DEVICE_MODES = {
    "micro": ["float", "int8", "int16x8"],
    "gpu": ["float", "float16", "dynamic", "int8"],
    "edgetpu": ["int8"],
}

# 32-bit sums overflow from 65,536 terms of 16 bits on, and from 512 products of 16 and 8 bits.
LARGE_SHAPES: list[list[int | str]] = [[1, 300, 300, 1], [1, 90_000], [45_000, 2], [2, 1500], [1, 2, 2, 900]]
# Large programs are slow, so most go to the modes whose kernels have such limits.
LARGE_SHARES = {"int16x8": 0.15, "int8": 0.04}
LARGE_SHARE_OTHERWISE = 0.02
MOST_ELEMENTS = 150_000
MOST_STEPS = 8
MOST_ATTEMPTS = 100


def _weighted(rng: Random, weights: dict[str, int]) -> str:
    return rng.choices(list(weights), list(weights.values()))[0]


def _shape(rng: Random, may_be_open: bool) -> list[int | str]:
    rank = rng.choice([1, 2, 2, 3, 3, 4, 4, 4, 4, 5])
    shape: list[int | str] = [rng.choice([1, 2, 3, 4, 5, 6, 7]) for _ in range(rank)]
    shape[-1] = rng.choice([1, 2, 3, 4, 5, 8, 16, 32, 64] if rank < 4 else [1, 2, 3, 4, 8, 16])
    if rank >= 4:
        shape[0] = rng.choice([1, 1, 2])
    if may_be_open and rng.random() < 0.5:
        shape[0] = "n"
    if may_be_open and rng.random() < 0.4:
        shape[rng.randrange(rank)] = "m"
    return shape


def _float_input(rng: Random, name: str, shape: list[int | str]) -> Input:
    if rng.random() < 0.8:
        return Input(name, "float32", shape, center=rng.choice([0.0, 0.0, 0.0, 1.0, 3.0, -3.0]))
    spread = rng.choice([1e-6, 1e-3, 30.0, 1e3, 1e6])
    return Input(name, "float32", shape, center=spread * rng.choice([0, 0, -5, 100]), spread=spread)


def _inputs(rng: Random, shape: list[int | str]) -> list[Input]:
    inputs = [_float_input(rng, "x0", shape)]
    if rng.random() < 0.4:
        inputs.append(_float_input(rng, "x1", rng.choice([shape, shape, shape[-1:]])))
    if rng.random() < 0.15:
        dtype = rng.choice(["int32", "int64"])
        inputs.append(Input("x2", dtype, rng.choice([shape, shape[:1]]), spread=rng.choice([5, 1000])))
    return inputs


class Builder:
    def __init__(self, rng: Random, seed: int, inputs: list[Input]) -> None:
        self.rng = rng
        self.steps: list[Step] = []
        self.values: list[Value] = []

        has_open_sizes = any(isinstance(size, str) for port in inputs for size in port.shape)
        self.settings = range(len(OPEN_SIZES) if has_open_sizes else 1)
        for port in inputs:
            probes = [tf.constant(truth.draw(port, seed, number)) for number in self.settings]
            self.values.append(Value(port.name, probes))

    def add_step(self, families: list[list[Recipe]]) -> None:
        for _ in range(MOST_ATTEMPTS):
            recipe = self.rng.choice(self.rng.choice(families))
            try:
                step = self._fill(recipe)
                self.values.append(self._probe(step))
            except Unsuitable:
                continue
            self.steps.append(step)
            return

    def _fill(self, recipe: Recipe) -> Step:
        suitable = [value for value in self.values if value.dtype in recipe.dtypes and value.rank in recipe.ranks]
        if not suitable:
            raise Unsuitable
        # Mostly the newest, since rewrites and quantization act on chains.
        operand = suitable[-1] if self.rng.random() < 0.75 else self.rng.choice(suitable)
        blanks = Blanks(self.rng, operand, self.values)
        return Step(f"v{len(self.steps)}", recipe.template.format_map(blanks), recipe.rounding)

    def _probe(self, step: Step) -> Value:
        probes = []
        for number in self.settings:
            try:
                result = truth.evaluate(step, {value.name: value.probes[number] for value in self.values})
            except truth.REJECTED as error:
                raise Unsuitable from error
            if not 0 < math.prod(result.shape) <= MOST_ELEMENTS or not truth.is_tame(result):
                raise Unsuitable
            probes.append(result)
        if len({len(probe.shape) for probe in probes}) > 1:
            raise Unsuitable
        return Value(step.name, probes)

    def outputs(self) -> list[str]:
        """The results that no step reads, and now and then one that a step does."""
        read = {name for step in self.steps for name in step.operands}
        return [step.name for step in self.steps if step.name not in read or self.rng.random() < 0.1]


def generate(seed: int) -> Program:
    rng = Random(seed)
    platform = _weighted(rng, PLATFORMS)
    mode = _weighted(rng, {mode: MODES[mode] for mode in DEVICE_MODES.get(platform, MODES)})
    integer_only = mode in CALIBRATED_MODES and rng.random() < 0.3

    is_large = rng.random() < LARGE_SHARES.get(mode, LARGE_SHARE_OTHERWISE)
    if is_large:
        # Terms of one sign, and all near the largest, give the largest sums.
        inputs = [Input("x0", "float32", rng.choice(LARGE_SHAPES), center=rng.choice([0.0, 30.0, 30.0, -30.0]))]
    else:
        inputs = _inputs(rng, _shape(rng, may_be_open=platform not in DEVICE_MODES))

    builder = Builder(rng, seed, inputs)
    # Devices refuse many ops, and in a long quantized program the noise of some steps hides the fault of another.
    most_steps = 4 if mode in CALIBRATED_MODES or platform in DEVICE_MODES else MOST_STEPS
    if is_large:
        builder.add_step([LONG_SUMS, LONG_SUMS, REDUCTIONS])
    for _ in range(rng.randint(0, 1) if is_large else rng.randint(1, most_steps)):
        builder.add_step(FAMILIES)
    # Quantization would change which elements a mask keeps.
    if mode == "float" and rng.random() < 0.08:
        builder.add_step([ENDINGS])

    return Program(seed, mode, platform, integer_only, inputs, builder.steps, builder.outputs()).pruned()
