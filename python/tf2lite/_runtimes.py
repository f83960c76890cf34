"""Runs a source on TensorFlow and its conversion on LiteRT, where the caller has both."""

import importlib
import os
from typing import Any

import numpy as np

OPEN_SIZE = 32
EQUAL_DB = 999.0


def interpreter_class() -> Any:
    try:
        return importlib.import_module("ai_edge_litert.interpreter").Interpreter
    except ImportError:
        try:
            return importlib.import_module("tensorflow").lite.Interpreter
        except ImportError:
            raise ImportError("running a model needs LiteRT: pip install ai-edge-litert") from None


def _invented(spec: Any, detail: dict[str, Any], rng: np.random.Generator) -> Any:
    shape = [
        size if size >= 0 else 1 if axis == 0 else OPEN_SIZE for axis, size in enumerate(detail["shape_signature"])
    ]
    ends = [-1.0, 1.0]
    if (scale := detail["quantization"][0]) and spec.dtype.is_floating:
        limits = np.iinfo(detail["dtype"])
        ends = [(end - detail["quantization"][1]) * scale for end in (limits.min, limits.max)]
    values = rng.uniform(ends[0], ends[1], shape) if spec.dtype.is_floating else rng.integers(0, 2, shape)
    return values.astype("S" if spec.dtype.name == "string" else spec.dtype.as_numpy_dtype)


def _stored(real: Any, detail: dict[str, Any]) -> Any:
    scale, zero_point = detail["quantization"]
    if not scale:
        return real
    limits = np.iinfo(detail["dtype"])
    return np.clip(np.round(real / scale) + zero_point, limits.min, limits.max).astype(detail["dtype"])


def _agreement(name: str, wanted: Any, found: Any, detail: dict[str, Any]) -> dict[str, Any]:
    scale, zero_point = detail["quantization"]
    if wanted.shape != found.shape or wanted.dtype.kind in "OS":
        equal = wanted.tolist() == found.tolist()
        return {"name": name, "snr_db": EQUAL_DB if equal else -EQUAL_DB, "max_error": 0.0 if equal else float("inf")}
    wanted, found = wanted.astype(np.complex128), (found.astype(np.complex128) - zero_point) * scale if scale else found
    with np.errstate(all="ignore"):
        error = np.where((wanted == found) | (np.isnan(wanted) & np.isnan(found)), 0, np.abs(wanted - found))
        error = np.where(np.isnan(error), np.inf, error)
        ratio = (
            10 * np.log10(np.sum(np.abs(wanted[np.isfinite(wanted)]) ** 2) / np.sum(error**2))
            if error.any()
            else EQUAL_DB
        )
    return {
        "name": name,
        "snr_db": float(np.clip(ratio, -EQUAL_DB, EQUAL_DB)),
        "max_error": float(error.max(initial=0)),
    }


def _fed(data: Any, name: str, position: int, spec: Any) -> Any:
    loaded = np.load(data)
    arrays = loaded if hasattr(loaded, "files") else {"arr_0": loaded}
    for own in (f"in:{name}", name, f"arr_{position}"):
        if own in arrays:
            return arrays[own] if spec.dtype.name == "string" else arrays[own].astype(spec.dtype.as_numpy_dtype)
    raise ValueError(f"{data} has no array for input '{name}'")


def _expected_snr_db(interpreter: Any) -> float:
    """What the rounding of the model's coarsest type stays above."""
    tensors = interpreter.get_tensor_details()
    if any(len(tensor["quantization_parameters"]["scales"]) for tensor in tensors):
        return 15
    return 35 if any(tensor["dtype"] == np.float16 for tensor in tensors) else 60


def verify(source: Any, model: Any, data: Any = None, min_snr: float | None = None) -> dict[str, Any]:
    tf, rng = importlib.import_module("tensorflow"), np.random.default_rng(1)
    loaded = tf.saved_model.load(os.fspath(source))
    where = {"model_content": model} if isinstance(model, bytes) else {"model_path": os.fspath(model)}
    interpreter = interpreter_class()(**where)
    keys = list(interpreter.get_signature_list())
    if not keys:
        raise ValueError("the model has no signature, so its inputs cannot be matched with the source's")
    # Keras exports its default signature a second time, as `serve`.
    lost = [key for key in loaded.signatures if key not in keys and key != "serve"]
    outputs: list[dict[str, Any]] = [
        {"name": f"signature {key} (missing)", "snr_db": -EQUAL_DB, "max_error": float("inf")} for key in lost
    ]
    for key in keys:
        function, runner = loaded.signatures[key], interpreter.get_signature_runner(key)
        specs, details = function.structured_input_signature[1], runner.get_input_details()
        feeds = {
            name: _invented(specs[name], details[name], rng) if data is None else _fed(data, name, i, specs[name])
            for i, name in enumerate(sorted(details))
        }
        wanted = function(**{name: tf.constant(value, specs[name].dtype) for name, value in feeds.items()})
        found = runner(**{name: _stored(value, details[name]) for name, value in feeds.items()})
        for name, detail in runner.get_output_details().items():
            label = f"{key}: {name}" if len(keys) > 1 else name
            outputs.append(_agreement(label, np.asarray(wanted[name].numpy()), np.asarray(found[name]), detail))
    least = _expected_snr_db(interpreter) if min_snr is None else min_snr
    return {"format": 1, "outputs": outputs, "passed": all(output["snr_db"] >= least for output in outputs)}
