"""Loads Keras files without running code that they hold.

A Lambda layer is Python bytecode, and a configuration can name any module or TensorFlow function. Keras 3 refuses
most of that, and Keras 2 runs it. So the configuration is read first, as plain JSON.
"""

import contextlib
import importlib
import json
import zipfile
from collections.abc import Collection, Iterator
from typing import Any

KERAS_PACKAGES = {"keras", "tf_keras"}
# These parts of Keras download files and change settings.
KERAS_TOOLS = {"applications", "config", "datasets", "saving", "utils"}
# What the op layers of Keras 2 may call: computations, with no access to files or Python.
OP_NAMESPACES = {"__operators__", "bitwise", "image", "linalg", "math", "nn", "random", "signal"}
OP_FUNCTIONS = set(
    """argsort boolean_mask broadcast_to cast clip_by_value concat convert_to_tensor einsum expand_dims fill gather
    gather_nd identity norm one_hot ones ones_like pad range rank repeat reshape reverse roll shape size slice sort
    split squeeze stack stop_gradient strided_slice tensordot tile transpose unstack where zeros zeros_like""".split()
)


def _configuration(path: Any) -> Any:
    if zipfile.is_zipfile(path) and not str(path).lower().endswith((".h5", ".hdf5")):
        with zipfile.ZipFile(path) as archive:
            return json.loads(archive.read("config.json"))
    with importlib.import_module("h5py").File(path, "r") as file:
        return json.loads(file.attrs["model_config"])


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _objects(item)


def _is_computation(function: str) -> bool:
    name = function.removeprefix("compat.v1.")
    return name in OP_FUNCTIONS or name.partition(".")[0] in OP_NAMESPACES


def _is_keras_own(module: str) -> bool:
    package, *parts = module.split(".")
    # Keras files an activation's name under `builtins`.
    return module == "builtins" or (package in KERAS_PACKAGES and not KERAS_TOOLS.intersection(parts))


def _is_code(item: dict[str, Any], trusted: Collection[str]) -> bool:
    kind = item.get("class_name")
    if kind in ("Lambda", "__lambda__", "TFSMLayer", "TorchModuleWrapper", "TensorFlowOpLayer"):
        return True
    if kind in ("TFOpLambda", "SlicingOpLambda"):
        return not _is_computation(str(item["config"]["function"]))
    module = item.get("module")
    return bool(module) and not _is_keras_own(str(module)) and kind not in trusted


def code_in(path: Any, trusted: Collection[str] = ()) -> list[str]:
    """The kinds of layer and object in a file that loading it could run as code, other than the `trusted` classes."""
    found = {str(item.get("class_name")) for item in _objects(_configuration(path)) if _is_code(item, trusted)}
    return sorted(found)


def load(path: Any, custom_objects: Any = None) -> Any:
    """Keras 3 cannot read every file of Keras 2, so that gets a try too, unless it would run code from the file."""
    try:
        return importlib.import_module("keras").models.load_model(path, custom_objects, compile=False)
    except Exception as error:
        with contextlib.suppress(Exception):
            if not code_in(path, custom_objects or ()):
                return importlib.import_module("tf_keras").models.load_model(path, custom_objects, compile=False)
        raise error
