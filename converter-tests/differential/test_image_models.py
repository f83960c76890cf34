"""Whole networks, as Keras 2 and Keras 3 export them."""

import keras
import pytest
import tensorflow as tf
import tf_keras
from harness import check, check_saved, export_keras, normal

both_keras = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])


@both_keras
def test_inverted_residual_block_folds_into_its_layers(k):
    layers, image = k.layers, k.Input((10, 10, 3), name="image")
    x = layers.ReLU(6.0)(layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same", use_bias=False)(image)))
    x = layers.DepthwiseConv2D(3, strides=2, depth_multiplier=2)(layers.ZeroPadding2D(((0, 1), (0, 1)))(x))
    x = layers.ReLU()(layers.BatchNormalization()(x))
    x = layers.Add()([x, layers.BatchNormalization()(layers.Conv2D(16, 1)(x))])
    x = layers.BatchNormalization()(layers.Dense(5)(layers.GlobalAveragePooling2D()(x)))
    model = export_keras(k.Model(image, layers.Softmax()(x)))
    converted = check_saved(model, {"image": normal(1, 10, 10, 3)}, {"image": normal(3, 10, 10, 3)})
    assert converted.ops == dict(CONV_2D=2, DEPTHWISE_CONV_2D=1, ADD=1, MEAN=1, FULLY_CONNECTED=1, SOFTMAX=1)
    assert [signature["key"] for signature in converted.report["signatures"]] == ["serving_default"]


@both_keras
def test_flatten_under_an_open_batch_needs_no_shape_ops(k):
    image = k.Input((6, 6, 2), name="image")
    x = k.layers.Flatten()(k.layers.MaxPool2D()(k.layers.Conv2D(4, 3, activation="relu")(image)))
    model = export_keras(k.Model(image, k.layers.Reshape((2, 3))(k.layers.Dense(6)(x))))
    assert "SHAPE" not in check_saved(model, {"image": normal(2, 6, 6, 2)}, {"image": normal(5, 6, 6, 2)}).ops


@both_keras
def test_encoder_and_decoder_take_any_image_size(k):
    image = k.Input((None, None, 2), name="image")
    down = k.layers.Conv2D(4, 3, strides=2, padding="same", activation="relu")(image)
    up = k.layers.BatchNormalization()(k.layers.Conv2DTranspose(3, 3, strides=2, padding="same")(down))
    model = export_keras(k.Model(image, k.layers.Concatenate()([image, k.layers.ReLU()(up)])))
    check_saved(model, {"image": normal(1, 4, 6, 2)}, {"image": normal(2, 8, 2, 2)})


def test_hard_swish_is_one_op():
    assert check(lambda x: x * (tf.nn.relu6(x + 3.0) / 6.0), 4 * normal(3, 7)).ops == {"HARD_SWISH": 1}


def test_weights_larger_than_a_chunk_are_transposed_and_scaled():
    kernel, scale = normal(3, 3, 70, 523), normal(523)
    converted = check(lambda x: tf.nn.conv2d(x, kernel, 1, "VALID") * scale, normal(1, 4, 4, 70))
    assert converted.ops == {"CONV_2D": 1}
