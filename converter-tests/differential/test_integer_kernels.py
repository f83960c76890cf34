"""tf2lite's evaluator gives the very integers that the real kernels do."""

import json

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from consumers import micro
from harness import convert, export_keras, freeze, normal, rng, save_data, scratch_path, tf2lite
from quantizing import fixed, flags_for, integer_modes, stacked
from test_quantize_kernels import KERNELS
from tflite_files import load, ops_named

MICRO = ["--target", "micro"]
SAMPLES = 24


def wide(*shape):
    return lambda: np.float32(rng.uniform(0.5, 6)) * normal(*shape)


def pair(*shape):
    return lambda: [3 * normal(*shape) + 1, normal(*shape)]


# Enough elements to meet the rare roundings, and sums that float32 cannot hold.
LARGE = {
    "CONV_2D deep": (
        lambda x: tf.nn.relu6(tf.nn.conv2d(x, fixed(3, 3, 300, 8) / 9, 2, "SAME") + 1),
        wide(1, 4, 4, 300),
    ),
    "FULLY_CONNECTED deep": (lambda x: x @ np.abs(fixed(5000, 8)) + fixed(8), lambda: np.abs(normal(2, 5000))),
    "FULLY_CONNECTED many": (lambda x: x @ fixed(64, 256), wide(200, 64)),
    "BATCH_MATMUL deep": (lambda x, y: tf.matmul(x, y, transpose_a=True), pair(2, 700, 6)),
    "ADD many": (lambda x, y: tf.nn.relu(x + y), pair(2000)),
    "SUB many": (tf.subtract, pair(2000)),
    "MUL many": (tf.multiply, pair(2000)),
    "SQUARED_DIFFERENCE many": (tf.math.squared_difference, pair(2000)),
    "SOFTMAX long": (tf.nn.softmax, wide(20, 100)),
    "LOG_SOFTMAX long": (tf.nn.log_softmax, wide(20, 100)),
    "L2_NORMALIZATION long": (lambda x: tf.nn.l2_normalize(x, -1), wide(40, 50)),
    "RELU many": (tf.nn.relu, lambda: normal(4000) - 1),
    "RELU6 many": (tf.nn.relu6, lambda: 5 * normal(4000)),
    "LOGISTIC many": (tf.sigmoid, wide(2000)),
    "TANH many": (tf.tanh, wide(2000)),
    "HARD_SWISH many": (lambda x: x * tf.nn.relu6(x + 3) * (1 / 6), wide(2000)),
    "MEAN long": (lambda x: tf.reduce_mean(x, [0, 2]), lambda: normal(7, 50, 11) + 1),
    "RESIZE_BILINEAR corners": (lambda x: tf.compat.v1.image.resize_bilinear(x, [11, 5], True), wide(2, 6, 9, 3)),
}
CASES = KERNELS | LARGE


def on_litert(path, runs, resolver=OpResolverType.BUILTIN_REF):
    interpreter = Interpreter(str(path), experimental_op_resolver_type=resolver, num_threads=1)
    interpreter.allocate_tensors()
    results = []
    for run in runs:
        for port, x in zip(interpreter.get_input_details(), run, strict=True):
            interpreter.set_tensor(port["index"], x)
        interpreter.invoke()
        results.append([interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()])
    return results


def largest_error(converted, runs, results, *flags):
    """Between the evaluator and `results`."""
    ports, folder = converted.report["signatures"][0], scratch_path()
    names = [f"{role}:{port['name']}" for role in ("in", "out") for port in ports[f"{role}puts"]]
    folder.mkdir()
    for number, (run, result) in enumerate(zip(runs, results, strict=True)):
        save_data(**dict(zip(names, [*run, *result], strict=True))).rename(folder / f"{number:03}.npz")
    done = tf2lite("verify", converted.path, converted.path, "--data", folder, "--json", *flags)
    assert done.returncode in (0, 1), done.stderr
    errors = [output["max_error"] for output in json.loads(done.stdout)["outputs"] if "expected" in output["name"]]
    assert len(errors) >= len(ports["outputs"])
    return max(errors)


def quantized_case(case, mode, *flags):
    """It is calibrated on half of the runs, so that the others saturate now and then."""
    function, draw = CASES[case]
    runs = [[np.asarray(x) for x in tf.nest.flatten(draw())] for _ in range(SAMPLES)]
    calibration = flags_for(mode, stacked(runs[: SAMPLES // 2]))
    return convert(*freeze(function, *runs[0]), *calibration, "--min-snr=-99", *flags), runs


def on_the_grid(path, runs):
    """Inputs that QUANTIZE has nothing to round in, so that only the op after it can differ."""
    model = load(path)
    graph, steps = model.subgraphs[0], {}
    for op in ops_named(model, "QUANTIZE"):
        steps.setdefault(op.inputs[0], graph.tensors[op.outputs[0]].quantization.scale[0])

    def snapped(index, x):
        return np.asarray(np.round(x / steps[index]) * steps[index], np.float32) if index in steps else x

    return [list(map(snapped, graph.inputs, run)) for run in runs]


def float_allowance(converted):
    """An op that stays in float rounds as floats do."""
    return 1e-5 if "float" in converted.warnings else 0


def coarsest_step(path):
    details = Interpreter(str(path)).get_tensor_details()
    return max(tensor["quantization"][0] for tensor in details)


@integer_modes
@pytest.mark.parametrize("case", CASES)
def test_litert(case, mode):
    converted, runs = quantized_case(case, mode)
    assert largest_error(converted, runs, on_litert(converted.path, runs)) <= float_allowance(converted)

    runs = on_the_grid(converted.path, runs)
    allowed = 1.01 * coarsest_step(converted.path) + float_allowance(converted)
    for resolver in (OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES):
        assert largest_error(converted, runs, on_litert(converted.path, runs, resolver)) <= allowed, resolver


@integer_modes
@pytest.mark.parametrize("case", [case for case in CASES if case != "FILL"])
def test_micro(case, mode):
    converted, runs = quantized_case(case, mode, *MICRO)
    assert largest_error(converted, runs, micro.run(converted.path, runs), *MICRO) <= float_allowance(converted)


@pytest.mark.parametrize("gain", [1, 30])
@pytest.mark.parametrize("flags", [[], MICRO], ids=["litert", "micro"])
def test_lstm(flags, gain):
    """A larger gain saturates the gates, and gives the cell another scale."""
    model = tf_keras.Sequential([tf_keras.Input((40, 6), batch_size=2), tf_keras.layers.LSTM(9, return_sequences=True)])
    runs = [[gain * normal(2, 40, 6) + gain] for _ in range(4)]
    converted = convert(export_keras(model), *flags_for("int8", stacked(runs)), "--min-snr=-99", *flags)
    assert converted.ops["UNIDIRECTIONAL_SEQUENCE_LSTM"] == 1 and not converted.warnings
    results = micro.run(converted.path, runs) if flags else on_litert(converted.path, runs)
    assert largest_error(converted, runs, results, *flags) == 0
