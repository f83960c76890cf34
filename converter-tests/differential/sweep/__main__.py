"""The command. It prints each fault with its shrunk program, then the counts, and exits with 1 if there was a fault."""

import argparse
import sys
from collections import Counter
from pathlib import Path

from sweep.generate import generate
from sweep.program import Program
from sweep.shrink import Finding, shrink
from sweep.trial import try_program


def sweep(seeds: range, verbose: bool, shrinks: bool) -> bool:
    counts: Counter[str] = Counter()
    clean = True
    for seed in seeds:
        program = generate(seed)
        outcome = try_program(program)
        counts[outcome.kind] += 1
        if outcome.is_fault:
            clean = False
            finding = Finding(program, outcome)
            print(shrink(finding) if shrinks else finding, flush=True)
        elif verbose:
            print(f"{outcome.kind}: seed {seed}, {program.mode}, {program.platform}: {outcome.detail!r}", flush=True)
    print(f"{len(seeds)} seeds:", ", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return clean


def rerun(path: Path, keep: Path | None) -> bool:
    if keep:
        keep.mkdir(parents=True)
    outcome = try_program(Program.from_json(path.read_text()), keep and keep.resolve())
    print(outcome.kind, outcome.detail)
    return not outcome.is_fault


def main() -> None:
    parser = argparse.ArgumentParser(prog="converter-tests/sweep", description="Tests tf2lite on random programs.")
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1, help="how many seeds to run")
    parser.add_argument("--verbose", action="store_true", help="also print the seeds that pass or are refused")
    parser.add_argument("--no-shrink", action="store_true", help="print a failing program as it was generated")
    parser.add_argument("--program", type=Path, metavar="FILE", help="run a printed program; its steps are Python code")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="with --program: a new folder for its files")
    options = parser.parse_args()

    if options.program:
        clean = rerun(options.program, options.keep)
    else:
        clean = sweep(range(options.first, options.first + options.count), options.verbose, not options.no_shrink)
    sys.exit(0 if clean else 1)


if __name__ == "__main__":
    main()
