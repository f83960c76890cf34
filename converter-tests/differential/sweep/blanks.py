"""Random fillings for the blanks of a recipe."""

import math
from dataclasses import dataclass
from functools import cached_property
from random import Random
from typing import Any


class Unsuitable(Exception):
    """The program has no value that the recipe could use."""


@dataclass
class Value:
    """An input or a step's result, as an eager tensor for each setting of the open sizes."""

    name: str
    probes: list[Any]

    @property
    def dtype(self) -> str:
        return str(self.probes[0].dtype.name)

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(probe.shape) for probe in self.probes]

    @property
    def rank(self) -> int:
        return len(self.shapes[0])

    def fixed_size(self, axis: int) -> int | None:
        sizes = {shape[axis] for shape in self.shapes}
        return sizes.pop() if len(sizes) == 1 else None

    def broadcasts_to(self, other: "Value") -> bool:
        return self.rank <= other.rank and all(
            size in (1, target)
            for shape, targets in zip(self.shapes, other.shapes, strict=True)
            for size, target in zip(reversed(shape), reversed(targets), strict=False)
        )


class Blanks:
    """For `str.format_map`. A cached blank is the same throughout a recipe, and any other is drawn at each use."""

    def __init__(self, rng: Random, operand: Value, values: list[Value]) -> None:
        self.rng = rng
        self.operand = operand
        self.values = values
        self.x = operand.name

    def __getitem__(self, blank: str) -> object:
        return getattr(self, blank)

    # Other operands

    @cached_property
    def y(self) -> str:
        """A value or a constant that broadcasts to x."""
        operand = self.operand
        others = [value for value in self.values if value is not operand and value.dtype == operand.dtype]
        names = [value.name for value in others if value.broadcasts_to(operand)]
        if names and self.rng.random() < 0.7:
            return self.rng.choice(names)
        if operand.dtype != "float32":
            return f"tf.constant({self.divisor}, tf.{operand.dtype})"
        axes = range(self.rng.randint(0, operand.rank), operand.rank)
        shape = [self.rng.choice([1, operand.fixed_size(axis) or 1]) for axis in axes]
        return f"tf.constant(weights({', '.join(map(str, [self.seed, *shape]))}))"

    @cached_property
    def twin(self) -> str:
        """A value of x's dtype and shape, perhaps x itself."""
        like = [value for value in self.values if value.dtype == self.operand.dtype]
        return self.rng.choice([value.name for value in like if value.shapes == self.operand.shapes])

    @property
    def short_twin(self) -> str:
        """For a product, whose size is the square of an axis."""
        if max(self.operand.shapes[0]) > 300:
            raise Unsuitable
        return self.twin

    @property
    def mask(self) -> str:
        """Booleans of x's shape."""
        value = self.rng.choice([value for value in self.values if value.shapes == self.operand.shapes])
        return value.name if value.dtype == "bool" else f"{value.name} > 0"

    @property
    def integers(self) -> str:
        few = [value for value in self.values if value.rank <= 2 and math.prod(value.shapes[0]) <= 64]
        names = [value.name for value in few if value.dtype.startswith("int")]
        if not names:
            raise Unsuitable
        return self.rng.choice(names)

    @property
    def channels(self) -> str:
        return f"weights({self.seed}, {self.last})"

    @property
    def bias(self) -> str:
        return f"weights({self.seed}, {self.units})"

    # Axes and sizes of x

    @cached_property
    def axis(self) -> int:
        return self.rng.randrange(-self.operand.rank, self.operand.rank)

    @property
    def axes(self) -> list[int]:
        rank = self.operand.rank
        return self.rng.sample(range(rank), self.rng.randint(1, rank))

    @property
    def permutation(self) -> list[int]:
        return self.rng.sample(range(self.operand.rank), self.operand.rank)

    @property
    def size(self) -> str:
        return f"tf.shape({self.x})[{self.axis}]"

    @property
    def parts(self) -> str:
        """1 or 2, as only the run can tell."""
        return f"{self.size} % 2 + 1"

    @property
    def size_arithmetic(self) -> str:
        return self._arithmetic(self.rng.randint(2, 3))

    def _arithmetic(self, depth: int) -> str:
        if depth == 0:
            return f"tf.shape({self.x})[{self.rng.randrange(self.operand.rank)}]"
        left = self._arithmetic(depth - 1)
        operator = self.rng.choice(["+", "-", "*", "//", "%", "maximum", "minimum"])
        # Neither is ever zero, so both can divide.
        right = self.rng.choice([self.divisor, self._arithmetic(0)])
        return f"tf.{operator}({left}, {right})" if operator.isalpha() else f"({left} {operator} {right})"

    @property
    def length(self) -> int:
        """The size of `axis`, which must be fixed and short."""
        length = self.operand.fixed_size(self.axis)
        if length is None or length > 16:
            raise Unsuitable
        return length

    @property
    def last(self) -> int:
        """The size of the last axis, which must be fixed."""
        last = self.operand.fixed_size(-1)
        if last is None:
            raise Unsuitable
        return last

    @property
    def slices(self) -> str:
        choices = [":", ":", ":", "1:", ":-1", "::2", "::-1", "-2:", ":3", "-1::-2", "1:100:3", "0", "-1", "None, :"]
        return ", ".join(self.rng.choices(choices, k=self.operand.rank))

    @property
    def paddings(self) -> list[list[int]]:
        return [self.rng.choice([[0, 0], [0, 0], [1, 1], [0, 1], [2, 0]]) for _ in range(self.operand.rank)]

    @property
    def multiples(self) -> list[int]:
        return self.rng.choices([1, 1, 2, 3], k=self.operand.rank)

    # Attributes

    @property
    def seed(self) -> int:
        return self.rng.randrange(1000)

    @property
    def flag(self) -> bool:
        return self.rng.random() < 0.5

    @property
    def small(self) -> int:
        return self.rng.randint(1, 3)

    @property
    def divisor(self) -> int:
        return self.rng.choice([-3, -2, 2, 2, 3, 4, 7])

    @property
    def number(self) -> float:
        return self.rng.choice([-2.0, -1.0, -0.3, 0.0, 0.5, 1.0, 1.7, 3.0])

    @property
    def positive(self) -> float:
        return self.rng.choice([0.01, 0.2, 0.5, 1.0, 6.0])

    @property
    def integer_type(self) -> str:
        return self.rng.choice(["tf.int32", "tf.int32", "tf.int64"])

    @cached_property
    def units(self) -> int:
        """The larger ones give a layer enough weights to be worth quantizing."""
        if self.operand.shapes[0][-1] > 1000:
            return 2
        return self.rng.choice([1, 3, 8, 32, 64])

    @cached_property
    def stride(self) -> int:
        return self.rng.choice([1, 1, 2, 3])

    @property
    def padding(self) -> str:
        return repr(self.rng.choice(["SAME", "VALID"]))

    @property
    def image_size(self) -> str:
        fixed = [self.rng.randint(1, 12), self.rng.choice([1, 2, 5, 7, 12, 97, 300])]
        return self.rng.choice([str(fixed), f"tf.shape({self.x})[1:3] * {self.small}"])

    @property
    def corners(self) -> str:
        return self.rng.choice(["align_corners=False", "align_corners=True", "half_pixel_centers=True"])

    @cached_property
    def fft_length(self) -> int:
        return self.rng.choice([4, 6, 7, 8, 16, 30])
