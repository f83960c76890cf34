"""The line that a long job keeps current in a terminal or a notebook. Logs and pipes get none."""

import sys
import time


def _is_watched() -> bool:
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    return is_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())


class Line:
    def __init__(self) -> None:
        self._start = time.monotonic()
        self._width = 0

    def show(self, status: str) -> None:
        if _is_watched():
            text = f"tf2lite: {status or 'reading'}, {time.monotonic() - self._start:.0f} s"
            self._width = max(self._width, len(text))
            print(f"\r{text:{self._width}}", end="", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)
