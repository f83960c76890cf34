"""Loops, branches, variables and fused LSTMs on integers."""

import functools
import itertools

import numpy as np
import pytest
import runtime
import tensorflow as tf
import tf_keras as keras
from consumers import micro
from harness import convert, export_keras, freeze, normal, save, save_data, tf2lite
from harness import scratch_path as scratch
from quantizing import (
    LSTM,
    STORED,
    both_ways,
    fixed,
    flags_for,
    image,
    integer_modes,
    positive,
    quantized,
    snr,
    worst_snr,
)
from tflite_files import operand_types


def recurrence(x):
    return tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tf.tanh(h @ (fixed(32, 32) / 6))), [0, x])[1]


def scan(x):
    return tf.scan(lambda h, row: tf.nn.relu(h / 2 + row), x)


def growing(x):
    def step(i, rows):
        return i + 1, tf.concat([rows, tf.sigmoid(rows[-1:] * x[:1])], 0)

    return tf.while_loop(lambda i, _: i < 3, step, [0, x], [tf.TensorShape([]), tf.TensorShape([None, 32])])[1]


def swapping(x):
    return tf.while_loop(lambda i, *_: i < 3, lambda i, a, b: (i + 1, b, a), [0, x, 3 * tf.tanh(x)])[1:]


def nested(x):
    def step(i, h):
        return i + 1, tf.cond(i % 2 == 0, lambda: recurrence(h) + x, lambda: h)

    return tf.while_loop(lambda i, _: i < 3, step, [0, x])[1]


@integer_modes
@pytest.mark.parametrize("model", [recurrence, scan, growing, swapping, nested])
def test_a_loop_runs_on_integers_alone(model, mode):
    # Bounded, so that the range does not grow with the number of samples.
    converted = quantized(model, lambda: 2 * np.sin(normal(4, 32)), mode, "--integer-only", least=26)
    assert converted.ops["WHILE"] and not converted.warnings
    assert all(STORED[mode] in types and "float32" not in types for types in operand_types(converted.path, "WHILE"))


@integer_modes
def test_a_long_list_is_filled_on_integers_alone(mode):
    def model(x):
        return tf.scan(lambda h, row: tf.tanh(0.5 * h + row), x, initializer=tf.zeros([8]))

    assert quantized(model, lambda: normal(250, 8), mode, "--integer-only", least=30, samples=2).ops["WHILE"] == 2


@pytest.mark.parametrize("options", [{"size": 300}, {"size": 0, "dynamic_size": True}], ids=["filled", "appended to"])
def test_a_list_is_calibrated_and_measured_by_the_row(options):
    def model(x):
        def step(i, rows):
            return i + 1, rows.write(i, tf.cond(i == 150, lambda: 4 * x, lambda: x))

        start = (0, tf.TensorArray(tf.float32, element_shape=[1024], **options))
        return tf.while_loop(lambda i, _: i < 300, step, start)[1].stack()

    # Copying the list for each row would take over 45,000 steps. The one large row must set the list's range.
    flags = ["--integer-only", "--budget", 0.002]
    assert not quantized(model, lambda: np.sin(normal(1024)), "int16x8", *flags, least=60, samples=2).warnings


def test_a_float_tensor_is_not_quantized_for_its_shape():
    def model(x):
        return [tf.tanh(x), tf.shape(tf.sin(x))]

    source = freeze(model, normal(2, 8), shapes=[[None, 8]])
    converted = convert(*source, *flags_for("int8", save_data(x0=normal(16, 8))))
    assert converted.ops["QUANTIZE"] == 1 and worst_snr(converted.path, model, [[normal(3, 8) / 2]]) > 25


def test_a_loop_has_its_weights_shrunk():
    converted = quantized(recurrence, lambda: normal(2, 32), "dynamic", least=24)
    assert converted.ops["WHILE"] == 1 and operand_types(converted.path, "FULLY_CONNECTED")[0][1] == "int8"


def test_what_ends_a_loop_stays_float():
    """In int8 the step would round to nothing, and the loop would never end."""

    def model(x):
        def step(time, h):
            return time + 2.0**-10, tf.tanh(h + x)

        return tf.while_loop(lambda time, _: time < 1, step, [tf.constant(0.0), x])

    converted = quantized(model, lambda: normal(32), "int8", least=28, samples=1)
    [types] = operand_types(converted.path, "WHILE")
    assert "float32" in types and "int8" in types and "WHILE" in converted.warnings


def test_a_sum_of_small_steps_is_repaired():
    def model(x):
        return tf.while_loop(lambda i, _: i < 600, lambda i, total: (i + 1, total + x), [0, tf.zeros([8])])[1]

    assert quantized(model, lambda: normal(8), "int8", least=28, samples=1).report["kept_float"]


@integer_modes
def test_branches_run_on_integers_alone(mode):
    def model(x, is_first):
        return tf.cond(is_first, lambda: [tf.tanh(x), x], lambda: [3 * x, tf.ones_like(x)])

    turns = itertools.cycle([True, False])
    converted = quantized(model, lambda: [image(), np.array(next(turns))], mode, "--integer-only", least=30)
    assert operand_types(converted.path, "IF") == [["bool", STORED[mode]]]


def test_a_branch_that_no_sample_takes_stays_float():
    def model(x):
        return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.tanh(x), lambda: tf.exp(x))

    converted = quantized(model, positive, "int8", least=30)
    assert "EXP" in converted.warnings and operand_types(converted.path, "TANH") == [["int8"]]
    assert worst_snr(converted.path, model, [[-positive() / 2]]) > 30


def given_states(x):
    states = [keras.layers.Dense(32)(keras.layers.GlobalAveragePooling1D()(x) / 2) for _ in range(2)]
    return keras.layers.LSTM(32, return_sequences=True)(x, initial_state=states)


RECURRENT = {
    "last step": lambda x: keras.layers.Dense(40)(keras.layers.LSTM(32)(x)),
    "stacked": lambda x: keras.layers.LSTM(7)(keras.layers.LSTM(19, return_sequences=True)(x)),
    "bidirectional": lambda x: keras.layers.Bidirectional(keras.layers.LSTM(8, return_sequences=True))(x),
    "given states": given_states,
}


@functools.cache
def exported(case, batch=1):
    sequence = keras.Input((5, 32), batch_size=batch, name="x")
    return export_keras(keras.Model(sequence, RECURRENT[case](sequence)))


def lstm_snr(converted, source, runs):
    """The least with or without XNNPACK. The first run is repeated at the end, and must give the same."""
    calls = [("serving_default", {"x": x}) for x in [*runs, runs[0]]]
    serve = (loaded := tf.saved_model.load(str(source))).signatures["serving_default"]
    want, results = [[*serve(x=x).values()] for x in runs], both_ways(converted.path, calls)
    assert loaded and all(np.array_equal([*got[0].values()], [*got[-1].values()]) for got in results)
    return min(snr([[*y.values()] for y in got[:-1]], want) for got in results)


@pytest.mark.parametrize("mode", ["float16", "dynamic", *STORED])
def test_a_fused_lstm_shrinks_from_either_source(mode):
    x, source = normal(4, 1, 5, 32), exported("last step")
    plain = convert(source)
    flags = flags_for(mode, save_data(x=normal(32, 1, 5, 32)))
    for converted in (convert(model, *flags) for model in (source, plain.path)):
        assert converted.ops[LSTM] == 1 and converted.report["bytes"] < 0.6 * plain.report["bytes"]
        assert lstm_snr(converted, source, x) > 25


@pytest.mark.parametrize(("case", "batch"), [*((case, 1) for case in RECURRENT), ("last step", 3)])
def test_a_fused_lstm_runs_on_integers_alone_as_reported(case, batch):
    x, source = normal(4, batch, 5, 32), exported(case, batch)
    converted = convert(source, *flags_for("int8", save_data(x=x)), "--integer-only")
    assert {*map(tuple, operand_types(converted.path, LSTM))} == {("int8",) * 9 + ("int32",) * 4 + ("int8", "int16")}
    measured = lstm_snr(converted, source, x)
    assert measured > 27 and [*converted.report["snr_db"].values()] == [pytest.approx(measured, abs=1.5)]
    assert tf2lite("verify", source, converted.path, "--data", save_data(x=x)).returncode == 0


@pytest.mark.parametrize("case", ["bidirectional", "given states"])
def test_a_microcontroller_runs_an_integer_lstm_as_litert_does(case):
    x = normal(4, 1, 5, 32)
    converted = convert(exported(case), *flags_for("int8", save_data(x=x)), "--integer-only")
    want = [[*y.values()] for y in runtime.run(converted.path, [(None, {"0": run}) for run in x])]
    *got, again = micro.run(converted.path, [[run] for run in [*x, x[0]]])
    assert snr(got, want) > 30 and np.array_equal(got[0], again)


def test_an_lstm_whose_gates_overflow_is_repaired():
    """The input drives each gate far past the integer kernel's range, and the output state drives it back."""
    sequence, layer = keras.Input((6, 1), batch_size=1, name="x"), keras.layers.LSTM(1, return_sequences=True)
    model, source = keras.Model(sequence, layer(sequence)), scratch()
    layer.set_weights([np.float32([[0, 0, 30, 0]]), np.float32([[0, 0, -40, 0]]), np.float32([5, -5, 0, 5])])
    model.save(str(source))
    x = 1.2 + np.abs(normal(4, 1, 6, 1))
    converted = convert(source, *flags_for("int8", save_data(x=x)))
    assert LSTM in converted.report["kept_float"][0] and lstm_snr(converted, source, x) > 27


@pytest.mark.parametrize("mode", ["dynamic", "int8 --integer-only"])
def test_an_lstm_from_the_official_converter_keeps_its_state_between_calls(mode):
    x, source = normal(4, 1, 5, 32), scratch(".tflite")
    source.write_bytes(tf.lite.TFLiteConverter.from_saved_model(str(exported("last step"))).convert())
    converted = convert(source, *flags_for(mode, save_data(x=normal(32, 1, 5, 32))))
    assert operand_types(converted.path, LSTM)[0][1] == "int8"
    calls = [("serving_default", {"x": run}) for run in x]
    want = [[*y.values()] for y in runtime.run(source, calls)]
    assert all(snr([[*y.values()] for y in got], want) > 25 for got in both_ways(converted.path, calls))


@integer_modes
def test_a_streaming_model_keeps_its_variable_in_integers_only_on_request(mode):
    window = tf.Variable(tf.zeros([1, 3, 8]))

    def model(x):
        return {"y": tf.reshape(window.assign(tf.concat([window[:, 1:], tf.nn.relu(x)], 1)), [1, 24]) @ fixed(24, 6)}

    x = normal(6, 1, 1, 8)
    source, want = save(model, x[0], holds=window), [model(run)["y"] for run in x]
    for flags, dtype in (([], "float32"), (["--integer-only"], STORED[mode])):
        converted = convert(source, *flags_for(mode, save_data(x0=normal(64, 1, 1, 8))), *flags)
        assert {types[1] for types in operand_types(converted.path, "ASSIGN_VARIABLE")} == {dtype}
        for got in both_ways(converted.path, [("serving_default", {"x0": run}) for run in x]):
            assert snr([y["y"] for y in got], want) > 30
