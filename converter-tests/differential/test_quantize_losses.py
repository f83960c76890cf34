"""Ways in which quantization could ruin a model. Each must end in a usable file or in a refusal."""

import json

import numpy as np
import pytest
import runtime
import tensorflow as tf
from harness import convert, freeze, normal, refusal, save, save_data, scratch_path, tf2lite
from quantizing import LSTM, both_ways, quantized, snr, worst_snr
from tflite_files import edited, operand_types, ops_named

# Income, a rate, and ordinary features.
UNITS = np.float32([50_000, 0.001] + [1] * 46)


def features(rows=3):
    return (4 + normal(rows, len(UNITS))) * UNITS


def normalized_dense():
    weights = normal(len(UNITS), 40) / 7
    return lambda x: ((x - 4 * UNITS) / UNITS) @ weights


@pytest.mark.parametrize("mode, least", [("dynamic", 35), ("int4", 15), ("float16", 65)])
def test_a_normalization_stays_in_front_of_rounded_weights(mode, least):
    quantized(normalized_dense(), features, mode, least=least)


def test_a_normalization_stays_in_front_of_a_convolution():
    units, filters = np.float32([10_000, 1, 1, 0.01]), normal(3, 3, 4, 32)
    quantized(
        lambda x: tf.nn.conv2d(x / units, filters, 1, "SAME"), lambda: normal(1, 6, 6, 4) * units, "dynamic", least=35
    )


@pytest.mark.parametrize("mode, least", [("dynamic", 30), ("float16", 55)])
def test_a_float_file_whose_normalization_is_folded(mode, least):
    weights = normal(len(UNITS), 40) / 7

    def model(x):
        return (x / UNITS) @ weights

    folded = convert(*freeze(model, features()))
    assert folded.ops == {"FULLY_CONNECTED": 1}
    assert worst_snr(convert(folded.path, "--quantize", mode).path, model, [[features()]]) > least


def test_an_even_scale_still_folds():
    weights, deviations = normal(48, 40), np.float32([58.4, 57.1, 57.4] * 16)
    assert quantized(lambda x: (x / deviations) @ weights, lambda: normal(2, 48), "dynamic", least=35).ops.total() == 1


@pytest.mark.parametrize("flags", ["dynamic --per-tensor", "dynamic --min-runtime 2.14", "float16"])
def test_results_keep_their_units(flags):
    weights, units, x = normal(64, 32) / 8, np.float32([1000, 1e-7] * 16), normal(16, 64)
    converted = convert(*freeze(lambda x: (x @ weights) * units, x), "--quantize", *flags.split())
    for [result] in both_ways(converted.path, [(None, {"0": x})]):
        assert snr(result["0"] / units, x @ weights) > 30


def uneven_table():
    table = normal(300, 32) / 20
    table[7] = 5000
    return table


@pytest.mark.parametrize("flags", ["dynamic", "dynamic --per-tensor", "int4 --per-tensor", "int8"])
def test_no_row_of_a_table_is_erased(flags):
    table = uneven_table()
    mode, *rest = flags.split()
    converted = quantized(lambda ids: tf.gather(table, ids), lambda: np.int32([[1, 250, 9]]), mode, *rest, least=35)
    if not rest:
        assert operand_types(converted.path, "EMBEDDING_LOOKUP") == [["int32", "int8"]]


def test_a_table_that_is_picked_by_columns_stays_float_if_they_differ():
    table = uneven_table().T.copy()
    quantized(lambda ids: tf.gather(table, ids, axis=1), lambda: np.int32([1, 250]), "dynamic", least=100)


@pytest.mark.parametrize("shape", [(2000,), (600, 2), (300, 32)])
def test_an_even_table_keeps_one_scale(shape):
    table = normal(*shape)
    converted = quantized(
        lambda ids: tf.gather(table, ids), lambda: np.arange(200, dtype=np.int32), "dynamic", least=35
    )
    assert operand_types(converted.path, "GATHER") == [["int8", "int32"]]


IDS = np.random.default_rng(5).permutation(9000).astype(np.float32)[:4096]


def by_lookup(rows):
    return tf.cast(tf.gather(IDS.reshape(-1, 4), rows), tf.int32)


def beside_features(rows):
    table = np.stack([IDS, np.linspace(0, 1, len(IDS), dtype=np.float32)], 1)
    return tf.cast(tf.gather(table, rows)[:, 0], tf.int32)


def by_product(rows):
    return tf.cast(tf.one_hot(rows, 1024) @ IDS.reshape(1024, 4), tf.int32)


def through_a_loop(rows):
    def step(count, ids):
        return count + 1, ids + tf.gather(IDS, rows + count)

    return tf.cast(tf.while_loop(lambda count, _: count < rows[0], step, [0, tf.zeros(3)])[1], tf.int32)


@pytest.mark.parametrize("mode", ["float16", "dynamic", "int4", "int8", "int16x8"])
@pytest.mark.parametrize("model", [by_lookup, beside_features, by_product, through_a_loop])
def test_ids_held_in_floats_are_never_rounded(model, mode):
    quantized(model, lambda: np.int32([3, 500, 1000]), mode, least=300)


def test_ids_among_the_features_of_an_input():
    table, samples = normal(3000, 8), np.stack([IDS[:16] % 3000, normal(16)], 1)

    def model(x):
        return tf.gather(table, tf.cast(x[:, 0], tf.int32)) * x[:, 1:]

    flags = [*freeze(model, samples[:1]), "--quantize", "int8", "--calibration", save_data(arr_0=samples)]
    assert worst_snr(convert(*flags).path, model, [[row[None]] for row in samples]) > 25
    assert "casts a float input to integers" in refusal(*flags, "--input-type", "int8")


def collapsing():
    """One range cannot hold both parts of the concatenation."""
    weights, samples = normal(12, 3) * np.float32([1e-4] * 6 + [1] * 6)[:, None], normal(40, 6)

    def model(x):
        return tf.concat([1e4 * x, tf.sigmoid(x)], 1) @ weights

    return [*freeze(model, samples[:1]), "--quantize", "int8", "--calibration", save_data(arr_0=samples)]


@pytest.mark.parametrize("goal", ["--integer-only", "--target edgetpu"])
def test_a_collapse_without_float_ops_is_refused_until_it_is_accepted(goal):
    flags = [*collapsing(), *goal.split()]
    message = refusal(*flags)
    assert "collapses" in message
    floor = message.split("accept the loss with --min-snr ")[1].split()[0]
    assert "DEQUANTIZE" in convert(*flags, "--min-snr", floor).ops


def test_a_floor_that_float_ops_cannot_reach_is_refused():
    assert "does not reach --min-snr 70" in refusal(*collapsing(), "--min-snr", 70, "--input-type", "int8")


@pytest.mark.parametrize("layer", ["dense", "convolution"])
def test_verify_includes_the_rounding_of_a_hybrid_kernels_input(layer):
    units, weights = np.float32([300] + [1] * 63), normal(64, 32)
    x = normal(2, 3, 3, 64) * units

    def model(x):
        scaled = weights / np.sqrt(units)[:, None]
        return x @ scaled if layer == "dense" else tf.nn.conv2d(x, scaled[None, None], 1, "SAME")

    source, official = save(model, x), scratch_path(".tflite")
    converter = tf.lite.TFLiteConverter.from_saved_model(str(source))
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    official.write_bytes(converter.convert())
    [output] = json.loads(tf2lite("verify", source, official, "--data", save_data(x0=x), "--json").stdout)["outputs"]
    assert output["snr_db"] == pytest.approx(worst_snr(official, model, [[x]]), abs=1)


def test_an_input_that_is_always_zero_is_refused():
    source = freeze(lambda x, state: tf.tanh(x + state), normal(1, 4), normal(1, 4))
    flags = [*source, "--quantize", "int8", "--calibration", save_data(arr_0=normal(8, 4), arr_1=np.zeros((8, 4)))]
    assert "'x1:0' is zero in every calibration sample" in refusal(*flags)
    assert "TANH" in convert(*flags, "--input-range", "x1:0=-1,1").ops


MIXERS = {
    "mean": lambda x: x - tf.reduce_mean(x, 0),
    "difference": lambda x: 2 * (x[1:] - x[:-1]),
    "reverse": lambda x: x - tf.reverse(x, [0]),
    "softmax": lambda x: tf.nn.softmax(x, 0) * 30,
}


@pytest.mark.parametrize("name", MIXERS)
def test_rows_that_the_model_mixes_are_calibrated_together(name):
    frames = normal(30, 4)
    source = freeze(MIXERS[name], frames, shapes=[[None, 4]])
    converted = convert(*source, "--quantize", "int8", "--calibration", save_data(arr_0=frames))
    assert worst_snr(converted.path, MIXERS[name], [[frames]]) > 20


def test_rows_that_only_seem_mixed_are_samples():
    rows = normal(30, 4)
    source = freeze(lambda x: tf.reshape(tf.tanh(tf.reshape(x, [1, -1])), [-1, 4]), rows, shapes=[[None, 4]])
    converted = convert(*source, "--quantize", "int8", "--calibration", save_data(arr_0=rows))
    assert converted.report["calibration_samples"] == 30


def test_a_slow_average_is_measured_over_its_sequence():
    level, samples = tf.Variable(tf.zeros([1, 3])), 2 + normal(600, 3) / 10

    def smooth(x):
        return {"y": level.assign(0.9985 * level + 0.0015 * x) + 0}

    flags = [save(smooth, samples[:1], holds=level), "--quantize", "int8", "--calibration", save_data(x0=samples)]
    converted, wanted = convert(*flags), [smooth(sample[None])["y"] for sample in samples]
    for results in both_ways(converted.path, [("serving_default", {"x0": sample[None]}) for sample in samples]):
        assert snr([result["y"] for result in results], wanted) > 25
    assert "collapses" in refusal(*flags, "--integer-only")


def test_the_evaluator_keeps_a_files_recurrent_state_between_runs():
    layer, x = tf.keras.layers.LSTM(4, return_sequences=True), normal(5, 1, 2, 3)
    layer(x[0])
    fused = convert(save(layer, x[0], holds=layer)).path

    def never_reset(model):
        graph = model.subgraphs[0]
        [lstm] = ops_named(model, LSTM)
        graph.operators = [op for op in graph.operators if not set(op.outputs) & set(lstm.inputs[18:20])]

    lasting = edited(fused, never_reset)
    wanted = np.stack([result["0"] for result in runtime.run(lasting, [(None, {"0": step}) for step in x], False)])
    assert snr(wanted[1], layer(x[1])) < 30
    data = save_data(**{"in:x0": x, "out:output_0": wanted})
    assert tf2lite("verify", lasting, lasting, "--data", data).returncode == 0
