"""Output is never lost or half there."""

import os
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from harness import BINARY, convert, normal, save, save_data, tf2lite


@pytest.fixture(scope="module")
def source():
    return save(tf.tanh, normal(1, 8))


def with_file_limit(blocks, command, folder):
    """Stands for a disk that fills."""
    script = f"trap '' XFSZ; ulimit -f {blocks}; exec '{BINARY}' {command}"
    return subprocess.run(["bash", "-c", script], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_stays_a_link(source, tmp_path, exists):
    (tmp_path / "store").mkdir()
    real, inner, link = tmp_path / "store/real.tflite", tmp_path / "store/inner", tmp_path / "link.tflite"
    if exists:
        real.write_bytes(b"old")
    inner.symlink_to("real.tflite")
    link.symlink_to("store/inner")
    assert tf2lite("convert", source, "-o", link).returncode == 0
    assert link.is_symlink() and inner.is_symlink() and real.read_bytes() == convert(source).path.read_bytes()


def test_a_circle_of_links_is_refused(source, tmp_path):
    link = tmp_path / "link.tflite"
    link.symlink_to(link.name)
    done = tf2lite("convert", source, "-o", link)
    assert done.returncode == 1 and "circle" in done.stderr and link.is_symlink()


def test_standard_output_gets_only_the_model(source, tmp_path):
    (tmp_path / "out").symlink_to("/proc/self/fd/1")
    done = subprocess.run([BINARY, "convert", source, "-o", tmp_path / "out"], capture_output=True, check=True)
    assert done.stdout == convert(source).path.read_bytes() and b"wrote" in done.stderr


@pytest.mark.parametrize(("command", "status"), [("inspect {0} --json", 1), ("diff {0} {0}", 2), ("ops", 1)])
def test_a_report_that_is_lost_is_a_failure(source, tmp_path, command, status):
    done = with_file_limit(0, command.format(source) + " >report", tmp_path)
    assert done.returncode == status and "cannot write to standard output" in done.stderr


def test_a_reader_that_has_gone_is_no_failure():
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([BINARY, "ops"], stdout=writer).returncode == 0
    os.close(writer)


def test_outputs_appear_together(source, tmp_path):
    """The limit lets the model and the recipe through, but not the array."""
    (tmp_path / "m.tflite").write_bytes(b"old")
    flags = f"--quantize int8 --calibration {save_data(x0=normal(4, 8))} --save-recipe r.json"
    assert with_file_limit(2, f"convert {source} -o m.tflite {flags} --c-array m.cc", tmp_path).returncode == 1
    assert [path.name for path in tmp_path.iterdir()] == ["m.tflite"] and (tmp_path / "m.tflite").read_bytes() == b"old"
    assert with_file_limit(2, f"convert {source} -o m.tflite {flags}", tmp_path).returncode == 0


def test_a_side_file_that_is_rewritten_meanwhile_gives_no_file(source, tmp_path):
    pipe, out, metadata = tmp_path / "samples.npz", tmp_path / "m.tflite", tmp_path / "metadata.json"
    os.mkfifo(pipe)
    metadata.write_text("{}")
    flags = ["--quantize", "int8", "--calibration", pipe, "--metadata", metadata]
    process = subprocess.Popen([BINARY, "convert", source, "-o", out, *flags], stderr=subprocess.PIPE, text=True)
    with pipe.open("wb") as samples:
        metadata.write_text("{ }")
        samples.write(save_data(x0=normal(4, 8)).read_bytes())
    assert "metadata.json has changed" in process.communicate()[1] and not out.exists()


@pytest.mark.parametrize("part", ["saved_model.pb", "variables/variables.data-00000-of-00001"])
def test_an_input_that_is_rewritten_meanwhile_gives_no_file(tmp_path, part):
    weights = tf.Variable(normal(8, 8))
    source = save(lambda x: x @ weights, normal(1, 8), holds=weights)
    pipe, out = tmp_path / "samples.npz", tmp_path / "m.tflite"
    os.mkfifo(pipe)
    os.utime(source / part, (0, 0))
    command = [BINARY, "convert", source, "-o", out, "--quantize", "int8", "--calibration", pipe]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    # The pipe opens once the conversion has come to its samples.
    with pipe.open("wb") as samples, (source / part).open("r+b") as file:
        file.write((source / part).read_bytes())
        file.flush()
        samples.write(save_data(x0=np.ones((4, 8))).read_bytes())
    assert f"{part} has changed" in process.communicate()[1] and process.returncode == 1 and not out.exists()


@pytest.mark.parametrize("part", ["saved_model.pb", "variables/variables.data-00000-of-00001"])
def test_an_input_that_is_cut_short_meanwhile_is_an_error_and_no_signal(tmp_path, part):
    weights = tf.Variable(normal(256, 256))
    bias = normal(256, 256)
    source = save(lambda x: x @ weights @ bias, normal(1, 256), holds=weights)
    pipe, out = tmp_path / "samples.npz", tmp_path / "m.tflite"
    os.mkfifo(pipe)
    command = [BINARY, "convert", source, "-o", out, "--quantize", "int8", "--calibration", pipe]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    with pipe.open("wb") as samples:
        (source / part).write_bytes(b"")
        samples.write(save_data(x0=normal(4, 256)).read_bytes())
    assert f"{part} has changed" in process.communicate()[1]
    assert process.returncode == 1 and list(tmp_path.iterdir()) == [pipe]


def test_a_check_of_a_file_that_is_cut_short_meanwhile_leaves_no_page(tmp_path):
    weights = normal(256, 256)
    source = save(lambda x: x @ weights, normal(1, 256))
    model, pipe = convert(source).path, tmp_path / "samples.npz"
    os.mkfifo(pipe)
    command = [BINARY, "verify", source, model, "--data", pipe, "--html", tmp_path / "page.html"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    with pipe.open("wb") as samples:
        model.write_bytes(b"")
        samples.write(save_data(x0=normal(1, 256)).read_bytes())
    assert "has changed" in process.communicate()[1]
    assert process.returncode == 2 and list(tmp_path.iterdir()) == [pipe]
