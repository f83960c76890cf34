"""Ops that only other converters write. LiteRT's results are the truth for tf2lite's evaluator and for its own file."""

import json

import numpy as np
import pytest
import runtime
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from consumers import vela
from flatbuffers import flexbuffers
from harness import ROOT, compare, convert, freeze, normal, refusal, save_data, scratch_path, tf2lite
from tflite_files import edited, ops_named, saved

OPS, OPTIONS = schema.BuiltinOperator, schema.BuiltinOptions
ABSENT = -1


class Writer:
    """Builds a float model, one subgraph after the other."""

    def __init__(self):
        self.model = schema.ModelT()
        self.model.version, self.model.buffers = 3, [schema.BufferT()]
        self.model.subgraphs, self.model.operatorCodes = [], []
        self.begin_subgraph()

    def begin_subgraph(self):
        self.graph = schema.SubGraphT()
        self.graph.tensors, self.graph.operators, self.graph.inputs = [], [], []
        self.model.subgraphs.append(self.graph)

    def tensor(self, *shape, is_state=False):
        tensor = schema.TensorT()
        tensor.name, tensor.shape, tensor.isVariable = f"t{len(self.graph.tensors)}", list(shape), is_state
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def input(self, *shape):
        self.graph.inputs.append(self.tensor(*shape))
        return self.graph.inputs[-1]

    def weights(self, *shape):
        index, buffer = self.tensor(*shape), schema.BufferT()
        buffer.data = (normal(*shape) / 2).view(np.uint8).ravel()
        self.graph.tensors[index].buffer = len(self.model.buffers)
        self.model.buffers.append(buffer)
        return index

    def last_op(self, code, operands, shape):
        opcode, op = schema.OperatorCodeT(), schema.OperatorT()
        opcode.builtinCode, opcode.deprecatedBuiltinCode = code, min(code, 127)
        op.opcodeIndex, op.inputs, op.outputs = len(self.model.operatorCodes), operands, [self.tensor(*shape)]
        self.model.operatorCodes.append(opcode)
        self.graph.operators.append(op)
        self.graph.outputs = op.outputs
        return op


def check_sequence(writer, shape):
    """Runs four steps, so that any state shows."""
    path, steps = saved(writer.model), [normal(*shape) for _ in range(4)]
    calls = [(None, {"0": x}) for x in steps]
    expected = runtime.run(path, calls, xnnpack=False)
    converted = convert(path)
    compare(converted.path, calls, expected)

    ports = converted.report["signatures"][0]
    results = np.stack([step["0"] for step in expected])
    data = save_data(**{ports["inputs"][0]["name"]: np.stack(steps), ports["outputs"][0]["name"]: results})
    done = tf2lite("verify", path, converted.path, "--data", data, "--json", "--min-snr", 90)
    assert done.returncode == 0, done.stdout + done.stderr
    assert any(output["name"].endswith("(expected)") for output in json.loads(done.stdout)["outputs"])


@pytest.mark.parametrize("rank", [1, 2])
def test_svdf(rank):
    batch, features, units, memory = 2, 5, 3, 4
    writer, filters = Writer(), units * rank
    operands = [writer.input(batch, features), writer.weights(filters, features), writer.weights(filters, memory)]
    operands += [writer.weights(units), writer.tensor(batch, filters * memory, is_state=True)]
    op = writer.last_op(OPS.SVDF, operands, [batch, units])
    op.builtinOptionsType, op.builtinOptions = OPTIONS.SVDFOptions, schema.SVDFOptionsT()
    op.builtinOptions.rank = rank
    check_sequence(writer, [batch, features])


@pytest.mark.parametrize("has_extras", [False, True], ids=["plain", "peepholes and projection"])
def test_the_lstm_of_one_step(has_extras):
    batch, features, cells = 2, 5, 4
    writer, width = Writer(), 3 if has_extras else cells
    operands = [writer.input(batch, features)]
    operands += [writer.weights(cells, features) for _ in range(4)]
    operands += [writer.weights(cells, width) for _ in range(4)]
    operands += [writer.weights(cells) if has_extras else ABSENT for _ in range(3)]
    operands += [writer.weights(cells) for _ in range(4)]
    operands += [writer.weights(width, cells), writer.weights(width)] if has_extras else [ABSENT] * 2
    operands += [writer.tensor(batch, width, is_state=True), writer.tensor(batch, cells, is_state=True)]
    op = writer.last_op(OPS.LSTM, operands, [batch, width])
    op.builtinOptionsType, op.builtinOptions = OPTIONS.LSTMOptions, schema.LSTMOptionsT()
    op.builtinOptions.fusedActivationFunction = schema.ActivationFunctionType.TANH
    op.builtinOptions.cellClip = 0.5 if has_extras else 0.0
    check_sequence(writer, [batch, features])


def test_a_composite_computes_its_decomposition():
    writer = Writer()
    op = writer.last_op(OPS.STABLEHLO_COMPOSITE, [writer.input(2, 3)], [2, 3])
    op.builtinOptions2Type = schema.BuiltinOptions2.StableHLOCompositeOptions
    op.builtinOptions2 = schema.StableHLOCompositeOptionsT()
    op.builtinOptions2.name, op.builtinOptions2.decompositionSubgraphIndex = "test.wave", 1
    op.builtinOptions2.compositeAttributes = list(flexbuffers.Dumps({}))
    writer.begin_subgraph()
    writer.last_op(OPS.SIN, [writer.input(2, 3)], [2, 3])
    check_sequence(writer, [2, 3])


def test_what_vela_has_compiled_is_inspected_and_compared_but_not_changed():
    flags = ["--target", "micro", "--quantize", "int8", "--calibration", ROOT / "models/digits-calibration.npz"]
    plain = convert(ROOT / "models/digits", *flags, "--input-type", "int8", "--output-type", "int8").path
    compiled = plain.with_suffix(".vela.tflite")
    compiled.write_bytes(vela.compiled(plain))

    assert json.loads(tf2lite("inspect", compiled, "--json").stdout)["model"]["ops"] == {"ethos-u": 1}
    assert tf2lite("diff", compiled, compiled).returncode == 0
    assert tf2lite("diff", plain, compiled).returncode == 1
    assert "Vela has compiled" in refusal(compiled, "--quantize", "int8")


def test_an_op_with_a_computed_axis_that_is_out_of_range_is_no_internal_error():
    writer = Writer()
    x = writer.input(2, 3)
    axes = writer.last_op(OPS.SHAPE, [x], [2])
    axes.builtinOptionsType, axes.builtinOptions = OPTIONS.ShapeOptions, schema.ShapeOptionsT()
    axes.builtinOptions.outType = writer.graph.tensors[axes.outputs[0]].type = schema.TensorType.INT32
    writer.last_op(OPS.MEAN, [x, axes.outputs[0]], [])
    assert "fault in tf2lite" not in tf2lite("convert", saved(writer.model), "-o", scratch_path(".tflite")).stderr


def test_a_size_that_contradicts_a_declared_result_is_refused():
    writer = Writer()
    x = writer.input(2, 3)
    writer.graph.tensors[x].shapeSignature = [-1, 3]
    writer.last_op(OPS.NEG, [x], [2, 3])
    assert "with these sizes" in refusal(saved(writer.model), "--shape", "5,3")


@pytest.mark.parametrize("is_computed", [False, True])
def test_far_too_many_paddings_are_no_internal_error(is_computed):
    writer = Writer()
    paddings = writer.weights(20, 2)
    writer.graph.tensors[paddings].type = schema.TensorType.INT32
    writer.last_op(OPS.PAD, [writer.input(3) if is_computed else writer.weights(3), paddings], [3])
    done = tf2lite("convert", saved(writer.model), "--target", "micro", "-o", scratch_path(".tflite"))
    assert "fault in tf2lite" not in done.stderr


def test_a_convolution_without_a_bias_is_kept():
    """TFLite Micro's kernel takes it."""
    writer = Writer()
    op = writer.last_op(OPS.CONV_2D, [writer.input(1, 4, 4, 2), writer.weights(3, 1, 1, 2)], [1, 4, 4, 3])
    op.builtinOptionsType, op.builtinOptions = OPTIONS.Conv2DOptions, schema.Conv2DOptionsT()
    op.builtinOptions.strideH = op.builtinOptions.strideW = 1
    assert convert(saved(writer.model)).ops == {"CONV_2D": 1}


def test_transposes_do_not_cancel_across_an_op_that_contradicts_its_result():
    def compare_instead(model):
        (op,) = ops_named(model, "MAXIMUM")
        opcode = model.operatorCodes[op.opcodeIndex]
        opcode.builtinCode = opcode.deprecatedBuiltinCode = OPS.GREATER

    def swapped(x):
        return tf.transpose(x, [1, 0])

    source = freeze(lambda x, y: swapped(tf.maximum(swapped(x), swapped(y))), normal(2, 3), normal(2, 3))
    damaged = edited(convert(*source, "--no-optimize").path, compare_instead)
    assert convert(damaged).ops == {"TRANSPOSE": 3, "GREATER": 1}


def test_a_slice_with_far_too_many_starts_is_no_internal_error():
    def lengthen(model):
        (op,) = ops_named(model, "SLICE")
        starts = model.subgraphs[0].tensors[op.inputs[1]]
        starts.shape, model.buffers[starts.buffer].data = [40], np.full(40, -1, np.int32).view(np.uint8)

    damaged = edited(convert(*freeze(lambda x: tf.slice(x, [1, 0], [2, 3]), normal(4, 3))).path, lengthen)
    done = tf2lite("convert", damaged, "--target", "micro", "--minimize-arena", "-o", scratch_path(".tflite"))
    assert "fault in tf2lite" not in done.stderr


def test_the_least_of_strings_is_an_error_of_the_model():
    def to_strings(model):
        for tensor in model.subgraphs[0].tensors:
            if tensor.type == schema.TensorType.FLOAT32:
                tensor.type = schema.TensorType.STRING

    damaged = edited(convert(*freeze(lambda x: tf.reduce_min(x, 1), normal(2, 3))).path, to_strings)
    assert "it needs numbers" in tf2lite("diff", damaged, damaged, "--numeric").stderr
