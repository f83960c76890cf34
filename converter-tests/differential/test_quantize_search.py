"""Goals that decide the precision of each op, and recipes that state it."""

import json

import numpy as np
import pytest
import tensorflow as tf
from harness import convert, normal, refusal, save, scratch_path
from quantizing import Trial, fixed
from tflite_files import operand_types

WIDTH = 64


def dense(x, name, weights):
    with tf.name_scope(name):
        return x @ weights


def branches(x):
    """Three layers of one size, whose results matter ever less."""
    parts = [dense(tf.tanh(x + at), name, fixed(WIDTH, 128 + at)[:, :128] / 8) for at, name in enumerate("abc")]
    return tf.tanh(parts[0]) / 100 + tf.tanh(parts[1]) + tf.tanh(parts[2]) / 10


@pytest.fixture(scope="module")
def trial():
    return Trial(branches, lambda count: normal(count, WIDTH))


@pytest.fixture(scope="module")
def classifier():
    def model(x):
        return tf.nn.relu(x @ (fixed(WIDTH, 128) / 8)) @ (fixed(128, 12) / 2)

    return Trial(model, lambda count: normal(count, WIDTH), samples=600, scored=600)


def weight_types(converted):
    return [types[1] for types in operand_types(converted.path, "FULLY_CONNECTED")]


def recipe(*rules, **fields):
    path = scratch_path(".json")
    path.write_text(json.dumps({"format": 1, "rules": rules, **fields}))
    return path


def test_a_floor_raises_only_the_layer_that_matters(trial):
    converted = trial.convert("int4", "--min-snr", 28)
    assert weight_types(converted) == ["int4", "int8", "int4"]
    assert trial.snr(converted) > 27 and "are dynamic: FULLY_CONNECTED 'b/" in converted.warnings


def test_a_floor_never_goes_below_the_mode(trial):
    assert weight_types(trial.convert("dynamic", "--min-snr", 5)) == ["int8"] * 3


@pytest.mark.parametrize("mode", ["dynamic", "int4", "float16"])
def test_a_size_buys_bits_where_they_matter(trial, mode):
    smallest = trial.convert("int4", "--min-snr", 0).report["bytes"]
    one, two = (trial.convert(mode, "--max-size", smallest + room) for room in (5000, 9000))
    assert one.report["bytes"] <= smallest + 5000 and two.report["bytes"] <= smallest + 9000
    assert weight_types(one) == ["int4", "int8", "int4"] and weight_types(two) == ["int4", "int8", "int8"]
    assert trial.snr(two) > trial.snr(one) + 1


def test_a_size_below_int8_gives_int4_weights_to_integer_kernels(trial):
    most = trial.convert("int8").report["bytes"] - 3000
    converted = trial.convert("int8", "--max-size", most, "--integer-only")
    assert converted.report["bytes"] <= most and weight_types(converted)[0] == "int4"
    assert trial.snr(converted) > 28


def test_a_size_leaves_room_for_metadata(trial):
    metadata = json.dumps({"description": "x" * 3000})
    most = trial.convert("dynamic").report["bytes"] + 100
    assert trial.convert("dynamic", "--max-size", most, "--metadata", metadata).report["bytes"] <= most


def test_a_goal_out_of_reach_says_how_near_it_came(trial):
    smallest = trial.convert("int4", "--min-snr", 0).report["bytes"]
    message = refusal(trial.source, *trial.flags("dynamic"), "--max-size", "2kB")
    assert "does not fit --max-size 2000" in message
    assert int(message.split("has ")[1].split()[0]) == convert(trial.source, "--quantize", "int4").report["bytes"]

    message = refusal(trial.source, *trial.flags("int4"), "--max-size", smallest + 500, "--min-snr", 40)
    assert "does not reach --min-snr 40: at best" in message and "raise --max-size" in message
    assert "--calibration" in refusal(trial.source, "--quantize", "dynamic", "--max-size", 2000)


def test_a_floor_on_agreement(classifier):
    plain, better = classifier.convert("int4", "--min-snr", 0), classifier.convert("int4", "--min-agreement", "97%")
    assert classifier.agreement(plain) < 0.92 and classifier.agreement(better) > 0.95
    assert better.report["accuracy"][0]["top1_agreement"] >= 0.97


def test_a_floor_on_agreement_needs_an_output_that_has_one():
    trial = Trial(lambda x: tf.tanh(x @ fixed(WIDTH, 4)), lambda count: normal(count, WIDTH))
    assert "no output reads as classes" in refusal(trial.source, *trial.flags("int8"), "--min-agreement", 0.9)
    assert "needs --calibration" in refusal(trial.source, "--quantize", "dynamic", "--min-agreement", 0.9)


def test_a_collapse_is_judged_by_the_classes():
    """An offset that changes no decision makes the ratio look healthy, and leaves int8 few steps for the rest."""
    offsets = np.float32([[800], [-800]])

    def model(x):
        return tf.reshape(x @ (fixed(WIDTH, 2000) / 2), [2, 1000]) + offsets

    trial = Trial(lambda x: model(x)[None], lambda count: normal(count, WIDTH), samples=32)
    lossy = trial.convert("int8", "--min-snr", 30)
    assert trial.snr(lossy) > 30 and trial.agreement(lossy) < 0.6
    assert trial.agreement(trial.convert("int8")) > 0.85
    assert "collapses" in refusal(trial.source, *trial.flags("int8"), "--target", "edgetpu")


@pytest.mark.parametrize("flags", [["--integer-only"], ["--integer-only", "--target", "micro"]], ids=str)
def test_int16_repairs_a_model_that_must_be_integer(flags):
    def model(x):
        wide = tf.concat([x * 300, tf.tanh(x)], -1)
        return (wide @ np.float32(np.eye(16)[:, 8:])) @ fixed(8, 4)

    trial = Trial(model, lambda count: normal(count, 8))
    converted = trial.convert("int8", *flags)
    assert trial.snr(converted) > 25 and "are int16x8" in converted.warnings and not converted.report["kept_float"]


def test_a_saved_recipe_gives_the_same_file(trial):
    path = scratch_path(".json")
    searched = trial.convert("int4", "--min-snr", 28, "--save-recipe", path)
    assert json.loads(path.read_text()) == {
        "format": 1,
        "quantize": "int4",
        "rules": [{"precision": "int4"}, {"op": "FULLY_CONNECTED", "name": "b/matmul", "precision": "dynamic"}],
    }
    again = convert(trial.source, "--recipe", path, "--calibration", trial.data)
    assert again.path.read_bytes() == searched.path.read_bytes()


def test_rules_pick_ops_by_type_and_name(trial):
    rules = [
        {"op": "fully_connected", "precision": "float"},
        {"name": "b/*", "precision": "int16x8"},
        {"op": "FULLY_CONNECTED", "nth": 2, "precision": "int8x4"},
        {"name": "matmul", "precision": "dynamic"},
    ]
    converted = trial.convert("int8", "--recipe", recipe(*rules))
    types = [own[:2] for own in operand_types(converted.path, "FULLY_CONNECTED")]
    assert types == [["float32", "float32"], ["int16", "int8"], ["int8", "int4"]]
    assert trial.snr(converted) > 28 and "rule 4 matches no op" in converted.warnings


def test_a_search_leaves_a_rule_alone(trial):
    pinned = recipe({"name": "b/*", "precision": "int4"})
    assert "does not reach" in refusal(trial.source, *trial.flags("int4"), "--recipe", pinned, "--min-snr", 35)


def test_a_rule_gives_a_convolution_four_bits_without_samples():
    source = save(lambda x: tf.nn.conv2d(x, fixed(3, 3, 16, 16), 1, "SAME"), normal(1, 4, 4, 16))
    converted = convert(source, "--recipe", recipe({"op": "CONV_2D", "precision": "int4"}, quantize="int4"))
    assert operand_types(converted.path, "CONV_2D")[0][1] == "int4"


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"format": 2, "other": 1}, "use a newer tf2lite"),
        ({"rules": [{"precision": "int3"}]}, "'int3' is none of"),
        ({"rules": [{"node": "a", "precision": "float"}]}, "unknown field `node`"),
        ({"rules": [{"precision": "int8"}]}, "needs an integer mode"),
    ],
)
def test_a_mistaken_recipe_is_refused(trial, fields, advice):
    assert advice in refusal(trial.source, "--quantize", "dynamic", "--recipe", recipe(**fields))


def test_a_recipe_does_not_replace_what_is_read(trial):
    assert "--calibration" in refusal(trial.source, *trial.flags("int8"), "--save-recipe", trial.data)


def test_a_size_with_room_to_spare_names_what_it_raises(trial):
    assert "--max-size leaves room, so these ops" in trial.convert("int8", "--max-size", "1MB").warnings


def test_four_bits_that_the_runtime_lacks_are_named(trial):
    converted = trial.convert("int8x4", "--min-runtime", "2.5")
    assert "keep more bits: FULLY_CONNECTED (3)" in converted.warnings and weight_types(converted) == ["int8"] * 3
