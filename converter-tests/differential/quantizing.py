"""What the tests of quantization share: inputs, and running on LiteRT with and without XNNPACK."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import runtime
import tensorflow as tf
from harness import ROOT, Array, Converted, convert, freeze, integers, normal, save_data

DIGITS, CALIBRATION = ROOT / "models/digits", ROOT / "models/digits-calibration.npz"
STORED = {"int8": "int8", "int16x8": "int16"}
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
    function: Callable[..., Any], draw: Callable[[], Any], mode: str, *flags: object, least: float, samples: int = 4
) -> Converted:
    """Converts `function`, and holds it to `least` dB on the inputs from `draw` that it was calibrated on."""
    runs = [tf.nest.flatten(draw()) for _ in range(samples)]
    data = stacked(runs)
    calibration = ["--calibration", data] if mode in STORED else []
    converted = convert(*freeze(function, *runs[0]), "--quantize", mode, *calibration, *flags)
    assert worst_snr(converted.path, function, runs) >= least
    return converted


def flags_for(mode: str, data: Path = CALIBRATION) -> list[object]:
    name, *rest = mode.split()
    return ["--quantize", name, *rest, *(["--calibration", data] if name in STORED else [])]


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
