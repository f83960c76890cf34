"""Runs a source on TensorFlow and its conversion on LiteRT, where the caller has both."""

import importlib
import os
from typing import Any

import numpy as np

# The size of an open axis in an invented input. An open batch is 1.
OPEN_SIZE = 32
# Stands for an infinite signal-to-noise ratio.
EQUAL_DB = 999.0
# What the rounding of each type stays above.
QUANTIZED_DB = 15
FLOAT16_DB = 35
FLOAT32_DB = 60


def interpreter_class() -> Any:
    try:
        return importlib.import_module("ai_edge_litert.interpreter").Interpreter
    except ImportError:
        try:
            return importlib.import_module("tensorflow").lite.Interpreter
        except ImportError:
            raise ImportError("running a model needs LiteRT: pip install ai-edge-litert") from None


def _invented(spec: Any, detail: dict[str, Any], rng: np.random.Generator) -> Any:
    shape = list(detail["shape_signature"])
    for axis, size in enumerate(shape):
        if size < 0:
            shape[axis] = 1 if axis == 0 else OPEN_SIZE

    values: Any
    if spec.dtype.is_floating:
        low, high = _real_range(detail)
        values = rng.uniform(low, high, shape)
    else:
        values = rng.integers(0, 2, shape)
    return values.astype("S" if spec.dtype.name == "string" else spec.dtype.as_numpy_dtype)


def _real_range(detail: dict[str, Any]) -> tuple[float, float]:
    """All that a quantized input can hold, or -1 to 1 for a float one."""
    scale, zero_point = detail["quantization"]
    if not scale:
        return -1.0, 1.0
    limits = np.iinfo(detail["dtype"])
    return (limits.min - zero_point) * scale, (limits.max - zero_point) * scale


def _stored(real: Any, detail: dict[str, Any]) -> Any:
    scale, zero_point = detail["quantization"]
    if not scale:
        return real
    limits = np.iinfo(detail["dtype"])
    return np.clip(np.round(real / scale) + zero_point, limits.min, limits.max).astype(detail["dtype"])


def _mismatch(name: str) -> dict[str, Any]:
    return {"name": name, "snr_db": -EQUAL_DB, "max_error": float("inf")}


def _agreement(name: str, wanted: Any, found: Any, detail: dict[str, Any]) -> dict[str, Any]:
    is_text = wanted.dtype.kind in "OS"
    if is_text or wanted.shape != found.shape:
        if wanted.tolist() != found.tolist():
            return _mismatch(name)
        return {"name": name, "snr_db": EQUAL_DB, "max_error": 0.0}

    # One type holds the values of every numeric dtype.
    wanted = wanted.astype(np.complex128)
    scale, zero_point = detail["quantization"]
    if scale:
        found = (found.astype(np.complex128) - zero_point) * scale

    with np.errstate(all="ignore"):
        error = _absolute_error(wanted, found)
        snr_db = _snr_db(wanted, error)
    return {"name": name, "snr_db": snr_db, "max_error": float(error.max(initial=0))}


def _absolute_error(wanted: Any, found: Any) -> Any:
    """A NaN on both sides is no error, and on one side an infinite one."""
    is_equal = (wanted == found) | (np.isnan(wanted) & np.isnan(found))
    error = np.where(is_equal, 0, np.abs(wanted - found))
    return np.where(np.isnan(error), np.inf, error)


def _snr_db(wanted: Any, error: Any) -> float:
    if not error.any():
        return EQUAL_DB
    signal = np.sum(np.abs(wanted[np.isfinite(wanted)]) ** 2)
    noise = np.sum(error**2)
    return float(np.clip(10 * np.log10(signal / noise), -EQUAL_DB, EQUAL_DB))


def _fed(data: Any, name: str, position: int, spec: Any) -> Any:
    loaded = np.load(data)
    is_archive = hasattr(loaded, "files")
    arrays = loaded if is_archive else {"arr_0": loaded}

    for key in (f"in:{name}", name, f"arr_{position}"):
        if key in arrays:
            array = arrays[key]
            return array if spec.dtype.name == "string" else array.astype(spec.dtype.as_numpy_dtype)
    raise ValueError(f"{data} has no array for input '{name}'")


def _expected_snr_db(interpreter: Any) -> float:
    """What the rounding of the model's coarsest type stays above."""
    tensors = interpreter.get_tensor_details()
    if any(len(tensor["quantization_parameters"]["scales"]) for tensor in tensors):
        return QUANTIZED_DB
    if any(tensor["dtype"] == np.float16 for tensor in tensors):
        return FLOAT16_DB
    return FLOAT32_DB


def _open_interpreter(model: Any) -> Any:
    where = {"model_content": model} if isinstance(model, bytes) else {"model_path": os.fspath(model)}
    return interpreter_class()(**where)


def _compare_signature(
    function: Any, runner: Any, data: Any, rng: np.random.Generator, prefix: str
) -> list[dict[str, Any]]:
    """Runs both sides on the same inputs, and returns the agreement of each output."""
    tf = importlib.import_module("tensorflow")
    _, specs = function.structured_input_signature
    details = runner.get_input_details()

    feeds = {}
    for position, name in enumerate(sorted(details)):
        if data is None:
            feeds[name] = _invented(specs[name], details[name], rng)
        else:
            feeds[name] = _fed(data, name, position, specs[name])

    wanted = function(**{name: tf.constant(value, specs[name].dtype) for name, value in feeds.items()})
    found = runner(**{name: _stored(value, details[name]) for name, value in feeds.items()})
    return [
        _agreement(prefix + name, np.asarray(wanted[name].numpy()), np.asarray(found[name]), detail)
        for name, detail in runner.get_output_details().items()
    ]


def verify(source: Any, model: Any, data: Any = None, min_snr: float | None = None) -> dict[str, Any]:
    tf = importlib.import_module("tensorflow")
    loaded = tf.saved_model.load(os.fspath(source))
    interpreter = _open_interpreter(model)
    keys = list(interpreter.get_signature_list())
    if not keys:
        raise ValueError("the model has no signature, so its inputs cannot be matched with the source's")

    # Keras exports its default signature a second time, as `serve`.
    lost = [key for key in loaded.signatures if key not in keys and key != "serve"]
    outputs = [_mismatch(f"signature {key} (missing)") for key in lost]

    rng = np.random.default_rng(1)
    for key in keys:
        prefix = f"{key}: " if len(keys) > 1 else ""
        outputs += _compare_signature(loaded.signatures[key], interpreter.get_signature_runner(key), data, rng, prefix)

    least = _expected_snr_db(interpreter) if min_snr is None else min_snr
    passed = all(output["snr_db"] >= least for output in outputs)
    return {"format": 1, "outputs": outputs, "passed": passed}
