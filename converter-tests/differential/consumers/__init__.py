"""Other programs that read .tflite files. They have an environment of their own, and each call gets a process."""

import functools
import importlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

TESTS = Path(__file__).resolve().parents[1]


def consumer(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes a function of this package run in the consumers' environment. It imports its consumer in its body."""

    @functools.wraps(function)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        request = pickle.dumps((function.__module__, function.__name__, arguments, keywords))
        command = [str(TESTS.parent / "python"), "--consumers", "-c", "import consumers; consumers.serve()"]
        done = subprocess.run(command, input=request, cwd=TESTS, capture_output=True, timeout=300)
        assert done.returncode == 0, f"{function.__name__} failed: {done.stderr.decode(errors='replace')[-3000:]}"
        result: Result = pickle.loads(done.stdout)
        return result

    return call


def serve() -> None:
    module, name, arguments, keywords = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(1), "wb") as reply:
        os.dup2(2, 1)  # consumers print
        pickle.dump(getattr(importlib.import_module(module), name).__wrapped__(*arguments, **keywords), reply)
