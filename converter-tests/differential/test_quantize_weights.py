"""The modes that shrink only the weights."""

import functools
import json

import numpy as np
import pytest
import tensorflow as tf
from consumers import old_runtime
from harness import convert, freeze, integers, normal, save_data, tf2lite
from quantizing import (
    MASK,
    fixed,
    image,
    quantized,
    snr,
    worst_snr,
)
from tflite_files import TYPE_NAMES, load, operand_types

LAYERS = {
    "CONV_2D": lambda x: tf.nn.conv2d(x, fixed(3, 3, 32, 5), 2, "SAME") + fixed(5),
    "CONV_2D dilated": lambda x: tf.nn.conv2d(x, fixed(3, 3, 32, 5), 1, "SAME", dilations=2),
    "CONV_2D single": lambda x: tf.nn.conv2d(x, fixed(6, 6, 32, 1), 1, "SAME"),
    "CONV_2D grouped": lambda x: tf.nn.conv2d(x, fixed(3, 3, 16, 8), 1, "SAME"),
    "DEPTHWISE_CONV_2D": lambda x: tf.nn.depthwise_conv2d(x, fixed(5, 5, 32, 2), [1] * 4, "SAME"),
    "TRANSPOSE_CONV": lambda x: tf.nn.conv2d_transpose(x, fixed(3, 3, 5, 32), [2, 12, 12, 5], 2) + fixed(5),
    "FULLY_CONNECTED": lambda x: x @ fixed(32, 33) + fixed(33),
    "FULLY_CONNECTED odd": lambda x: x[..., 1:] @ fixed(31, 35),
    "FULLY_CONNECTED single": lambda x: tf.reshape(x, [2, -1]) @ fixed(1152, 1),
    "BATCH_MATMUL": lambda x: x @ fixed(6, 32, 8),
    "GATHER": lambda x: tf.gather(fixed(32, 40), tf.argmax(x, -1)),
}


@pytest.mark.parametrize("mode", ["float16", "dynamic", "dynamic --per-tensor", "int4", "int4 --per-tensor"])
@pytest.mark.parametrize("case", LAYERS)
def test_weights_alone_shrink(case, mode):
    is_int4 = mode.startswith("int4") and case.split()[0] in ("FULLY_CONNECTED", "GATHER")
    least = 60 if mode == "float16" else 13 if is_int4 else 33
    converted = quantized(LAYERS[case], lambda: normal(2, 6, 6, 32), *mode.split(), least=least, samples=8)
    stored = [t for t in load(converted.path).subgraphs[0].tensors if np.prod(t.shape) >= 1024 and t.buffer]
    assert stored and all(t.type != 0 for t in stored)
    assert (TYPE_NAMES[stored[0].type] == "int4") == (is_int4 and not case.endswith(("odd", "grouped")))


@pytest.mark.parametrize("flags", [[], ["--block-size", 32]], ids=str)
@pytest.mark.parametrize("case", ["CONV_2D", "FULLY_CONNECTED", "GATHER"])
def test_int4_for_an_old_runtime_takes_a_precision_that_it_has(case, flags):
    x = normal(2, 6, 6, 32)
    source = [*freeze(LAYERS[case], x), "--min-runtime", "2.14"]
    converted = convert(*source, "--quantize", "int4", *flags)
    assert converted.report["bytes"] < 0.6 * convert(*source).report["bytes"]
    # Weights that are stored in eight bits must not have been rounded to four.
    is_int4 = any(TYPE_NAMES[tensor.type] == "int4" for tensor in load(converted.path).subgraphs[0].tensors)
    for [[got]] in old_runtime.run(converted.path, [[x]]):
        assert snr(got, LAYERS[case](x)) >= (13 if is_int4 else 33)


@pytest.mark.parametrize("mode", ["dynamic", "int4", "int8"])
def test_weights_of_a_layer_that_has_no_integer_kernel(mode):
    def model(x):
        return tf.nn.conv3d(x, fixed(3, 3, 3, 8, 6) * np.float32([1, 2, 4, 8, 16, 32]), [1] * 5, "SAME")

    quantized(model, lambda: normal(1, 4, 4, 4, 8), mode, least=30)


def uneven(rows, columns):
    """Weights whose size changes along the first axis, every 32 rows."""
    return fixed(rows, columns) * np.float32(np.repeat(1 + 9 * (np.arange(rows // 32) == 0), 32))[:, None]


@pytest.mark.parametrize("size", [32, 64])
@pytest.mark.parametrize("activation", [tf.identity, tf.nn.relu, tf.nn.relu6], ids=lambda f: f.__name__)
@pytest.mark.parametrize("shape", [(1, 256), (3, 5, 256)], ids=str)
def test_blocks_fit_uneven_weights_better(size, activation, shape):
    def model(x):
        # The weights of a first layer would be evened out.
        return activation(tf.tanh(x) @ (uneven(256, 37) / 8) + fixed(37))

    x = normal(*shape) * (np.arange(256) >= 64)
    source = freeze(model, x)
    blocks, channels = (convert(*source, "--quantize", "int4", *flags) for flags in (["--block-size", size], []))
    assert not blocks.warnings and blocks.report["bytes"] < 256 * 37
    assert worst_snr(blocks.path, model, [[x]]) > max(15, worst_snr(channels.path, model, [[x]]) + 6)


@pytest.mark.parametrize("flags", [[], ["--block-size", 32]], ids=str)
@pytest.mark.parametrize("shape", [[], [5], [2, 5], [None, 5], [None, None]], ids=str)
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_an_embedding_has_a_scale_per_row(shape, dtype, flags):
    def model(ids):
        return tf.gather(uneven(64, 96), ids)

    ids = integers(32, 64, *[size or 3 for size in shape], dtype=dtype)
    converted = convert(*freeze(model, ids, shapes=[shape]), "--quantize", "int4", *flags)
    assert operand_types(converted.path, "EMBEDDING_LOOKUP") == [["int32", "int4"]]
    assert worst_snr(converted.path, model, [[ids]]) > 16


@pytest.mark.parametrize(
    "weights", [fixed(40, 32), fixed(512, 3), 1e-6 * fixed(64, 32), 1e7 * fixed(64, 32)], ids=range(4)
)
def test_weights_that_blocks_do_not_fit_get_a_scale_per_channel(weights):
    draw = functools.partial(normal, 8, len(weights))
    converted = quantized(lambda x: x @ weights, draw, "int4", "--block-size", 32, least=13)
    assert "blocks of 32 do not fit" in converted.warnings


def test_a_file_in_blocks_is_read_back():
    def model(x):
        return x @ (uneven(64, 40) * (np.arange(40) > 0))

    x = normal(4, 64)
    plain, blocks = (convert(*freeze(model, x), *flags) for flags in ([], ["--quantize", "int4", "--block-size", 32]))
    again = convert(blocks.path)
    assert again.path.read_bytes() == blocks.path.read_bytes()
    assert tf2lite("diff", blocks.path, again.path).returncode == 0 == tf2lite("inspect", blocks.path).returncode
    done = tf2lite("verify", plain.path, blocks.path, "--data", save_data(x0=x), "--json")
    [output] = json.loads(done.stdout)["outputs"]
    assert output["snr_db"] == pytest.approx(worst_snr(blocks.path, model, [[x]]), abs=1)


@pytest.mark.parametrize("mode", ["dynamic", "int4"])
def test_channels_with_equal_scales(mode):
    """The convolution takes such weights for ones with a single scale."""
    quantized(lambda x: tf.nn.conv2d(x, np.sign(fixed(3, 3, 4, 32)), 1, "SAME"), image, mode, least=33)


@pytest.mark.parametrize("gain", [1e6, 1e-9])
def test_float16_leaves_what_it_cannot_hold(gain):
    quantized(lambda x: x @ (gain * fixed(4, 16)), image, "float16", least=60)


def test_float16_keeps_an_epsilon_and_a_mask():
    floor, mask = np.full((6, 6, 4), 1e-12, np.float32) * (1 + fixed(6, 6, 4) ** 2), np.where(MASK, 0, np.float32(-1e9))
    quantized(lambda x: [tf.math.log(tf.nn.relu(x) + floor), x + mask], image, "float16", least=60)


@pytest.mark.parametrize("mode", ["dynamic", "int4"])
def test_a_tied_embedding_is_stored_once(mode):
    table = fixed(200, 256)

    def model(ids):
        return tf.matmul(tf.tanh(tf.gather(table, ids)), table, transpose_b=True)

    converted = quantized(model, lambda: integers(0, 200, 7), mode, least=33 if mode == "dynamic" else 13)
    assert converted.report["bytes"] < table.size * (1.2 if mode == "dynamic" else 0.7)


@pytest.mark.parametrize("narrow", [True, False])
@pytest.mark.parametrize("flags", [[], ["--block-size", 32]], ids=str)
def test_int4_keeps_the_grid_that_weights_were_trained_on(flags, narrow):
    def model(x):
        low = -3.5 if narrow else -4
        return x @ tf.quantization.fake_quant_with_min_max_args(1.5 * fixed(64, 40), low, 3.5, 4, narrow)

    converted = quantized(model, lambda: normal(4, 64), "int4", *flags, least=38)
    assert operand_types(converted.path, "FULLY_CONNECTED")[0][1] == "int4"


def test_files_with_scales_for_blocks_are_compared():
    def in_blocks(weights):
        return convert(*freeze(lambda x: x @ weights, normal(1, 64)), "--quantize", "int4", "--block-size", 32).path

    weights = normal(64, 32)
    changed = weights.copy()
    changed[40, 5] = 9
    assert "1 of 64 scales" in tf2lite("diff", in_blocks(weights), in_blocks(changed)).stdout
