"""Converts one program, runs the file on each runtime that it is meant for, and says what came of it."""

import json
import math
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import runtime
from consumers import micro, old_runtime
from harness import Array, tf2lite

from sweep import compare, truth
from sweep.program import CALIBRATED_MODES, DEVICES, OPEN_SIZES, PLATFORM_FLAGS, Program
from sweep.truth import Sample

# The outputs of each sample, in order.
Results = list[list[Array]]

# The fewest samples whose ratio is judged. The converter measures on at least as many, however large they are.
FEWEST_FOR_A_RATIO = 8
MICRO_ARENA_BYTES = 64 << 20


@dataclass
class Outcome(Exception):
    """Raised to end a trial early.

    The harmless kinds are `passed`, `refused`, and `skipped` for a program that TensorFlow itself has no answer for.
    The faults are `crash`, `unrunnable`, `wrong` and `overstated`.
    """

    kind: str
    detail: str = ""

    @property
    def is_fault(self) -> bool:
        return self.kind not in ("passed", "refused", "skipped")


def _sample_count(program: Program) -> int:
    if program.mode == "float":
        return len(OPEN_SIZES)
    largest = max(math.prod(port.shape_at(OPEN_SIZES[0])) for port in program.inputs)
    return FEWEST_FOR_A_RATIO if largest > 1000 else 16


def _command(*arguments: object) -> dict[str, Any]:
    """What tf2lite prints, unless it crashes or refuses."""
    try:
        done = tf2lite(*arguments, "--json", "--threads", 1)
    except subprocess.TimeoutExpired:
        raise Outcome("crash", f"{arguments[0]} hangs") from None
    if done.returncode not in (0, 1, 2) or not done.stdout or "fault in tf2lite" in done.stderr:
        raise Outcome("crash", f"{arguments[0]} ends with status {done.returncode}: {done.stderr.strip()}")

    report: dict[str, Any] = json.loads(done.stdout)
    if error := report.get("error"):
        raise Outcome("refused", f"{error['code']}: {error['message']}")
    return report


class Trial:
    """Writes `source.pb`, `data/` and `model.tflite` to its folder."""

    def __init__(self, program: Program, folder: Path) -> None:
        self.program = program
        self.source = folder / "source.pb"
        self.data = folder / "data"
        self.model = folder / "model.tflite"
        self.output_nodes = {name: f"out_{name}" for name in program.outputs}
        inputs = ",".join(port.name for port in program.inputs)
        self.ports = ["--inputs", inputs, "--outputs", ",".join(self.output_nodes.values())]

    def run(self) -> None:
        samples = self._write_source()
        if self.program.mode != "float":
            self._write_data(samples)
        report = _command("convert", self.source, "-o", self.model, *self.ports, *self._flags())
        results = self._run_everywhere([self._feeds(sample, report) for sample in samples])
        ratios = self._printed_ratios(report)
        for where, outputs in results.items():
            for index, name in enumerate(self.program.outputs):
                self._judge(where, name, samples, [np.asarray(row[index]) for row in outputs], ratios)

    def _write_source(self) -> list[Sample]:
        try:
            samples = truth.samples(self.program, _sample_count(self.program))
            self.source.write_bytes(truth.graph_def(self.program).SerializeToString())
        except truth.REJECTED as error:
            raise Outcome("skipped", f"TensorFlow rejects it: {error}") from None
        if not samples:
            raise Outcome("skipped", "TensorFlow is not finite")
        return samples

    def _write_data(self, samples: list[Sample]) -> None:
        self.data.mkdir(exist_ok=True)
        for number, sample in enumerate(samples):
            # The extra axis says that this is one sample, and not a batch of them.
            arrays: dict[str, Any] = {name: value[None] for name, value in sample.inputs.items()}
            np.savez(self.data / f"{number:03}.npz", **arrays)

    def _flags(self) -> list[object]:
        program = self.program
        flags: list[object] = [*PLATFORM_FLAGS[program.platform]]
        if program.mode != "float":
            flags += ["--quantize", program.mode]
        if program.mode in CALIBRATED_MODES:
            flags += ["--calibration", self.data]
        if program.integer_only:
            flags.append("--integer-only")
        return flags

    def _feeds(self, sample: Sample, report: dict[str, Any]) -> runtime.Arrays:
        feeds = dict(sample.inputs)
        for port in report["signatures"][0]["inputs"]:
            if self._is_narrowed(feeds[port["name"]].dtype, port["dtype"]):
                feeds[port["name"]] = feeds[port["name"]].astype(np.int32)
        return feeds

    def _is_narrowed(self, original: object, declared: object) -> bool:
        """A file for a device may have int32 inputs and outputs in place of int64 ones."""
        return self.program.platform in DEVICES and original == "int64" and declared == "int32"

    def _run_everywhere(self, feeds: list[runtime.Arrays]) -> dict[str, Results]:
        """The GPU delegate and the Edge TPU are not at hand, so their files run on LiteRT alone."""
        results = {
            "LiteRT with XNNPACK": _or_unrunnable("LiteRT", lambda: self._on_litert(feeds, xnnpack=True)),
            "LiteRT without XNNPACK": _or_unrunnable("LiteRT", lambda: self._on_litert(feeds, xnnpack=False)),
        }
        calls = [list(inputs.values()) for inputs in feeds]
        if self.program.platform == "2.14":
            both = _or_unrunnable("2.14", lambda: old_runtime.run(self.model, calls))
            results["2.14 with XNNPACK"], results["2.14 without XNNPACK"] = both
        if self.program.platform == "micro":
            results["Micro"] = _or_unrunnable("Micro", lambda: micro.run(self.model, calls, MICRO_ARENA_BYTES))
        return results

    def _on_litert(self, feeds: list[runtime.Arrays], xnnpack: bool) -> Results:
        calls: list[runtime.Call] = [(None, inputs) for inputs in feeds]
        return [list(outputs.values()) for outputs in runtime.run(self.model, calls, xnnpack)]

    def _printed_ratios(self, report: dict[str, Any]) -> dict[str, float]:
        """By output node. Only a calibrated conversion prints them; for the other modes, `verify` does."""
        if self.program.mode == "float":
            return {}
        if self.program.mode in CALIBRATED_MODES:
            return report["snr_db"] or {}
        verified = _command("verify", self.source, self.model, *self.ports, "--data", self.data)
        return {output["name"]: output["snr_db"] for output in verified["outputs"]}

    def _judge(self, where: str, name: str, samples: list[Sample], got: list[Array], ratios: dict[str, float]) -> None:
        if self._is_narrowed(samples[0].outputs[name].dtype, got[0].dtype):
            got = [array.astype(np.int64) for array in got]
        if problem := compare.wrong_type(name, samples, got):
            raise Outcome("wrong", f"{where}: {problem}")

        if self.program.mode == "float":
            if problem := compare.wrong_value(name, samples, got):
                raise Outcome("wrong", f"{where}: {problem}")
        # The ratio of an index or a mask is that of the real numbers behind it, which the file does not give out.
        elif got[0].dtype.kind == "f" and len(samples) >= FEWEST_FOR_A_RATIO:
            # To print no ratio is to say that nothing was lost.
            printed_db = ratios.get(self.output_nodes[name], math.inf)
            if problem := compare.overstated_ratio(name, samples, got, printed_db):
                raise Outcome("overstated", f"{where}: {problem}")


def _or_unrunnable(where: str, run: Callable[[], Any]) -> Any:
    try:
        return run()
    except AssertionError as error:
        raise Outcome("unrunnable", f"{where}: {str(error).strip()}") from None


def try_program(program: Program, keep: Path | None = None) -> Outcome:
    """`keep` is a folder in which to leave the files."""
    with tempfile.TemporaryDirectory(prefix="tf2lite-sweep-") as scratch, np.errstate(all="ignore"):
        try:
            Trial(program, keep or Path(scratch)).run()
        except Outcome as outcome:
            return outcome
    return Outcome("passed")
