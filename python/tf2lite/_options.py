"""Prepares keyword options for the native module. A value may be Python's own, or the text that the command takes."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ._settings import name_of


def _texts(value: Any) -> list[str]:
    return [str(item) for item in (value if isinstance(value, list | tuple | set) else [value])]


def _names(value: Any) -> list[str]:
    names = (name.strip() for text in _texts(value) for name in text.split(","))
    return [name for name in names if name]


def _items(value: Any) -> Iterable[Any]:
    if not isinstance(value, str):
        return list(value)
    return [item.strip() for item in value.strip("[]()").split(",") if item.strip()]


def _shape(value: Any) -> list[int]:
    sizes = [-1 if str(size) in ("?", "None") else int(str(size)) for size in _items(value)]
    if not all(-1 <= size < 2**31 for size in sizes):
        raise ValueError("a size is -1, or a count that fits in int32")
    return sizes


def _range(value: Any) -> list[float]:
    low, high = _items(value)
    return [float(low), float(high)]


def _by_input(parse: Callable[[Any], Any]) -> Callable[[Any], list[tuple[str, Any]]]:
    """For an option that is a dict by input, `NAME=VALUE`, or one value for the only input."""

    def pairs(value: Any) -> list[tuple[str, Any]]:
        if isinstance(value, Mapping):
            return [(str(name), parse(item)) for name, item in value.items()]
        name = ""
        if isinstance(value, str):
            name, _, value = value.rpartition("=")
        return [(name, parse(value))]

    return pairs


def _feedback(value: Any) -> list[tuple[str, str]]:
    """A dict from outputs to the inputs that they feed, or `OUTPUT=INPUT` once or in a list."""
    pairs = value.items() if isinstance(value, Mapping) else (text.split("=") for text in _texts(value))
    return [(str(output), str(fed)) for output, fed in pairs]


def _metadata(value: Any) -> Any:
    if value is True:
        return "{}"
    return json.dumps(value, default=os.fspath) if isinstance(value, Mapping) else value


def _normalization(value: Any) -> tuple[list[float], list[float]]:
    """A mean and a std, each a number or one for each channel; or `MEAN/STD`."""
    mean, std = [part.split(",") for part in value.split("/")] if isinstance(value, str) else value
    return _numbers(mean), _numbers(std)


def _numbers(value: Any) -> list[float]:
    is_single = not isinstance(value, Iterable) or isinstance(value, str) or getattr(value, "ndim", 1) == 0
    return [float(number) for number in ([value] if is_single else value)]


def _count(value: Any) -> int:
    return int(str(value))


PARSERS: dict[str, Callable[[Any], Any]] = {
    "inputs": _names,
    "outputs": _names,
    "tags": _names,
    "keep_float": _names,
    "only": _names,
    "signature": _texts,
    "shape": _by_input(_shape),
    "input_range": _by_input(_range),
    "feedback": _feedback,
    "default_range": _range,
    "quantize": lambda mode: "float16" if mode == "fp16" else mode,
    "input_type": name_of,
    "output_type": name_of,
    "metadata": _metadata,
    "min_runtime": str,
    "min_snr": float,
    "min_agreement": float,
    "max_divergence": float,
    "max_accuracy_drop": float,
    "max_size": _count,
    "max_arena": _count,
    "normalize": _normalization,
    "recipe": lambda recipe: json.dumps(recipe) if isinstance(recipe, Mapping) else recipe,
    "max_growth": float,
    "budget": float,
    "block_size": _count,
    "max_rewrites": _count,
}


def native_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set, each in the one type that the native half takes."""
    result = {}
    for name, value in options.items():
        if value is None or value is False:
            continue
        try:
            parsed = PARSERS[name](value) if name in PARSERS else value
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} cannot be {value!r}: {error}") from None
        if parsed != []:
            result[name] = parsed
    return result
