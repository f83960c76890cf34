"""Release 2.14 of the runtime, the last that was published as `tflite-runtime`."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from consumers import consumer

Arrays = Sequence[NDArray[Any]]


def _output(interpreter: Any, detail: dict[str, Any]) -> Any:
    # The binding cannot return an empty tensor.
    if 0 in detail["shape"]:
        return np.zeros(detail["shape"], detail["dtype"])
    return interpreter.get_tensor(detail["index"])


def _call(interpreter: Any, inputs: Arrays) -> list[NDArray[Any]]:
    pairs = list(zip(interpreter.get_input_details(), inputs, strict=True))
    for detail, value in pairs:
        if tuple(detail["shape"]) != value.shape:
            interpreter.resize_tensor_input(detail["index"], value.shape)
    interpreter.allocate_tensors()
    for detail, value in pairs:
        interpreter.set_tensor(detail["index"], value)
    interpreter.invoke()
    return [_output(interpreter, detail) for detail in interpreter.get_output_details()]


@consumer
def run(path: Path, calls: Sequence[Arrays]) -> list[list[list[NDArray[Any]]]]:
    """Makes the calls in order with XNNPACK, and then without. Returns each call's outputs for both."""
    runtime, results = import_module("tflite_runtime.interpreter"), []
    for resolver in (runtime.OpResolverType.AUTO, runtime.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        interpreter = runtime.Interpreter(str(path), experimental_op_resolver_type=resolver, num_threads=1)
        results.append([_call(interpreter, inputs) for inputs in calls])
    return results
