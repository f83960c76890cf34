"""What samples gain over plain rounding. Every file is scored on the real runtime, on other samples."""

import numpy as np
import pytest
import runtime
import tensorflow as tf
from consumers import old_runtime
from harness import convert, integers, normal, rng, save, save_data
from quantizing import Trial, correlated, fixed, snr
from test_targets import on_micro
from tflite_files import load, operand_types, ops_named

PLAIN = ["--effort", "fast", "--min-snr", "-inf"]
ANY = ["--min-snr", "-inf"]
SIZES = np.float32(np.geomspace(0.01, 1, 16))


def conv(x, filters, bias=0.0):
    return tf.nn.conv2d(x, filters, 1, "SAME") + bias


def depthwise(x, filters):
    return tf.nn.depthwise_conv2d(x, filters, [1] * 4, "SAME")


def hard_swish(x):
    return x * tf.nn.relu6(x + 3) * (1 / 6)


def excited(x):
    return x * tf.sigmoid(conv(tf.reduce_mean(x, [1, 2], keepdims=True), fixed(1, 1, 16, 16)))


def uneven(between):
    """The first layer's channels differ a hundredfold, and the second makes them matter alike."""

    def model(x):
        x = between(conv(x, fixed(3, 3, 4, 16) / 6 * SIZES, fixed(16) / 4 * SIZES))
        return conv(depthwise(x, fixed(3, 3, 16, 1) / 3 / SIZES[:, None]), fixed(1, 1, 16, 8) / 4)

    return Trial(model, lambda count: normal(count, 8, 8, 4), samples=64, scored=16)


def with_shortcut(x):
    inner = tf.nn.relu(conv(x, fixed(1, 1, 16, 16) / 4 / SIZES[:, None]))
    return tf.nn.relu(x + conv(inner, fixed(3, 3, 16, 16) / 12 * SIZES))


@pytest.mark.parametrize(
    "between",
    [
        tf.nn.relu,
        tf.nn.relu6,
        with_shortcut,
        lambda x: excited(tf.nn.relu(x)),
        lambda x: tf.nn.max_pool2d(tf.pad(tf.nn.leaky_relu(x), [[0, 0], [1, 1], [2, 0], [0, 0]]), 2, 2, "VALID"),
    ],
    ids=["relu", "relu6", "shortcut", "excitation", "pool"],
)
def test_uneven_channels_are_equalized_for_free(between):
    trial = uneven(between)
    plain, tuned = trial.convert("int8", *PLAIN), trial.convert("int8", "--integer-only")
    assert trial.snr(tuned) > max(trial.snr(plain) + 10, 25)
    assert tuned.ops == plain.ops and not tuned.warnings


@pytest.mark.parametrize("gate", [hard_swish, tf.nn.silu])
def test_channels_are_equalized_through_a_gate(gate):
    trial = uneven(gate)
    tuned = trial.convert("int8", "--integer-only")
    assert trial.snr(tuned) > max(trial.snr(trial.convert("int8", *PLAIN)) + 10, 25)
    assert not tuned.warnings


def test_a_channel_that_reaches_six_keeps_its_cap():
    trial = uneven(lambda x: tf.nn.relu6(8 * x))
    assert trial.snr(trial.convert("int8", "--integer-only")) > 25


def test_channels_that_an_output_shows_are_left_as_they_are():
    def model(x):
        hidden = tf.nn.relu(conv(x, fixed(1, 1, 4, 16) * SIZES))
        return tf.concat([hidden, conv(hidden, fixed(1, 1, 16, 4))], -1)

    trial = Trial(model, lambda count: normal(count, 8, 8, 4), scored=16)
    assert trial.snr(trial.convert("int8", *ANY)) > 30


def test_channels_that_are_small_by_chance_are_not_enlarged():
    """Each feature is large in a few samples only, so the calibration has missed many of them."""

    def draw(count):
        return np.abs(normal(count, 256)) * np.where(rng.random((count, 256)) < 0.02, np.float32(30), np.float32(1))

    trial = Trial(lambda x: tf.nn.relu(x @ np.eye(256, dtype=np.float32)) @ fixed(256, 16), draw, samples=40)
    assert trial.snr(trial.convert("int8", *ANY)) > trial.snr(trial.convert("int8", *PLAIN)) - 1


def test_a_range_gives_up_a_lone_extreme():
    trial = Trial(
        lambda x: conv(x * x * x, fixed(1, 1, 32, 4)),
        lambda count: np.float32(rng.uniform(0.7, 1, (count, 64, 64, 32))),
        samples=32,
        scored=2,
    )
    samples = np.load(trial.data)["x0"]
    samples[3, 5, 7, 9] = 1.4
    trial.data = save_data(x0=samples)

    def input_scale(converted):
        file = load(converted.path)
        return file.subgraphs[0].tensors[ops_named(file, "CONV_2D")[0].inputs[0]].quantization.scale[0]

    plain, tuned = trial.convert("int8", *PLAIN), trial.convert("int8", *ANY)
    assert input_scale(tuned) < 0.75 * input_scale(plain) and trial.snr(tuned) > trial.snr(plain)


def normalized(x, gains, shifts):
    mean, variance = tf.nn.moments(x, [-1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-5) * gains + shifts


OUTLIERS = np.where(np.arange(64) % 16 == 3, np.float32(60), np.float32(1))


def test_outliers_behind_a_normalization_move_into_the_weights():
    def model(x):
        return normalized(x, OUTLIERS, 3 * (OUTLIERS - 1)) @ (fixed(64, 64) / OUTLIERS[:, None]) + fixed(64)

    trial = Trial(model, lambda count: normal(count, 8, 64), scored=16)
    plain, tuned = trial.convert("dynamic", *PLAIN), trial.convert("dynamic")
    assert trial.snr(tuned) > trial.snr(plain) + 15
    assert tuned.ops == plain.ops


@pytest.mark.parametrize("mode", ["dynamic", "int8", "int16x8", "int4"])
def test_a_tied_embedding_is_stored_once_and_still_looks_up_its_rows(mode):
    table = tf.constant(fixed(1024, 64) / np.sqrt(OUTLIERS))

    def model(ids):
        hidden = normalized(tf.gather(table, ids), np.sqrt(OUTLIERS), OUTLIERS - 1)
        return tf.matmul(tf.reshape(hidden, [-1, 64]), table, transpose_b=True)[None]

    trial = Trial(model, lambda count: integers(0, 1024, count, 16), scored=8)
    converted = trial.convert(mode, *ANY)
    assert converted.report["bytes"] < (0.5 if mode == "int4" else 1) * 1024 * 64 + 56_000
    assert converted.ops["EMBEDDING_LOOKUP"] == 1
    assert trial.snr(converted) > (15 if mode == "int4" else 25)


def test_a_large_table_has_eight_bits_beside_int16():
    trial = Trial(lambda ids: tf.tanh(tf.gather(fixed(2048, 64), ids)), lambda count: integers(0, 2048, count, 16))
    converted = trial.convert("int16x8")
    assert converted.report["bytes"] < 1.1 * 2048 * 64 and trial.snr(converted) > 33


def layers(x):
    hidden = tf.nn.relu(x @ (fixed(128, 96) / 11) + fixed(96) / 4)
    return hidden @ (fixed(96, 32) / 10) + fixed(32)


@pytest.mark.parametrize("mode", ["int4", "int4 --block-size 32", "int4 --per-tensor", "int8x4"])
def test_fitted_rounding_beats_the_nearest_step(mode):
    trial = Trial(layers, correlated(128), samples=512)
    blind = convert(trial.source, "--quantize", "int4", *mode.split()[1:])
    fitted = trial.convert(mode, *ANY)
    assert [types[1] for types in operand_types(fitted.path, "FULLY_CONNECTED")] == ["int4"] * 2
    assert trial.snr(fitted) > trial.snr(blind) + 4
    assert fitted.report["snr_db"]["y"] < trial.snr(fitted) + 1.5


def small_cnn(x):
    x = tf.nn.relu(tf.nn.conv2d(x, fixed(3, 3, 8, 24) / 8, 2, "SAME") + fixed(24) / 4)
    x = tf.nn.relu(tf.nn.conv2d(x, fixed(2, 3, 24, 16) / 12, 1, "VALID", dilations=[2, 1]) + fixed(16) / 4)
    return tf.reshape(x, [1, -1]) @ (fixed(96, 16) / 10)


def smooth_images(count):
    return np.float32(tf.image.resize(normal(count, 3, 3, 2), [10, 8])) @ fixed(2, 8) + normal(count, 10, 8, 8) / 20


def test_int4_convolutions_need_samples():
    trial = Trial(small_cnn, smooth_images, samples=256)
    blind = convert(trial.source, "--quantize", "int4")
    assert [types[1] for types in operand_types(blind.path, "CONV_2D")] == ["int8"] * 2
    assert "with --calibration they can be int4" in blind.warnings

    fitted = trial.convert("int4", *ANY)
    assert [types[1] for types in operand_types(fitted.path, "CONV_2D")] == ["int4"] * 2
    assert trial.snr(fitted) > 22


def test_a_language_models_last_layer_needs_samples_for_int4():
    source = save(lambda x: tf.nn.relu(x @ fixed(32, 32)) @ fixed(32, 4096), normal(1, 32))
    converted = convert(source, "--quantize", "int4")
    assert [types[1] for types in operand_types(converted.path, "FULLY_CONNECTED")] == ["int4", "int8"]


@pytest.mark.parametrize(
    ("flags", "run"),
    [(["--target", "micro"], on_micro), (["--min-runtime", "2.14"], old_runtime.run)],
    ids=["micro", "2.14"],
)
def test_int4_weights_beside_int8_run_on_other_runtimes(flags, run):
    trial = Trial(small_cnn, smooth_images, samples=256, scored=16)
    converted = trial.convert("int8x4", *ANY, *flags)
    assert [types[:2] for types in operand_types(converted.path, "CONV_2D")] == [["int8", "int4"]] * 2
    for results in run(converted.path, [[x[None]] for x in trial.test]):
        assert snr(np.concatenate([outputs[0] for outputs in results]), trial.wanted) > 19


def test_fitting_keeps_the_zeros_of_pruned_weights():
    weights = fixed(128, 64) * (fixed(64, 128).T > 0.5)
    trial = Trial(lambda x: x @ weights + fixed(64), correlated(128), samples=256)
    file = load(trial.convert("int8").path)
    stored = file.subgraphs[0].tensors[ops_named(file, "FULLY_CONNECTED")[0].inputs[1]]
    assert not file.buffers[stored.buffer].data.reshape(64, 128)[weights.T == 0].any()


def test_weights_that_two_layers_share_stay_one():
    shared = tf.constant(fixed(128, 128) / 11)
    trial = Trial(lambda x: tf.nn.relu(x @ shared) @ shared, correlated(128))
    assert trial.convert("dynamic").report["bytes"] < 1.4 * 128 * 128


def test_a_stream_is_fitted_with_its_state():
    state = tf.Variable(tf.zeros([1, 128]))

    def step(x):
        return {"y": layers(state.assign(0.5 * state + x))}

    draw = correlated(128)
    source, test = save(step, draw(1), holds=[state]), draw(64)
    wanted = np.concatenate([step(x[None])["y"] for x in test])

    def score(*flags):
        calls = [("serving_default", {"x0": x[None]}) for x in test]
        results = runtime.run(convert(source, "--quantize", "int4", *flags).path, calls)
        return snr(np.concatenate([run["y"] for run in results]), wanted)

    assert score("--calibration", save_data(x0=draw(512)), *ANY) > score() + 4


@pytest.mark.parametrize("mode", ["int8", "int4", "dynamic --min-snr 45"])
def test_any_number_of_threads_gives_the_same_file(mode):
    """The weights span many chunks, bands and panels."""

    def model(x):
        return tf.nn.relu(conv(x, fixed(3, 3, 32, 520) / 17, 0.1)) @ (fixed(520, 48) / 23)

    trial = Trial(model, lambda count: normal(count, 3, 3, 32) * np.tile(SIZES, 2), samples=21, scored=1)
    files = {trial.convert(mode, "--threads", threads).path.read_bytes() for threads in (1, 2, 5)}
    assert len(files) == 1


def test_the_ends_of_a_symmetric_range_lie_on_steps():
    """Halfway between two, XNNPACK and the built-in kernels round a clamped value differently."""
    trial = Trial(lambda x: x - tf.asin(tf.clip_by_value(x, -0.99, 0.99)), lambda count: normal(count, 36))
    converted = trial.convert("int8")
    assert trial.snr(converted) > converted.report["snr_db"]["y"] - 3


@pytest.mark.parametrize("keepdims", [True, False])
def test_a_variance_in_int16_keeps_small_rows_beside_an_outlier(keepdims):
    def model(x):
        variance = tf.reduce_mean(tf.math.squared_difference(x, 0.1), -1, keepdims)
        return variance[:, 1:]

    def draw(count):
        x = np.sin(normal(count, 4, 256))
        x[:, 0, 0] = 200
        return x

    trial = Trial(model, draw, samples=16, scored=8)
    assert trial.snr(trial.convert("int16x8", "--integer-only", "--min-snr", 0)) > 35
