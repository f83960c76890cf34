"""The `tf2lite` command. Beyond what the bare binary does, it takes Keras files where Keras is installed."""

import importlib.util
import os
import signal
import sys
import tempfile
from pathlib import Path

from . import _export, _keras_files, _native

KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")


def _export_file(path: str, folder: Path) -> None:
    # Not every release of Keras would refuse these itself.
    if code := _keras_files.code_in(path):
        sys.exit(
            f"error: {path} holds code, which tf2lite never runs: {', '.join(map(repr, code))}\n"
            "if you trust the file, load it in Python, call model.export(FOLDER), and convert that folder"
        )
    _export.keras_model(_keras_files.load(path), folder)


def _with_keras_exported(argument: str, scratch: Path) -> str:
    flag, equals, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
    if not (value.lower().endswith(KERAS_SUFFIXES) and os.path.isfile(value) and importlib.util.find_spec("keras")):
        return argument
    folder = Path(tempfile.mkdtemp(dir=scratch)) / Path(value).stem
    try:
        _export_file(value, folder)
    except Exception as error:
        sys.exit(f"error: Keras cannot load and export {value}: {error}")
    return f"{flag}{equals}{folder}"


def main() -> int:
    # Python's own handler would wait for the native code to return.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with tempfile.TemporaryDirectory(prefix="tf2lite-") as scratch:
        return _native.main(["tf2lite", *(_with_keras_exported(argument, Path(scratch)) for argument in sys.argv[1:])])


if __name__ == "__main__":
    sys.exit(main())
