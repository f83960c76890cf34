"""The jobs of growth.py. Each function writes a model of a given size into a folder, and returns the arguments."""

import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from conversion import BINARY
from tensorflow.core.protobuf import saved_model_pb2


class Graph:
    """A GraphDef of float ops. Tracing tens of thousands of them would take minutes."""

    def __init__(self) -> None:
        self.proto = tf.compat.v1.GraphDef()
        self.proto.versions.producer = tf.version.GRAPH_DEF_VERSION

    def op(self, kind: str, *inputs: str) -> str:
        node = self.proto.node.add(name=f"n{len(self.proto.node)}", op=kind, input=inputs)
        node.attr["T" if inputs else "dtype"].type = tf.float32.as_datatype_enum
        return str(node.name)

    def input(self, *shape: int) -> str:
        name = self.op("Placeholder")
        self.proto.node[-1].attr["shape"].shape.CopyFrom(tf.TensorShape(shape).as_proto())
        return name

    def constant(self, value: Any) -> str:
        name = self.op("Const")
        tensor = tf.make_tensor_proto(value)
        self.proto.node[-1].attr["value"].tensor.CopyFrom(tensor)
        self.proto.node[-1].attr["dtype"].type = tensor.dtype
        return name

    def conversion(self, folder: Path) -> list[Any]:
        (folder / "model.pb").write_bytes(self.proto.SerializeToString())
        return ["convert", folder / "model.pb", "-o", folder / "model.tflite"]


def _write_loop(folder: Path, count: int, row: Callable[[Any], Any], **array_options: Any) -> None:
    def collect(x: Any) -> Any:
        start = (0, x, tf.TensorArray(tf.float32, element_shape=[256], **array_options))
        end = tf.while_loop(lambda i, *_: i < count, lambda i, x, rows: (i + 1, row(x), rows.write(i, x)), start)
        return end[2].stack()

    graph = tf.function(collect, autograph=False).get_concrete_function(tf.TensorSpec([256])).graph
    (folder / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())


def _verified_loop(folder: Path, count: int, **array_options: Any) -> list[Any]:
    _write_loop(folder, count, tf.sin, **array_options)
    subprocess.run([BINARY, "convert", folder / "model.pb", "-q", "-o", folder / "model.tflite"], check=True)
    return ["verify", folder / "model.pb", folder / "model.tflite"]


def filling_loop(folder: Path, count: int) -> list[Any]:
    return _verified_loop(folder, count, size=count)


def appending_loop(folder: Path, count: int) -> list[Any]:
    return _verified_loop(folder, count, size=0, dynamic_size=True)


def calibrated_loop(folder: Path, count: int) -> list[Any]:
    _write_loop(folder, count, tf.negative, size=0, dynamic_size=True)
    np.save(folder / "samples.npy", np.random.default_rng(0).normal(size=(2, 256)).astype(np.float32))
    flags = ["--quantize", "int8", "--calibration", folder / "samples.npy"]
    return ["convert", folder / "model.pb", "-q", "-o", folder / "model.tflite", *flags]


def long_firmware(folder: Path, count: int) -> list[Any]:
    graph = Graph()
    y = graph.input(1, 16)
    for _ in range(count):
        y = graph.op("AddV2", graph.op("Tanh", y), y)
    return [*graph.conversion(folder), "--c-array", folder / "model.cc"]


def wide_firmware(folder: Path, count: int) -> list[Any]:
    """As in a U-Net, all results of the first half are live at once."""
    graph = Graph()
    skipped = [graph.input(1, 16)]
    for _ in range(count):
        skipped.append(graph.op("Tanh", skipped[-1]))
    y = skipped.pop()
    for earlier in reversed(skipped):
        y = graph.op("Mul", y, earlier)
    return [*graph.conversion(folder), "--c-array", folder / "model.cc"]


def many_signatures(folder: Path, count: int) -> list[Any]:
    graph = Graph()
    saved = saved_model_pb2.SavedModel(saved_model_schema_version=1)
    meta = saved.meta_graphs.add()
    meta.meta_info_def.tags.append("serve")
    weights = graph.constant(np.random.default_rng(0).standard_normal((16, 16), np.float32))
    for number in range(count):
        x = graph.input(1, 16)
        y = graph.op("Mul", graph.op("Tanh", graph.op("MatMul", x, weights)), graph.constant(2.0 + number))
        signature = meta.signature_def[f"call{number}"]
        signature.inputs["x"].name = f"{x}:0"
        signature.outputs["y"].name = f"{y}:0"
    meta.graph_def.CopyFrom(graph.proto)
    (folder / "model").mkdir()
    (folder / "model/saved_model.pb").write_bytes(saved.SerializeToString())
    return ["convert", folder / "model", "-o", folder / "model.tflite"]


def transposed_branches(folder: Path, count: int) -> list[Any]:
    graph = Graph()
    moved = graph.op("Transpose", graph.input(1, 4, 6, 8), graph.constant([0, 3, 1, 2]))
    total = moved
    for number in range(count):
        total = graph.op("AddV2", total, graph.op("Tanh", graph.op("Mul", moved, graph.constant(2.0 + number))))
    graph.op("Transpose", total, graph.constant([0, 2, 3, 1]))
    return graph.conversion(folder)


def split_branches(folder: Path, count: int) -> list[Any]:
    """As in an unrolled recurrent layer, one op gives every branch its row, and one takes all their results."""
    graph = Graph()
    rows = graph.op("Unpack", graph.input(count, 16))
    graph.proto.node[-1].attr["num"].i = count
    results = []
    for number in range(count):
        results.append(graph.op("Tanh", graph.op("Mul", f"{rows}:{number}", graph.constant(2.0 + number))))
    graph.op("Pack", *results)
    graph.proto.node[-1].attr["N"].i = count
    return graph.conversion(folder)
