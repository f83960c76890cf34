"""Builds random Keras models, for Keras 3 and Keras 2 alike.

A maker takes the Keras package and a tensor, draws a layer with random options, and applies it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import harness
import numpy as np
from harness import flag, number, pick

Maker = Callable[[Any, Any], Any]

ACTIVATIONS = [None, "relu", "relu6", "tanh", "sigmoid", "elu", "selu", "gelu", "swish", "softplus", "softsign"]
ACTIVATIONS += ["hard_sigmoid", "softmax", "mish"]


def build_one(makers: list[Callable[[], Any]]) -> Any:
    return pick(makers)()


def spatial(x: Any) -> list[int]:
    return list(x.shape[1:-1])


def by_rank(k: Any, name: str, x: Any) -> Any:
    return getattr(k.layers, name.format(len(spatial(x))))


def window(x: Any) -> dict[str, Any]:
    """A window that fits. Keras takes strides or dilation, never both."""
    sizes = [number(1, min(3, size)) for size in spatial(x)]
    options: dict[str, Any] = {"kernel_size": sizes, "padding": pick(["valid", "same"])}
    if flag():
        options["strides"] = number(1, 2)
    elif len(sizes) < 3 and min(spatial(x)) >= 5:
        options["dilation_rate"] = 2
    return options | {"use_bias": flag(), "activation": pick(ACTIVATIONS)}


def convolution(k: Any, x: Any) -> Any:
    options = window(x)
    if len(spatial(x)) == 1 and flag():
        options["padding"] = "causal"
    groups = 2 if x.shape[-1] % 2 == 0 and len(spatial(x)) < 3 and flag() else 1
    return by_rank(k, "Conv{}D", x)(groups * number(1, 3), groups=groups, **options)(x)


def transposed(k: Any, x: Any) -> Any:
    options = window(x) | {"dilation_rate": 1}
    return by_rank(k, "Conv{}DTranspose", x)(number(1, 4), **options)(x)


def depthwise(k: Any, x: Any) -> Any:
    if len(spatial(x)) == 3:
        return convolution(k, x)
    if flag():
        return by_rank(k, "SeparableConv{}D", x)(number(1, 4), depth_multiplier=number(1, 2), **window(x))(x)
    return by_rank(k, "DepthwiseConv{}D", x)(depth_multiplier=number(1, 2), **window(x))(x)


def pooling(k: Any, x: Any) -> Any:
    sizes = [number(1, min(3, size)) for size in spatial(x)]
    layer = by_rank(k, pick(["MaxPooling{}D", "AveragePooling{}D"]), x)
    return layer(sizes, strides=number(1, 2), padding=pick(["valid", "same"]))(x)


def gated(k: Any, x: Any) -> Any:
    pooled = by_rank(k, pick(["GlobalMaxPooling{}D", "GlobalAveragePooling{}D"]), x)(keepdims=True)(x)
    return k.layers.Multiply()([x, k.layers.Dense(x.shape[-1], "sigmoid")(pooled)])


def border(k: Any, x: Any) -> Any:
    name = pick(["ZeroPadding{}D", "Cropping{}D"]) if min(spatial(x)) > 3 else "ZeroPadding{}D"
    amounts = tuple((number(0, 1), number(0, 2)) for _ in spatial(x))
    return by_rank(k, name, x)(amounts if len(amounts) > 1 else amounts[0])(x)


def upsampling(k: Any, x: Any) -> Any:
    if len(spatial(x)) != 2:
        return by_rank(k, "UpSampling{}D", x)(2)(x)
    if flag():
        return k.layers.UpSampling2D((number(1, 2), 2), interpolation=pick(["nearest", "bilinear"]))(x)
    return k.layers.Resizing(number(3, 9), number(3, 9), interpolation=pick(["nearest", "bilinear", "bicubic"]))(x)


def normalization(k: Any, x: Any) -> Any:
    options = {"center": flag(), "scale": flag(), "epsilon": pick([1e-3, 0.1])}
    axis = pick([-1, 1])
    return build_one(
        [
            lambda: k.layers.BatchNormalization(axis=axis, **options),
            lambda: k.layers.LayerNormalization(axis=axis, **options),
            lambda: k.layers.GroupNormalization(groups=pick([1, x.shape[-1]]), **options),
            lambda: k.layers.Normalization(mean=np.arange(x.shape[-1]), variance=1.0 + np.arange(x.shape[-1])),
            lambda: k.layers.Rescaling(0.5, offset=-1.0),
        ]
    )(x)


def activation(k: Any, x: Any) -> Any:
    return build_one(
        [
            lambda: k.layers.Activation(pick(ACTIVATIONS[1:])),
            lambda: k.layers.ReLU(
                max_value=pick([None, 0.7]), negative_slope=pick([0.0, 0.2]), threshold=pick([0, 0.3])
            ),
            lambda: k.layers.LeakyReLU(0.15),
            lambda: k.layers.ELU(0.6),
            lambda: k.layers.PReLU(shared_axes=pick([None, [1]])),
            lambda: k.layers.Softmax(axis=pick([-1, 1])),
            lambda: k.layers.Dropout(0.5),
            lambda: k.layers.GaussianNoise(1.0),
        ]
    )(x)


def dense(k: Any, x: Any) -> Any:
    layer = k.layers.Dense(number(2, 5), pick(ACTIVATIONS), use_bias=flag())
    return (k.layers.TimeDistributed(layer) if flag() else layer)(x)


def shared_and_merged(k: Any, x: Any) -> Any:
    shared = k.layers.Dense(x.shape[-1], "tanh")
    merge = getattr(k.layers, pick(["Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", "Concatenate"]))
    return merge()([shared(shared(x)), x])


def nested(k: Any, x: Any) -> Any:
    inner = k.Input(x.shape[1:])
    if flag():
        return k.Sequential([inner, k.layers.Dense(3), k.layers.BatchNormalization()])(x)
    return k.Model(inner, shared_and_merged(k, inner))(x)


def permuted(k: Any, x: Any) -> Any:
    return k.layers.Permute([int(axis) + 1 for axis in harness.rng.permutation(len(x.shape) - 1)])(x)


def operators(k: Any, x: Any) -> Any:
    return build_one([lambda: x[:, ::-1], lambda: x[:, ::2, :], lambda: x[:, :2] * 2 - 1, lambda: abs(x) / (x * x + 1)])


def recurrent(k: Any, x: Any) -> Any:
    name = pick(["LSTM", "GRU", "SimpleRNN"])
    options = {"return_sequences": True, "go_backwards": flag(), "use_bias": flag(), "unroll": number(0, 4) == 0}
    options |= {"reset_after": flag()} if name == "GRU" else {}
    layer = getattr(k.layers, name)(number(2, 4), activation=pick(["tanh", "softsign"]), **options)
    if options["go_backwards"] or flag():
        return layer(x)
    return k.layers.Bidirectional(layer, pick(["concat", "sum", "mul", "ave"]))(x)


def attention(k: Any, x: Any) -> Any:
    layer = build_one(
        [
            lambda: k.layers.MultiHeadAttention(number(1, 3), number(2, 4), value_dim=pick([None, 3]), use_bias=flag()),
            lambda: k.layers.Attention(use_scale=flag(), score_mode=pick(["dot", "concat"])),
            lambda: k.layers.AdditiveAttention(use_scale=flag()),
        ]
    )
    inputs = [x, x] if isinstance(layer, k.layers.MultiHeadAttention) else [[x, x]]
    return layer(*inputs, use_causal_mask=flag())


SPATIAL: list[Maker] = [convolution, transposed, depthwise, pooling, gated, border, upsampling, normalization]
SPATIAL += [activation, dense, shared_and_merged, nested, permuted, operators]
SEQUENCE: list[Maker] = [recurrent, recurrent, attention, dense, shared_and_merged]


def chain(k: Any, x: Any, makers: Sequence[Maker]) -> list[Any]:
    """Every tensor of a chain of layers: each becomes an output, so that no later layer hides an error."""
    tensors = [x]
    for _ in range(number(2, 4)):
        tensors.append(pick(makers)(k, tensors[-1]))
    return tensors[1:]


def spatial_model(k: Any) -> tuple[Any, harness.Array]:
    shape = [number(4, 8) for _ in range(pick([1, 2, 2, 3]))] + [number(2, 4)]
    x = k.Input(shape, batch_size=pick([None, 2]), name="x")
    return k.Model(x, chain(k, x, SPATIAL)), harness.normal(2, *shape)


def sequence_model(k: Any) -> tuple[Any, harness.Array]:
    """Some samples end in padding, which the model may mask."""
    tokens = harness.integers(1, 9, 2, 5)
    tokens[0, 3:] = 0
    x = k.Input((5,), batch_size=pick([None, 2]), dtype="int32", name="x")
    return k.Model(x, chain(k, k.layers.Embedding(9, 4, mask_zero=flag())(x), SEQUENCE)), tokens
