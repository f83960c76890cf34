"""TensorFlow Lite for Microcontrollers, through its Python package."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from consumers import consumer

Arrays = Sequence[NDArray[Any]]


def _call(interpreter: Any, inputs: Arrays, outputs: int) -> list[NDArray[Any]]:
    for index, value in enumerate(inputs):
        interpreter.set_input(value, index)
    interpreter.invoke()
    return [interpreter.get_output(index) for index in range(outputs)]


@consumer
def run(path: Path, calls: Sequence[Arrays], arena_bytes: int = 8 << 20) -> list[list[NDArray[Any]]]:
    """Makes the calls in order on one interpreter, and returns each one's outputs. Too small an arena is an error."""
    runtime, content = import_module("tflite_micro.python.tflite_micro.runtime"), path.read_bytes()
    outputs = len(runtime.convert_bytearray_to_object(content).subgraphs[0].outputs)
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)
    return [_call(interpreter, inputs, outputs) for inputs in calls]
