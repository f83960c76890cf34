"""What the tests of quantization share: inputs, and running on LiteRT with and without XNNPACK."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import runtime
import tensorflow as tf
from harness import ROOT, Array, Converted, convert, freeze, integers, normal, save, save_data

DIGITS, CALIBRATION = ROOT / "models/digits", ROOT / "models/digits-calibration.npz"
STORED = {"int8": "int8", "int16x8": "int16"}
CALIBRATED = (*STORED, "int8x4")
SCORED_SAMPLES = 8
LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
integer_modes = pytest.mark.parametrize("mode", STORED)


def snr(got: Any, want: Any) -> float:
    got, want = (np.asarray(values, np.float64) for values in (got, want))
    assert got.shape == want.shape
    return float(10 * np.log10((np.sum(want**2) + 1e-60) / (np.sum((got - want) ** 2) + 1e-80)))


def both_ways(path: Path, calls: list[runtime.Call]) -> list[list[dict[str, Array]]]:
    return [runtime.run(path, calls, xnnpack) for xnnpack in (True, False)]


def worst_snr(path: Path, function: Callable[..., Any], runs: Sequence[Sequence[Array]]) -> float:
    """Of any output over all runs, with or without XNNPACK."""
    wanted = [tf.nest.flatten(function(*map(tf.constant, run))) for run in runs]
    results = both_ways(path, [(None, {str(i): x for i, x in enumerate(run)}) for run in runs])
    columns = range(len(wanted[0]))
    return min(snr([r[str(i)] for r in got], [w[i] for w in wanted]) for got in results for i in columns)


def stacked(runs: Sequence[Sequence[Array]]) -> Path:
    return save_data(**{f"arr_{i}": np.stack(column) for i, column in enumerate(zip(*runs, strict=True))})


def quantized(
    function: Callable[..., Any], draw: Callable[[], Any], mode: str, *flags: object, least: float, samples: int = 48
) -> Converted:
    """Converts `function`, calibrated on `samples` inputs from `draw`, and holds it to `least` dB on further ones."""
    runs = [tf.nest.flatten(draw()) for _ in range(SCORED_SAMPLES + samples)]
    scored, data = runs[:SCORED_SAMPLES], stacked(runs[SCORED_SAMPLES:])
    calibration = ["--calibration", data] if mode in CALIBRATED else []
    converted = convert(*freeze(function, *runs[0]), "--quantize", mode, *calibration, *flags)
    ratio = worst_snr(converted.path, function, scored)
    assert ratio >= least, f"{ratio:.1f} dB"
    return converted


@dataclass
class Trial:
    """A model with one input, samples to calibrate it on, and others to score it on."""

    function: Callable[[Any], Any]
    draw: Callable[[int], Array]
    samples: int = 128
    scored: int = 64

    def __post_init__(self) -> None:
        self.test = self.draw(self.scored)
        self.wanted = np.concatenate([self.function(tf.constant(x[None])) for x in self.test])
        self.source = save(lambda x: {"y": self.function(x)}, self.test[:1])
        self.data = save_data(x0=self.draw(self.samples))

    def flags(self, mode: str) -> list[object]:
        return ["--quantize", *mode.split(), "--calibration", self.data]

    def convert(self, mode: str, *flags: object) -> Converted:
        return convert(self.source, *self.flags(mode), *flags)

    def results(self, converted: Converted) -> list[Array]:
        """With XNNPACK, and without."""
        calls: list[runtime.Call] = [("serving_default", {"x0": x[None]}) for x in self.test]
        return [np.concatenate([run["y"] for run in runs]) for runs in both_ways(converted.path, calls)]

    def snr(self, converted: Converted) -> float:
        return min(snr(got, self.wanted) for got in self.results(converted))

    def agreement(self, converted: Converted) -> float:
        return min(float(np.mean(got.argmax(-1) == self.wanted.argmax(-1))) for got in self.results(converted))


def correlated(width: int, rank: int = 8) -> Callable[[int], Array]:
    """Draws rows that vary mostly along a few directions, as real features do."""
    directions = fixed(rank, width) / np.float32(rank**0.5)
    return lambda count: normal(count, rank) @ directions + np.float32(0.1) * normal(count, width)


def flags_for(mode: str, data: Path = CALIBRATION) -> list[object]:
    name, *rest = mode.split()
    return ["--quantize", name, *rest, *(["--calibration", data] if name in CALIBRATED else [])]


def image() -> Array:
    return normal(1, 6, 6, 4)


def images() -> list[Array]:
    return [image(), 2 * image() + 1]


def positive() -> Array:
    return np.abs(image()) + 0.5


def whole_numbers() -> list[Array]:
    return [integers(-3, 4, 64, dtype=np.float32) for _ in range(2)]


def fixed(*shape: int) -> Array:
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


MASK = fixed(1, 6, 6, 4) > 0
