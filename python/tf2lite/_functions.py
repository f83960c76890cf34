"""`convert`, `diff`, `inspect` and `verify`. Keyword options are the command's flags, with underscores for dashes."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from . import _jax, _native
from ._options import native_options

Path = str | os.PathLike[str]
Model = Path | bytes | _jax.Exported
NativeInput = tuple[str, str, tuple[int, ...], bytes]
"""An input's name, and its array's dtype, shape and bytes."""


class Converted(NamedTuple):
    content: bytes | None
    """The file's bytes, unless it was written to a path."""
    report: dict[str, Any]
    """What `tf2lite convert --json` prints."""


def _native_model(model: Model) -> Path | bytes:
    return _jax.module_of(model) if isinstance(model, _jax.Exported) else model


def _arrays_by_name(sample: Any) -> dict[str, Any]:
    """Names a sample's arrays as a calibration file does. As in `numpy.savez`, unnamed ones are arr_0 and so on.

    A sample is `[image, mask]`, `{"image": image}`, `("encode", {"image": image})` for one signature, or a bare array.
    """
    if isinstance(sample, tuple) and len(sample) == 2 and isinstance(sample[0], str):
        key, arrays = sample
        return {f"{key}/{name}": array for name, array in _arrays_by_name(arrays).items()}
    if isinstance(sample, Mapping):
        return dict(sample)
    in_order = sample if isinstance(sample, list | tuple) else [sample]
    return {f"arr_{position}": array for position, array in enumerate(in_order)}


def _native_input(name: str, value: Any) -> NativeInput:
    # NumPy takes longer to import than most conversions take.
    import numpy as np

    array = np.asarray(value)
    little_endian = array.astype(array.dtype.newbyteorder("<"))
    return name, array.dtype.name, array.shape, little_endian.tobytes()


def _samples(samples: Iterable[Any]) -> Iterator[list[NativeInput]]:
    if isinstance(samples, Mapping):
        samples = [samples]
    for sample in samples:
        yield [_native_input(name, value) for name, value in _arrays_by_name(sample).items()]


def convert(
    model: Model,
    out: Path | None = None,
    *,
    calibration: Path | Iterable[Any] | Callable[[], Iterable[Any]] | None = None,
    **options: Any,
) -> Converted:
    """Converts a model that is given as a path, as the bytes of a file, or as what `jax.export.export` returns.

    `calibration` is a path, a dict of arrays, an iterable of samples or a function that gives one. Other options are
    like `quantize="int8"`, `inputs=["a", "b"]`, `shape={"image": [1, 224, 224, 3]}` and `allow_flex=True`.
    `allow_narrowing=True` accepts float32 for float64, and int32 for int64, where that may change results.
    """
    samples = None
    if isinstance(calibration, str | os.PathLike):
        options["calibration"] = os.fspath(calibration)
    elif calibration is not None:
        samples = _samples(calibration() if callable(calibration) else calibration)
    content, report = _native.convert(_native_model(model), out, native_options(options), samples)
    converted = Converted(content, json.loads(report))
    for warning in converted.report["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return converted


def _parsed(text: str) -> dict[str, Any]:
    return dict(json.loads(text))


def diff(first: Model, second: Model, **options: Any) -> dict[str, Any]:
    """What `tf2lite diff --json` prints. `passed` tells whether the models are equal, or within the limits given."""
    return _parsed(_native.diff(_native_model(first), _native_model(second), native_options(options)))


def inspect(model: Model, **options: Any) -> dict[str, Any]:
    """What `tf2lite inspect --json` prints."""
    return _parsed(_native.inspect(_native_model(model), native_options(options)))


def verify(source: Model, model: Model, *, real_runtimes: bool = False, **options: Any) -> dict[str, Any]:
    """What `tf2lite verify --json` prints.

    With `real_runtimes`, TensorFlow runs the source, which must be a SavedModel, and LiteRT the model, so that the
    result owes nothing to tf2lite. It then takes only `data` and `min_snr`, and gives only `outputs` and `passed`.
    """
    source, model = _native_model(source), _native_model(model)
    if real_runtimes:
        from . import _runtimes

        return _runtimes.verify(source, model, **options)
    return _parsed(_native.verify(source, model, native_options(options)))
