"""Vision and detection ops that TFLite has no kernel for."""

import numpy as np
import pytest
import tensorflow as tf
from harness import check, freeze, integers, normal, refusal, rng

raw = tf.raw_ops
paddings = pytest.mark.parametrize("padding", ["SAME", "VALID"])


def uniform(*shape, low=0.0, high=1.0):
    return rng.uniform(low, high, shape).astype(np.float32)


def check_any_size(function, x, other, **options):
    """With the shape of `x`, and then with all axes but the channels open."""
    check(function, x, **options)
    check(function, x, shapes=[[None] * (x.ndim - 1) + [x.shape[-1]]], also=[[other]], **options)


def gradient(function):
    """The transpose of a layer, applied to values that differ from pixel to pixel."""

    def transposed(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        ramp = tf.reshape(tf.range(tf.reduce_prod(tf.shape(y))), tf.shape(y))
        return tape.gradient(y, x, tf.cast(ramp % 7 + 1, y.dtype))

    return transposed


def detections(batch, count, sets, classes):
    """Some boxes are flipped, flat, or reach outside the image."""
    boxes = uniform(batch, count, sets, 4, low=-0.2, high=1.2)
    boxes[:, ::4, :, 2] = boxes[:, ::4, :, 0]
    return [boxes, uniform(batch, count, classes, low=-0.5)]


@pytest.mark.parametrize("sets", [1, 3])
@pytest.mark.parametrize(
    "per_class, total, least, pad, clip",
    [(4, 6, 0.3, False, True), (2, 50, -1.0, True, False), (40, 99, 0.8, False, False)],
)
def test_combined_suppression(sets, per_class, total, least, pad, clip):
    def choose(boxes, scores):
        return list(tf.image.combined_non_max_suppression(boxes, scores, per_class, total, 0.2, least, pad, clip))

    assert "WHILE" not in check(choose, *detections(2, 20, sets, 3)).ops
    others = [detections(1, 3, sets, 3), detections(3, 9, sets, 3)]
    check(choose, *detections(2, 20, sets, 3), shapes=[[None, None, sets, 4], [None, None, 3]], also=others)


def test_combined_suppression_in_loops():
    def choose(boxes, scores, total):
        return list(raw.CombinedNonMaxSuppression(boxes=boxes, scores=scores, max_total_size=total, **limits))

    limits, total = {"max_output_size_per_class": 3, "iou_threshold": 0.3, "score_threshold": 0.1}, np.int32(7)
    check(choose, *detections(6, 9, 1, 2), total)
    others = [[*detections(1, 8, 1, 5), np.int32(30)]]
    check(choose, *detections(2, 9, 4, 4), total, shapes=[[None, None, None, 4], [None] * 3, []], also=others)


@pytest.mark.parametrize("most, least", [(3, -np.inf), (99, 0.0), (5, 9.0)])
def test_suppression_with_overlaps(most, least):
    def choose(overlaps, scores):
        return tf.image.non_max_suppression_overlaps(overlaps, scores, most, 0.8, least)

    check(choose, uniform(20, 20), np.round(normal(20), 1))
    check(choose, uniform(9, 9), normal(9), shapes=[[None, None], [None]], also=[[uniform(14, 14), normal(14)]])


@pytest.mark.parametrize("method", ["bilinear", "nearest"])
@pytest.mark.parametrize("size, outside", [((4, 7), 0.0), ((1, 12), 2.5), ((14, 1), -np.inf)])
def test_crop_and_resize(method, size, outside):
    def crop(x, boxes, chosen):
        return tf.image.crop_and_resize(x, boxes, chosen, size, method, outside)

    def inputs(count, *shape):
        # On the image's edge, rounding decides whether a pixel is inside.
        boxes = uniform(count, 4, low=-0.2, high=1.2)
        boxes[::2, 2:] = 1
        return [normal(*shape), boxes, integers(0, shape[0], count)]

    check(crop, *inputs(40, 2, 9, 12, 3))
    shapes = [[None, None, None, 3], [None, 4], [None]]
    check(crop, *inputs(9, 3, 6, 1, 3), shapes=shapes, also=[inputs(0, 1, 4, 4, 3), inputs(30, 1, 24, 8, 3)])


@pytest.mark.parametrize("interpolation", ["NEAREST", "BILINEAR"])
@pytest.mark.parametrize("mode", ["CONSTANT", "NEAREST", "REFLECT", "WRAP"])
def test_projective_transform(interpolation, mode):
    def warp(x, transforms):
        options = {"interpolation": interpolation, "fill_mode": mode, "output_shape": [7, 9], "fill_value": 3.0}
        return raw.ImageProjectiveTransformV3(images=x, transforms=transforms, **options)

    # The first has ties to round, and a column at infinity.
    transforms = np.float32([[1, 0, -2.5, 0, 1.5, -4, -0.25, 0], normal(8) * [1, 1, 4, 1, 1, 4, 0.02, 0.02]])
    check(warp, integers(0, 256, 2, 5, 6, 2, dtype=np.uint8), transforms[:1])
    others = [[normal(3, 1, 4, 2), transforms[1:]]]
    check(warp, normal(2, 5, 6, 2), transforms, shapes=[[None, None, None, 2], [None, 8]], also=others)


@pytest.mark.parametrize("size", [(5, 17), (1, 3)])
def test_bicubic_and_area_resizing(size):
    def resize(x):
        options = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
        areas = [raw.ResizeArea(images=x, size=size, **option) for option in options[:2]]
        return areas + [raw.ResizeBicubic(images=x, size=size, **option) for option in options]

    check_any_size(resize, normal(2, 12, 7, 3), normal(1, 2, 40, 3))
    check(resize, integers(0, 256, 1, 6, 5, 1, dtype=np.uint8))


@pytest.mark.parametrize("kernel", "box triangle gaussian keyscubic mitchellcubic lanczos1 lanczos3 lanczos5".split())
def test_scale_and_translate(kernel):
    def resize(x, scale, shift):
        operands = {"images": x, "size": [6, 11], "scale": scale, "translation": shift, "kernel_type": kernel}
        return [raw.ScaleAndTranslate(**operands, antialias=antialias) for antialias in (True, False)]

    scale, shift = np.float32([0.37, 1.9]), np.float32([0.6, -2.2])
    check(lambda x: resize(x, scale, shift), normal(2, 14, 6, 3))
    others = [[normal(1, 12, 3, 3), np.float32([0.5, 2]), np.float32([0, 0])]]
    check(resize, normal(2, 14, 6, 3), scale, shift, shapes=[[None, None, None, 3], [2], [2]], also=others)


def test_antialiased_resize_to_a_computed_size():
    def halve(x):
        return tf.image.resize(x, tf.shape(x)[1:3] // 2, antialias=True)

    check_any_size(halve, normal(1, 9, 8, 2), normal(2, 4, 15, 2))


@paddings
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_patches_and_dilation(padding, dtype):
    window, filters = {"strides": [1, 2, 3, 1], "rates": [1, 2, 1, 1], "padding": padding}, normal(3, 2, 2) * 9

    def look(x):
        dilated = raw.Dilation2D(input=x, filter=filters.astype(dtype), **window)
        return [raw.ExtractImagePatches(images=x, ksizes=[1, 2, 4, 1], **window), dilated]

    check_any_size(look, integers(-99, 9, 2, 8, 7, 2, dtype=dtype), integers(-99, 9, 1, 5, 12, 2, dtype=dtype))


@paddings
def test_volume_patches(padding):
    def look(x):
        return tf.extract_volume_patches(x, [1, 2, 3, 2, 1], [1, 1, 2, 3, 1], padding)

    check_any_size(look, normal(2, 3, 6, 5, 2), normal(1, 4, 3, 7, 2))


def test_colors():
    def recolor(x):
        hues = [raw.AdjustHue(images=x, delta=delta) for delta in (-0.7, 0.2)]
        saturations = [raw.AdjustSaturation(images=x, scale=scale) for scale in (0.3, 2.5)]
        contrast = raw.AdjustContrastv2(images=x, contrast_factor=1.7)
        return [tf.image.rgb_to_hsv(x), tf.image.hsv_to_rgb(x), contrast, *hues, *saturations]

    # Quarters make greys, black, and channels that tie.
    check_any_size(recolor, uniform(2, 5, 6, 3, low=-0.3, high=1.3), np.round(uniform(1, 20, 20, 3) * 4) / 4)


@paddings
@pytest.mark.parametrize("kind", ["max", "avg"])
def test_unpooling(kind, padding):
    pool_2d, pool_3d = getattr(tf.nn, f"{kind}_pool2d"), getattr(tf.nn, f"{kind}_pool3d")
    unpool = gradient(lambda x: pool_2d(x, [3, 2], [2, 1], padding))
    check_any_size(unpool, normal(2, 8, 5, 3), np.round(normal(1, 5, 6, 3)))
    unpool = gradient(lambda x: pool_3d(x, [2, 3, 2], [1, 2, 2], padding))
    check_any_size(unpool, normal(2, 3, 6, 5, 2), normal(1, 4, 3, 4, 2))


@pytest.mark.parametrize("counts_batch", [False, True])
def test_unpooling_by_positions(counts_batch):
    window = {"ksize": [1, 3, 3, 1], "strides": [1, 2, 2, 1], "padding": "SAME", "include_batch_in_index": counts_batch}
    x = normal(2, 5, 6, 3)
    maxima, positions = raw.MaxPoolWithArgmax(input=x, **window)
    check(lambda x, y, at: raw.MaxPoolGradWithArgmax(input=x, grad=y, argmax=at, **window), x, maxima, positions)


@paddings
def test_max_pool_with_operands_for_a_window(padding):
    def pool(x):
        return raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 2, 2, 1], padding=padding)

    assert check(pool, normal(2, 5, 6, 3)).ops == {"MAX_POOL_2D": 1}
    check(gradient(pool), normal(2, 5, 6, 3))


def test_computed_window_is_refused():
    def pool(x, size):
        return raw.MaxPoolV2(input=x, ksize=size, strides=[1, 1, 1, 1], padding="SAME")

    assert "must be constant" in refusal(*freeze(pool, normal(1, 4, 4, 1), np.int32([1, 2, 2, 1])))


@paddings
@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_integer_max_pool_is_exact(padding, dtype):
    x = integers(np.iinfo(dtype).min, 9, 2, 5, 6, 2, dtype=dtype)
    check(lambda x: tf.nn.max_pool2d(x, 3, 2, padding), x)


@paddings
def test_integer_convolution_is_exact(padding):
    filters = integers(-999, 999, 3, 2, 2, 4)
    images = integers(-99999, 99999, 2, 6, 5, 2), integers(-9, 9, 1, 3, 8, 2)
    check_any_size(lambda x: tf.nn.conv2d(x, filters, [2, 1], padding), *images)


@pytest.mark.parametrize("padding", ["SAME", "VALID", [[0, 0], [3, 0], [1, 2], [0, 0]]])
@pytest.mark.parametrize("stride, multiplier", [(1, 2), (2, 1), (3, 2)])
def test_transposed_depthwise_conv(padding, stride, multiplier):
    filters = normal(3, 2, 3, multiplier)
    layer = gradient(lambda x: tf.nn.depthwise_conv2d(x, filters, [1, stride, stride, 1], padding))
    check_any_size(layer, normal(2, 8, 7, 3), normal(1, 3, 6, 3))


@paddings
@pytest.mark.parametrize("depth", [1, 2])
def test_grouped_conv_3d(padding, depth):
    filters, groups = normal(3, 2, 2, depth, 8), 4 // depth

    def layer(x):
        if not tf.executing_eagerly():
            return tf.nn.conv3d(x, filters, [1, 2, 1, 2, 1], padding)
        # TensorFlow's CPU kernel has no groups.
        pairs = zip(tf.split(x, groups, -1), tf.split(filters, groups, -1), strict=True)
        return tf.concat([tf.nn.conv3d(x, w, [1, 2, 1, 2, 1], padding) for x, w in pairs], -1)

    check_any_size(layer, normal(2, 6, 4, 5, 4), normal(1, 3, 5, 2, 4))


@paddings
def test_grouped_transposed_conv(padding):
    filters, x = normal(3, 3, 2, 6), normal(2, *([4, 4] if padding == "SAME" else [3, 3]), 6)

    def layer(x):
        if not tf.executing_eagerly():
            return tf.nn.conv2d_transpose(x, filters, [2, 7, 8, 4], 2, padding)
        # TensorFlow's CPU kernel has no groups.
        pairs = zip(tf.split(x, 2, -1), tf.split(filters, 2, -1), strict=True)
        return tf.concat([tf.nn.conv2d_transpose(x, w, [2, 7, 8, 2], 2, padding) for x, w in pairs], -1)

    check(layer, x)


@pytest.mark.parametrize("flip_a, flip_b", [(False, False), (True, False), (False, True)])
def test_sparse_matmul(flip_a, flip_b):
    def product(a, b):
        return raw.SparseMatMul(a=a, b=b, transpose_a=flip_a, transpose_b=flip_b, a_is_sparse=True)

    a, b = np.maximum(normal(3, 5), 0), normal(5, 4)
    check(product, a.T.copy() if flip_a else a, b.T.copy() if flip_b else b)


def test_combined_suppression_of_nothing():
    def choose(boxes, scores):
        return list(tf.image.combined_non_max_suppression(boxes, scores, 3, 5, 0.5, 2.0))

    shapes = [[None, None, 1, 4], [None, None, 2]]
    check(choose, *detections(1, 4, 1, 2), shapes=shapes, also=[detections(1, 0, 1, 2)])


def test_open_channels():
    def look(x):
        crops = tf.image.crop_and_resize(x, [[0.1, 0.2, 0.9, 1.1]], [0], [3, 4])
        patches = tf.image.extract_patches(x, [1, 2, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1], "SAME")
        return [crops, patches, raw.ResizeArea(images=x, size=[2, 3]), tf.image.rgb_to_hsv(x)]

    check(look, uniform(1, 5, 4, 3), shapes=[[None] * 4], also=[[uniform(2, 3, 7, 3)]])


@pytest.mark.parametrize("dtype", [np.float16, np.float64, np.uint8, np.int64])
def test_other_dtypes(dtype):
    def look(x):
        crops = tf.image.crop_and_resize(x, [[0.1, 0.2, 0.9, 1.1]], [0], [3, 4])
        patches = tf.image.extract_patches(x, [1, 2, 2, 1], [1, 2, 2, 1], [1, 1, 1, 1], "SAME")
        return [crops, patches, tf.nn.dilation2d(x, np.ones((3, 3, 2), dtype), [1] * 4, "SAME", "NHWC", [1] * 4)]

    flags = ["--allow-narrowing"] if dtype == np.float64 else []
    check(look, integers(0, 256, 1, 5, 5, 2, dtype=dtype), flags=flags)


@pytest.mark.parametrize("layer", ["max", "avg", "depthwise"])
def test_transposed_layers_with_channels_first(layer):
    filters = normal(3, 2, 3, 2)

    def apply(x, data_format, strides):
        if layer == "depthwise":
            return tf.nn.depthwise_conv2d(x, filters, strides, "SAME", data_format)
        return getattr(tf.nn, f"{layer}_pool2d")(x, [3, 2], strides, "SAME", data_format)

    def channels_first(x):
        if not tf.executing_eagerly():
            return apply(x, "NCHW", [1, 1, 2, 2])
        # TensorFlow's CPU kernels need the channels last.
        return tf.transpose(apply(tf.transpose(x, [0, 2, 3, 1]), "NHWC", [1, 2, 2, 1]), [0, 3, 1, 2])

    check(gradient(channels_first), normal(2, 3, 6, 5))


@pytest.mark.parametrize("mode", ["REFLECT", "SYMMETRIC"])
def test_convolutions_fused_for_inference(mode):
    options = {"paddings": [[0, 0], [2, 1], [0, 2], [0, 0]], "filter": normal(3, 2, 2, 4), "mode": mode}
    options |= {"strides": [1, 2, 1, 1], "padding": "SAME"}

    def layers(x):
        resized = [
            raw.FusedResizeAndPadConv2D(input=x, size=[7, 9], resize_align_corners=aligned, **options)
            for aligned in (False, True)
        ]
        return [raw.FusedPadConv2D(input=x, **options), *resized]

    def batched(x):
        if not tf.executing_eagerly():
            return layers(x)
        # TensorFlow's kernel can repeat the first image's results for the others.
        return [tf.concat(results, 0) for results in zip(*map(layers, tf.split(x, 2)), strict=True)]

    check(batched, normal(2, 4, 5, 2))
