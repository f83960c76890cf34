"""Times tf2lite's evaluator and LiteRT on MobileNetV2, on one thread.

`diff --numeric` compares every layer, but none inside a loop. So the evaluator gets the network as the body of a loop
over a batch, and its time for one image follows from the difference between two batch sizes.
"""

import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from conversion import BINARY, build

IMAGE = (1, 224, 224, 3)
FEW, MANY = 2, 22
MODES = {"float": [], "int8": ["--quantize", "int8", "--effort", "fast"]}


def tf2lite(*arguments: object) -> None:
    subprocess.run([BINARY, *map(str, arguments)], check=True, capture_output=True)


def seconds(job: Callable[[], Any]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def export(network: Any, function: Callable[[Any], Any], shape: list[int | None], folder: Path) -> None:
    archive = keras.export.ExportArchive()
    archive.track(network)
    archive.add_endpoint("serve", function, [tf.TensorSpec(shape, name="x")])
    archive.write_out(str(folder), verbose=False)


def convert(model: Path, flags: list[str], samples: Path) -> Path:
    out = model.with_suffix(".tflite")
    tf2lite("convert", model, "-o", out, *flags, *(["--calibration", samples, "--min-snr", -99] if flags else []))
    return out


def main(scratch: Path) -> None:
    keras.utils.set_random_seed(0)
    network = keras.applications.MobileNetV2(weights=None)
    export(network, network, list(IMAGE), scratch / "plain")
    export(network, partial(tf.map_fn, network), [None, *IMAGE], scratch / "looped")
    images = np.random.default_rng(0).random((MANY, *IMAGE), np.float32)
    np.save(scratch / "one.npy", images[0])
    np.save(scratch / "few.npy", images[None, :FEW])
    np.save(scratch / "many.npy", images[None])

    print("| Mode | Evaluator | LiteRT | Ratio |\n| --- | --- | --- | --- |")
    for mode, flags in MODES.items():
        interpreter = Interpreter(str(convert(scratch / "plain", flags, scratch / "one.npy")), num_threads=1)
        interpreter.allocate_tensors()
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], images[0])
        looped = convert(scratch / "looped", flags, scratch / "few.npy")
        compare = partial(tf2lite, "diff", looped, looped, "--threads", 1, "--data")

        # The three take turns, so that they meet the same noise.
        few, many, theirs = [], [], []
        for _ in range(5):
            few.append(seconds(partial(compare, scratch / "few.npy")))
            many.append(seconds(partial(compare, scratch / "many.npy")))
            theirs.append(seconds(lambda run=interpreter.invoke: [run() for _ in range(MANY)]) / MANY)  # type: ignore[misc]
        ours = (min(many) - min(few)) / (2 * (MANY - FEW))
        print(f"| {mode} | {ours * 1e3:.1f} ms | {min(theirs) * 1e3:.1f} ms | {ours / min(theirs):.2f} |", flush=True)


if __name__ == "__main__":
    build()
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
