"""Ops that only other converters write. LiteRT's results are the truth for tf2lite's evaluator and for its own file."""

import json

import numpy as np
import pytest
import runtime
from ai_edge_litert import schema_py_generated as schema
from consumers import vela
from flatbuffers import flexbuffers
from harness import ROOT, compare, convert, normal, refusal, save_data, tf2lite
from tflite_files import saved
from tflite_writer import ABSENT, OPS, OPTIONS, Writer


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
