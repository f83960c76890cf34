"""Arm's compiler for the Ethos-U NPU."""

import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from consumers import consumer


def _compile(path: Path) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--accelerator-config", "ethos-u55-128", "--output-dir", folder]
        subprocess.run([sys.executable, "-m", "ethosu.vela", str(path), *flags], check=True)
        return next(Path(folder).glob("*.tflite")).read_bytes()


@consumer
def compiled(path: Path) -> bytes:
    return _compile(path)


@consumer
def compiled_ops(path: Path) -> list[str]:
    """The ops that are left after compiling. Each run of ops that the NPU takes has become one `ethos-u`."""
    schema = import_module("tflite_micro.tensorflow.lite.micro.python.schema_py_generated")
    model = schema.ModelT.InitFromPackedBuf(_compile(path), 0)
    builtins = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
    codes = [model.operatorCodes[op.opcodeIndex] for op in model.subgraphs[0].operators]
    return [code.customCode.decode() if code.customCode else builtins[code.builtinCode] for code in codes]
