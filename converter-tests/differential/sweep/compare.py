"""Judges one output of a file against TensorFlow's, over all samples. Each check returns what is wrong, or None.

A sample's allowances cost many runs, so they are only consulted for results that look wrong without them.
"""

import math

import numpy as np
from harness import Array

from sweep.truth import ROUNDING, Sample

# A printed ratio may be this much above the real one.
SLACK_DB = 3
# Ratios above this count as equal.
CEILING_DB = 60
# The lowest ratio that tf2lite prints, which promises nothing.
UNRELATED_DB = -999
# How many standard errors of the mean the real noise must lie above what the printed ratio permits.
SIGNIFICANCE = 3


def _distance(got: Array, want: Array) -> Array:
    if want.dtype.kind != "f":
        return np.where(got == want, 0.0, 1.0)
    return np.where(np.isfinite(got), np.abs(got.astype(np.float64) - want), np.finfo(np.float32).max)


def wrong_type(name: str, samples: list[Sample], results: list[Array]) -> str | None:
    for sample, got in zip(samples, results, strict=True):
        want = sample.outputs[name]
        if got.dtype != want.dtype:
            return f"{name} is {got.dtype}, and TensorFlow's is {want.dtype}"
        # Rounding may decide how many elements a mask keeps.
        if got.shape != want.shape and name not in sample.allowances.unstable_shapes:
            return f"{name} has the shape {got.shape}, and TensorFlow's has {want.shape}"
    return None


def wrong_value(name: str, samples: list[Sample], results: list[Array]) -> str | None:
    for sample, got in zip(samples, results, strict=True):
        want = sample.outputs[name]
        if got.shape != want.shape:
            continue
        distance = _distance(got, want)
        wrong = distance > (ROUNDING * np.abs(want) if want.dtype.kind == "f" else 0)
        if wrong.any():
            wrong &= distance > sample.allowances.of[name]
        if wrong.any():
            first = tuple(np.argwhere(wrong)[0].tolist())
            return (
                f"{wrong.sum()} of {wrong.size} elements of {name} {want.shape} differ: at {first} it is {got[first]},"
                f" and TensorFlow has {want[first]} ± {sample.allowances.of[name][first]:.2g}"
            )
    return None


def _energy(values: Array) -> float:
    return float(np.sum(np.square(values, dtype=np.float64)))


def _surely_above(noises: list[float], limit: float) -> bool:
    """Kernels may round a step apart, and one such step can flip a comparison. One unlucky sample proves nothing."""
    standard_error = np.std(noises, ddof=1) / math.sqrt(len(noises))
    return bool(np.mean(noises) - SIGNIFICANCE * standard_error > limit)


def overstated_ratio(name: str, samples: list[Sample], results: list[Array], printed_db: float) -> str | None:
    if printed_db <= UNRELATED_DB:
        return None

    signal = float(np.mean([_energy(sample.outputs[name]) for sample in samples]))
    permitted = signal / 10 ** ((min(printed_db, CEILING_DB) - SLACK_DB) / 10)

    distances = [_distance(got, sample.outputs[name]) for sample, got in zip(samples, results, strict=True)]
    noises = [_energy(distance) for distance in distances]
    if not _surely_above(noises, permitted):
        return None

    pairs = zip(samples, distances, strict=True)
    beyond_rounding = [_energy(np.maximum(distance - sample.allowances.of[name], 0)) for sample, distance in pairs]
    if not _surely_above(beyond_rounding, permitted):
        return None

    real_db = 10 * math.log10(signal / np.mean(noises)) if signal else -math.inf
    return f"{name} is printed at {printed_db:.1f} dB, and has {real_db:.1f} dB"
