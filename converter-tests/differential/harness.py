"""Builds a model in TensorFlow, converts it, and compares LiteRT's results with TensorFlow's.

A test takes three lines:

    def test_relu():
        check(tf.nn.relu, normal(2, 3))
"""

import itertools
import json
import os
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import runtime
import tensorflow as tf
from numpy.typing import NDArray

T = TypeVar("T")
Array = NDArray[Any]
# None leaves a size open; in place of a whole shape, the rank.
Shape = Sequence[int | None] | None

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("TF2LITE", ROOT / "target/debug/tf2lite"))

# conftest.py seeds it from each test's name.
rng = np.random.default_rng(0)
_scratch = tempfile.TemporaryDirectory(prefix="tf2lite-tests-")
_numbers = itertools.count()


def normal(*shape: int, dtype: Any = np.float32) -> Array:
    return np.asarray(rng.normal(size=shape)).astype(dtype)


def integers(low: int, high: int, *shape: int, dtype: Any = np.int32) -> Array:
    """From `low` up to, and not including, `high`."""
    return np.asarray(rng.integers(low, high, size=shape)).astype(dtype)


def pick(choices: Sequence[T]) -> T:
    return choices[int(rng.integers(len(choices)))]


def flag() -> bool:
    return pick([False, True])


def number(low: int, high: int) -> int:
    """Up to and including `high`."""
    return int(rng.integers(low, high + 1))


def scratch_path(suffix: str = "") -> Path:
    return Path(_scratch.name) / f"{next(_numbers)}{suffix}"


def tf2lite(*arguments: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run([BINARY, *map(str, arguments)], capture_output=True, text=True, timeout=120)


@dataclass
class Converted:
    path: Path
    report: dict[str, Any]

    @property
    def ops(self) -> Counter[str]:
        return Counter(self.report["ops"])

    @property
    def warnings(self) -> str:
        return "\n".join(self.report["warnings"])


def convert(model: Path, *flags: object) -> Converted:
    out = scratch_path(".tflite")
    done = tf2lite("convert", model, "-o", out, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return Converted(out, json.loads(done.stdout))


def refusal(model: Path, *flags: object) -> str:
    """The message of a conversion that must fail cleanly."""
    out = scratch_path(".tflite")
    done = tf2lite("convert", model, "-o", out, *flags)
    assert done.returncode in (1, 2) and "fault in tf2lite" not in done.stderr, (done.returncode, done.stderr)
    assert not out.exists()
    return done.stderr


def as_array(value: Any) -> Array:
    array = np.asarray(value.numpy() if hasattr(value, "numpy") else value)
    return array.astype("S") if array.dtype.kind in "OU" else array


def assert_close(got: Array, want: Any, tolerance: float = 1e-4) -> None:
    """Floats agree within `tolerance` of each value plus the median magnitude; everything else exactly."""
    got, want = as_array(got), as_array(want)
    assert got.shape == want.shape, f"shape {got.shape}, expected {want.shape}"
    assert got.dtype == want.dtype or want.dtype.kind == "S", f"dtype {got.dtype}, expected {want.dtype}"
    if want.dtype.kind in "fc":
        finite = np.abs(want[np.isfinite(want)]).astype(np.float64)
        floor = tolerance * np.median(finite) if finite.size else 0
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=floor + 1e-7)
    else:
        np.testing.assert_array_equal(got, want)


def compare(path: Path, calls: list[runtime.Call], expected: list[dict[str, Any]], tolerance: float = 1e-4) -> None:
    """Runs with XNNPACK, as apps do, and without it, which exposes the built-in kernels' limits."""
    for xnnpack in (True, False):
        for got, want in zip(runtime.run(path, calls, xnnpack), expected, strict=True):
            assert list(want) and set(got) == set(want)
            for name in want:
                assert_close(got[name], want[name], tolerance)


def save_data(**arrays: Any) -> Path:
    path = scratch_path(".npz")
    np.savez(path, **arrays)
    return path


def check_evaluator(
    source: Sequence[object], converted: Converted, runs: Sequence[Sequence[Any]], tolerance: float = 1e-4
) -> None:
    """Runs tf2lite's own kernels, on the source and on the file. A run is the inputs, then the expected outputs."""
    ports, folder = converted.report["signatures"][0], scratch_path()
    names = [f"{role}:{port['name']}" for role in ("in", "out") for port in ports[f"{role}puts"]]
    folder.mkdir()
    for number, run in enumerate(runs):
        save_data(**dict(zip(names, map(as_array, run), strict=True))).rename(folder / f"{number:03}.npz")
    done = tf2lite("verify", source[0], converted.path, *source[1:], "--data", folder, "--json")
    assert done.returncode in (0, 1), done.stderr
    outputs = json.loads(done.stdout)["outputs"]
    assert len(outputs) == 2 * len(ports["outputs"])
    for output in outputs:
        # The same allowance as in assert_close: each value's share, plus the median's.
        assert output["snr_db"] >= -20 * np.log10(2 * tolerance + 1e-7) or output["max_error"] <= 1e-7, output


def specs(inputs: Sequence[Array], shapes: Sequence[Shape] | None = None) -> list[Any]:
    pairs = zip(inputs, shapes or [x.shape for x in inputs], strict=True)
    return [tf.TensorSpec(s, tf.string if x.dtype.kind == "S" else x.dtype, f"x{i}") for i, (x, s) in enumerate(pairs)]


def write_graph(graph_def: Any) -> Path:
    path = scratch_path(".pb")
    path.write_bytes(graph_def.SerializeToString())
    return path


def freeze(function: Callable[..., Any], *inputs: Array, shapes: Sequence[Shape] | None = None) -> list[Any]:
    """Traces `function` into a GraphDef. Returns its path, followed by the flags that name its inputs and outputs."""
    graph = tf.function(function, autograph=False).get_concrete_function(*specs(inputs, shapes)).graph
    names = [",".join(tensor.name for tensor in tensors) for tensors in (graph.inputs, graph.outputs)]
    return [write_graph(graph.as_graph_def()), "--inputs", names[0], "--outputs", names[1]]


def check(
    function: Callable[..., Any],
    *inputs: Array,
    shapes: Sequence[Shape] | None = None,
    also: Sequence[Sequence[Array]] = (),
    flags: Sequence[object] = (),
    tolerance: float = 1e-4,
) -> Converted:
    """Checks a function as a GraphDef. `shapes` declares the inputs; `also` holds the inputs of further runs."""
    runs = [[as_array(x) for x in run] for run in (inputs, *also)]
    source: list[Any] = [*freeze(function, *runs[0], shapes=shapes), *flags]
    converted = convert(*source)
    results = [tf.nest.flatten(function(*map(tf.constant, run))) for run in runs]
    calls: list[runtime.Call] = [(None, {str(i): x for i, x in enumerate(run)}) for run in runs]
    compare(converted.path, calls, [{str(i): y for i, y in enumerate(result)} for result in results], tolerance)
    check_evaluator(source, converted, [run + result for run, result in zip(runs, results, strict=True)], tolerance)
    return converted


def save(function: Callable[..., Any], *inputs: Array, shapes: Sequence[Shape] | None = None, holds: Any = ()) -> Path:
    """Exports a SavedModel with the inputs x0, x1, ... `holds` has the variables, layers and tables that it uses."""
    module, path = tf.Module(), scratch_path()
    module.held = holds
    module.serve = tf.function(function, input_signature=specs(inputs, shapes), autograph=False)
    tf.saved_model.save(module, str(path), signatures=module.serve)
    return path


def check_saved(
    model: Path, *calls: runtime.Call | dict[str, Array], flags: Sequence[object] = (), tolerance: float = 1e-4
) -> Converted:
    """Checks a SavedModel. Each call is the inputs of the default signature by name, or a key and such inputs."""
    keyed = [("serving_default", call) if isinstance(call, dict) else call for call in calls]
    converted, loaded = convert(model, *flags), tf.saved_model.load(str(model))
    expected = [loaded.signatures[key](**{k: tf.constant(v) for k, v in feeds.items()}) for key, feeds in keyed]
    compare(converted.path, keyed, expected, tolerance)
    return converted


def move_weights(model: Any) -> None:
    """Moves every weight of a Keras model from its initial value, which may hide errors."""
    for weight in model.weights:
        value = np.asarray(weight.numpy())
        name = getattr(weight, "path", weight.name)
        if value.dtype.kind == "f":
            weight.assign(value + 0.2 * (np.abs if "variance" in name else np.asarray)(normal(*value.shape)))


def export_keras(model: Any) -> Path:
    """Exports a Keras 2 or Keras 3 model, with its weights moved."""
    move_weights(model)
    path = scratch_path()
    if type(model).__module__.startswith("tf_keras"):
        model.save(str(path))
    else:
        model.export(str(path), verbose=False)
    return path
