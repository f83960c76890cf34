"""Whole models in every mode, from either source."""

import numpy as np
import pytest
import runtime
import tensorflow as tf
from harness import ROOT, convert, freeze, normal, refusal, save_data
from harness import scratch_path as scratch
from quantizing import (
    CALIBRATION,
    DIGITS,
    both_ways,
    fixed,
    flags_for,
    snr,
)
from tflite_files import load, operand_types

# Each mode's largest size as a share of the float file's, and the type of the dense weights.
MODES = {
    "float16": (0.56, "float32"),
    "dynamic": (0.36, "int8"),
    "dynamic --per-tensor": (0.36, "int8"),
    "int4": (0.28, "int4"),
    "int4 --per-tensor": (0.28, "int4"),
    "int8": (0.36, "int8"),
    "int8 --per-tensor": (0.33, "int8"),
    "int16x8": (0.36, "int8"),
    "int16x8 --per-tensor": (0.33, "int8"),
}


@pytest.fixture(scope="module")
def float_digits():
    return convert(DIGITS).path


@pytest.mark.parametrize("mode", MODES)
def test_the_sample_keeps_its_accuracy_from_either_source(mode, float_digits):
    (share, weights), test = MODES[mode], np.load(ROOT / "models/digits-test.npz")
    for source in (DIGITS, float_digits):
        converted = convert(source, *flags_for(mode))
        assert "so they are int8: CONV_2D" in converted.warnings if mode.startswith("int4") else not converted.warnings
        assert converted.report["bytes"] <= share * float_digits.stat().st_size
        assert operand_types(converted.path, "FULLY_CONNECTED")[0][1] == weights
        for [got] in both_ways(converted.path, [("serving_default", {"image": test["image"]})]):
            assert np.mean(got["probabilities"].argmax(1) == test["label"]) >= 0.98  # in float: 0.983
    scales = [t.quantization.scale for t in load(converted.path).subgraphs[0].tensors if t.quantization]
    assert mode == "float16" or all(len(scale) == 1 for scale in scales) == ("--per-tensor" in mode)


@pytest.mark.parametrize("mode", ["dynamic", "int8"])
def test_a_float16_file_quantizes_as_a_float_one(mode):
    test, converted = np.load(ROOT / "models/digits-test.npz"), convert(DIGITS, *flags_for("float16"))
    converted = convert(converted.path, *flags_for(mode))
    assert not converted.warnings and operand_types(converted.path, "FULLY_CONNECTED")[0][1] == "int8"
    for [got] in both_ways(converted.path, [("serving_default", {"image": test["image"]})]):
        assert np.mean(got["probabilities"].argmax(1) == test["label"]) >= 0.98
    assert "already quantized" in convert(converted.path, *flags_for("int4")).warnings


@pytest.mark.parametrize(("mode", "dtype"), [("int8", "int8"), ("int8", "uint8"), ("int16x8", "int16")])
def test_integer_inputs_and_outputs(mode, dtype):
    def model(x):
        y = tf.tanh(x)
        return [y, y, x, tf.sin(x), tf.argsort(tf.shape(x))]

    x = normal(1, 64)
    flags = [*flags_for(mode, save_data(arr_0=x)), "--input-type", dtype, "--output-type", dtype]
    converted = convert(*freeze(model, x), *flags)
    graph, limits = load(converted.path).subgraphs[0], np.iinfo(dtype)
    given, *results = (graph.tensors[index].quantization for index in [*graph.inputs, *graph.outputs])
    stored = np.round(x / given.scale[0] + given.zeroPoint[0]).clip(limits.min, limits.max).astype(dtype)
    for [got] in both_ways(converted.path, [(None, {"0": stored})]):
        assert [y.dtype.name for y in got.values()] == [dtype] * 4 + ["int32"]
        for y, by, want in list(zip(got.values(), results, model(x), strict=True))[:4]:
            assert snr((y.astype(np.float64) - by.zeroPoint[0]) * by.scale[0], want) > 30


def test_each_signature_is_calibrated_by_the_arrays_that_it_takes():
    module, path, data = tf.Module(), scratch(), {"a": normal(3, 8), "b": 9 * normal(5, 6)}
    module.first = tf.function(lambda a: {"y": a @ fixed(8, 4)}, input_signature=[tf.TensorSpec([None, 8], name="a")])
    module.second = tf.function(lambda b: {"y": b @ fixed(6, 4)}, input_signature=[tf.TensorSpec([None, 6], name="b")])
    tf.saved_model.save(module, str(path), signatures={"first": module.first, "second": module.second})
    converted = convert(path, *flags_for("int8", save_data(**data)), "--integer-only")
    assert list(converted.report["snr_db"]) == ["first: y", "second: y"]
    for first, second in both_ways(converted.path, [("first", {"a": data["a"]}), ("second", {"b": data["b"]})]):
        assert min(snr(first["y"], module.first(data["a"])["y"]), snr(second["y"], module.second(data["b"])["y"])) > 30
    for partial in ({"a": data["a"]}, {"a": data["a"], "b": normal(5, 7)}):
        assert "input 'b'" in refusal(path, *flags_for("int8", save_data(**partial)))


@pytest.mark.parametrize("mode", ["int8", "int16x8", "int8 --output-type uint8 --integer-only"])
def test_a_quantized_detector_finds_the_same_objects(mode):
    x = normal(4, 32, 32, 3)
    converted = convert(ROOT / "models/ssd", *flags_for(mode, save_data(image=x)))
    assert set(converted.report["snr_db"]) == {"boxes", "classes", "scores", "count"} and not converted.warnings
    calls = [("serving_default", {"image": x[:1]})]
    [want] = runtime.run(convert(ROOT / "models/ssd").path, calls)
    for [got] in both_ways(converted.path, calls):
        assert got["count"] == want["count"] and snr(got["scores"], want["scores"]) > 30


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--quantize", "int8"], "--calibration"),
        (["--quantize", "dynamic", "--block-size", "32"], "needs --quantize int4"),
        (["--quantize", "int4", "--block-size", "0"], "multiple of 32"),
        (["--quantize", "int4", "--block-size", "32", "--per-tensor"], "per tensor"),
        (["--calibration", CALIBRATION], "--calibration needs --quantize"),
        (["--quantize", "dynamic", "--input-type", "int8"], "needs --quantize int8"),
        ([*flags_for("int8"), "--output-type", "int16"], "needs --quantize int16x8"),
        ([*flags_for("int8"), "--min-snr", "nan"], "--min-snr"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, advice):
    assert advice in refusal(DIGITS, *flags)
