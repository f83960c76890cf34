"""Convolutions, pools, normalizations, resizing, matrix products and non-maximum suppression."""

import numpy as np
import pytest
import tensorflow as tf
from harness import check, check_saved, integers, normal, rng, save
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2

raw = tf.raw_ops
paddings = pytest.mark.parametrize("padding", ["SAME", "VALID"])


def check_and_fold(function, *inputs):
    """Also applies `function` to constants, which the converter evaluates itself."""
    return check(lambda *xs: [function(*xs), function(*map(tf.constant, inputs))], *inputs)


def sizes(low, high, count):
    return integers(low, high, count).tolist()


@paddings
@pytest.mark.parametrize(("channels", "depth"), [(3, 3), (6, 2), (3, 1)])
def test_conv_2d(padding, channels, depth):
    def layers(x, w):
        return [tf.nn.conv2d(x, w, [2, 3], padding), tf.nn.conv2d(x, w[:1, :1], 1, padding)]

    check_and_fold(layers, normal(2, *sizes(9, 15, 2), channels), normal(*sizes(2, 5, 2), depth, 6))


def test_explicit_padding_and_dilation():
    def layers(x, w):
        window = {"strides": [1] * 4, "padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 2, 0, 1, 0, 0]}
        return [
            raw.Conv2D(input=x, filter=w, dilations=[1, 2, 3, 1], **window),
            raw.DepthwiseConv2dNative(input=x, filter=w, **window),
            raw.MaxPool(input=x - 9, ksize=[1, 3, 2, 1], **window),
        ]

    check_and_fold(layers, normal(2, 8, 9, 3), normal(3, 2, 3, 2))


@paddings
def test_conv_3d_and_its_transpose(padding):
    def layers(x, w):
        y = tf.nn.conv3d(x, w, [1, 2, 1, 3, 1], padding)
        return [y, tf.nn.conv3d_transpose(y, w, tf.shape(x), [1, 2, 1, 3, 1], padding)]

    check_and_fold(layers, normal(2, *sizes(4, 8, 3), 2), normal(3, 2, 2, 2, 3))


@pytest.mark.parametrize("padding", ["SAME", "VALID", [[0, 0], [1, 2], [0, 1], [0, 0]]], ids=str)
@pytest.mark.parametrize(("strides", "dilations"), [([2, 3], [1, 1]), ([4, 1], [1, 1]), ([1, 1], [2, 3])])
def test_transposed_conv(padding, strides, dilations):
    w = normal(3, 2, 2, 3)

    # Only XLA has the dilated form on a CPU.
    @tf.function(jit_compile=dilations != [1, 1], autograph=False)
    def gradient(x):
        y = tf.nn.conv2d(x, w, strides, padding, dilations=dilations)
        return tf.compat.v1.nn.conv2d_backprop_input(
            tf.shape(x), w, y, [1, *strides, 1], padding, dilations=[1, *dilations, 1]
        )

    check_and_fold(gradient, normal(2, *sizes(7, 12, 2), 2))
    check(gradient, normal(1, 8, 9, 2), shapes=[[None, None, None, 2]], also=[[normal(2, 11, 7, 2)]])


def test_transposed_conv_with_spatial_sizes_only():
    def layer(x, w):
        return raw.Conv2DBackpropInput(
            input_sizes=[7, 6], filter=w, out_backprop=x, strides=[1, 2, 2, 1], padding="SAME"
        )

    check(layer, normal(2, 4, 3, 5), normal(3, 3, 2, 5), shapes=[[None, 4, 3, 5], [3, 3, 2, 5]])


@pytest.mark.parametrize("spatial", [1, 2, 3])
def test_xla_conv(spatial):
    axes = xla_data_pb2.ConvolutionDimensionNumbers(
        input_feature_dimension=1,
        input_spatial_dimensions=range(2, spatial + 2),
        kernel_input_feature_dimension=1,
        kernel_spatial_dimensions=range(2, spatial + 2),
        output_batch_dimension=spatial,
        output_feature_dimension=spatial + 1,
        output_spatial_dimensions=range(spatial),
    )
    w, window = normal(6, 2, *[2] * spatial), [[2, 1, 1], [(1, 2), (-1, 0), (0, 0)], [2, 1, 1], [1, 2, 1]]

    @tf.function(jit_compile=True, autograph=False)
    def layer(x):
        return xla.conv(x, w, *[part[:spatial] for part in window], axes, feature_group_count=2, use_v2=True)

    x = normal(2, 4, *sizes(5, 8, spatial))
    check(layer, x)
    check_saved(save(layer, x), {"x0": x})


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize("kind", ["1d", "2d", "3d", "depthwise"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_dilated_conv_is_one_op(padding, kind, dynamic):
    rank = {"1d": 1, "3d": 3}.get(kind, 2)
    w, rates = normal(*sizes(2, 4, rank), 3, 2), sizes(2, 4, rank)

    def layer(x):
        def conv(x, *_):
            if kind == "depthwise":
                return tf.nn.depthwise_conv2d(x, w, [1] * 4, "VALID")
            return tf.nn.convolution(x, w)

        return tf.nn.with_space_to_batch(x, rates, padding, conv, filter_shape=w.shape)

    x, other = (normal(batch, *sizes(8, 13, rank), 3) for batch in (2, 1))
    ops = check(layer, x, shapes=[[None] * (rank + 1) + [3]] if dynamic else None, also=[[other]] * dynamic).ops
    assert not {"SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", "FLOOR_MOD"} & set(ops)


@pytest.mark.parametrize("crops", [[[1, 0], [0, 1]], [[3, 0], [0, 0]]], ids=str)
def test_blocks_around_a_conv_with_other_crops(crops):
    w = normal(2, 2, 3, 2)

    def layer(x):
        return tf.batch_to_space(
            tf.nn.conv2d(tf.space_to_batch(x, [2, 2], [[2, 1], [1, 2]]), w, 1, "VALID"), [2, 2], crops
        )

    check(layer, normal(1, 7, 9, 3))


@pytest.mark.parametrize(
    ("shape", "block"), [([2, 5], [2]), ([2, 5, 3], [2]), ([1, 5, 3, 2], [2, 3]), ([2, 5, 3, 1, 2], [2, 3, 2])]
)
def test_space_to_batch_and_back(shape, block):
    def there_and_back(x):
        y = tf.space_to_batch(x, block, [[1, 2]] * len(block))
        return [y, tf.batch_to_space(y, block, [[0, 1]] * len(block))]

    check_and_fold(there_and_back, normal(*shape))
    check(there_and_back, normal(*shape), shapes=[[None] * len(shape)], also=[[normal(3, 7, *shape[2:])]])


def test_computed_blocks():
    def there_and_back(x, block, margins):
        y = raw.SpaceToBatchND(input=x, block_shape=block, paddings=margins)
        return [y, raw.BatchToSpaceND(input=shift + y, block_shape=block, crops=margins)]

    shift = normal(12, 2, 2, 1)
    check(there_and_back, normal(2, 3, 4, 1), np.int32([2, 3]), np.int32([[1, 0], [1, 1]]))


@paddings
def test_pools(padding):
    def pools(x):
        flat = [pool(x[0], [3, 2], [2, 3], padding) for pool in (tf.nn.max_pool2d, tf.nn.avg_pool2d)]
        return flat + [pool(x, [3, 2, 3], [2, 1, 2], padding) for pool in (tf.nn.max_pool3d, tf.nn.avg_pool3d)]

    check_and_fold(pools, normal(2, *sizes(4, 9, 3), 3))


def test_max_pool_over_channels():
    check(lambda x: tf.nn.max_pool2d(x, [1, 1, 1, 3], [1, 1, 1, 3], "VALID"), normal(2, 3, 4, 6))


def test_local_response_normalization():
    check_and_fold(lambda x: tf.nn.lrn(x, 2, 1.5, 0.3, 0.7), normal(2, 3, 2, 7))


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
def test_batch_statistics(data_format):
    def layer(x, *vectors):
        return [
            *tf.compat.v1.nn.fused_batch_norm(x, *vectors, data_format=data_format, exponential_avg_factor=0.3),
            raw.BiasAddGrad(out_backprop=x, data_format=data_format),
        ]

    check(layer, normal(2, 3, 4, 3), *[normal(3) for _ in range(4)], shapes=[[None, 3, None, 3], *[[3]] * 4])


@pytest.mark.parametrize("option", ["align_corners", "half_pixel_centers", None])
@pytest.mark.parametrize("dtype", [np.float32, np.uint8, np.int32])
def test_resize(option, dtype):
    def resized(x):
        ops, options = (raw.ResizeBilinear, raw.ResizeNearestNeighbor), {option: True} if option else {}
        return [op(images=x, size=size, **options) for op in ops for size in ([3, 82], [11, 1])]

    check_and_fold(resized, integers(0, 256, 2, 5, 2, 3, dtype=dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.int64])
@pytest.mark.parametrize(("left", "right"), [([], []), ([2, 1], [3]), ([2, 1, 2, 3], [3, 1, 3]), ([2, 1, 2, 2, 2], [])])
def test_matmul(dtype, left, right):
    most = 9 if dtype == np.float32 else 20_000
    x, y = integers(-most, most, *left, 4, 2, dtype=dtype), integers(-most, most, *right, 3, 4, dtype=dtype)
    check_and_fold(lambda x, y: tf.matmul(x, y, True, True), x, y)


def test_matmul_of_many_rows():
    check_and_fold(tf.matmul, normal(500, 7), normal(7, 5))


def test_matmul_over_nothing():
    check(tf.matmul, normal(3, 0), normal(0, 2))


@pytest.mark.parametrize("depth", [5, 3001])
def test_matmul_widens_int8(depth):
    x, y = integers(100, 128, 2, 3, depth, dtype=np.int8), integers(100, 128, 2, depth, 2, dtype=np.int8)
    check(lambda x, y: tf.matmul(x, y, output_type=tf.int32), x, y)


EQUATIONS = "ij,jk->ki abc,cde->abde abcd,cde->abe aecd,abcd->acbe acbe,aecd->abcd i,i-> i,j->ji ij,j->i ijk,kl->l"
EQUATIONS += " iij,jk->ik iji->j ij->jii ...ij,...jk->...ik i...j,j->...i bij,bij->b ka,kb->ab"


@pytest.mark.parametrize("equation", EQUATIONS.split())
def test_einsum(equation):
    def operands():
        extents = dict(zip("abcdeijkl", sizes(2, 5, 9), strict=True)) | {"X": 2, "Y": 1}
        terms = equation.split("->")[0].replace("...", "XY", 1).replace("...", "X").split(",")
        return [normal(*[extents[label] for label in term]) for term in terms]

    def einsum(*xs):
        return raw.Einsum(inputs=xs, equation=equation)

    first = operands()
    check(lambda *xs: [einsum(*xs), einsum(xs[0], *first[1:])], *first)
    check(einsum, *first, shapes=[[None] * x.ndim for x in first], also=[operands()])


def test_einsum_with_weights_is_a_dense_layer():
    w = normal(4, 2, 3)
    assert check(lambda x: tf.einsum("abc,cde->abde", x, w), normal(2, 5, 4)).ops == {
        "FULLY_CONNECTED": 1,
        "RESHAPE": 1,
    }


@pytest.mark.parametrize("threshold", [0.0, 0.5, 1.0])
def test_non_max_suppression(threshold):
    # Whole coordinates make boxes without area, and overlaps that equal the threshold. No two boxes are the same.
    spans = [(low, high) for low in range(4) for high in range(low + 1)]
    boxes = rng.permutation([[top, left, bottom, right] for top, bottom in spans for right, left in spans])[:40]
    boxes, scores = boxes.astype(np.float32), (rng.permutation(40) + rng.random(40) - 5).astype(np.float32)

    def choose(boxes, scores, overlap):
        operands = {"boxes": boxes, "scores": scores, "iou_threshold": overlap}
        limits = {**operands, "max_output_size": 30, "score_threshold": 1.0}
        return [
            raw.NonMaxSuppressionV2(**operands, max_output_size=2**31 - 1),
            raw.NonMaxSuppressionV3(**limits),
            *raw.NonMaxSuppressionV4(**limits, pad_to_max_output_size=True),
            *raw.NonMaxSuppressionV5(**limits, soft_nms_sigma=0.4),
        ]

    overlap = np.float32(threshold)
    check_and_fold(choose, boxes, scores, overlap)
    check(choose, boxes, scores, overlap, shapes=[[None, 4], [None], []], also=[[boxes[:9], scores[:9], overlap]])
