"""The modes that shrink only the weights."""

import numpy as np
import pytest
import tensorflow as tf
from harness import normal
from quantizing import (
    MASK,
    fixed,
    image,
    quantized,
)
from tflite_files import load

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
    is_int4 = mode.startswith("int4") and case.startswith("FULLY")
    least = 60 if mode == "float16" else 13 if is_int4 else 33
    converted = quantized(LAYERS[case], lambda: normal(2, 6, 6, 32), *mode.split(), least=least, samples=8)
    stored = [t for t in load(converted.path).subgraphs[0].tensors if np.prod(t.shape) >= 1024 and t.buffer]
    assert stored and all(t.type != 0 for t in stored)


@pytest.mark.parametrize("gain", [1e6, 1e-9])
def test_float16_leaves_what_it_cannot_hold(gain):
    quantized(lambda x: x @ (gain * fixed(4, 16)), image, "float16", least=60)


def test_float16_keeps_an_epsilon_and_a_mask():
    floor, mask = np.full((6, 6, 4), 1e-12, np.float32) * (1 + fixed(6, 6, 4) ** 2), np.where(MASK, 0, np.float32(-1e9))
    quantized(lambda x: [tf.math.log(tf.nn.relu(x) + floor), x + mask], image, "float16", least=60)
