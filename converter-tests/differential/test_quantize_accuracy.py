"""The traps that cost accuracy, its measurement and its repair."""

import numpy as np
import pytest
import tensorflow as tf
from harness import convert, freeze, integers, normal, refusal, save, save_data
from harness import scratch_path as scratch
from quantizing import (
    DIGITS,
    fixed,
    flags_for,
    image,
    images,
    integer_modes,
    positive,
    quantized,
    worst_snr,
)
from tflite_files import operand_types


@integer_modes
@pytest.mark.parametrize("flags", [[], ["--per-tensor"]], ids=str)
@pytest.mark.parametrize("gains", [[0, 1e-12, 1e-6, 1], [0, 0, 0, 0], [1e-9] * 4], ids=str)
def test_dead_channels_keep_their_bias(mode, flags, gains):
    def model(x):
        return tf.nn.conv2d(x, fixed(3, 3, 4, 4) * np.float32(gains), 1, "SAME") + np.float32([30, -20, 10, 1])

    quantized(model, image, mode, "--integer-only", *flags, least=35)


@integer_modes
def test_a_tensor_that_is_always_zero(mode):
    def model(x, y):
        dead = tf.nn.relu(-tf.abs(x) - 1)
        return [dead, dead + y, dead * y + y, dead @ fixed(4, 4) + fixed(4), tf.nn.softmax(dead), tf.sigmoid(dead)]

    quantized(model, images, mode, "--integer-only", least=30)


def joined(x):
    return tf.concat([tf.tanh(x), 1000 * tf.sigmoid(x)], -1) @ np.concatenate([fixed(4, 9), fixed(4, 9) / 1000])


def dominated(x):
    """One score is so far from the others that they all round alike."""
    return tf.nn.softmax(x @ fixed(4, 4) + np.float32([[-3000, 1, 2, 3]] * 6) * (1 + np.arange(6))[:, None]) @ fixed(
        4, 5
    )


def with_infinity_inside(x):
    return tf.sigmoid(tf.where([True, False, True, True], x, -np.inf))


def with_nan_inside(x):
    return tf.where(tf.math.is_nan(root := 2 * tf.sqrt(x)), x, root)


@integer_modes
@pytest.mark.parametrize("model", [joined, dominated, with_infinity_inside, with_nan_inside])
def test_what_integers_cannot_hold_stays_float(model, mode):
    quantized(model, image, mode, least=22)


def keep(flags):
    return tf.cast(flags > 0, tf.float32)


MASKS = {
    "constant": lambda scores, _: scores + np.where(fixed(6, 4) > 0.8, np.float32(-1e9), 0),
    "added": lambda scores, x: scores + (1 - keep(x)) * -1e9,
    "subtracted": lambda scores, x: scores - 1e9 * (1 - keep(x)),
    "chosen": lambda scores, x: tf.where(x > 0, scores, -1e9),
    "infinite": lambda scores, _: tf.where([True, False, True, True], scores, -np.inf),
}


@integer_modes
@pytest.mark.parametrize("mask", MASKS)
def test_a_softmax_mask_needs_no_float(mask, mode):
    def model(x, flags):
        return [tf.nn.softmax(MASKS[mask](x @ fixed(4, 4) * gain, flags)) for gain in (1, 0.5)]

    def draw():
        return [image(), integers(0, 4, 1, 1, 6, 4) * (np.arange(6, dtype=np.int32) < 5)[:, None]]

    assert not quantized(model, draw, mode, "--integer-only", least=25 if mode == "int8" else 36).warnings


def test_a_shift_by_part_of_a_step_leaves_no_bias():
    x = np.linspace(-2, 2, 1 << 12, dtype=np.float32)
    quantized(lambda x: tf.reduce_mean(tf.tanh(x + 4.4 * 4 / 255)), lambda: x, "int8", least=30, samples=1)


def test_a_repair_names_the_cause_and_leaves_the_rest_integer():
    converted = quantized(dominated, image, "int8", least=26)
    assert 1 <= len(converted.report["kept_float"]) <= 2 and "ADD" in converted.warnings
    assert [types[0] for types in operand_types(converted.path, "FULLY_CONNECTED")] == ["int8", "int8"]


def test_a_collapse_behind_a_class_index_is_repaired():
    assert quantized(lambda x: tf.argmax(dominated(x), -1), image, "int8", least=8).report["kept_float"]


@integer_modes
def test_a_guarded_division_survives_a_zero_that_calibration_never_saw(mode):
    def model(x):
        return x / (tf.reduce_sum(tf.abs(x), -1, keepdims=True) + 1e-7)

    converted = quantized(model, positive, mode, least=25)
    assert worst_snr(converted.path, model, [[0 * image()]]) > 25


def test_a_goal_keeps_ops_in_float():
    plain, better = (convert(DIGITS, *flags_for("int8"), *flags) for flags in ([], ["--min-snr", "60"]))
    assert plain.report["snr_db"]["probabilities"] < 60 <= better.report["snr_db"]["probabilities"]
    assert better.report["kept_float"] and not plain.report["kept_float"]
    missed = refusal(DIGITS, *flags_for("int8"), "--min-snr", "60", "--integer-only")
    assert "does not reach --min-snr 60" in missed and "collapses" not in missed


def test_the_reported_ratio_is_the_runtimes():
    def model(x):
        return tf.tanh(x @ fixed(4, 8)) @ fixed(8, 3)

    x = image()
    converted = convert(*freeze(model, x), *flags_for("int8", save_data(x0=x)))
    assert [*converted.report["snr_db"].values()] == [pytest.approx(worst_snr(converted.path, model, [[x]]), abs=0.5)]


def test_ops_stay_float_by_name_or_path():
    def model(x):
        return tf.matmul(tf.tanh(x @ fixed(4, 8)), fixed(8, 3), name="head_logits")

    for pattern, types in (("FULLY_CONNECTED", ["float32"] * 2), ("he*logits", ["int8", "float32"])):
        converted = quantized(model, lambda: normal(5, 4), "int8", "--keep-float", pattern, least=25)
        assert [own[1] for own in operand_types(converted.path, "FULLY_CONNECTED")] == types
    assert "no op matches 'tail'" in quantized(model, image, "int8", "--keep-float", "tail", least=25).warnings


def test_integer_only_names_an_op_without_a_kernel():
    model = save(tf.sin, image())
    assert "SIN '" in refusal(model, *flags_for("int8", save_data(x0=image())), "--integer-only")


def test_the_page_ranks_the_layers_and_names_what_stays_float():
    page = scratch(".html")
    quantized(dominated, image, "int8", "--html", page, least=26)
    text = page.read_text()
    assert "Layers, worst first" in text and "FULLY_CONNECTED" in text and "<svg" in text
    assert "stays in float" in text
