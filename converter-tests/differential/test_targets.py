"""--target and --min-runtime, on the programs that must run the result. The GPU delegate and the Edge TPU are not at
hand, so what is written for them runs on LiteRT, which checks the rewrites but not the tables."""

import functools
import json

import keras
import numpy as np
import pytest
import runtime
import tensorflow as tf
import tf2lite
import tf_keras
from consumers import micro, old_runtime, vela
from harness import (
    ROOT,
    as_array,
    assert_close,
    check,
    convert,
    export_keras,
    freeze,
    integers,
    normal,
    refusal,
    save,
    save_data,
    scratch_path,
)
from harness import tf2lite as command
from quantizing import DIGITS, LSTM, fixed, flags_for, snr
from target_ops import FAMILIES, quantized_ops

MICRO, GPU, EDGE, OLD = ["--target", "micro"], ["--target", "gpu"], ["--target", "edgetpu"], ["--min-runtime", "2.14"]
INTEGER_PORTS = ["--input-type", "int8", "--output-type", "int8"]
both_keras = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])


def on_micro(path, runs):
    return [micro.run(path, runs)]


def on_litert(path, runs):
    calls = [(None, {str(i): x for i, x in enumerate(run)}) for run in runs]
    return [[[*outputs.values()] for outputs in runtime.run(path, calls, xnnpack)] for xnnpack in (True, False)]


def check_on(run, flags, function, runs, shapes=None, least_db=None):
    """Floats agree to rounding, or by `least_db` where the model is quantized."""
    converted = convert(*freeze(function, *runs[0], shapes=shapes), *flags)
    wanted = [tf.nest.flatten(function(*map(tf.constant, inputs))) for inputs in runs]
    for results in run(converted.path, runs):
        for index in range(len(wanted[0])):
            got, want = ([as_array(outputs[index]) for outputs in side] for side in (results, wanted))
            if least_db is None:
                for pair in zip(got, want, strict=True):
                    assert_close(*pair)
            else:
                assert snr(np.concatenate(got), np.concatenate(want)) >= least_db, index
    return converted


def calibrated(mode, runs):
    return flags_for(mode, save_data(**{f"arr_{i}": np.stack(x) for i, x in enumerate(zip(*runs, strict=True))}))


def calibrated_apart(mode, runs):
    """On other normal samples, of the shapes that `runs` have."""
    return calibrated(mode, [[normal(*x.shape) for x in runs[0]] for _ in range(48)])


def verdict(model, *flags):
    done = command("inspect", model, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def quantized_input(path, x):
    from ai_edge_litert.interpreter import Interpreter

    scale, zero = Interpreter(str(path)).get_input_details()[0]["quantization"]
    return np.clip(np.round(x / scale) + zero, -128, 127).astype(np.int8)


@functools.cache
def digits_for_micro():
    return convert(DIGITS, *MICRO, *flags_for("int8"), *INTEGER_PORTS)


def test_micro_runs_the_int8_sample():
    converted, data = digits_for_micro(), np.load(ROOT / "models/digits-test.npz")
    assert "gets a batch of 1" in converted.warnings
    results = micro.run(converted.path, [[x[None]] for x in quantized_input(converted.path, data["image"][:300])])
    assert np.mean([y.argmax() for (y,) in results] == data["label"][:300]) >= 0.98


def test_vela_puts_the_whole_int8_sample_on_the_npu():
    assert vela.compiled_ops(digits_for_micro().path) == ["ethos-u"]


@both_keras
@pytest.mark.parametrize(("mode", "least_db"), [(None, 90), ("int8", 25)])
def test_micro_runs_a_fused_lstm_and_forgets_between_calls(k, mode, least_db):
    sequence, x = k.Input((6, 8), name="x"), normal(8, 6, 8)
    model = k.Model(sequence, k.layers.Dense(5)(k.layers.LSTM(12)(sequence)))
    flags = [*flags_for(mode, save_data(x=normal(48, 6, 8))), "--integer-only"] if mode else []
    converted = convert(export_keras(model), *MICRO, *flags)
    assert converted.ops[LSTM] == 1 and "WHILE" not in converted.ops
    *got, again = micro.run(converted.path, [[row[None]] for row in [*x, x[0]]])
    assert snr([y[0] for (y,) in got], model(x)) > least_db and np.array_equal(got[0], again)


def test_micro_and_vela_take_an_int8_keyword_spotter():
    layers = [keras.Input((49, 10, 1), name="x"), keras.layers.Conv2D(16, (10, 4), 2, "same")]
    for layer in [keras.layers.DepthwiseConv2D(3, padding="same"), keras.layers.Conv2D(16, 1)]:
        layers += [keras.layers.BatchNormalization(), keras.layers.ReLU(), layer]
    layers += [keras.layers.ReLU(), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(12, "softmax")]
    model, x = keras.Sequential(layers), normal(16, 49, 10, 1) * np.linspace(0.2, 1, 16, dtype="f")[:, None, None, None]
    source, flags = export_keras(model), [*MICRO, *flags_for("int8", save_data(x=x[1::2])), "--integer-only"]
    results = micro.run(convert(source, *flags).path, [[row[None]] for row in x[::2]])
    assert snr([y[0] for (y,) in results], model(x[::2])) > 22
    assert vela.compiled_ops(convert(source, *flags, *INTEGER_PORTS).path) == ["ethos-u"]


@pytest.mark.parametrize("family", FAMILIES)
def test_op_families(family):
    function, draw = FAMILIES[family]
    runs = [draw(), draw()]
    check_on(on_micro, MICRO, function, runs)
    check_on(old_runtime.run, OLD, function, runs)


@pytest.mark.parametrize("family", ["activations", "layers", "movement", "reductions"])
def test_op_families_in_the_forms_of_the_first_releases(family):
    function, draw = FAMILIES[family]
    converted = check_on(old_runtime.run, ["--min-runtime", "1.14"], function, [draw()])
    assert converted.report["min_runtime"].startswith("1.")


@pytest.mark.parametrize(("mode", "least_db"), [("int8", 25), ("int16x8", 35)])
def test_quantized_ops_that_a_platform_lacks_or_gets_wrong(mode, least_db):
    runs = [[normal(2, 4, 4, 8)] for _ in range(3)]
    converted = check_on(on_micro, [*MICRO, *calibrated_apart(mode, runs)], quantized_ops, runs, least_db=least_db)
    assert "in float: " in converted.warnings and "EXP (1)" in converted.warnings
    check_on(old_runtime.run, [*OLD, *calibrated_apart(mode, runs)], quantized_ops, runs, least_db=least_db)


def test_integer_only_names_what_would_go_back_to_float():
    runs = [[normal(4, 8)]]
    message = refusal(*freeze(tf.exp, *runs[0]), *MICRO, *calibrated("int8", runs), "--integer-only")
    assert "EXP (at 'Exp'): the kernel does not take quantized int8" in message


def block(x):
    """Attention and a feed-forward layer."""
    query, key, value = (tf.reshape(x @ fixed(32, 32 + i)[:, :32] / 6, [-1, 6, 4, 8]) for i in range(3))
    weights = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", query, key) / 3)
    x += tf.reshape(tf.einsum("bhqk,bkhd->bqhd", weights, value), [-1, 6, 32])
    mean, variance = tf.nn.moments(x, -1, keepdims=True)
    x = (x - mean) * tf.math.rsqrt(variance + 1e-3)
    return x + tf.nn.gelu(x @ (fixed(32, 64) / 6) + fixed(64)) @ (fixed(64, 32) / 8)


def recurrence(x):
    def step(i, state):
        return i + 1, tf.tanh(state @ (fixed(32, 32) / 6) + x[:, i])

    return tf.while_loop(lambda i, _: i < 6, step, [0, x[:, 0]])[1]


MODES = [(None, None), ("float16", 50), ("dynamic", 28), ("int8", 18), ("int16x8", 28)]


@pytest.mark.parametrize("function", [block, recurrence])
@pytest.mark.parametrize(("mode", "least_db"), MODES)
def test_an_old_runtime_runs_every_mode(function, mode, least_db):
    runs = [[normal(2, 6, 32)] for _ in range(3)]
    flags = [*OLD, *(calibrated_apart(mode, runs) if mode else [])]
    converted = check_on(old_runtime.run, flags, function, runs, [(None, 6, 32)], least_db)
    assert verdict(converted.path, *OLD)["runs_on_target"]


@pytest.mark.parametrize("function", [block, recurrence])
def test_micro_runs_attention_and_loops(function):
    check_on(on_micro, MICRO, function, [[normal(1, 6, 32)] for _ in range(2)], [(None, 6, 32)])


def test_an_old_xnnpack_gets_no_padding_that_it_would_misplace():
    def convolve(x):
        depthwise = tf.nn.depthwise_conv2d(x, fixed(1, 2, 3, 1), [1, 3, 3, 1], "SAME")
        return depthwise, tf.nn.conv2d(x, fixed(3, 1, 3, 2), 2, "SAME")

    check_on(old_runtime.run, OLD, convolve, [[normal(1, 6, 4, 3)]])
    check_on(old_runtime.run, OLD, convolve, [[normal(1, n, n + 1, 3)] for n in (3, 4, 5)], [(1, None, None, 3)])


def test_a_file_is_judged_as_it_is_and_then_rewritten():
    runs = [[normal(1, 6, 32)] for _ in range(2)]
    path = convert(*freeze(block, *runs[0], shapes=[(None, 6, 32)]), "--quantize", "dynamic").path
    (obstacle,) = verdict(path, *OLD)["obstacles"]
    assert (obstacle["op"], obstacle["count"]) == ("FULLY_CONNECTED", 5) and "2.17" in obstacle["reason"]
    assert "`tf2lite convert --min-runtime 2.14` rewrites it" in command("inspect", path, *OLD).stdout
    assert verdict(path)["runs_on_target"] is None
    for flags, run in [(OLD, old_runtime.run), (MICRO, on_micro)]:
        assert verdict(path, *flags)["runs_on_target"] is False
        rewritten = convert(path, *flags).path
        assert verdict(rewritten, *flags)["runs_on_target"]
        assert all(snr(got, [[block(*inputs)] for inputs in runs]) > 28 for got in run(rewritten, runs))


def test_a_quantized_file_gets_fixed_sizes():
    path, x = convert(DIGITS, *flags_for("int8")).path, np.load(ROOT / "models/digits-test.npz")["image"][:3]
    ((want,),) = on_litert(path, [[x]])[1]
    ((got,),) = micro.run(convert(path, *MICRO, "--shape", "image=3,16,16,1").path, [[x]])
    np.testing.assert_allclose(got, want, atol=0.02)
    assert "only its open sizes" in refusal(path, *MICRO, "--shape", "image=1,8,8,1")


def test_int64_becomes_int32_on_micro():
    def classify(ids):
        return tf.argmax(tf.gather(fixed(9, 4), ids + 1), -1)

    ids = integers(0, 8, 5, dtype=np.int64)
    converted = convert(*freeze(classify, ids), *MICRO)
    assert "int64 is computed in int32" in converted.warnings
    assert_close(micro.run(converted.path, [[ids.astype(np.int32)]])[0][0], tf.cast(classify(ids), tf.int32))
    assert "does not take int64" in refusal(*freeze(lambda x: x + 2**40, ids), *MICRO)


def test_every_obstacle_is_named_at_once():
    def model(x):
        return tf.signal.rfft(x, name="first"), tf.signal.rfft(x + 1), tf.where(x > 0, name="peaks")

    source = freeze(model, normal(2, 8))
    message, report = refusal(*source, *MICRO), verdict(*source, *MICRO)
    assert "RFFT2D (2 times, first at 'first'): there is no such kernel; replace it" in message
    assert "WHERE (at 'peaks'): a size is not known" in message
    assert {"RFFT2D": 2, "WHERE": 1}.items() <= {each["op"]: each["count"] for each in report["obstacles"]}.items()


def test_options_that_do_not_fit_are_usage_errors():
    source = freeze(tf.nn.relu, normal(1, 5, 3), shapes=[(None, None, 3)])
    for flags, words in [
        (MICRO, "--shape x0:0=1,SIZE,3"),
        ([*MICRO, "--quantize", "dynamic"], "it takes 'int8', 'int16x8'"),
        (["--target", "npu"], "micro, edgetpu, gpu"),
        *((["--min-runtime", text], "is not a release") for text in ["2", "new", "1.2", "1.16", "9.0", "2.+3", ""]),
    ]:
        done = command("convert", source[0], *source[1:], "-o", scratch_path(".tflite"), *flags)
        assert done.returncode == 2 and words in done.stderr, done.stderr


def test_a_release_that_is_too_old_names_the_one_that_would_do():
    message = refusal(*freeze(lambda x: tf.bitcast(x, tf.int32), normal(3)), "--min-runtime", "2.12")
    assert "BITCAST" in message and "--min-runtime 2.13" in message


def test_the_gpu_gets_four_axes_and_no_loops():
    def model(x):
        shuffled = tf.reshape(tf.transpose(tf.reshape(x, [1, 2, 3, 4, 8]), [0, 1, 2, 4, 3]), [1, 6, 32])
        return tf.nn.log_softmax(recurrence(shuffled)[:, 1:9]), block(x)

    converted = check(model, normal(1, 6, 32), flags=GPU)
    assert not {"WHILE", "LOG_SOFTMAX"} & set(converted.ops) and verdict(converted.path, *GPU)["runs_on_target"]
    assert "ARG_MAX" in refusal(*freeze(tf.argmax, normal(4, 3)), *GPU)


def test_the_edge_tpu_gets_only_its_own_integer_ops():
    sequence, x = keras.Input((4, 8), name="x"), normal(8, 4, 8)
    hidden = keras.layers.Dense(8, "hard_swish")(keras.layers.Conv1D(8, 2, dilation_rate=2, padding="causal")(sequence))
    model = keras.Model(sequence, keras.layers.LSTM(8)(keras.layers.LeakyReLU()(hidden)))
    source = export_keras(model)
    converted = convert(source, *EDGE, *flags_for("int8", save_data(x=normal(48, 4, 8))))
    assert not {"WHILE", LSTM, "HARD_SWISH", "LEAKY_RELU"} & set(converted.ops) and converted.ops["DEQUANTIZE"] == 1
    assert all(snr([y[0] for (y,) in got], model(x)) > 20 for got in on_litert(converted.path, [[r[None]] for r in x]))
    assert "--quantize int8" in refusal(source, *EDGE)
    runs = [[normal(2, 8)]]
    message = refusal(*freeze(lambda x: tf.nn.softmax(tf.sin(x)), *runs[0]), *EDGE, *calibrated("int8", runs))
    assert "SIN" in message and "SOFTMAX" in message


def test_micro_has_one_signature():
    module, path = tf.Module(), scratch_path()
    traced = [tf.function(f).get_concrete_function(tf.TensorSpec([2])) for f in (lambda x: -x, lambda x: x * x)]
    tf.saved_model.save(module, str(path), signatures=dict(zip("ab", traced, strict=True)))
    assert "--signature: 'a', 'b'" in refusal(path, *MICRO)
    assert convert(path, *MICRO, "--signature", "a").ops == {"NEG": 1}


def test_the_python_package_takes_both_options():
    source = save(lambda x: tf.nn.gelu(x, approximate=True), normal(1, 4))
    assert "GELU" not in tf2lite.convert(source, target="micro").report["ops"]
    content = tf2lite.convert(source).content
    assert [tf2lite.inspect(content, min_runtime=v)["runs_on_target"] for v in ("2.8", "2.9")] == [False, True]


def test_micro_runs_the_sample_detector():
    x = np.abs(normal(1, 32, 32, 3))
    path = convert(ROOT / "models/ssd", *MICRO).path
    for got, want in zip(micro.run(path, [[x]])[0], on_litert(path, [[x]])[1][0], strict=True):
        assert_close(got, want)


def test_micro_takes_no_string_even_where_no_op_touches_it():
    assert "input (at 'x0:0'): it is a string" in refusal(*freeze(tf.identity, np.array([b"a"])), *MICRO)


@pytest.mark.parametrize(("mode", "least_db"), [("float16", 50), ("dynamic", 28), ("int8", 18)])
def test_the_gpu_takes_quantized_models(mode, least_db):
    def model(x):
        return block(tf.nn.conv1d(x, fixed(3, 32, 32) / 10, 1, "SAME") + fixed(32))

    runs = [[normal(1, 6, 32)] for _ in range(3)]
    converted = check_on(on_litert, [*GPU, *calibrated_apart(mode, runs)], model, runs, least_db=least_db)
    assert verdict(converted.path, *GPU)["runs_on_target"]


def test_the_edge_tpu_gets_depth_to_space_on_three_axes():
    runs = [[normal(1, 3, 5, 18)]]
    check_on(
        on_litert, [*EDGE, *calibrated_apart("int8", runs)], lambda x: tf.nn.depth_to_space(x, 3), runs, least_db=35
    )


def test_an_old_runtime_gets_no_transposed_operand_that_broadcasts():
    x, y = normal(4, 3, 5), normal(1, 3, 2)
    converted = convert(*freeze(lambda x, y: tf.matmul(x, y, transpose_a=True), x, y), "--min-runtime", "2.14")
    for ((got,),) in old_runtime.run(converted.path, [[x, y]]):
        np.testing.assert_allclose(got, x.transpose(0, 2, 1) @ y, atol=1e-5)
