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


def _is_loadable_keras_file(path: str) -> bool:
    if not path.lower().endswith(KERAS_SUFFIXES) or not os.path.isfile(path):
        return False
    return importlib.util.find_spec("keras") is not None


def _with_keras_exported(argument: str, scratch: Path) -> str:
    """Replaces a Keras file, alone or as in `--flag=FILE`, by a SavedModel in `scratch`."""
    flag, equals, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
    if not _is_loadable_keras_file(value):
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
        arguments = [_with_keras_exported(argument, Path(scratch)) for argument in sys.argv[1:]]
        return _native.main(["tf2lite", *arguments])


if __name__ == "__main__":
    sys.exit(main())
