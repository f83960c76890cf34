"""Limits of single kernels on TFLite Micro and the GPU delegate, and what a file states about its runtime."""

import io
import zipfile

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from consumers import micro
from harness import assert_close, check, convert, freeze, normal, refusal, rng, save, scratch_path
from harness import tf2lite as command
from quantizing import fixed
from test_custom_ops import annotation
from test_targets import GPU, MICRO, calibrated, check_on, on_litert, on_micro, verdict


def with_zeros(scale):
    x = normal(4, 16) * np.float32(scale)
    x[:, ::2] = 0
    return x


def peaked_and_flat(classes):
    return np.concatenate([6 * normal(4, classes), np.zeros((1, classes), np.float32)])


@pytest.mark.parametrize(
    ("function", "draw", "mode"),
    [
        (tf.nn.softmax, lambda: peaked_and_flat(1000), "int8"),
        (tf.nn.softmax, lambda: with_zeros(1e-9), "int8"),
        (tf.nn.log_softmax, lambda: 0.01 * normal(2, 5000), "int8"),
        (tf.tanh, lambda: with_zeros(3000), "int8"),
        (tf.sigmoid, lambda: with_zeros(3000), "int8"),
        (tf.nn.relu6, lambda: with_zeros(3000), "int8"),
        (tf.nn.relu6, lambda: with_zeros(1e-9), "int16x8"),
    ],
)
def test_micro_gets_no_integer_op_that_it_aborts_on_or_gets_wrong(function, draw, mode):
    samples = [[draw()] for _ in range(7)]
    check_on(on_micro, [*MICRO, *calibrated(mode, samples)], function, [[draw()]], least_db=15)


def test_a_long_softmax_stays_in_integers_where_it_must():
    runs = [[peaked_and_flat(1000)]]
    flags = [*MICRO, *calibrated("int8", [[peaked_and_flat(1000)] for _ in range(7)]), "--integer-only"]
    for run in (on_micro, on_litert):
        check_on(run, flags, tf.nn.softmax, runs, least_db=15)


def test_micro_averages_over_six_axes():
    check_on(on_micro, MICRO, tf.reduce_mean, [[normal(2, 2, 3, 2, 2, 3) + 1]])


def detector(most=3, per_box=1, regular="false", side=0.1):
    options = {f"{axis}_scale": "f: 5" for axis in "yxhw"}
    options |= {"max_detections": f"i: {most}", "max_classes_per_detection": f"i: {per_box}", "num_classes": "i: 3"}
    options |= {"nms_score_threshold": "f: 0.1", "nms_iou_threshold": "f: 0.5", "use_regular_nms": f"b: {regular}"}
    text = annotation("TFLite_Detection_PostProcess", **options)
    dummy = tf.function(lambda *_: [tf.zeros([1]) for _ in range(4)], experimental_implements=text, autograph=False)
    anchors = tf.constant([[(row + 0.5) / 6, 0.5, side, side] for row in range(6)])
    return save(lambda boxes, scores: dummy(boxes, scores, anchors), normal(1, 6, 4), normal(1, 6, 3))


def test_micro_refuses_the_detectors_that_its_kernel_fails_on():
    assert "max_classes_per_detection" in refusal(detector(per_box=2), *MICRO)
    assert "overruns a buffer" in refusal(detector(most=1, regular="true"), *MICRO)
    assert "anchor without area" in refusal(detector(side=0.0), *MICRO)

    path = convert(detector(regular="true"), *MICRO).path
    runs = [[normal(1, 6, 4), rng.uniform(0.2, 1, (1, 6, 3)).astype(np.float32)]]
    for got, want in zip(micro.run(path, runs)[0], on_litert(path, runs)[1][0], strict=True):
        assert_close(got, want)


def test_micro_runs_an_open_batch_only_if_the_stored_sizes_are_right():
    x = normal(1, 8)
    dense = convert(*freeze(lambda x: x @ fixed(8, 3), x, shapes=[(None, 8)])).path
    assert verdict(dense, *MICRO)["runs_on_target"]
    assert_close(micro.run(dense, [[x]])[0][0], x @ fixed(8, 3))

    halves = convert(*freeze(lambda x: tf.tanh(tf.reshape(x, [-1, 4])), x, shapes=[(None, 8)])).path
    assert verdict(halves, *MICRO)["runs_on_target"] is False


def test_the_gpu_gathers_from_no_constant():
    ids = np.int32([3, 49, 0, 3])
    assert "GATHER" not in check(lambda ids: tf.gather(fixed(50, 8), ids), ids, flags=GPU).ops
    assert "takes no constant input" in refusal(*freeze(lambda ids: tf.gather(fixed(50_000, 2), ids), ids), *GPU)


def read(converted):
    return schema.ModelT.InitFromPackedBuf(converted.path.read_bytes(), 0)


@pytest.mark.parametrize(("product", "version"), [(1.0, 2), (1e-4, 3)])
def test_an_int8_product_has_the_version_that_its_scales_need(product, version):
    runs = [[np.float32([1, product, 0]), np.float32([product, 1, 1])]]
    model = read(convert(*freeze(tf.multiply, *runs[0]), *calibrated("int8", runs), "--integer-only", "--min-snr=-inf"))
    assert [c.version for c in model.operatorCodes if c.builtinCode == schema.BuiltinOperator.MUL] == [version]


def test_the_file_states_the_runtime_that_the_summary_does():
    source = freeze(lambda x: tf.nn.conv2d(x, fixed(3, 3, 16, 32), 1, "SAME"), normal(1, 6, 6, 16))
    converted = convert(*source, "--quantize", "int4")
    model = read(converted)
    (entry,) = (entry for entry in model.metadata if entry.name == b"min_runtime_version")
    assert bytes(model.buffers[entry.buffer].data).rstrip(b"\0").decode() == converted.report["min_runtime"]


@pytest.mark.parametrize("limit", ["ZIP_FILECOUNT_LIMIT", "ZIP64_LIMIT"])
def test_a_zip64_archive_is_kept_and_a_damaged_one_refused(limit, monkeypatch):
    path = convert(*freeze(tf.tanh, normal(2))).path
    content, files = io.BytesIO(path.read_bytes()), {"labels.txt": b"cat\ndog\n", "notes.txt": b"none"}
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, limit, 0)
        with zipfile.ZipFile(content, "a") as archive:
            for name, data in files.items():
                archive.writestr(name, data)
    path.write_bytes(content.getvalue())
    with zipfile.ZipFile(convert(path).path) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == files

    path.write_bytes(content.getvalue().replace(b"PK\x01\x02", b"PK\x09\x09"))
    assert "zip archive" in refusal(path)


def test_calibration_data_of_another_shape_is_a_wrong_option():
    flags = calibrated("int8", [[normal(1, 7)]])
    done = command("convert", *freeze(tf.tanh, normal(1, 8)), *flags, "-o", scratch_path(".tflite"), "--json")
    assert done.returncode == 2 and "invalid_options" in done.stdout and "calibration" in done.stderr


def test_tflite_convert_needs_no_name_for_the_only_input():
    out = scratch_path(".tflite")
    flags = ["--inference_input_type=UINT8", "--mean_values=128", "--std_dev_values=127", "--input_shapes=3,8"]
    done = command("--saved_model_dir", save(tf.tanh, normal(1, 8)), "--output_file", out, *flags)
    assert done.returncode == 0, done.stderr
    graph = schema.ModelT.InitFromPackedBuf(out.read_bytes(), 0).subgraphs[0]
    x = graph.tensors[graph.inputs[0]]
    assert (list(x.shape), x.quantization.zeroPoint[0]) == ([3, 8], 128)
