"""Composites, custom ops and Flex ops."""

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from harness import (
    ROOT,
    check,
    check_saved,
    convert,
    freeze,
    integers,
    normal,
    refusal,
    rng,
    save,
    tf2lite,
    write_graph,
)
from tensorflow.core.framework import graph_pb2, node_def_pb2

DETECTION = "TFLite_Detection_PostProcess"


def annotation(name, **attributes):
    return f'name: "{name}" ' + " ".join(f'attr {{ key: "{k}" value {{ {v} }} }}' for k, v in attributes.items())


def custom_options(content):
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    named = ((model.operatorCodes[op.opcodeIndex].customCode, op) for op in model.subgraphs[0].operators)
    return {name.decode(): bytes(op.customOptions) for name, op in named if name}


def annotated(text, body, *inputs):
    function = tf.function(body, experimental_implements=text, autograph=False)
    return save(lambda *x: function(*x), *inputs)


def test_ssd_detects_what_its_body_does():
    images = [{"image": normal(1, 32, 32, 3)} for _ in range(3)]
    fused = check_saved(ROOT / "models/ssd", *images)
    assert fused.report["custom_ops"] == [{"name": DETECTION, "provider": "runtime"}]
    outputs = {output["name"]: (output["role"], output["shape"]) for output in fused.report["signatures"][0]["outputs"]}
    assert list(outputs) == ["boxes", "classes", "count", "scores"]
    assert outputs["boxes"] == ("detection boxes", [1, 5, 4]) and outputs["count"] == ("detection count", [1])
    assert not check_saved(ROOT / "models/ssd", *images, flags=["--no-composites"]).report["custom_ops"]


def test_segnet_needs_two_kernels_or_none():
    fused = convert(ROOT / "models/segnet", "--allow-custom-ops")
    assert {op["name"]: op["provider"] for op in fused.report["custom_ops"]} == dict.fromkeys(
        ["MaxPoolWithArgmax", "MaxUnpooling2D"], "app"
    )
    options = flexbuffers.Loads(custom_options(fused.path.read_bytes())["MaxPoolWithArgmax"])
    assert options["ksize"] == [1, 2, 2, 1] and options["Targmax"] == schema.TensorType.INT32
    plain = check_saved(ROOT / "models/segnet", {"image": normal(1, 16, 16, 3)}, flags=["--no-composites"])
    assert not plain.report["custom_ops"]


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
def test_unpooling_options_are_the_official_bytes(padding):
    text = annotation(
        "addons:MaxUnpooling2D", pool_size="list { i: 2 i: 3 }", strides="list { i: 4 i: 5 }", padding=f's: "{padding}"'
    )
    size = [8, 15] if padding == "SAME" else [6, 13]

    def body(values, indices):
        flat = tf.scatter_nd(tf.reshape(indices, [-1, 1]), tf.reshape(values, [-1]), [size[0] * size[1] * 2])
        return tf.reshape(flat, [1, *size, 2])

    model = annotated(text, body, normal(1, 2, 3, 2), integers(0, 9, 1, 2, 3, 2))
    official = tf.lite.TFLiteConverter.from_saved_model(str(model))
    official.allow_custom_ops = True
    ours = convert(model)
    assert custom_options(ours.path.read_bytes()) == custom_options(official.convert())
    assert ours.report["signatures"][0]["outputs"][0]["shape"] == [1, *size, 2]


@pytest.mark.parametrize("seed", range(6))
def test_max_pool_with_argmax_in_builtins(seed):
    size, strides, padding = rng.integers(1, 4, 2).tolist(), rng.integers(1, 4, 2).tolist(), ["SAME", "VALID"][seed % 2]

    def pool(x):
        return list(tf.nn.max_pool_with_argmax(x, size, strides, padding, include_batch_in_index=seed < 3))

    shapes = [[None, None, None, 3]] if seed % 3 == 0 else None
    check(pool, normal(2, 7, 6, 3).round(), shapes=shapes, also=[[normal(1, 4, 9, 3)]] if shapes else [])


def test_a_malformed_annotation_falls_back_to_a_real_body_only():
    text = annotation("MaxUnpooling2D", strides="list { i: 2 i: 2 }", padding='s: "SAME"')
    inputs = normal(1, 2, 2, 1), normal(1, 2, 2, 1)
    converted = check_saved(annotated(text, lambda x, y: x * y, *inputs), {"x0": inputs[0], "x1": inputs[1]})
    assert "pool_size" in converted.warnings and "function '" in converted.warnings
    message = refusal(annotated(text, lambda x, y: tf.zeros([1, 4, 4, 1]), *inputs))
    assert "pool_size" in message and "dummy" in message


def test_an_annotation_left_as_text_is_read():
    text = annotation("Gate", tfl_fusable_op="b: true", level="i: 3")
    function = tf.function(lambda x: tf.tanh(x), experimental_implements="placeholder")
    path, *flags = freeze(lambda x: function(x), normal(2))
    graph = graph_pb2.GraphDef.FromString(path.read_bytes())
    graph.library.function[0].attr["_implements"].s = text.encode()
    options = custom_options(convert(write_graph(graph), *flags).path.read_bytes())
    assert flexbuffers.Loads(options["Gate"]) == {"level": 3}


def test_text_ops_keep_their_options():
    text = annotation("tftext:Ngrams", width="i: 2", string_separator='s: " "', axis="i: -1", reduction_type='s: "J"')
    converted = convert(annotated(text, lambda x: tf.strings.lower(x), np.array([b"a", b"b"])))
    expected = {"width": 2, "string_separator": " ", "axis": -1, "reduction_type": "J"}
    assert flexbuffers.Loads(custom_options(converted.path.read_bytes())["tftext:Ngrams"]) == expected
    tokenizer = annotated("tftext:WhitespaceTokenizer", lambda x: (x, tf.cast(tf.shape(x), tf.int64)), np.array([b"a"]))
    assert convert(tokenizer).ops == {"tftext:WhitespaceTokenizer": 1}
    text = annotation("tftext:custom:SgnnProjection", hash_seed="list { i: 5 i: 7 }", buckets="i: 9")
    projection = convert(annotated(text, lambda x, s: tf.cast(s, tf.float32), np.array([b"a"]), np.array([0, 1])))
    assert projection.report["signatures"][0]["outputs"][0]["shape"] == [-1, 2]


def test_lookups_and_padded_suppression_become_builtins():
    table, ids = normal(9, 4), integers(0, 9, 5)
    lookup = tf.function(lambda t, i: tf.one_hot(i, 9) @ t, experimental_implements="embedding_matmul")
    assert check(lambda i: lookup(tf.constant(table), i), ids).ops["EMBEDDING_LOOKUP"] == 1
    corners = normal(12, 2)
    boxes, scores = np.concatenate([corners, corners + 2], 1), np.abs(normal(12))
    # The best three are padding, a box left of and above the image, and one without area.
    boxes[:3], scores[:3] = [[0, 0, 0, 0], [-5, -5, -4, -4], [1, 1, 1, 3]], [9, 8, 7]
    suppress = lambda b, s: tf.image.non_max_suppression_padded(b, s, 6, 0.3, pad_to_max_output_size=True)  # noqa: E731
    assert "WHILE" not in check(suppress, boxes, scores).ops


def test_speech_features_run_on_the_stock_runtime():
    def features(audio):
        spectrogram = tf.raw_ops.AudioSpectrogram(input=audio, window_size=200, stride=80, magnitude_squared=True)
        return tf.raw_ops.Mfcc(spectrogram=spectrogram, sample_rate=16000, dct_coefficient_count=10)

    assert set(check(features, normal(800, 1), tolerance=1e-3).ops) == {"AudioSpectrogram", "Mfcc"}


def test_an_unknown_op_keeps_every_kind_of_attribute():
    path, *flags = freeze(tf.tanh, normal(2))
    graph = graph_pb2.GraphDef.FromString(path.read_bytes())
    node = next(node for node in graph.node if node.op == "Tanh")
    node.op = "Acme"
    node.attr["big"].i, node.attr["gain"].f, node.attr["label"].s, node.attr["on"].b = 5 << 32, 0.25, b"left", True
    node.attr["sizes"].list.i.extend([1, -2, 300])
    node.attr["names"].list.s.extend([b"a", b"bc"])
    assert "Acme x1" in refusal(write_graph(graph), *flags, "--allow-flex")
    assert convert(write_graph(graph), *flags, "--flex-ops", "Acme").ops == {"FlexAcme": 1}
    converted = convert(write_graph(graph), *flags, "--allow-custom-ops")
    expected = dict(T=0, big=5 << 32, gain=0.25, label="left", on=True, sizes=[1, -2, 300], names=["a", "bc"])
    assert flexbuffers.Loads(custom_options(converted.path.read_bytes())["Acme"]) == expected


def test_flex_takes_only_what_builtins_cannot_do():
    model = freeze(lambda x: tf.tanh(tf.cast(tf.io.decode_png(x, 3), tf.float32)), np.array(b"png"))
    converted = convert(*model, "--allow-flex")
    assert converted.ops == {"FlexDecodePng": 1, "CAST": 1, "TANH": 1}
    name, definition = flexbuffers.GetRoot(custom_options(converted.path.read_bytes())["FlexDecodePng"]).AsVector
    node = node_def_pb2.NodeDef.FromString(bytes(definition.AsStringBytes))
    assert (name.AsString, node.op, len(node.input), node.attr["channels"].i) == ("DecodePng", "DecodePng", 1, 3)
    assert "Flex delegate" in tf2lite("convert", *model, "--allow-flex", "-o", converted.path).stdout


def test_an_op_that_no_kernel_takes_goes_to_flex():
    model = freeze(lambda x: tf.concat([x, x], 0), np.array([b"a"]))
    assert "string" in refusal(*model)
    assert convert(*model, "--allow-flex").ops == {"FlexConcatV2": 1}


def test_a_spectrogram_with_too_many_elements_is_refused():
    def spectrogram(audio):
        return tf.raw_ops.AudioSpectrogram(input=audio, window_size=200, stride=80)

    source = freeze(spectrogram, normal(400, 1), shapes=[[1_600_000_000, 1]])
    assert "past the limit of 2147483647 elements" in refusal(*source)
