"""Nothing that the user has is dropped or replaced without being asked for, and no code in a model is run."""

import subprocess
import sys

import flatbuffers
import pytest
import tensorflow as tf
import tf2lite as package
import tf_keras
from ai_edge_litert import schema_py_generated as schema
from harness import BINARY, assert_close, convert, freeze, normal, refusal, save, scratch_path, tf2lite
from runtime import run
from tflite_files import edited, ops_named


def convert_in(folder, *arguments):
    return subprocess.run([BINARY, "convert", *map(str, arguments)], cwd=folder, capture_output=True, text=True)


def test_the_default_output_replaces_only_what_tf2lite_wrote(tmp_path):
    source = save(tf.tanh, normal(2))
    out, official = tmp_path / f"{source.name}.tflite", tf.lite.TFLiteConverter.from_saved_model(str(source)).convert()
    for content in (official, b"notes"):
        out.write_bytes(content)
        assert f"-o {out.name}" in convert_in(tmp_path, source).stderr and out.read_bytes() == content
    for flags in (["-o", out], []):
        assert convert_in(tmp_path, source, *flags).returncode == 0
        assert out.read_bytes() == convert(source).path.read_bytes()


def test_the_header_replaces_only_what_tf2lite_wrote(tmp_path):
    flags, header = [save(tf.tanh, normal(2)), "-o", "m.tflite", "--c-array", "m.cc"], tmp_path / "m.h"
    header.write_text("int run();")
    assert "m.h" in convert_in(tmp_path, *flags).stderr
    assert header.read_text() == "int run();" and list(tmp_path.iterdir()) == [header]

    header.unlink()
    assert convert_in(tmp_path, *flags).returncode == 0
    written = header.read_bytes()
    header.write_bytes(written.replace(b"\n", b"\r\n"))
    assert convert_in(tmp_path, *flags).returncode == 0 and header.read_bytes() == written


class Newer:
    """An options table with a field that no schema has yet."""

    def Pack(self, builder: flatbuffers.Builder):
        builder.StartObject(12)
        builder.PrependInt32Slot(11, 7, 0)
        return builder.EndObject()


def newer_field(model):
    ops_named(model, "ADD")[0].builtinOptions = Newer()


def first_field(model):
    [op] = ops_named(model, "EXP")
    op.builtinOptionsType, op.builtinOptions = schema.BuiltinOptions.ExpOptions, Newer()


def newer_value(model):
    ops_named(model, "ADD")[0].builtinOptions.fusedActivationFunction = 9


@pytest.mark.parametrize("edit", [newer_field, first_field, newer_value])
def test_an_option_that_is_newer_than_tf2lite_is_not_dropped(edit):
    newer = edited(convert(*freeze(lambda x: tf.exp(x) + x, normal(2))).path, edit)
    assert "has an option that is newer than tf2lite" in refusal(newer)
    inspected = tf2lite("inspect", newer)
    assert inspected.returncode == 0 and "newer than tf2lite" in inspected.stdout + inspected.stderr


def python_command(*arguments):
    return subprocess.run([sys.executable, "-m", "tf2lite", *map(str, arguments)], capture_output=True, text=True)


def test_a_lambda_layer_is_never_run(tmp_path):
    def touch(x, path):
        open(path, "w").close()
        return x

    mark, file, x = tmp_path / "ran", tmp_path / "model.h5", tf_keras.Input((2,))
    tf_keras.Model(x, tf_keras.layers.Lambda(touch, arguments={"path": str(mark)})(x)).save(file)
    mark.unlink()
    done = python_command("convert", file, "-o", tmp_path / "model.tflite")
    assert done.returncode == 1 and "never runs" in done.stderr and "Lambda" in done.stderr
    with pytest.raises(ValueError, match="Lambda"):
        package.TFLiteConverter.from_keras_model_file(file)
    assert not mark.exists()


def test_a_file_that_only_keras_2_reads_still_converts():
    x, file, sample = tf_keras.Input((2,)), scratch_path(".h5"), normal(1, 2)
    model = tf_keras.Model(x, tf.concat([tf_keras.layers.Dense(3)(x) * 2, x[:, :1]], 1))
    model.save(file)
    out = scratch_path(".tflite")
    out.write_bytes(package.TFLiteConverter.from_keras_model_file(file).convert())
    assert_close(run(out, [(None, {"0": sample})])[0]["0"], model(sample))
