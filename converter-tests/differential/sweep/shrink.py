"""Cuts a failing program down: it takes the first simpler variant that fails in the same way, until none does."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from sweep import truth
from sweep.program import OPEN_SIZES, VALUE_NAME, Input, Program, Step
from sweep.trial import Outcome, try_program

MOST_TRIALS = 60


@dataclass
class Finding:
    program: Program
    outcome: Outcome

    def __str__(self) -> str:
        return f"seed {self.program.seed}: {self.outcome.kind}: {self.outcome.detail}\n{self.program.to_json()}"


def _fewer_outputs(program: Program) -> Iterator[Program]:
    for step in program.steps:
        if program.outputs != [step.name]:
            yield replace(program, outputs=[step.name])
    if len(program.outputs) > 2:
        for dropped in program.outputs:
            yield replace(program, outputs=[name for name in program.outputs if name != dropped])


def _reading(step: Step, old: str, new: str) -> Step:
    return replace(step, code=VALUE_NAME.sub(lambda name: new if name[0] == old else name[0], step.code))


def _fewer_steps(program: Program) -> Iterator[Program]:
    """A step gives way to an input that resembles its result, or to one of its operands."""
    values = truth.run(program, {port.name: truth.draw(port, program.seed, 0) for port in program.inputs})
    for step in reversed(program.steps):
        if step.name in program.outputs:
            continue
        others = [other for other in program.steps if other is not step]
        result = np.asarray(values[step.name])
        if result.dtype.kind in "fi" and result.size and np.isfinite(result).all():
            center = float(f"{result.mean():.2g}")
            spread = float(f"{result.std():.2g}")
            port = Input(step.name, result.dtype.name, list(result.shape), center, spread)
            yield replace(program, inputs=[*program.inputs, port], steps=others)
        for operand in step.operands:
            yield replace(program, steps=[_reading(other, step.name, operand) for other in others])


def _plainer_settings(program: Program) -> Iterator[Program]:
    if program.platform != "default":
        yield replace(program, platform="default")
    if program.integer_only:
        yield replace(program, integer_only=False)
    if program.mode != "float":
        yield replace(program, mode="float", integer_only=False)


def _plainer_inputs(program: Program) -> Iterator[Program]:
    for port in program.inputs:
        variants = [
            replace(port, shape=[*port.shape_at(OPEN_SIZES[0])]),
            replace(port, center=0.0, spread=1.0),
            *(replace(port, shape=[*port.shape[:axis], 1, *port.shape[axis + 1 :]]) for axis in range(len(port.shape))),
        ]
        for variant in variants:
            if variant != port:
                yield replace(program, inputs=[variant if other is port else other for other in program.inputs])


def _variants(program: Program) -> Iterator[Program]:
    for simplify in (_fewer_outputs, _fewer_steps, _plainer_settings, _plainer_inputs):
        yield from (variant.pruned() for variant in simplify(program))


def shrink(finding: Finding) -> Finding:
    tried: list[Program] = []
    while len(tried) < MOST_TRIALS:
        for variant in _variants(finding.program):
            if variant in tried:
                continue
            tried.append(variant)
            outcome = try_program(variant)
            if outcome.kind == finding.outcome.kind:
                finding = Finding(variant, outcome)
                break
        else:
            break
    return finding
