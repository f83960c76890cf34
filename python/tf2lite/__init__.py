"""Converts TensorFlow, Keras and JAX models to TFLite, without TensorFlow.

New code calls `convert`, `diff`, `inspect` and `verify`. In an existing script, `import tf2lite as lite` serves in
place of `tf.lite`.
"""

import importlib
from typing import Any

from . import experimental
from ._converter import TFLiteConverter
from ._functions import Converted, convert, diff, inspect, verify
from ._native import ConverterError
from ._settings import OpsSet, Optimize, RepresentativeDataset, TargetSpec, constants

__all__ = [
    "Converted",
    "ConverterError",
    "OpsSet",
    "Optimize",
    "RepresentativeDataset",
    "TFLiteConverter",
    "TargetSpec",
    "constants",
    "convert",
    "diff",
    "experimental",
    "inspect",
    "verify",
]


def __getattr__(name: str) -> Any:
    """Scripts that convert with `tf.lite` usually run the result with it too."""
    if name == "Interpreter":
        return importlib.import_module("tf2lite._runtimes").interpreter_class()
    raise AttributeError(f"module 'tf2lite' has no attribute '{name}'")
