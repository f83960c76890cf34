"""Models that are well-formed as files, but whose ops make no sense. None may end in an internal error."""

import numpy as np
import pytest
import runtime
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from harness import convert, freeze, normal, refusal, scratch_path, tf2lite, write_graph
from tflite_files import edited, ops_named, saved
from tflite_writer import ABSENT, OPS, OPTIONS, TYPES, Writer


def test_an_op_with_a_computed_axis_that_is_out_of_range_is_no_internal_error():
    writer = Writer()
    x = writer.input(2, 3)
    axes = writer.last_op(OPS.SHAPE, [x], [2])
    axes.builtinOptionsType, axes.builtinOptions = OPTIONS.ShapeOptions, schema.ShapeOptionsT()
    axes.builtinOptions.outType = writer.graph.tensors[axes.outputs[0]].type = schema.TensorType.INT32
    writer.last_op(OPS.MEAN, [x, axes.outputs[0]], [])
    assert "fault in tf2lite" not in tf2lite("convert", saved(writer.model), "-o", scratch_path(".tflite")).stderr


def test_a_size_that_contradicts_a_declared_result_is_refused():
    writer = Writer()
    x = writer.input(2, 3)
    writer.graph.tensors[x].shapeSignature = [-1, 3]
    writer.last_op(OPS.NEG, [x], [2, 3])
    assert "with these sizes" in refusal(saved(writer.model), "--shape", "5,3")


@pytest.mark.parametrize("is_computed", [False, True])
def test_far_too_many_paddings_are_no_internal_error(is_computed):
    writer = Writer()
    paddings = writer.weights(20, 2)
    writer.graph.tensors[paddings].type = schema.TensorType.INT32
    writer.last_op(OPS.PAD, [writer.input(3) if is_computed else writer.weights(3), paddings], [3])
    done = tf2lite("convert", saved(writer.model), "--target", "micro", "-o", scratch_path(".tflite"))
    assert "fault in tf2lite" not in done.stderr


def test_a_convolution_without_a_bias_is_kept():
    """TFLite Micro's kernel takes it."""
    writer = Writer()
    op = writer.last_op(OPS.CONV_2D, [writer.input(1, 4, 4, 2), writer.weights(3, 1, 1, 2)], [1, 4, 4, 3])
    op.builtinOptionsType, op.builtinOptions = OPTIONS.Conv2DOptions, schema.Conv2DOptionsT()
    op.builtinOptions.strideH = op.builtinOptions.strideW = 1
    assert convert(saved(writer.model)).ops == {"CONV_2D": 1}


def test_transposes_do_not_cancel_across_an_op_that_contradicts_its_result():
    def compare_instead(model):
        (op,) = ops_named(model, "MAXIMUM")
        opcode = model.operatorCodes[op.opcodeIndex]
        opcode.builtinCode = opcode.deprecatedBuiltinCode = OPS.GREATER

    def swapped(x):
        return tf.transpose(x, [1, 0])

    source = freeze(lambda x, y: swapped(tf.maximum(swapped(x), swapped(y))), normal(2, 3), normal(2, 3))
    damaged = edited(convert(*source, "--no-optimize").path, compare_instead)
    assert convert(damaged).ops == {"TRANSPOSE": 3, "GREATER": 1}


def test_a_slice_with_far_too_many_starts_is_no_internal_error():
    def lengthen(model):
        (op,) = ops_named(model, "SLICE")
        starts = model.subgraphs[0].tensors[op.inputs[1]]
        starts.shape, model.buffers[starts.buffer].data = [40], np.full(40, -1, np.int32).view(np.uint8)

    damaged = edited(convert(*freeze(lambda x: tf.slice(x, [1, 0], [2, 3]), normal(4, 3))).path, lengthen)
    done = tf2lite("convert", damaged, "--target", "micro", "--minimize-arena", "-o", scratch_path(".tflite"))
    assert "fault in tf2lite" not in done.stderr


def test_the_least_of_strings_is_an_error_of_the_model():
    def to_strings(model):
        for tensor in model.subgraphs[0].tensors:
            if tensor.type == schema.TensorType.FLOAT32:
                tensor.type = schema.TensorType.STRING

    damaged = edited(convert(*freeze(lambda x: tf.reduce_min(x, 1), normal(2, 3))).path, to_strings)
    assert "it needs numbers" in tf2lite("diff", damaged, damaged, "--numeric").stderr


def test_quantizing_a_string_is_an_error_of_the_model():
    writer = Writer()
    writer.last_op(OPS.QUANTIZE, [writer.input(2, dtype=TYPES.STRING)], [2])
    damaged = saved(writer.model)
    assert "it needs numbers" in tf2lite("diff", damaged, damaged, "--numeric").stderr


def test_a_dense_layer_whose_weights_are_a_scalar_is_kept():
    writer = Writer()
    writer.last_op(OPS.FULLY_CONNECTED, [writer.input(1, 4), writer.weights(), ABSENT], [1, 4])
    assert convert(saved(writer.model), "--quantize", "int4").ops == {"FULLY_CONNECTED": 1}


def test_a_slice_whose_size_is_a_scalar_is_not_rewritten():
    writer = Writer()
    writer.last_op(OPS.SLICE, [writer.input(4), writer.ints([1]), writer.ints(3)], [3])
    assert "SLICE" in refusal(saved(writer.model), "--target", "gpu")


def test_a_broadcast_to_very_many_axes_is_not_taken_for_one_to_none():
    writer = Writer()
    writer.last_op(OPS.BROADCAST_TO, [writer.input(2, 3), writer.input(64, dtype=TYPES.INT32)], [])
    assert "BROADCAST_TO" in refusal(saved(writer.model), "--target", "gpu")


def test_a_constant_that_would_break_its_reader_is_not_folded():
    writer = Writer()
    start, step = (writer.constant(np.array(value, np.float32)) for value in (4, 1))
    limit = writer.result(OPS.NEG, [step], [])
    numbers = writer.result(OPS.RANGE, [start, limit, step], [1])
    writer.graph.tensors[numbers].shapeSignature = [-1]
    assert convert(saved(writer.model)).ops == {"NEG": 1, "RANGE": 1}


def test_open_sizes_start_below_the_limit_of_elements():
    writer = Writer()
    x = writer.input(1, 1, 2**31 - 1)
    rest = writer.result(OPS.SLICE, [x, writer.ints([0, 1, 0]), writer.ints([-1, -1, -1])], [1, 0, 2**31 - 1])
    for tensor in (x, rest):
        writer.graph.tensors[tensor].shapeSignature = [1, -1, 2**31 - 1]
    assert tf2lite("inspect", convert(saved(writer.model)).path).returncode == 0


def test_a_loop_that_writes_rows_longer_than_its_list_is_not_spelled_out():
    def fill(x):
        start = (0, x, tf.TensorArray(tf.float32, 600, element_shape=x.shape))
        end = tf.while_loop(lambda i, *_: i < 600, lambda i, y, rows: (i + 1, tf.sin(y), rows.write(i, y)), start)
        return end[2].stack()

    def lengthen(model):
        for tensor in (tensor for graph in model.subgraphs for tensor in graph.tensors):
            if model.buffers[tensor.buffer].data is None and tensor.shape is not None:
                tensor.shape = [2 * size if size == 1024 else size for size in tensor.shape]

    damaged = edited(convert(*freeze(fill, normal(1024))).path, lengthen)
    assert "fault in tf2lite" not in refusal(damaged, "--target", "gpu")


def test_a_loop_that_declares_other_results_than_it_gives_is_not_spelled_out():
    def repeat(x):
        _, y = tf.while_loop(lambda i, _: i < 100, lambda i, y: (i + 1, tf.sin(y)), (0, x))
        return tf.cos(y)

    def lengthen(model):
        main = model.subgraphs[0]
        for index in (index for op in main.operators for index in op.outputs):
            if main.tensors[index].type == TYPES.FLOAT32:
                main.tensors[index].shape = [7]

    damaged = edited(convert(*freeze(repeat, normal(3))).path, lengthen)
    assert "WHILE" in refusal(damaged, "--target", "gpu")


def edited_graph(function, *inputs, edit):
    path, *flags = freeze(function, *inputs)
    graph = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    edit({node.name: node for node in graph.node})
    return [write_graph(graph), *flags]


def test_the_inverse_of_strings_is_refused():
    def to_strings(nodes):
        nodes["x0"].attr["dtype"].type = tf.string.as_datatype_enum

    assert "MatrixInverse" in refusal(*edited_graph(tf.linalg.inv, normal(2, 2), edit=to_strings))


def test_the_gradient_of_an_image_without_its_axes_is_refused():
    def gradient(y):
        return tf.nn.depthwise_conv2d_backprop_input([1, 4, 4, 1], normal(2, 2, 1, 1), y, [1] * 4, "VALID")

    def to_vector(nodes):
        del nodes["x0"].attr["shape"].shape.dim[1:]

    assert "DepthwiseConv2dNativeBackpropInput" in refusal(*edited_graph(gradient, normal(1, 3, 3, 1), edit=to_vector))


def test_a_window_of_the_lowest_size_is_refused():
    path, *flags = freeze(lambda x: tf.nn.max_pool2d(x, 2, 1, "VALID"), np.zeros((1, 4, 4, 1), np.int32))
    graph = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    (pool,) = (node for node in graph.node if node.op == "MaxPool")
    pool.attr["ksize"].list.i[1] = np.iinfo(np.int64).min
    assert "a window must span from 1" in refusal(write_graph(graph), *flags)


@pytest.mark.parametrize("target", ["micro", "gpu"])
def test_the_highest_index_is_no_internal_error(target):
    indices = np.int64([np.iinfo(np.int64).max, 0, 1])
    source = freeze(lambda x: tf.gather(x, indices, axis=1), normal(1, 2, 5))
    done = tf2lite("convert", *source, "--target", target, "-o", scratch_path(".tflite"))
    assert "fault in tf2lite" not in done.stderr


def test_equal_values_are_not_merged_where_an_unknown_rank_hides_a_wrong_size():
    writer = Writer()
    steps = writer.input(4, 8, dtype=TYPES.INT8)
    quantization = writer.graph.tensors[steps].quantization = schema.QuantizationParametersT()
    quantization.scale, quantization.zeroPoint = [0.5], [0]
    ranked = writer.result(OPS.DEQUANTIZE, [steps], [4, 8])
    unranked = writer.result(OPS.DEQUANTIZE, [steps], [])
    writer.last_op(OPS.FULLY_CONNECTED, [ranked, unranked, ABSENT], [4, 6])

    x = np.arange(-16, 16, dtype=np.int8).reshape(4, 8)
    (got,) = runtime.run(convert(saved(writer.model)).path, [(None, {"0": x})])
    np.testing.assert_allclose(got["0"], (x / 2) @ (x / 2).T)
