"""Families of ops, chosen for what some target lacks. Each is a function and a draw of its inputs."""

import numpy as np
import tensorflow as tf
from harness import Array, integers, normal
from quantizing import fixed


def activations(x: tf.Tensor) -> list[tf.Tensor]:
    slopes = tf.constant([0.1, -0.2, 1.5, 0.4])
    clipped = [tf.clip_by_value(x, low, 1) for low in (-1, 0)]
    return [
        *clipped,
        tf.nn.gelu(x),
        tf.nn.gelu(x, approximate=True),
        tf.nn.relu(x) - slopes * tf.nn.relu(-x),
        x * tf.nn.relu6(x + 3) / 6,
        tf.nn.log_softmax(x),
        tf.nn.softplus(x),
        tf.nn.lrn(x, 1, 2.0, 0.3, 0.75),
    ]


def arithmetic(x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
    whole = tf.round(y * 2)
    powers = [x**5, x**-3, tf.abs(x) ** 1.7, 2.5**x, x**whole, tf.abs(x) ** y]
    snapped = tf.quantization.fake_quant_with_min_max_args(x, -1, 2, num_bits=5)
    return [
        *powers,
        snapped,
        tf.sign(x),
        tf.atan2(x, y),
        tf.atan2(0 * x, y),
        tf.add_n([x, y, whole]),
        tf.cast(whole, bool),
    ]


def integer_ops(x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
    """The values are too large for a float32 to hold."""
    odd, small = y // 2**20 * 2 + 1, y % 7 - 3
    return [
        *(x // odd, x % odd, -x, tf.abs(x), tf.sign(x), small**3, tf.where(x > y, x, y)),
        *(tf.transpose(x), tf.gather(x, small % 3), tf.tile(x, [2, 1]), tf.cumsum(small, 1, True, True)),
        *(tf.reduce_sum(small, 1), tf.reduce_max(x), tf.reduce_mean(small, 0), tf.argmin(x, 1, tf.int32)),
    ]


def movement(x: tf.Tensor) -> list[tf.Tensor]:
    rows = tf.unstack(tf.reshape(x, [12, -1]))
    return [
        *(tf.tile(x, [1, 13, 1, 2]), tf.broadcast_to(x[:, :1], [3, 2, 5, 4, 4]), tf.concat(rows[::-1], 0)),
        *(x[..., None, ::-2, 1], x[None, :, -1, 1:3], tf.reverse(x, [1, 2]), tf.stack([x > 0, x < 1], 2)),
        *(tf.pad(x, [[0, 0], [2, 1], [0, 2], [1, 0]], mode) for mode in ("REFLECT", "SYMMETRIC")),
        tf.space_to_batch(x, [2, 2], [[1, 0], [0, 2]]),
        tf.nn.depth_to_space(x, 2),
        tf.transpose(tf.reshape(x, [2, 3, 2, 2, 2, 2]), [5, 3, 1, 4, 2, 0]),
        tf.reshape(x, [2, 1, 6, 1, 8]) * fixed(1, 2, 1, 3, 1),
    ]


def indexing(x: tf.Tensor, ids: tf.Tensor) -> list[tf.Tensor]:
    return [
        *(x[ids[0, 0] - 3], tf.gather(x, ids, axis=1, batch_dims=1), tf.gather_nd(x, ids[:, :2])),
        *(tf.one_hot(ids, 4, axis=1), tf.scatter_nd(ids[:, :1], x, [5, 3, 4]), tf.linalg.diag(x[0])),
        *(tf.math.unsorted_segment_sum(x, ids, 4), tf.math.unsorted_segment_max(x, ids - 1, 3)),
        *(tf.linalg.set_diag(x, x[:, :, 0]), *tf.math.top_k(tf.round(x), 3), *tf.math.top_k(x, 1)),
        tf.where(ids[:, :1, None] > 0, x, 2.0),
    ]


def reductions(x: tf.Tensor) -> list[tf.Tensor]:
    return [
        *(tf.reduce_prod(x, [1, 3]), tf.reduce_any(x > 2, 1), tf.reduce_all(x > -2, [0, 2], keepdims=True)),
        *(tf.reduce_mean(x, [1, 2]), tf.reduce_min(x, -1), tf.cumsum(x, 1), tf.nn.l2_normalize(x[None], -1)),
    ]


def layers(x: tf.Tensor) -> list[tf.Tensor]:
    halves = zip(tf.split(x, 2, 3), np.split(fixed(2, 2, 2, 6), 2, 3), strict=True)
    by_group = tf.concat([tf.nn.conv2d(part, weights, 1, "SAME") for part, weights in halves], 3)
    return [
        by_group if tf.executing_eagerly() else tf.nn.conv2d(x, fixed(2, 2, 2, 6), 1, "SAME"),
        tf.nn.relu(tf.nn.conv2d_transpose(x, fixed(3, 3, 5, 4), [2, 6, 8, 5], 2) + fixed(5)),
        tf.nn.conv3d(x[None], fixed(2, 2, 3, 4, 5), [1, 1, 2, 1, 1], "SAME"),
        tf.nn.relu(x @ fixed(4, 7) + fixed(7)),
        tf.matmul(x, x[:1], transpose_b=True),
    ]


def image() -> list[Array]:
    return [normal(2, 3, 4, 4)]


FAMILIES = {
    "activations": (activations, image),
    "arithmetic": (arithmetic, lambda: [normal(5, 7), normal(5, 7)]),
    "integers": (integer_ops, lambda: [integers(-(2**30), 2**30, 3, 5) for _ in range(2)]),
    "movement": (movement, image),
    "indexing": (indexing, lambda: [normal(3, 3, 4), integers(0, 3, 3, 3)]),
    "reductions": (reductions, image),
    "layers": (layers, image),
}


def quantized_ops(x: tf.Tensor) -> list[tf.Tensor]:
    """Each has an integer kernel in the newest runtime, which micro or 2.14 lacks or gets wrong."""
    return [
        *(
            tf.exp(x / 2),
            tf.nn.relu6(x),
            tf.nn.softsign(x),
            tf.nn.gelu(x),
            tf.reduce_sum(x, 1),
            tf.tile(x, [1, 2, 1, 1]),
        ),
        *(tf.clip_by_value(x, -1, 1), tf.nn.softmax(x[None])[0], x @ fixed(8, 6) + fixed(6)),
        tf.space_to_batch(x + 1, [2, 2], [[1, 1], [0, 0]]),
    ]
