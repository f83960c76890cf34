"""Runs jobs of several shapes at one and at ten times their usual size. Fails if time or memory grows over 13 times.

TensorFlow builds the models in a child process, because a job's peak memory starts from its parent's.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from conversion import BINARY, build

RUNS = 7
MOST_GROWTH = 13


def shapes() -> dict[str, tuple[Callable[[Path, int], list[Any]], int]]:
    """By name: what writes the model and gives the job's arguments, and the usual size."""
    import growth_models as models

    return {
        "a loop that fills a list": (models.filling_loop, 5000),
        "a loop that appends to a list": (models.appending_loop, 5000),
        "that loop, calibrated for int8": (models.calibrated_loop, 5000),
        "a long model as a C array": (models.long_firmware, 3000),
        "a wide model as a C array": (models.wide_firmware, 3000),
        "many signatures": (models.many_signatures, 1000),
        "many transposed branches": (models.transposed_branches, 1000),
        "a split into many branches": (models.split_branches, 1000),
    }


def write_jobs(scratch: Path) -> None:
    jobs = {}
    for name, (write, size) in shapes().items():
        folders = {count: Path(tempfile.mkdtemp(dir=scratch)) for count in (size, 10 * size)}
        jobs[f"{name} | {size:,}"] = [list(map(str, write(folder, count))) for count, folder in folders.items()]
    (scratch / "jobs.json").write_text(json.dumps(jobs))


def measure(arguments: list[str]) -> tuple[float, float]:
    """The processor's seconds and the peak megabytes."""
    # A backtrace for each error that a pass drops would add a cost that hides growth.
    environment = os.environ | {"RUST_BACKTRACE": "0"}
    process = subprocess.Popen([BINARY, *arguments], stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"tf2lite {' '.join(arguments)} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main(scratch: Path) -> bool:
    subprocess.run([sys.executable, __file__, scratch], check=True)
    print("| Shape | Usual size | At that size | At ten times | Growth of time | Growth of memory |")
    print("| --- " * 6 + "|")
    worst = 0.0
    for name, jobs in json.loads((scratch / "jobs.json").read_text()).items():
        # The two sizes take turns, so that they meet the same noise.
        rounds = [[measure(job) for job in jobs] for _ in range(RUNS)]
        usual, large = (min(results) for results in zip(*rounds, strict=True))
        growth = [large[0] / usual[0], large[1] / usual[1]]
        cells = [f"{seconds * 1e3:,.0f} ms, {megabytes:.0f} MB" for seconds, megabytes in (usual, large)]
        print(f"| {name} | {' | '.join(cells)} | {growth[0]:.1f} | {growth[1]:.1f} |", flush=True)
        worst = max(worst, *growth)
    return worst <= MOST_GROWTH


if __name__ == "__main__":
    if sys.argv[1:]:
        write_jobs(Path(sys.argv[1]))
    else:
        build()
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(not main(Path(folder)))
