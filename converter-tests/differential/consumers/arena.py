"""How much memory TensorFlow Lite for Microcontrollers really needs."""

import bisect
import os
from importlib import import_module
from pathlib import Path

from consumers import consumer


@consumer
def smallest(path: Path) -> int:
    """The smallest arena, in steps of 16 bytes, in which the model loads."""
    runtime, content = import_module("tflite_micro.python.tflite_micro.runtime"), path.read_bytes()

    def loads(size: int) -> bool:
        # Running out of arena can crash the interpreter.
        if (child := os.fork()) == 0:
            try:
                runtime.Interpreter.from_bytes(content, arena_size=size)
                os._exit(0)
            finally:
                os._exit(1)
        return os.waitpid(child, 0)[1] == 0

    sizes = range(512, 8 << 20, 16)
    return sizes[bisect.bisect_left(sizes, True, key=loads)]
