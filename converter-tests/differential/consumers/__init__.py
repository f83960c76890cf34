"""Other programs that read .tflite files. They have an environment of their own.

Each module of this package gets one worker process, since the programs' native libraries cannot share one. A worker
stays alive between calls, and is replaced when it dies, as it does when a kernel aborts.
"""

import functools
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

TESTS = Path(__file__).resolve().parents[1]
SECONDS_PER_CALL = 300


@dataclass
class Request:
    module: str
    function: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


@dataclass
class Reply:
    result: Any = None
    error: str | None = None


class Worker:
    def __init__(self) -> None:
        command = [str(TESTS.parent / "python"), "--consumers", "-c", "import consumers; consumers.serve()"]
        pipe = subprocess.PIPE
        self.log = tempfile.TemporaryFile("a+b", buffering=0)
        self.process = subprocess.Popen(command, cwd=TESTS, stdin=pipe, stdout=pipe, stderr=self.log)

    def ask(self, request: Request) -> Reply:
        assert self.process.stdin and self.process.stdout
        self.log.truncate(0)
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            reply: Reply = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            return Reply(error=f"it died with status {self.process.wait()}")
        return reply

    def printed(self) -> str:
        """The end of what the last call printed, which is where a runtime gives its reasons."""
        self.log.seek(0)
        return self.log.read().decode(errors="replace")[-3000:]


_workers: dict[str, Worker] = {}


def worker_for(module: str) -> Worker:
    if module not in _workers or _workers[module].process.poll() is not None:
        _workers[module] = Worker()
    return _workers[module]


def consumer(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes a function of this package run in the consumers' environment. It imports its consumer in its body."""

    @functools.wraps(function)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        worker = worker_for(function.__module__)
        reply = worker.ask(Request(function.__module__, function.__name__, arguments, keywords))
        assert reply.error is None, f"{function.__name__} failed: {worker.printed()}{reply.error}"
        result: Result = reply.result
        return result

    return call


def _answer(request: Request) -> Reply:
    try:
        function = getattr(importlib.import_module(request.module), request.function).__wrapped__
        return Reply(result=function(*request.arguments, **request.keywords))
    except Exception:
        return Reply(error=traceback.format_exc(limit=-1))


def serve() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # consumers print
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        request = pickle.load(sys.stdin.buffer)
        signal.alarm(SECONDS_PER_CALL)  # ends the process, even inside a kernel
        pickle.dump(_answer(request), replies)
        replies.flush()
        signal.alarm(0)
