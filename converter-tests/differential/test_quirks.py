"""Shows each fault that `kernels/quirks.rs` names, by taking its guard out of a converted file.

When one of these fails on a new runtime, the fault is gone from it, and files for it no longer need the guard.
"""

import pytest
import runtime
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from consumers import old_runtime
from harness import assert_close, convert, freeze, normal, save_data
from quantizing import fixed, snr
from tflite_files import edited, ops_named


def without(path, name):
    """The file without the ops of that name, whose results nothing may read."""

    def remove(model):
        for number, graph in enumerate(model.subgraphs):
            guards = ops_named(model, name, number)
            graph.operators = [op for op in graph.operators if op not in guards]

    return edited(path, remove)


def result(path, x, xnnpack):
    return runtime.run(path, [(None, {"0": x})], xnnpack)[0]["0"]


def halved_if_even(x):
    is_even = tf.shape(x)[0] % 2 == 0
    return tf.cond(is_even, lambda: tf.reduce_sum(tf.sin(tf.reshape(x, [-1, 2]))), lambda: tf.reduce_max(x))


def test_overwrites_behind_views():
    def model(x):
        kept = tf.sigmoid(x) + x
        return tf.reshape(tf.nn.softmax(tf.reshape(kept, [1, 12])), [1, 3, 4]) + kept * 0.5

    x = normal(1, 3, 4)
    guarded = convert(*freeze(model, x), "--target", "micro").path
    assert_close(result(guarded, x, xnnpack=False), model(x))
    assert snr(result(without(guarded, "SHAPE"), x, xnnpack=False), model(x)) < 20


def test_prepares_idle_graphs():
    x = normal(3, 3)
    guarded = convert(*freeze(halved_if_even, x, shapes=[[None, 3]])).path
    assert_close(result(guarded, x, xnnpack=False), x.max())
    with pytest.raises(AssertionError, match="RESHAPE"):
        result(without(guarded, "UNIQUE"), x, xnnpack=False)


@pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter is deprecated")
def test_blocks_skip_activation():
    def fuse_relu(model):
        [dense] = ops_named(model, "FULLY_CONNECTED")
        dense.builtinOptions = schema.FullyConnectedOptionsT()
        dense.builtinOptions.fusedActivationFunction = schema.ActivationFunctionType.RELU
        dense.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions

    x = normal(4, 64)
    plain = convert(*freeze(lambda x: x @ fixed(64, 40), x), "--quantize", "int4", "--block-size", 32).path
    fused = edited(plain, fuse_relu)
    assert result(fused, x, xnnpack=False).min() == 0

    # LiteRT 2.4 has mended it, but the file asks only for release 2.21, and TensorFlow's own runtime is that old.
    resolver = tf.lite.experimental.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    older = tf.lite.Interpreter(str(fused), experimental_op_resolver_type=resolver)
    older.allocate_tensors()
    older.set_tensor(older.get_input_details()[0]["index"], x)
    older.invoke()
    assert older.get_tensor(older.get_output_details()[0]["index"]).min() < 0


def test_lookup_table_drops_axes():
    def skip_reshape(model):
        graph = model.subgraphs[0]
        [reshape], [product] = ops_named(model, "EXPAND_DIMS"), ops_named(model, "MUL")
        product.inputs = [reshape.inputs[0] if index == reshape.outputs[0] else index for index in product.inputs]
        graph.operators.remove(reshape)

    x = normal(4, 8)
    source = freeze(lambda x: tf.nn.relu(x * [[[0.6]]]), x)
    guarded = convert(*source, "--quantize", "int8", "--calibration", save_data(x0=x[None])).path
    unguarded = edited(guarded, skip_reshape)
    assert result(guarded, x, xnnpack=True).shape == result(unguarded, x, xnnpack=False).shape == (1, 4, 8)
    assert result(unguarded, x, xnnpack=True).shape == (4, 8)


def test_long_row_sums_overflow():
    def drop_last_axis(model):
        graph = model.subgraphs[0]
        [expand], [mean] = ops_named(model, "EXPAND_DIMS"), ops_named(model, "MEAN")
        [squeeze] = ops_named(model, "SQUEEZE")
        mean.inputs, mean.outputs = [expand.inputs[0], mean.inputs[1]], squeeze.outputs
        graph.operators = [op for op in graph.operators if op not in (expand, squeeze)]

    x = normal(2, 20_000) / 100 - 1
    source = freeze(lambda x: tf.reduce_mean(x, 1), x)
    guarded = convert(*source, "--quantize", "int8", "--calibration", save_data(x0=x[None])).path
    unguarded = edited(guarded, drop_last_axis)
    assert snr(result(guarded, x, xnnpack=True), x.mean(1)) > 40
    assert snr(result(unguarded, x, xnnpack=False), x.mean(1)) > 40
    if snr(result(unguarded, x, xnnpack=True), x.mean(1)) > 20:
        pytest.skip("XNNPACK has the fault with AVX2, and picks another kernel on this processor")


def test_resize_breaks_xnnpack():
    def model(x):
        return tf.tanh(tf.cast(tf.cast(x, tf.float16), tf.float32) @ fixed(3, 4))

    calls = [[normal(count, 3)] for count in (3, 4, 1, 6)]
    guarded = convert(*freeze(model, *calls[0], shapes=[[None, 3]]), "--min-runtime", "2.14").path
    for (got,), (x,) in zip(old_runtime.run(guarded, calls)[0], calls, strict=True):
        assert_close(got, model(x), 1e-2)
    with pytest.raises(AssertionError):
        old_runtime.run(without(guarded, "UNIQUE"), calls)


def test_squares_transpose_wrongly():
    def model(x):
        moved = tf.transpose(x, [2, 0, 1])
        return moved @ moved

    def share_transpose(model):
        [product] = ops_named(model, "BATCH_MATMUL")
        product.inputs = [product.inputs[0]] * 2
        model.subgraphs[0].operators.remove(ops_named(model, "TRANSPOSE")[1])

    x = normal(4, 4, 4)
    unguarded = edited(convert(*freeze(model, x)).path, share_transpose)
    assert_close(result(unguarded, x, xnnpack=False), model(x))
    assert snr(result(unguarded, x, xnnpack=True), model(x)) < 20


def test_fails_on_empty_operands():
    """An input's own open size gets no guard."""
    x = normal(0, 4)
    unguarded = convert(*freeze(lambda x: tf.matmul(x, x, transpose_a=True), x, shapes=[[None, 4]])).path
    assert not result(unguarded, x, xnnpack=False).any()
    with pytest.raises(AssertionError, match="XNNPack"):
        result(unguarded, x, xnnpack=True)
