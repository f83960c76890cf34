"""The plain functions. Their keyword options are the command's flags, with underscores for dashes."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from . import _native

Path = str | os.PathLike[str]
Model = Path | bytes


class Converted(NamedTuple):
    content: bytes | None
    """The file's bytes, unless it was written to a path."""
    report: dict[str, Any]
    """What `tf2lite convert --json` prints."""


def _flags(options: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if name == "metadata" and isinstance(value, Mapping | bool):
            flags += (
                [] if value is False else [f"{flag}={json.dumps({} if value is True else value, default=os.fspath)}"]
            )
        elif isinstance(value, Mapping):
            flags += [f"{flag}={key}={','.join(map(str, sizes))}" for key, sizes in value.items()]
        elif isinstance(value, list | tuple | set):
            flags += [f"{flag}={item}" for item in value]
        elif value is not None and value is not False:
            flags.append(flag if value is True else f"{flag}={value}")
    return flags


def _samples(samples: Iterable[Any]) -> Iterator[list[tuple[str, str, tuple[int, ...], bytes]]]:
    """A sample is a list in the inputs' order, a dict by name, a signature's key and such a dict, or one bare array."""
    import numpy as np

    for sample in samples:
        if isinstance(sample, tuple) and len(sample) == 2 and isinstance(sample[0], str):
            sample = sample[1]
        if not isinstance(sample, Mapping):
            sample = {f"arr_{i}": x for i, x in enumerate(sample if isinstance(sample, list | tuple) else [sample])}
        arrays = {name: np.asarray(value) for name, value in sample.items()}
        yield [(n, a.dtype.name, a.shape, a.astype(a.dtype.newbyteorder("<")).tobytes()) for n, a in arrays.items()]


def convert(
    model: Model,
    out: Path | None = None,
    *,
    calibration: Path | Iterable[Any] | None = None,
    c_array: Path | None = None,
    **options: Any,
) -> Converted:
    """Converts a SavedModel, a frozen graph or a .tflite file, given as a path or as bytes.

    `calibration` is a path or an iterable of samples. Other options are like `quantize="int8"`, `inputs=["a", "b"]`,
    `shape={"image": [1, 224, 224, 3]}` and `allow_flex=True`.
    """
    samples = None
    if isinstance(calibration, str | os.PathLike):
        options["calibration"] = os.fspath(calibration)
    elif calibration is not None:
        samples = _samples(calibration)
    content, report = _native.convert(model, out, c_array, _flags(options), samples)
    converted = Converted(content, json.loads(report))
    for warning in converted.report["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return converted


def _parsed(text: str) -> dict[str, Any]:
    return dict(json.loads(text))


def diff(
    first: Model, second: Model, *, numeric: bool = False, data: Path | None = None, **options: Any
) -> dict[str, Any]:
    """What `tf2lite diff --json` prints."""
    return _parsed(_native.compare([first, second], False, numeric, data, _flags(options)))


def inspect(model: Model, **options: Any) -> dict[str, Any]:
    """What `tf2lite inspect --json` prints."""
    return _parsed(_native.inspect(model, _flags(options)))


def verify(
    source: Model, model: Model, *, data: Path | None = None, real_runtimes: bool = False, **options: Any
) -> dict[str, Any]:
    """What `tf2lite verify --json` prints.

    With `real_runtimes`, TensorFlow runs the source, which must be a SavedModel, and LiteRT the model, so that the
    result owes nothing to tf2lite. It then has only `outputs`.
    """
    if real_runtimes:
        from . import _runtimes

        return {"format": 1, "outputs": _runtimes.compare(source, model, data)}
    return _parsed(_native.compare([source, model], True, True, data, _flags(options)))
