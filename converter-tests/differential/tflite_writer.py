"""Writes .tflite files op by op, for what no converter writes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from harness import Array, normal

OPS, OPTIONS, TYPES = schema.BuiltinOperator, schema.BuiltinOptions, schema.TensorType
ABSENT = -1


class Writer:
    """Builds a model, one subgraph after the other. Tensors are float32 by default."""

    def __init__(self) -> None:
        self.model = schema.ModelT()
        self.model.version, self.model.buffers = 3, [schema.BufferT()]
        self.model.subgraphs, self.model.operatorCodes = [], []
        self.begin_subgraph()

    def begin_subgraph(self) -> None:
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators, self.graph.inputs = [], [], []
        self.model.subgraphs.append(self.graph)

    def tensor(self, *shape: int, is_state: bool = False, dtype: int = TYPES.FLOAT32) -> int:
        tensor = schema.TensorT()
        tensor.name, tensor.shape, tensor.isVariable = f"t{len(self.graph.tensors)}", list(shape), is_state
        tensor.type = dtype
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *shape: int, dtype: int = TYPES.FLOAT32) -> int:
        index = self.tensor(*shape, dtype=dtype)
        self.graph.inputs.append(index)
        return index

    def constant(self, values: Array) -> int:
        index, buffer = self.tensor(*values.shape, dtype=getattr(TYPES, values.dtype.name.upper())), schema.BufferT()
        buffer.data = values.ravel().view(np.uint8)
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(buffer)
        return index

    def ints(self, values: Any) -> int:
        return self.constant(np.array(values, np.int32))

    def weights(self, *shape: int) -> int:
        return self.constant(np.asarray(normal(*shape) / 2))

    def last_op(self, code: int, operands: Sequence[int], shape: Sequence[int], dtype: int = TYPES.FLOAT32) -> Any:
        opcode, op = schema.OperatorCodeT(), schema.OperatorT()
        opcode.builtinCode, opcode.deprecatedBuiltinCode = code, min(code, 127)
        op.opcodeIndex, op.inputs = len(self.model.operatorCodes), operands
        op.outputs = [self.tensor(*shape, dtype=dtype)]
        self.model.operatorCodes.append(opcode)
        self.graph.operators.append(op)
        self.graph.outputs = op.outputs
        return op

    def result(self, code: int, operands: Sequence[int], shape: Sequence[int], dtype: int = TYPES.FLOAT32) -> int:
        return int(self.last_op(code, operands, shape, dtype).outputs[0])

    def custom_op(self, name: str, options: bytes, operands: Sequence[int]) -> None:
        self.last_op(OPS.CUSTOM, operands, [1]).customOptions = list(options)
        self.model.operatorCodes[-1].customCode = name
