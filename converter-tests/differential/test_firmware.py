"""--c-array: g++ must take the files, and TFLite Micro must run the model in the arena that they name."""

import json
import re
import shutil
import subprocess

import keras
import numpy as np
import pytest
import runtime
import tensorflow as tf
import tf2lite as package
from consumers import arena, micro
from harness import ROOT, convert, export_keras, normal, refusal, save, save_data, scratch_path, tf2lite
from tflite_files import edited

DIGITS, SSD = ROOT / "models/digits", ROOT / "models/ssd"
MICRO = ["--target", "micro"]
layers = keras.layers


def folder():
    (path := scratch_path()).mkdir()
    return path


def sequential(shape, *stack):
    return export_keras(keras.Sequential([keras.Input(shape, batch_size=1), *stack])), (1, *shape)


def keyword_spotter():
    """DS-CNN, over 49 frames of 10 coefficients."""

    def block(convolution):
        return [convolution, layers.BatchNormalization(), layers.ReLU()]

    stack = block(layers.Conv2D(64, (10, 4), strides=2, padding="same"))
    for _ in range(4):
        stack += block(layers.DepthwiseConv2D(3, padding="same")) + block(layers.Conv2D(64, 1))
    return sequential((49, 10, 1), *stack, layers.GlobalAveragePooling2D(), layers.Dense(12))


def encoder_decoder():
    image = keras.Input((24, 24, 3), batch_size=1)
    skip = layers.Conv2D(8, 3, padding="same", activation="relu")(image)
    inner = layers.Conv2D(16, 3, padding="same", activation="elu")(layers.MaxPool2D()(skip))
    joined = layers.Concatenate()([layers.Conv2DTranspose(8, 2, strides=2)(inner), skip])
    return export_keras(keras.Model(image, layers.Conv2D(8, 1)(joined) + skip)), image.shape


def attention():
    tokens = keras.Input((16, 32), batch_size=1)
    mixed = layers.LayerNormalization()(tokens + layers.MultiHeadAttention(2, 16)(tokens, tokens))
    return export_keras(keras.Model(tokens, layers.Dense(4)(mixed))), tokens.shape


def stream():
    """A variable, a loop whose length depends on the data, and a branch."""
    history = tf.Variable(tf.ones([8, 64]))

    def step(x):
        history.assign(tf.concat([history[1:], x], 0))
        [y] = tf.while_loop(lambda y: tf.reduce_max(y) > 0.1, lambda y: [y * 0.5 + tf.sin(y) * 0.1], [history + 0.5])
        return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.tanh(y) * y, lambda: y - tf.reduce_mean(y, 0))

    return save(step, normal(1, 64), holds=history), (1, 64)


MODELS = {
    "digits": lambda: (DIGITS, (1, 16, 16, 1)),
    "keyword spotter": keyword_spotter,
    "LSTM": lambda: sequential((28, 28), layers.LSTM(20, return_sequences=True), layers.Flatten(), layers.Dense(10)),
    "GRU": lambda: sequential((10, 8), layers.GRU(16), layers.Dense(4)),
    "dense": lambda: sequential((1,), layers.Dense(16, "relu"), layers.Dense(16, "relu"), layers.Dense(1)),
    "encoder-decoder": encoder_decoder,
    "attention": attention,
    "detector": lambda: (SSD, (1, 32, 32, 3)),
    "stream": stream,
}


@pytest.mark.parametrize("name", MODELS)
def test_micro_runs_the_model_in_the_arena_and_little_is_spare(name):
    """With -s, this prints the figures of docs/microcontrollers.md."""
    source, shape = MODELS[name]()
    x = normal(8, *shape)
    for mode in ["float", "int8"][: 1 if name == "stream" else 2]:
        flags = ["--quantize", mode, "--calibration", save_data(arr_0=x)] if mode != "float" else []
        converted = convert(source, *MICRO, *flags, "--c-array", folder() / "model.cc")
        estimate, least = converted.report["c_array"]["arena_bytes"], arena.smallest(converted.path)
        print(f"\n| {name} | {mode} | {least:,} | {estimate:,} | {estimate / least:.2f} |", end="")
        assert least <= estimate <= 1.15 * least + 1024
        wanted = runtime.run(converted.path, [(None, {"0": run}) for run in x[:2]], xnnpack=False)
        for got, want in zip(micro.run(converted.path, [[run] for run in x[:2]], estimate), wanted, strict=True):
            for own, other in zip(got, want.values(), strict=True):
                tolerance = (1e-4 if mode == "float" else 0.05) * np.abs(other).max()
                np.testing.assert_allclose(own, other, atol=tolerance)


# It has only the methods that a test expects, and prints each call.
RESOLVER = """#pragma once
#include <stdio.h>
enum TfLiteStatus { kTfLiteOk, kTfLiteError };
#define ADD(name) TfLiteStatus name() { fprintf(stderr, #name " "); return ++used <= N ? kTfLiteOk : kTfLiteError; }
namespace tflite {
template <unsigned N> struct MicroMutableOpResolver { unsigned used = 0, capacity = N; METHODS };
}
"""
MAIN = """#include "header.h"
#include "header.h"
#include <stdint.h>
int main() {
  PREFIX_op_resolver resolver;
  if (PREFIX_add_ops(resolver) != kTfLiteOk) return 1;
  fprintf(stderr, "%u %zu %zu", resolver.capacity - resolver.used, PREFIX_arena_size, __alignof__(PREFIX_data));
  volatile uintptr_t address = reinterpret_cast<uintptr_t>(PREFIX_data);
  return address % 16 != 0 || fwrite(PREFIX_data, 1, PREFIX_data_size, stdout) != sizeof PREFIX_data;
}
"""


def check_compiles(converted, methods, spare=0):
    """Builds a program that prints the array, and calls each of `methods` once."""
    files, build = converted.report["c_array"], folder()
    (mock := build / "tensorflow/lite/micro/micro_mutable_op_resolver.h").parent.mkdir(parents=True)
    mock.write_text(RESOLVER.replace("METHODS", " ".join(f"ADD({method})" for method in methods)))
    (build / "main.cc").write_text(MAIN.replace("PREFIX", files["prefix"]))
    shutil.copy(files["header"], build / "header.h")
    strict = ["-std=c++11", "-trigraphs", "-pedantic", "-Wall", "-Wextra", "-Werror"]
    subprocess.run(["g++", *strict, "-I.", "main.cc", files["source"], "-o", "main"], cwd=build, check=True)
    done = subprocess.run([build / "main"], capture_output=True, check=True)
    *called, room, arena_bytes, alignment = done.stderr.decode().split()
    assert done.stdout == converted.path.read_bytes() and sorted(called) == sorted(methods)
    assert [int(room), int(arena_bytes), int(alignment)] == [spare, files["arena_bytes"], 16]


def test_the_array_is_the_file_and_the_resolver_has_its_ops():
    source = folder() / "digits.cc"
    int8 = ["--quantize", "int8", "--calibration", ROOT / "models/digits-calibration.npz", "--input-type", "int8"]
    converted = convert(DIGITS, *MICRO, *int8, "--c-array", source)
    methods = ["AddConv2D", "AddDepthwiseConv2D", "AddFullyConnected", "AddSoftmax", "AddDequantize"]
    check_compiles(converted, methods + ["AddReshape"] * ("RESHAPE" in converted.ops))
    header = source.with_suffix(".h").read_text()
    assert re.search(r'input\(0\) "image": int8 \[1, 16, 16, 1\], where real = 0.0039\d* \* \(stored \+ 128\)', header)
    summary = tf2lite("convert", converted.path, "-o", scratch_path(), "--c-array", source).stdout
    assert f"digits_data, for an arena of {converted.report['c_array']['arena_bytes']} bytes" in summary

    methods = ["AddConv2D", "AddReshape", "AddStridedSlice", "AddLogistic", "AddDetectionPostprocess"]
    check_compiles(convert(SSD, "--metadata", "{}", "--c-array", source), methods)


@pytest.mark.parametrize(
    ("name", "prefix"),
    [
        ("9 lives-v1.2", "model_9_lives_v1_2"),
        ("class", "class"),
        ("__模型__", "u6a21u578b"),
        ('"??=\n*\\', "model"),
    ],
)
def test_any_name_gives_valid_code(name, prefix):
    def rename(model):
        [signature] = model.signatureDefs
        signature.inputs[0].name, signature.outputs[0].name = "*/ /* \n#error \r\0 ü\u202e\\", "??/"
        code = model.operatorCodes[0]
        code.builtinCode, code.deprecatedBuiltinCode, code.customCode = 32, 32, '");\n#error ??/'

    plain = convert(save(lambda x: tf.cumsum(tf.sin(x)), normal(4))).path
    converted = convert(edited(plain, rename), "--c-array", folder() / f"{name}.cc")
    assert converted.report["c_array"]["prefix"] == prefix and "the app must add the custom op" in converted.warnings
    check_compiles(converted, ["AddCumSum"], spare=1)


def test_a_model_without_ops_compiles():
    check_compiles(convert(save(lambda x: x, normal(4)), "--c-array", folder() / "copy.cpp"), [], spare=1)


def test_a_model_that_micro_cannot_run_is_refused():
    out = folder()
    for model, flags in [(DIGITS, []), (save(lambda x: x**x, normal(4)), []), (SSD, ["--quantize", "float16"])]:
        assert "--target micro" in refusal(model, *flags, "--c-array", out / "model.cc")
    assert "POW" in refusal(save(lambda x: x**x, normal(4)), "--c-array", out / "model.cc")
    assert not list(out.iterdir())


def test_no_file_is_lost_or_left_half_written():
    out = folder()
    content = convert(SSD).path.read_bytes()
    for name in ["source.cc", "other.h"]:
        (out / name).write_bytes(content)
        assert "part of the model" in refusal(out / name, "--c-array", (out / name).with_suffix(".cc"))
    for name in ["a.h", "a.c", "a.tflite"]:
        assert "like model.cc" in refusal(SSD, "--c-array", out / name)
    header_as_model = tf2lite("convert", SSD, "-o", out / "a.h", "--c-array", out / ".." / out.name / "a.cc")
    assert header_as_model.returncode == 2 and "-o names the .tflite file" in header_as_model.stderr
    (out / "source.h").mkdir()
    assert "cannot write" in refusal(SSD, "--c-array", out / "source.cc")
    assert "cannot write" in refusal(SSD, "--c-array", out / "absent/model.cc")
    assert sorted(path.name for path in out.iterdir()) == ["other.h", "source.cc", "source.h"]
    assert (out / "source.cc").read_bytes() == (out / "other.h").read_bytes() == content


def test_python_writes_what_the_command_does():
    ours, theirs, about = folder(), folder(), {"labels": ["a", "b", "c"], "mean": 0, "std": 255}
    content, report = package.convert(SSD, c_array=ours / "ssd.cc", metadata=about)
    converted = convert(SSD, "--c-array", theirs / "ssd.cc", "--metadata", json.dumps(about))
    assert content == converted.path.read_bytes() and report["metadata"] == converted.report["metadata"]
    assert report["c_array"]["arena_bytes"] == converted.report["c_array"]["arena_bytes"]
    assert all((ours / name).read_bytes() == (theirs / name).read_bytes() for name in ["ssd.cc", "ssd.h"])
    with pytest.warns(UserWarning, match="only with 'mean' and 'std'"):
        assert package.convert(SSD, metadata=True).report["metadata"]["name"] == "object detector"
