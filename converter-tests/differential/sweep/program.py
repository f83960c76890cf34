"""A program as plain data: inputs, one TensorFlow expression a step, and how to convert it."""

import json
import re
from dataclasses import asdict, dataclass, replace
from typing import Literal

# How far a correct float32 kernel may stray on a step. `truth.perturbed` gives each its size.
#   exact:    not at all: it moves, compares or counts
#   relative: by a share of each operand and of the result
#   absolute: also by a share of 1, as where the function is a difference near its zero
#   peak:     also by a share of the largest result, as where interpolation weights are rounded
#   sum:      by a share that grows with the number of terms
Rounding = Literal["exact", "relative", "absolute", "peak", "sum"]

PLATFORM_FLAGS = {
    "default": [],
    "2.14": ["--min-runtime", "2.14"],
    "micro": ["--target", "micro"],
    "gpu": ["--target", "gpu"],
    "edgetpu": ["--target", "edgetpu"],
}
DEVICES = ("micro", "gpu", "edgetpu")
CALIBRATED_MODES = ("int8", "int16x8", "int8x4")

# The open sizes, and the values that they take together. The samples go through these in turn.
OPEN_SIZES = [{"n": 4, "m": 6}, {"n": 3, "m": 7}, {"n": 1, "m": 5}, {"n": 5, "m": 8}]

# Inputs are called x0, x1, ..., and the results of steps v0, v1, ...
VALUE_NAME = re.compile(r"\b[xv]\d+\b")


@dataclass(frozen=True)
class Input:
    """Floats are normally distributed. Integers lie within `spread` of `center`."""

    name: str
    dtype: str
    shape: list[int | str]
    center: float = 0.0
    spread: float = 1.0

    def shape_at(self, sizes: dict[str, int]) -> list[int]:
        return [sizes[size] if isinstance(size, str) else size for size in self.shape]


@dataclass(frozen=True)
class Step:
    name: str
    code: str
    rounding: Rounding

    @property
    def operands(self) -> list[str]:
        return list(dict.fromkeys(VALUE_NAME.findall(self.code)))


@dataclass(frozen=True)
class Program:
    seed: int  # also seeds the samples
    mode: str
    platform: str
    integer_only: bool
    inputs: list[Input]
    steps: list[Step]
    outputs: list[str]

    def to_json(self) -> str:
        """With one input or step a line."""
        lines = []
        for key, value in asdict(self).items():
            if key in ("inputs", "steps"):
                rows = ",\n".join(f"    {json.dumps(row)}" for row in value)
                lines.append(f'  "{key}": [\n{rows}\n  ]')
            else:
                lines.append(f'  "{key}": {json.dumps(value)}')
        return "{\n" + ",\n".join(lines) + "\n}"

    @staticmethod
    def from_json(text: str) -> "Program":
        fields = json.loads(text)
        fields["inputs"] = [Input(**row) for row in fields["inputs"]]
        fields["steps"] = [Step(**row) for row in fields["steps"]]
        return Program(**fields)

    def pruned(self) -> "Program":
        """Without the steps and inputs that no output needs."""
        needed = set(self.outputs)
        for step in reversed(self.steps):
            if step.name in needed:
                needed.update(step.operands)
        inputs = [port for port in self.inputs if port.name in needed]
        steps = [step for step in self.steps if step.name in needed]
        return replace(self, inputs=inputs, steps=steps)
