"""diff, inspect and verify, and converting a .tflite file to another."""

import copy
import json
import os
import shutil
import subprocess
import zipfile
from html.parser import HTMLParser

import numpy as np
import pytest
import runtime
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from harness import ROOT, compare, convert, freeze, normal, rng, save, save_data, scratch_path, tf2lite
from tflite_files import edited, load, operand_types, ops_named

DIGITS, CALIBRATION = ROOT / "models/digits", ROOT / "models/digits-calibration.npz"
HOSTILE = "</td></title><script>document.title='run'</script><img src=x>\x1b[31m\x07\u202e\n&amp;"


@pytest.fixture(scope="module")
def digits():
    return convert(DIGITS).path


@pytest.fixture(scope="module")
def ssd():
    return convert(ROOT / "models/ssd").path


def official(model, **settings):
    converter, path = tf.lite.TFLiteConverter.from_saved_model(str(model)), scratch_path(".tflite")
    vars(converter).update(settings)
    path.write_bytes(converter.convert())
    return path


def result(*arguments, status):
    done = tf2lite(*arguments, "--json")
    assert done.returncode == status, done.stdout + done.stderr
    return json.loads(done.stdout)


def changes(path, edit):
    return [tuple(change.values()) for change in result("diff", path, edited(path, edit), status=1)["changes"]]


def weights(model, name, index=0):
    tensor = model.subgraphs[0].tensors[ops_named(model, name)[index].inputs[1]]
    return model.buffers[tensor.buffer].data.view(np.float32)


def damage(model):
    weights(model, "DEPTHWISE_CONV_2D")[5] += 0.5


def test_one_weight(digits):
    [(kind, subject, detail)] = changes(digits, damage)
    assert (
        kind == "weights" and "DEPTHWISE_CONV_2D" in subject and "1 of 216 values differ, by up to 5.000e-1" in detail
    )


def test_one_stride(digits):
    [(kind, subject, detail)] = changes(
        digits, lambda m: setattr(ops_named(m, "CONV_2D")[2].builtinOptions, "strideW", 3)
    )
    assert (kind, detail) == ("options", "stride_w: 2 -> 3") and "CONV_2D" in subject


def with_options(**options):
    def edit(model):
        [op] = ops_named(model, "CUSTOM")
        op.customOptions = list(flexbuffers.Dumps(flexbuffers.Loads(bytes(op.customOptions)) | options))

    return edit


def test_one_flexbuffer_key(ssd):
    [(kind, _, detail)] = changes(ssd, with_options(nms_iou_threshold=0.5))
    assert (kind, detail) == ("options", "nms_iou_threshold: 0.4 -> 0.5")
    assert not result("diff", ssd, edited(ssd, with_options()), status=0)["changes"]


def test_swapped_outputs(ssd):
    def swap(model):
        model.subgraphs[0].outputs = model.subgraphs[0].outputs[[0, 3, 2, 1]]

    assert changes(ssd, swap) == [
        ("interface", "output 'classes'", "position 1 -> 3"),
        ("interface", "output 'scores'", "position 3 -> 1"),
    ]


def test_a_scale():
    path = convert(DIGITS, "--quantize", "int8", "--calibration", CALIBRATION, "--input-type", "int8").path

    def doubled(pick):
        return lambda model: np.multiply.at(model.subgraphs[0].tensors[pick(model)].quantization.scale, 0, 2)

    [inner] = changes(path, doubled(lambda model: ops_named(model, "CONV_2D")[0].outputs[0]))
    [port] = changes(path, doubled(lambda model: model.subgraphs[0].inputs[0]))
    [channel] = changes(path, doubled(lambda model: ops_named(model, "CONV_2D")[0].inputs[1]))
    assert inner[0] == "tensors" and "scale" in inner[2] and port[:2] == ("interface", "input 'image'")
    assert channel[::2] == ("tensors", "weights: 1 of 24 scales or zero points differ")


def add_tanh(model):
    graph, code, op = model.subgraphs[0], schema.OperatorCodeT(), schema.OperatorT()
    [reader] = ops_named(model, "DEPTHWISE_CONV_2D")
    code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.TANH
    op.opcodeIndex, op.inputs, op.outputs = len(model.operatorCodes), [reader.inputs[0]], [len(graph.tensors)]
    model.operatorCodes.append(code)
    graph.tensors.append(copy.copy(graph.tensors[reader.inputs[0]]))
    graph.tensors[-1].name, reader.inputs = "extra", [*op.outputs, *reader.inputs[1:]]
    graph.operators.insert(graph.operators.index(reader), op)


def test_an_op_added_or_removed(digits):
    needs = [("runtime", "oldest runtime", "1.5.0 -> 1.14.0"), ("runtime", "TANH", "now needed, at version 1")]
    assert changes(digits, add_tanh) == [*needs, ("ops", "TANH 'extra'", "added")]
    removed = result("diff", edited(digits, add_tanh), digits, status=1)["changes"]
    assert [tuple(change.values()) for change in removed[1:]] == [("ops", "TANH 'extra'", "removed")]


def shuffle(model):
    """Renumbers and renames the inner tensors, and runs the ops in another valid order."""
    graph = model.subgraphs[0]
    place, ports = rng.permutation(len(graph.tensors)), {*graph.inputs, *graph.outputs}
    for index in set(range(len(place))) - ports:
        graph.tensors[index].name = f"t{place[index]}"
    graph.tensors = [graph.tensors[index] for index in np.argsort(place)]
    for holder in [graph, *graph.operators]:
        holder.inputs, holder.outputs = (
            [place[i] if i >= 0 else i for i in x] for x in (holder.inputs, holder.outputs)
        )
    for port in model.signatureDefs[0].inputs + model.signatureDefs[0].outputs:
        port.tensorIndex = place[port.tensorIndex]
    waiting, graph.operators = graph.operators, []
    while waiting:
        missing = {index for op in waiting for index in op.outputs}
        ready = [op for op in waiting if missing.isdisjoint(op.inputs)]
        graph.operators.append(ready[rng.integers(len(ready))])
        waiting.remove(graph.operators[-1])


def test_numbers_order_and_inner_names_are_no_change():
    gains = normal(6, 4, 4)
    path = convert(save(lambda x: tf.concat([tf.tanh(tf.sin(x @ gain)) for gain in gains], 1), normal(2, 4))).path
    for _ in range(4):
        shuffled = edited(path, shuffle)
        assert not result("diff", path, shuffled, "--numeric", status=0)["changes"]
        damaged = edited(shuffled, lambda model: weights(model, "FULLY_CONNECTED", 3).fill(1))
        assert [change["kind"] for change in result("diff", path, damaged, status=1)["changes"]] == ["weights"]


def test_gates_and_exit_codes(digits, ssd):
    damaged, smaller = edited(digits, damage), convert(DIGITS, "--quantize", "float16").path
    cut_short = scratch_path(".tflite")
    cut_short.write_bytes(digits.read_bytes()[:-900])
    for status, *arguments in [
        (0, digits, digits),
        (0, DIGITS, digits),
        (1, digits, damaged),
        (0, digits, damaged, "--only", "interface,runtime"),
        (1, digits, damaged, "--only", "weights"),
        (1, digits, ssd, "--only", "interface"),
        (0, digits, smaller, "--min-snr", 40),
        (1, digits, smaller, "--min-snr", 140),
        (0, digits, smaller, "--max-growth", -40),
        (1, smaller, digits, "--max-growth", 50),
        (2, digits, damaged, "--min-snr", "nan"),
        (2, smaller, digits, "--max-growth", "nan"),
        (2, digits, scratch_path(".tflite")),
        (2, digits, cut_short),
        (2, digits, digits, "--only", "colour"),
        (2, digits, digits, "--data", save_data(other=normal(2))),
        (2, digits, digits, "--html", digits),
    ]:
        done = tf2lite("diff", *arguments)
        assert done.returncode == status and "fault in tf2lite" not in done.stderr, (arguments, done)


def test_the_official_file_agrees_until_it_is_damaged(digits):
    theirs = official(DIGITS)
    same = result("diff", theirs, digits, "--min-snr", 90, status=0)
    assert same["format"] == 1 and same["first_divergence"] is None and len(same["layers"]) >= 7
    parted = result("diff", theirs, edited(digits, damage), "--min-snr", 90, "--data", CALIBRATION, status=1)
    assert parted["first_divergence"].startswith("DEPTHWISE_CONV_2D")


def test_verify_catches_a_damaged_weight(digits):
    assert result("verify", DIGITS, digits, status=0)["outputs"][0]["snr_db"] > 90
    for flags in ([], ["--data", CALIBRATION]):
        found = result("verify", DIGITS, edited(digits, damage), *flags, status=1)
        assert found["first_divergence"].startswith("DEPTHWISE_CONV_2D")


def test_verify_is_stricter_with_float16_than_with_integers():
    def scale_up(model):
        [buffer] = [b for b in model.buffers if b.data is not None and len(b.data) == 2 * 64]
        buffer.data.view(np.float16)[:] *= 1.05

    gains = normal(8, 8)
    source = save(lambda x: x @ gains, normal(1, 8))
    path = convert(source, "--quantize", "float16", "--verify").path
    assert 20 < result("verify", source, edited(path, scale_up), status=1)["outputs"][0]["snr_db"] < 30


def test_verify_uses_expected_outputs(digits):
    x, out = np.load(CALIBRATION)["image"][:3], scratch_path(".tflite")
    y = tf.saved_model.load(str(DIGITS)).signatures["serving_default"](image=x)["probabilities"].numpy()
    for status, arrays in [
        (0, {"out:probabilities": y}),
        (1, {"out:probabilities": y[::-1]}),
        (1, {"probabilities": y[:2]}),
        (2, {"out:probabilites": y}),
    ]:
        data = save_data(image=x, **arrays)
        result("verify", DIGITS, digits, "--data", data, status=status)
        done = tf2lite("convert", DIGITS, "-o", out, "--verify", "--data", data)
        assert (done.returncode == 0) == (status == 0) == out.exists(), done.stderr
        out.unlink(missing_ok=True)


def test_an_input_is_not_taken_for_the_output_of_its_name():
    source = save(lambda x: {"x0": tf.tanh(x)}, normal(3))
    result("verify", source, convert(source).path, "--data", save_data(x0=normal(3)), status=0)


def test_verify_misses_no_output():
    both, one = (save(f, normal(3)) for f in (lambda x: {"a": -x, "b": tf.sin(x)}, lambda x: {"a": -x}))
    outputs = result("verify", both, convert(one).path, status=1)["outputs"]
    assert {output["name"]: output["snr_db"] for output in outputs} == {"a": 999, "b (missing)": -999}


def test_verify_misses_no_signature():
    module, source = tf.Module(), scratch_path()
    module.a, module.b = (tf.function(f, input_signature=[tf.TensorSpec([3])]) for f in (lambda x: -x, lambda x: x * x))
    tf.saved_model.save(module, str(source), signatures={"a": module.a, "b": module.b})
    path = convert(source, "--signature", "a", "--verify").path
    assert result("verify", source, path, status=1)["outputs"][0]["name"] == "signature b (missing)"
    result("verify", source, path, "--signature", "a", status=0)


def test_inspect_describes_every_format(digits):
    saved, file = result("inspect", DIGITS, status=0), result("inspect", digits, status=0)
    assert (saved["format"], saved["model_format"], file["model_format"]) == (1, "SavedModel", "TFLite")
    assert saved["signature_keys"] == ["serving_default"] and saved["tensorflow_ops"]["Conv2D"] == 3
    assert saved["model"]["ops"] == file["model"]["ops"] and file["model"]["min_runtime"]
    assert file["costs"][0]["multiply_adds"] == 24 * (16 * 16 * 9 + 8 * 8 * 24 + 4 * 4 * 9 * 24)
    assert 0.9 < sum(cost["bytes"] for cost in file["costs"]) / digits.stat().st_size < 1
    frozen = freeze(lambda x: tf.io.decode_png(x), np.array(b""))[0]
    blocked = result("inspect", frozen, status=0)
    assert (blocked["model_format"], blocked["likely_inputs"], blocked["model"]) == ("GraphDef", ["x0"], None)
    assert "DecodePng" in blocked["blocked_by"] and "DecodePng" in tf2lite("inspect", frozen).stdout


def test_the_graph_text_shows_a_changed_weight_in_one_line(digits):
    before, after = (
        tf2lite("inspect", "--graph", path).stdout.splitlines() for path in (digits, edited(digits, damage))
    )
    assert sum(a != b for a, b in zip(before, after, strict=True)) == 1


@pytest.mark.parametrize("flags", [[], ["--quantize", "int8", "--calibration", CALIBRATION]], ids=["float", "int8"])
def test_a_file_keeps_its_metadata_archive_and_names(digits, flags):
    def annotate(model):
        model.metadata.append(schema.MetadataT(name="TFLITE_METADATA", buffer=len(model.buffers)))
        model.buffers.append(schema.BufferT(data=list(b"about")))
        graph = model.subgraphs[0]
        graph.tensors[graph.inputs[0]].name, graph.tensors[graph.outputs[0]].name = "pixels", "answer"

    path = edited(digits, annotate)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "zero\none")
    converted = convert(path, *flags).path
    model = load(converted)
    graph = model.subgraphs[0]
    assert {item.name: bytes(model.buffers[item.buffer].data) for item in model.metadata}[
        b"TFLITE_METADATA"
    ] == b"about"
    assert [graph.tensors[index].name for index in (*graph.inputs, *graph.outputs)] == [b"pixels", b"answer"]
    assert zipfile.ZipFile(converted).read("labels.txt") == b"zero\none"
    result("diff", path, converted, "--only", "interface,metadata", status=0)


def test_sparse_weights_keep_their_values():
    gains, x = normal(32, 16) * np.repeat(normal(8, 16) > 1, 4, 0), normal(1, 32)
    sparse = official(save(lambda x: x @ gains, x), optimizations=[tf.lite.Optimize.EXPERIMENTAL_SPARSITY])
    assert any(tensor.sparsity for tensor in load(sparse).subgraphs[0].tensors)
    compare(convert(sparse).path, [(None, {"0": x})], [{"0": x @ gains}])
    assert "sparse weights are read as dense" in result("diff", sparse, sparse, status=0)["warnings"][0]


def agrees(path, inputs, outputs):
    """tf2lite's own kernels give these outputs."""
    data = save_data(**{f"in:{k}": v for k, v in inputs.items()}, **{f"out:{k}": v for k, v in outputs.items()})
    assert len(result("verify", path, path, "--data", data, "--min-snr", 90, status=0)["outputs"]) == 2 * len(outputs)


@pytest.mark.parametrize("regular", [False, True])
@pytest.mark.parametrize(("overlap", "per_class"), [(0.4, 100), (0.05, 2)])
def test_detection_matches_the_runtime(ssd, regular, overlap, per_class):
    path = edited(ssd, with_options(use_regular_nms=regular, nms_iou_threshold=overlap, detections_per_class=per_class))
    inputs = {"image": normal(1, 32, 32, 3)}
    [outputs] = runtime.run(path, [("serving_default", inputs)])
    # The runtime leaves the unused slots as it found them.
    for name in ("boxes", "classes", "scores"):
        outputs[name][:, int(outputs["count"][0]) :] = 0
    agrees(path, inputs, outputs)


def test_pooling_and_unpooling_match_tensorflow():
    source, inputs = ROOT / "models/segnet", {"image": normal(1, 16, 16, 3)}
    converted = convert(source, "--allow-custom-ops")
    assert {"MaxPoolWithArgmax", "MaxUnpooling2D"} <= set(converted.ops)
    agrees(converted.path, inputs, tf.saved_model.load(str(source)).signatures["serving_default"](**inputs))


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_uneven_pooling_matches_tensorflow(padding):
    def pool(x):
        return dict(
            zip("ab", tf.nn.max_pool_with_argmax(x, [3, 2], [2, 3], padding, output_dtype=tf.int64), strict=True)
        )

    x = normal(2, 7, 8, 3)
    converted = convert(save(pool, x), "--allow-custom-ops")
    assert converted.ops["MaxPoolWithArgmax"]
    agrees(converted.path, {"x0": x}, pool(x))


def test_warping_matches_tensorflow():
    @tf.function(experimental_implements="addons:DenseImageWarp")
    def warp(image, flow):
        """Bilinear sampling, as a weighted sum over every pixel."""
        grid = np.stack(np.meshgrid(range(5), range(6), indexing="ij"), -1).astype(np.float32)
        wanted = tf.clip_by_value(grid - flow, 0.0, [4.0, 5.0])
        shares = tf.reduce_prod(tf.nn.relu(1 - tf.abs(wanted[:, :, :, None, None] - grid)), -1)
        return tf.einsum("byxij,bijc->byxc", shares, image)

    image, flow = normal(2, 5, 6, 3), 2 * normal(2, 5, 6, 2)
    converted = convert(save(lambda *x: {"y": warp(*x)}, image, flow))
    assert converted.ops == {"DenseImageWarp": 1}
    agrees(converted.path, {"x0": image, "x1": flow}, {"y": warp(image, flow)})


def test_the_official_integer_file_evaluates_as_the_runtime_does():
    x = np.load(CALIBRATION)["image"][:8]
    samples = tf.lite.RepresentativeDataset(lambda: ([row[None]] for row in x))
    path = official(DIGITS, optimizations=[tf.lite.Optimize.DEFAULT], representative_dataset=samples)
    assert operand_types(path, "CONV_2D")[0][0] == "int8"
    [outputs] = runtime.run(path, [("serving_default", {"image": x})])
    result("verify", path, path, "--data", save_data(image=x, **outputs), "--min-snr", 35, status=0)


@pytest.fixture(scope="module")
def hostile(digits):
    def rename(model):
        damage(model)
        for number, tensor in enumerate(model.subgraphs[0].tensors):
            tensor.name = f"{HOSTILE}{number}"
        signature = model.signatureDefs[0]
        signature.signatureKey = signature.inputs[0].name = signature.outputs[0].name = HOSTILE
        model.metadata.append(schema.MetadataT(name=HOSTILE, buffer=1))

    return edited(digits, rename).rename(scratch_path("<b>\x1b[1m.tflite"))


def test_names_cannot_control_the_terminal(digits, hostile):
    def customize(model):
        model.operatorCodes[0] = schema.OperatorCodeT(deprecatedBuiltinCode=32, customCode=HOSTILE, builtinCode=32)
        model.subgraphs[0].operators[0].customOptions = list(flexbuffers.Dumps({"\x1b[2J": HOSTILE}))

    custom = edited(hostile, customize)
    for arguments in [
        ("diff", digits, hostile, "--numeric"),
        ("diff", digits, custom),
        ("verify", DIGITS, hostile),
        ("verify", DIGITS, custom),
        ("verify", hostile, hostile, "--data", CALIBRATION),
        ("inspect", custom),
        ("inspect", "--graph", custom),
        (
            "convert",
            hostile,
            "-o",
            scratch_path(),
            "--quantize",
            "int8",
            "--calibration",
            save_data(arr_0=normal(16, 16, 1)),
        ),
    ]:
        # Forcing colour keeps escape codes from being stripped on the way to a pipe.
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CLICOLOR_FORCE", "1")
            patch.delenv("NO_COLOR", raising=False)
            done = tf2lite(*arguments)
        text = done.stdout + done.stderr
        assert "script" in text and not any(code in text for code in ("\x1b[31m\x07", "\x07", "\u202e", "\x1b[2J")), (
            text
        )


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def as_a_browser_builds_it(browser, page):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking".split()
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={scratch_path()}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *flags, "--dump-dom", page.as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


def test_names_stay_text_in_the_page(digits, hostile):
    path, browser = scratch_path(".html"), shutil.which("chromium")
    assert tf2lite("diff", digits, hostile, "--numeric", "--html", path).returncode == 1
    for html in [path.read_text(), *([as_a_browser_builds_it(browser, path)] if browser else [])]:
        page = Page(html)
        assert {"svg", "circle", "table"} <= page.tags and not page.tags & {"script", "img", "b", "link"}
        assert not page.attributes & {"src", "href"}
        assert "<script>document.title='run'</script>" in page.text and "The models part at DEPTHWISE" in page.text
