"""Reads and edits .tflite files with LiteRT's own schema classes, independently of tf2lite."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import flatbuffers
from ai_edge_litert import schema_py_generated as schema
from harness import scratch_path

OP_NAMES = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
TYPE_NAMES = {number: name.lower() for name, number in vars(schema.TensorType).items() if name.isupper()}


def load(path: Path) -> Any:
    return schema.ModelT.InitFromPackedBuf(bytearray(path.read_bytes()), 0)


def saved(model: Any) -> Path:
    builder, path = flatbuffers.Builder(), scratch_path(".tflite")
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def edited(path: Path, edit: Callable[[Any], object]) -> Path:
    """A copy of the file, after `edit` has changed its unpacked form."""
    model = load(path)
    edit(model)
    return saved(model)


def ops_named(model: Any, name: str, subgraph: int = 0) -> list[Any]:
    names = [OP_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)] for code in model.operatorCodes]
    return [op for op in model.subgraphs[subgraph].operators if names[op.opcodeIndex] == name]


def operand_types(path: Path, name: str) -> list[list[str]]:
    """For each op of that name in any subgraph, the types of the operands that it has."""
    model = load(path)
    return [
        [TYPE_NAMES[graph.tensors[index].type] for index in op.inputs if index >= 0]
        for number, graph in enumerate(model.subgraphs)
        for op in ops_named(model, name, number)
    ]
