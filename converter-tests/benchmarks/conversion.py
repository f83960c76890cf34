"""Times tf2lite, the official converter and cp on the same models.

Prints a Markdown table, and with --chart draws it. This process imports nothing heavy, because a child's peak memory
starts from its parent's; TensorFlow and LiteRT run in children of it.
"""

import argparse
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("TF2LITE", ROOT / "target/release/tf2lite"))
MODELS = ["MobileNetV2", "EfficientNetB0", "ResNet50"]
RUNS = 5


def build() -> None:
    if "TF2LITE" not in os.environ:
        subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=ROOT, check=True)


def export(name: str, folder: str) -> None:
    import keras

    keras.utils.set_random_seed(0)
    getattr(keras.applications, name)(weights=None).export(folder, verbose=False)


def official(folder: str, out: str) -> None:
    """Leaves the seconds of convert() alone beside the output."""
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_saved_model(folder)
    start = time.perf_counter()
    content = converter.convert()
    Path(f"{out}.seconds").write_text(str(time.perf_counter() - start))
    Path(out).write_bytes(content)


def inference(*files: str) -> None:
    """Prints each file's fastest of 30 runs on one thread. The files take turns, so that they meet the same noise."""
    import numpy as np
    from ai_edge_litert.interpreter import Interpreter

    interpreters = [Interpreter(file, num_threads=1) for file in files]
    for interpreter in interpreters:
        interpreter.allocate_tensors()
        (detail,) = interpreter.get_input_details()
        interpreter.set_tensor(detail["index"], np.random.default_rng(0).random(detail["shape"], np.float32))
    best = [math.inf] * len(files)
    for index, interpreter in list(enumerate(interpreters)) * 30:
        start = time.perf_counter()
        interpreter.invoke()
        best[index] = min(best[index], time.perf_counter() - start)
    print(*best)


def child(*arguments: object) -> list[str]:
    return [sys.executable, __file__, "--child", *map(str, arguments)]


def measure(command: list[str], out: Path, runs: int) -> tuple[float, float]:
    """The median wall seconds and peak resident megabytes of a whole process."""
    results = []
    for _ in range(runs):
        shutil.rmtree(out) if out.is_dir() else out.unlink(missing_ok=True)
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(command)} failed")
        results.append((time.perf_counter() - start, usage.ru_maxrss / 1024))
    return statistics.median(r[0] for r in results), statistics.median(r[1] for r in results)


def race(name: str, scratch: Path) -> tuple[str, list[float]]:
    """A row of the table, and the seconds of cp, tf2lite and the official converter."""
    model, ours, theirs, copy = (scratch / f"{name}{suffix}" for suffix in ("", ".tflite", "-official.tflite", "-copy"))
    subprocess.run(child("export", name, model), check=True, capture_output=True)
    cp_s, _ = measure(["cp", "-r", str(model), str(copy)], copy, RUNS)
    our_s, our_mb = measure([str(BINARY), "convert", str(model), "-o", str(ours)], ours, RUNS)
    their_s, their_mb = measure(child("official", model, theirs), theirs, 1)
    alone = float(Path(f"{theirs}.seconds").read_text())
    latencies = subprocess.run(child("inference", ours, theirs), check=True, capture_output=True).stdout.split()
    cells = [name, f"{cp_s * 1e3:.0f} ms", f"{our_s * 1e3:.0f} ms, {our_mb:.0f} MB"]
    cells += [f"{their_s:.1f} s, {their_mb:.0f} MB", f"{alone:.1f} s", f"{their_s / our_s:.0f}x"]
    cells.append(" / ".join(f"{float(seconds) * 1e3:.1f}" for seconds in latencies) + " ms")
    return f"| {' | '.join(cells)} |", [cp_s, our_s, their_s]


def chart(times: dict[str, list[float]]) -> str:
    """Bars on a logarithmic axis that starts at a millisecond."""
    series = [("cp", "#999"), ("tf2lite", "#3b7dd8"), ("official", "#d9480f")]
    parts = [f'<rect width="640" height="{70 * len(times) + 30}" fill="white"/>']
    parts.append('<text x="120" y="16">Time for the whole process, on a logarithmic scale</text>')
    for group, (name, seconds) in enumerate(times.items()):
        parts.append(f'<text x="8" y="{70 * group + 60}">{name}</text>')
        for bar, ((label, colour), value) in enumerate(zip(series, seconds, strict=True)):
            y, width = 70 * group + 18 * bar + 30, max(1.0, 90 * math.log10(value * 1e3))
            parts.append(f'<rect x="120" y="{y}" width="{width:.0f}" height="15" fill="{colour}"/>')
            parts.append(f'<text x="{126 + width:.0f}" y="{y + 12}">{label}, {value * 1e3:,.0f} ms</text>')
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 {70 * len(times) + 30}" font-size="12"'
    return "\n".join([f'{opening} font-family="sans-serif">', *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="names in keras.applications")
    parser.add_argument("--chart", type=Path, help="write an SVG here")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        globals()[options.child[0]](*options.child[1:])
        return
    build()
    print("| Model | cp | tf2lite | Official | Its `convert()` alone | Speed-up | Inference, ours / official |")
    print("| --- " * 7 + "|")
    times = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            row, times[name] = race(name, Path(scratch))
            print(row, flush=True)
    if options.chart:
        options.chart.write_text(chart(times))


if __name__ == "__main__":
    main()
