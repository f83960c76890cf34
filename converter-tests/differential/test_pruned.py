"""`--sparse`, and weights that were trained in four bits."""

import numpy as np
import pytest
import tensorflow as tf
from consumers import old_runtime
from harness import convert, normal, refusal, rng, tf2lite
from quantizing import Trial, fixed, snr
from tflite_files import operand_types


def pruned(*shape, block=1, kept=0.1):
    """The blocks run along the inputs."""
    mask = rng.random((*shape[:-2], shape[-2] // block, shape[-1])) < kept
    return fixed(*shape) * np.repeat(mask, block, -2)


def dense(**how):
    weights = pruned(512, 96, **how)
    return Trial(lambda x: tf.nn.relu(x @ weights + fixed(96)), lambda count: normal(count, 3, 512), scored=4)


def convolution(size, **how):
    filters = pruned(size, size, 128, 96, **how)
    return Trial(lambda x: tf.nn.conv2d(x, filters, 1, "SAME"), lambda count: normal(count, 4, 4, 128), scored=4)


LAYERS = {
    "scattered": dense,
    "blocks of 4": lambda: dense(block=4),
    "blocks of 16": lambda: dense(block=16),
    "pointwise": lambda: convolution(1, block=4),
    "3x3": lambda: convolution(3, block=4),
}


@pytest.mark.parametrize("mode", [None, "float16", "dynamic", "int8", "int16x8"])
@pytest.mark.parametrize("layer", LAYERS)
def test_pruned_weights_shrink_and_compute_the_same(layer, mode):
    trial = LAYERS[layer]()
    flags = trial.flags(mode) if mode else []
    whole, sparse = convert(trial.source, *flags), convert(trial.source, *flags, "--sparse")
    assert sparse.report["bytes"] < 0.55 * whole.report["bytes"]
    assert trial.snr(sparse) > min(trial.snr(whole) - 1, 100)
    assert tf2lite("diff", whole.path, sparse.path, "--only", "interface,ops,tensors", "--min-snr", 200).returncode == 0


@pytest.mark.parametrize("mode", [None, "dynamic", "int8"])
@pytest.mark.parametrize("layer", ["scattered", "blocks of 4", "3x3"])
def test_an_old_runtime_reads_them(layer, mode):
    trial = LAYERS[layer]()
    converted = convert(trial.source, *(trial.flags(mode) if mode else []), "--sparse", "--min-runtime", "2.14")
    for results in old_runtime.run(converted.path, [[x[None]] for x in trial.test]):
        assert snr(np.concatenate([outputs[0] for outputs in results]), trial.wanted) > (25 if mode else 100)


def test_weights_that_are_hardly_pruned_stay_as_they_are():
    trial = dense(kept=0.9)
    sparse = convert(trial.source, "--sparse")
    assert sparse.path.read_bytes() == convert(trial.source).path.read_bytes() and "--sparse" in sparse.warnings
    assert "does not read sparse" in refusal(trial.source, "--sparse", "--target", "micro")


def four_bits(weights):
    peaks = np.abs(weights).reshape(-1, weights.shape[-1]).max(0)
    return tf.quantization.fake_quant_with_min_max_vars_per_channel(weights, -peaks, peaks, 4, narrow_range=True)


def eight_bits(x, limit):
    return tf.quantization.fake_quant_with_min_max_args(x, -limit, limit)


TRAINED = {
    "CONV_2D": lambda x: tf.nn.conv2d(x, four_bits(fixed(3, 3, 128, 8) / 34), 1, "SAME"),
    "DEPTHWISE_CONV_2D": lambda x: tf.nn.depthwise_conv2d(
        x, tf.reshape(four_bits(fixed(3, 3, 128) / 3), [3, 3, 128, 1]), [1] * 4, "SAME"
    ),
    "FULLY_CONNECTED": lambda x: x @ four_bits(fixed(128, 32) / 11),
}


@pytest.mark.parametrize("mode", [None, "int8"])
@pytest.mark.parametrize("op", TRAINED)
def test_weights_that_were_trained_in_four_bits_are_stored_so(op, mode):
    trial = Trial(lambda x: eight_bits(TRAINED[op](eight_bits(x, 4)), 5), lambda count: normal(count, 4, 4, 128))
    converted = convert(trial.source, *(["--quantize", mode] if mode else []))
    stored = operand_types(converted.path, op)[0][1:2] if mode else sum(operand_types(converted.path, "DEQUANTIZE"), [])
    assert "int4" in stored and trial.snr(converted) > 35


def test_a_size_that_sparse_int8_weights_fit_gets_no_int4_ones():
    trial = dense(block=4)
    eight_bits = trial.convert("dynamic", "--sparse")
    converted = trial.convert("int4", "--sparse", "--max-size", eight_bits.report["bytes"] + 3000)
    assert trial.snr(converted) > trial.snr(eight_bits) - 1
