"""A composite becomes one op only if that computes what its body does."""

import numpy as np
import pytest
import tensorflow as tf
from harness import check, check_saved, convert, integers, normal, refusal, rng, save
from test_custom_ops import annotation

UNPOOLING = "MaxUnpooling2D"


def unpooling(shape, size, stride, padding, counts_batch=False):
    def body(values, indices):
        count = int(np.prod(shape[1:]))
        starts = 0 if counts_batch else tf.reshape(tf.range(shape[0]) * count, [-1, 1, 1, 1])
        flat = tf.scatter_nd(tf.reshape(indices + starts, [-1, 1]), tf.reshape(values, [-1]), [shape[0] * count])
        return tf.reshape(flat, shape)

    pairs = {"pool_size": f"list {{ i: {size} i: {size} }}", "strides": f"list {{ i: {stride} i: {stride} }}"}
    text = annotation(UNPOOLING, **pairs, padding=f's: "{padding}"')
    return tf.function(body, experimental_implements=text, autograph=False)


def pool_and_unpool(shape, size, stride, padding, counts_batch=False):
    unpool = unpooling(shape, size, stride, padding, counts_batch)

    def both(x):
        values, indices = tf.nn.max_pool_with_argmax(x, size, stride, padding, include_batch_in_index=counts_batch)
        return unpool(values, tf.cast(indices, tf.int32))

    return save(both, normal(*shape))


@pytest.mark.parametrize(
    "how",
    [
        ([1, 5, 5, 2], 2, 2, "SAME"),
        ([1, 5, 5, 2], 2, 2, "VALID"),
        ([2, 4, 4, 2], 2, 2, "SAME", True),
        ([1, 6, 6, 2], 3, 2, "SAME"),
    ],
    ids=["odd", "cut", "batch in the index", "repeated indices"],
)
def test_an_unpooling_that_the_kernel_would_get_wrong_keeps_its_body(how):
    converted = check_saved(pool_and_unpool(*how), {"x0": normal(*how[0])})
    assert "its body is converted instead" in converted.warnings


def test_an_unpooling_that_agrees_is_fused_with_its_caveats():
    same = convert(pool_and_unpool([2, 4, 6, 2], 2, 2, "SAME"))
    assert same.ops[UNPOOLING] == 1 and not same.warnings
    assert "XNNPACK" in convert(pool_and_unpool([1, 4, 4, 2], 2, 2, "VALID")).warnings

    unpool = unpooling([1, 4, 4, 2], 3, 2, "SAME")
    model = save(lambda x, i: unpool(x, i), normal(1, 2, 2, 2), integers(0, 9, 1, 2, 2, 2))
    assert "an index that the app repeats" in convert(model).warnings
    assert "--no-composites" in refusal(model, "--target", "gpu")


def test_a_warp_of_another_kind_keeps_its_body():
    warp = tf.function(lambda image, flow: image + flow[..., :1], experimental_implements="DenseImageWarp")
    image, flow = normal(1, 4, 5, 3), normal(1, 4, 5, 2)
    assert "other values" in check_saved(save(lambda x, f: warp(x, f), image, flow), {"x0": image, "x1": flow}).warnings


def test_a_body_that_cannot_be_compared_needs_a_flag():
    warp = tf.function(lambda image, flow: tf.math.zeta(image, flow), experimental_implements="DenseImageWarp")
    model = save(lambda x, f: warp(x, f), normal(1, 4, 5, 2), normal(1, 4, 5, 2))
    assert "takes the annotation's word" in refusal(model)
    assert convert(model, "--allow-custom-ops").ops == {"DenseImageWarp": 1}


def test_a_lookup_gives_zeros_outside_its_table_as_one_hot_does():
    table, ids = normal(9, 4), np.int32([3, -1, 8, 9, 0])
    lookup = tf.function(lambda t, i: tf.one_hot(i, 9) @ t, experimental_implements="embedding_matmul")
    assert check(lambda i: lookup(tf.constant(table), i), ids).ops["EMBEDDING_LOOKUP"] == 1
    scaled = tf.function(lambda t, i: 2 * tf.one_hot(i, 9) @ t, experimental_implements="embedding_matmul")
    assert "EMBEDDING_LOOKUP" not in check(lambda i: scaled(tf.constant(table), i), ids).ops


def boxes_and_scores():
    corners = rng.uniform(0, 1, (12, 2)).astype(np.float32)
    return [np.concatenate([corners, corners + 1], 1), rng.uniform(0, 1, 12).astype(np.float32)]


def test_padded_suppression_without_padding_and_with_reversed_boxes():
    runs = [boxes_and_scores() for _ in range(3)]
    runs[1][0][1::2] = runs[1][0][1::2, [2, 1, 0, 3]]
    runs[2][0][::2] = runs[2][0][::2, [2, 3, 0, 1]]
    converted = check(lambda b, s: tf.image.non_max_suppression_padded(b, s, 9, 0.3)[0], *runs[0], also=runs[1:])
    assert "WHILE" not in converted.ops


def test_padded_suppression_keeps_the_order_of_input_that_is_called_sorted():
    check(lambda b, s: tf.image.non_max_suppression_padded(b, s, 6, 0.3, sorted_input=True)[0], *boxes_and_scores())
