"""The plain functions. Their keyword options are the command's flags, with underscores for dashes."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from . import _native
from ._settings import name_of

Path = str | os.PathLike[str]
Model = Path | bytes


class Converted(NamedTuple):
    content: bytes | None
    """The file's bytes, unless it was written to a path."""
    report: dict[str, Any]
    """What `tf2lite convert --json` prints."""


def _joined(numbers: Iterable[Any]) -> str:
    return ",".join(map(str, numbers))


def _flags(options: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if name == "metadata" and isinstance(value, Mapping | bool):
            flags += (
                [] if value is False else [f"{flag}={json.dumps({} if value is True else value, default=os.fspath)}"]
            )
        elif name in ("input_type", "output_type") and value is not None:
            flags.append(f"{flag}={name_of(value)}")
        elif isinstance(value, Mapping):
            flags += [f"{flag}={key}={_joined(numbers)}" for key, numbers in value.items()]
        elif name in ("shape", "input_range", "default_range") and not isinstance(value, str | None):
            flags.append(f"{flag}={_joined(value)}")
        elif isinstance(value, list | tuple | set):
            flags += [f"{flag}={item}" for item in value]
        elif value is not None and value is not False:
            flags.append(flag if value is True else f"{flag}={value}")
    return flags


def _samples(samples: Iterable[Any]) -> Iterator[list[tuple[str, str, tuple[int, ...], bytes]]]:
    """A sample is a list in the inputs' order, a dict by name, a signature's key and such a dict, or one bare array."""
    import numpy as np

    for sample in [samples] if isinstance(samples, Mapping) else samples:
        prefix = ""
        if isinstance(sample, tuple) and len(sample) == 2 and isinstance(sample[0], str):
            prefix, sample = f"{sample[0]}/", sample[1]
        if not isinstance(sample, Mapping):
            sample = {f"arr_{i}": x for i, x in enumerate(sample if isinstance(sample, list | tuple) else [sample])}
        arrays = {prefix + name: np.asarray(value) for name, value in sample.items()}
        yield [(n, a.dtype.name, a.shape, a.astype(a.dtype.newbyteorder("<")).tobytes()) for n, a in arrays.items()]


def convert(
    model: Model,
    out: Path | None = None,
    *,
    calibration: Path | Iterable[Any] | Callable[[], Iterable[Any]] | None = None,
    **options: Any,
) -> Converted:
    """Converts a SavedModel, a frozen graph or a .tflite file, given as a path or as bytes.

    `calibration` is a path, a dict of arrays, an iterable of samples or a function that gives one. Other options are
    like `quantize="int8"`, `inputs=["a", "b"]`, `shape={"image": [1, 224, 224, 3]}` and `allow_flex=True`.
    `allow_narrowing=True` accepts float32 for float64, and int32 for int64, where that may change results.
    """
    samples = None
    if isinstance(calibration, str | os.PathLike):
        options["calibration"] = os.fspath(calibration)
    elif calibration is not None:
        samples = _samples(calibration() if callable(calibration) else calibration)
    content, report = _native.convert(model, out, _flags(options), samples)
    converted = Converted(content, json.loads(report))
    for warning in converted.report["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return converted


def _parsed(text: str) -> dict[str, Any]:
    return dict(json.loads(text))


def diff(first: Model, second: Model, **options: Any) -> dict[str, Any]:
    """What `tf2lite diff --json` prints. `passed` tells whether the models are the same, or within the gates."""
    return _parsed(_native.diff(first, second, _flags(options)))


def inspect(model: Model, **options: Any) -> dict[str, Any]:
    """What `tf2lite inspect --json` prints."""
    return _parsed(_native.inspect(model, _flags(options)))


def verify(source: Model, model: Model, *, real_runtimes: bool = False, **options: Any) -> dict[str, Any]:
    """What `tf2lite verify --json` prints.

    With `real_runtimes`, TensorFlow runs the source, which must be a SavedModel, and LiteRT the model, so that the
    result owes nothing to tf2lite. It then takes only `data` and `min_snr`, and gives only `outputs` and `passed`.
    """
    if real_runtimes:
        from . import _runtimes

        return _runtimes.verify(source, model, **options)
    return _parsed(_native.verify(source, model, _flags(options)))
