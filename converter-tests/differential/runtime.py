"""Runs a .tflite file on LiteRT, in a process of its own: a bad model can crash the runtime."""

import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
# A signature's key and inputs; with no key, the inputs of the first subgraph in order.
Call = tuple[str | None, Arrays]

SECONDS_PER_RUN = 300

_worker: subprocess.Popen[bytes] | None = None


def run(path: Path, calls: list[Call], xnnpack: bool = True) -> list[Arrays]:
    """Makes the calls in order on one interpreter, and returns each one's outputs by name."""
    global _worker
    if _worker is None or _worker.poll() is not None:
        pipe = subprocess.PIPE
        _worker = subprocess.Popen([sys.executable, __file__], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
    assert _worker.stdin and _worker.stdout
    pickle.dump((str(path), calls, xnnpack), _worker.stdin)
    _worker.stdin.flush()
    try:
        reply: list[Arrays] | str = pickle.load(_worker.stdout)
    except EOFError:
        reply = f"it died with status {_worker.wait()}"
    assert not isinstance(reply, str), f"LiteRT cannot run {path} (xnnpack={xnnpack}): {reply}"
    return reply


def tensor_bytes(path: Path, x: NDArray[Any], indices: list[int]) -> dict[int, bytes]:
    """What these tensors hold after a run of the built-in kernels on the one input `x`."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), experimental_preserve_all_tensors=True)
    _call(interpreter, None, {"0": x})
    return {index: interpreter.get_tensor(index).tobytes() for index in indices}


def _check_declared(detail: dict[str, Any], value: NDArray[Any]) -> None:
    """Apps and delegates rely on declared shapes. An empty one may also mean an unknown rank."""
    declared = detail["shape_signature"].tolist()
    fits = len(declared) == value.ndim and all(d in (-1, n) for d, n in zip(declared, value.shape, strict=True))
    # The runtime forgets which sizes of a string tensor are open once the tensor has been written.
    assert fits or not declared or value.dtype.kind in "SO", (
        f"{detail['name']} is declared {declared}, but is {value.shape}"
    )


def _call(interpreter: Any, key: str | None, feeds: Arrays) -> Arrays:
    if key is None:
        pairs = list(zip(interpreter.get_input_details(), feeds.values(), strict=True))
        for detail, value in pairs:
            _check_declared(detail, value)
            interpreter.resize_tensor_input(detail["index"], value.shape)
        interpreter.allocate_tensors()
        for detail, value in pairs:
            interpreter.set_tensor(detail["index"], value)
        interpreter.invoke()
        outputs, subgraph = {str(i): d for i, d in enumerate(interpreter.get_output_details())}, 0
    else:
        runner = interpreter.get_signature_runner(key)
        for name, detail in runner.get_input_details().items():
            _check_declared(detail, feeds[name])
        try:
            runner(**feeds)
        except ValueError as error:
            if "Invalid tensor size" not in str(error):  # how the binding fails to return an empty output
                raise
        outputs, subgraph = runner.get_output_details(), runner._subgraph_index
    results = {}
    for name, detail in outputs.items():
        empty = np.zeros(detail["shape"], detail["dtype"]) if 0 in detail["shape"] else None
        results[name] = np.asarray(interpreter.get_tensor(detail["index"], subgraph)) if empty is None else empty
        _check_declared(detail, results[name])
    return results


def _serve() -> None:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        path, calls, xnnpack = pickle.load(sys.stdin.buffer)
        resolver = OpResolverType.AUTO if xnnpack else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        signal.alarm(SECONDS_PER_RUN)  # ends the process, even inside an endless loop
        try:
            interpreter = Interpreter(path, experimental_op_resolver_type=resolver, num_threads=1)
            pickle.dump([_call(interpreter, key, feeds) for key, feeds in calls], replies)
        except Exception as error:
            pickle.dump(str(error) or repr(error), replies)
        replies.flush()
        signal.alarm(0)


if __name__ == "__main__":
    _serve()
