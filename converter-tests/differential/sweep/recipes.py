"""The steps that programs are made of, by family.

A recipe is a TensorFlow expression with blanks. `{x}` is an earlier value of the dtype and rank that the recipe asks
for, and every other blank is a property of `blanks.Blanks`. A recipe need not suit every operand, since the generator
drops a step that TensorFlow rejects. But it must not fail, or be undefined, for some values only: divisors avoid zero,
indices are brought into range, and floats are clipped before they become integers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sweep.program import Rounding

FLOAT = ("float32",)
INTEGER = ("int32", "int64")
NUMBER = FLOAT + INTEGER
BOOL = ("bool",)
ANY = NUMBER + BOOL

ANY_RANK = range(7)
AXES = range(1, 7)
MATRICES = range(2, 7)
IMAGE = [4]


@dataclass(frozen=True)
class Recipe:
    template: str
    rounding: Rounding
    dtypes: Sequence[str]
    ranks: Sequence[int]


def recipes(rounding: Rounding, dtypes: Sequence[str], ranks: Sequence[int], *templates: str) -> list[Recipe]:
    return [Recipe(template, rounding, dtypes, ranks) for template in templates]


def calls(names: str, arguments: str = "{x}") -> list[str]:
    return [f"tf.{name}({arguments})" for name in names.split()]


ELEMENTWISE = [
    *recipes("exact", FLOAT, ANY_RANK, *calls("abs negative sign floor math.ceil round nn.relu nn.relu6")),
    *recipes(
        "exact", FLOAT, ANY_RANK, *calls("maximum minimum", "{x}, {y}"), "tf.clip_by_value({x}, -1.0, {positive})"
    ),
    *recipes(
        "relative",
        FLOAT,
        ANY_RANK,
        *calls("add subtract multiply", "{x}, {y}") * 3,
        *calls("subtract math.squared_difference math.divide_no_nan", "{y}, {x}"),
        *calls("divide math.floordiv math.floormod", "{x}, tf.abs({y}) + {positive}"),
        "tf.square({x})",
        "{x} * {number} + {number}",
        "{x} / {positive}",
        "tf.add_n([{x}, {twin}, {x}])",
        "tf.nn.leaky_relu({x}, {positive})",
        "{x} * tf.nn.relu6({x} + 3) / 6",
    ),
]

SPECIAL = [
    *recipes(
        "relative",
        FLOAT,
        ANY_RANK,
        *calls("exp math.expm1 sinh cosh asinh atan tan nn.softsign math.softplus"),
        *calls("math.erf math.erfc math.bessel_i0e math.bessel_i1e"),
        *calls("sqrt math.log1p", "tf.abs({x})"),
        *calls("math.rsqrt math.reciprocal", "tf.abs({x}) + {positive}"),
        *calls("asin acos atanh math.erfinv", "tf.clip_by_value({x}, -0.99, 0.99)"),
        "tf.pow(tf.abs({x}) + {positive}, {number})",
        "tf.pow({x}, {small}.0)",
        "tf.atan2({x}, {y})",
    ),
    *recipes(
        "absolute",
        FLOAT,
        ANY_RANK,
        *calls("sin cos tanh sigmoid nn.elu nn.selu nn.silu"),
        *calls("math.log math.lgamma math.digamma", "tf.abs({x}) + {positive}"),
        "tf.acosh(tf.abs({x}) + 1)",
        "tf.nn.gelu({x}, {flag})",
    ),
]

COMPARISONS = [
    *recipes("exact", NUMBER, ANY_RANK, *calls("less less_equal greater greater_equal equal not_equal", "{x}, {y}")),
    *recipes("exact", NUMBER, ANY_RANK, "tf.where({mask}, {x}, {y})", "tf.where({x} > {y}, {y}, {x})"),
    *recipes("exact", BOOL, ANY_RANK, *calls("logical_and logical_or math.logical_xor", "{x}, {mask}"), "~{x}"),
    *recipes("exact", BOOL, ANY_RANK, "tf.cast({x}, tf.float32)", "tf.cast({x}, {integer_type})"),
]

INTEGERS = [
    *recipes("exact", FLOAT, ANY_RANK, "tf.cast(tf.clip_by_value({x}, -100.0, 100.0), {integer_type})"),
    *recipes(
        "exact",
        INTEGER,
        ANY_RANK,
        *calls("add subtract maximum minimum", "{x}, {y}"),
        *calls("bitwise.bitwise_and bitwise.bitwise_or bitwise.bitwise_xor", "{x}, {y}"),
        *calls("math.floordiv math.floormod truncatediv truncatemod", "{x}, {divisor}"),
        *calls("abs negative sign"),
        "{x} % 100 * ({y} % 100)",
        "{x} // (tf.abs({y}) + 1)",
        "tf.bitwise.right_shift({x}, {small})",
        "tf.cast({x}, {integer_type})",
        *["tf.cast({x}, tf.float32)"] * 3,
        "tf.one_hot({x} % 5, 4)",
    ),
]

SHAPES = [
    *recipes(
        "exact",
        ANY,
        AXES,
        "tf.shape({x}, {integer_type})",
        "tf.size({x}) // {divisor}",
        *["{size_arithmetic}"] * 4,
        "tf.shape(tf.reshape({x}, [{size}, -1]))[1] % {divisor}",
        "tf.shape(tf.reshape({x}, [{parts}, -1]))[1] % 2",
        "tf.shape(tf.reshape({x}, [{parts}, -1]))[1] // 2 * 2",
        "tf.range({small}, {size} + 5, {small})",
        "tf.fill([{size}, {small}], {number})",
    ),
    *recipes("relative", FLOAT, AXES, "{x} / tf.cast({size}, tf.float32)"),
]

RESHAPES = [
    *recipes(
        "exact",
        ANY,
        AXES,
        "tf.reshape({x}, [-1])",
        "tf.reshape({x}, [{size}, -1])",
        "tf.reshape({x}, [1, -1, {size}, 1])",
        "tf.reshape({x}, [-1, {last}])",
        "tf.reshape({x}, [{parts}, -1])",
        *["tf.transpose({x}, {permutation})"] * 2,
        "tf.expand_dims({x}, {axis})",
        "tf.squeeze({x}, {axis})",
        "tf.tile({x}, {multiples})",
        "tf.concat([{x}, {twin}], {axis})",
        "tf.stack([{x}, {twin}], {axis})",
        "tf.broadcast_to({x}, tf.concat([[{small}], tf.shape({x})], 0))",
    ),
    *recipes("exact", FLOAT, IMAGE, *calls("nn.space_to_depth nn.depth_to_space", "{x}, 2")),
]

SLICES = [
    *recipes(
        "exact",
        ANY,
        AXES,
        *["{x}[{slices}]"] * 3,
        "{x}[..., : (tf.shape({x})[-1] + 1) // 2]",
        "tf.split({x}, 2, {axis})[1]",
        "tf.unstack({x}, {length}, {axis})[-1]",
        "tf.reverse({x}, [{axis}])",
        "tf.roll({x}, {divisor}, {axis})",
    ),
    *recipes(
        "exact",
        NUMBER,
        AXES,
        "tf.pad({x}, {paddings})",
        "tf.pad({x}, {paddings}, constant_values={divisor})",
        "tf.pad({x}, {paddings}, 'REFLECT')",
        "tf.pad({x}, {paddings}, 'SYMMETRIC')",
    ),
    *recipes("exact", NUMBER, MATRICES, "tf.linalg.band_part({x}, {small}, 0)", "tf.linalg.diag_part({x})"),
]

GATHERS = [
    *recipes(
        "exact",
        ANY,
        AXES,
        "tf.gather({x}, indices({seed}, 99, {small}) % {size}, axis={axis})",
        "tf.gather({x}, tf.cast({integers}, tf.int32) % {size}, axis={axis})",
        "tf.gather_nd({x}, indices({seed}, 99, {small}, 1) % tf.shape({x})[0])",
    ),
    *recipes("exact", INTEGER, ANY_RANK, "tf.gather(weights({seed}, 64, 32), {x} % 64)"),
    *recipes(
        "sum",
        NUMBER,
        AXES,
        "tf.tensor_scatter_nd_update({x}, [[0]], {twin}[-1:])",
        *calls("tensor_scatter_nd_add tensor_scatter_nd_max", "{x}, [[0]], {twin}[-1:]"),
        "tf.scatter_nd(tf.range(tf.shape({x})[0])[:, None] // 2, {x}, tf.shape({x}))",
        "tf.math.unsorted_segment_sum({x}, tf.range(tf.shape({x})[0]) % 2, 3)",
    ),
]

REDUCE = "{x}, {axes}, keepdims={flag}"
REDUCTIONS = [
    *recipes("sum", FLOAT, AXES, *calls("reduce_sum reduce_mean", REDUCE) * 3),
    *recipes("sum", FLOAT, AXES, *calls("reduce_prod math.reduce_variance math.reduce_euclidean_norm", REDUCE)),
    *recipes("sum", FLOAT, AXES, *calls("cumsum math.cumprod", "{x}, {axis}, exclusive={flag}, reverse={flag}")),
    *recipes("sum", FLOAT, AXES, f"tf.reduce_logsumexp({REDUCE})"),
    *recipes("exact", NUMBER, AXES, *calls("reduce_max reduce_min", REDUCE)),
    *recipes("exact", INTEGER, AXES, "tf.reduce_sum({x} % 100, {axes})", "tf.cumsum({x} % 100, {axis})"),
    *recipes("exact", BOOL, AXES, *calls("reduce_any reduce_all", REDUCE)),
]

RANKINGS = recipes(
    "exact",
    NUMBER,
    AXES,
    *calls("argmax argmin", "{x}, {axis}, {integer_type}"),
    "tf.math.top_k({x}, {small}).values",
    "tf.math.top_k({x}, {small}).indices",
    "tf.sort({x}, {axis})",
)

LAYERS = [
    *recipes(
        "relative",
        FLOAT,
        IMAGE,
        "tf.nn.conv2d({x}, weights({seed}, {small}, {small}, {last}, {units}), {stride}, {padding})",
        "tf.nn.relu(tf.nn.conv2d({x}, weights({seed}, 3, 3, {last}, {units}), {stride}, {padding}) + {bias})",
        "tf.nn.conv2d({x}, weights({seed}, 2, 2, {last}, {units}), 1, {padding}, dilations=2)",
        "tf.nn.depthwise_conv2d({x}, weights({seed}, {small}, 3, {last}, {small}),"
        " [1, {stride}, {stride}, 1], {padding})",
        "tf.nn.conv2d_transpose({x}, weights({seed}, {small}, 3, {units}, {last}),"
        " tf.concat([tf.shape({x})[:3] * [1, {stride}, {stride}], [{units}]], 0), {stride}, 'SAME')",
    ),
    *recipes(
        "relative", FLOAT, [3], "tf.nn.conv1d({x}, weights({seed}, {small}, {last}, {units}), {stride}, {padding})"
    ),
    *recipes(
        "relative", FLOAT, [5], "tf.nn.conv3d({x}, weights({seed}, 2, 1, 2, {last}, {units}), [1] * 5, {padding})"
    ),
    *recipes("relative", FLOAT, MATRICES, "tf.nn.bias_add({x} @ weights({seed}, {last}, {units}), {bias})"),
]

POOLS = [
    *recipes("exact", FLOAT, IMAGE, "tf.nn.max_pool2d({x}, [{small}, {small}], {stride}, {padding})"),
    *recipes("relative", FLOAT, IMAGE, "tf.nn.avg_pool2d({x}, [{small}, {small}], {stride}, {padding})"),
    *recipes("sum", FLOAT, IMAGE, "tf.reduce_mean({x}, [1, 2], keepdims={flag})"),
]

RESIZE = "images={x}, size={image_size}, {corners}"
RESIZES = [
    *recipes("peak", FLOAT, IMAGE, *calls("raw_ops.ResizeBilinear", RESIZE) * 2),
    *recipes("exact", FLOAT, IMAGE, *calls("raw_ops.ResizeNearestNeighbor", RESIZE)),
]

PRODUCTS = [
    *recipes(
        "sum",
        FLOAT,
        MATRICES,
        *["{x} @ weights({seed}, {last}, {units})"] * 2,
        "tf.matmul({x}, {short_twin}, transpose_a=True)",
        "tf.matmul({x}, {short_twin}, transpose_b=True)",
        "tf.matmul(weights({seed}, {units}, {last}), {x}, transpose_b=True)",
        "tf.einsum('...ij,...ij->...j', {x}, {twin})",
        "tf.einsum('...ij,jk->...ki', {x}, weights({seed}, {last}, {units}))",
    ),
]

NORMALIZATIONS = [
    *recipes(
        "sum",
        FLOAT,
        AXES,
        "tf.nn.softmax({x})",
        "tf.nn.softmax({x}, {axis})",
        "tf.nn.softmax({x} + tf.where({mask}, 0.0, -1e9))",
        "tf.math.l2_normalize({x}, {axis})",
        "tf.nn.batch_normalization({x}, *tf.nn.moments({x}, [-1], keepdims=True), {channels}, {channels}, 1e-3)",
        "tf.nn.batch_normalization({x}, {channels}, abs({channels}), {channels}, {channels}, 1e-3)",
        "{x} * tf.math.rsqrt(tf.reduce_mean(tf.square({x}), -1, keepdims=True) + 1e-6)",
    ),
    *recipes("absolute", FLOAT, AXES, "tf.nn.log_softmax({x})"),
    *recipes("relative", FLOAT, IMAGE, "tf.nn.local_response_normalization({x}, {small})"),
]

SIGNALS = [
    *recipes(
        "peak",
        FLOAT,
        AXES,
        *calls("abs math.real math.imag", "tf.signal.rfft({x}, [{fft_length}])"),
        "tf.signal.irfft(tf.signal.rfft({x}, [{fft_length}]), [{fft_length}])",
        "tf.math.real(tf.signal.fft(tf.complex({x}, {twin})))",
        "tf.abs(tf.signal.stft({x}, 4, {small}, pad_end={flag}))",
    ),
    *recipes("exact", FLOAT, AXES, "tf.signal.frame({x}, {small}, {small}, pad_end={flag})"),
    *recipes("relative", FLOAT, MATRICES, "tf.signal.overlap_and_add({x}, {small})"),
]

MASKS = [
    *recipes("sum", NUMBER, AXES, "tf.reduce_sum(tf.boolean_mask({x}, {mask}))"),
    *recipes("exact", NUMBER, AXES, "tf.shape(tf.where({mask}))[0]"),
    *recipes("sum", FLOAT, AXES, "tf.reduce_sum(tf.boolean_mask({x}, tf.range({size}) % 2 < 1, axis={axis}), {axis})"),
]

CONTROL_FLOW = recipes(
    "absolute",
    FLOAT,
    AXES,
    "tf.cond(tf.reshape({twin}, [-1])[0] > 0, lambda: {x} * {number}, lambda: tf.tanh({x}) + {y})",
    "tf.cond({size} % 2 < 1, lambda: tf.nn.relu({x}), lambda: {x} - {twin})",
    "tf.while_loop(lambda i, a: i < {small}, lambda i, a: (i + 1, a * 0.5 + {twin}), (0, {x}))[1]",
    "tf.while_loop(lambda i, a: i < tf.minimum({size}, 6), lambda i, a: (i + 1, tf.tanh(a) + {x}), (0, {x}))[1]",
    "tf.while_loop(lambda i, a: tf.reduce_max(a) > 0.7, lambda i, a: (i + 1, a * 0.3), (0, {x}))[1]",
    "tf.scan(lambda a, row: a * 0.5 + row, {x}[:5])",
)

# For large inputs only.
LONG_SUMS = [
    *recipes("sum", FLOAT, AXES, *calls("reduce_sum reduce_mean"), "tf.reduce_mean({x}, -1)"),
    *recipes("sum", FLOAT, MATRICES, "{x} @ (weights({seed}, {last}, 2) + {number} * 8)"),
    *recipes(
        "sum",
        FLOAT,
        IMAGE,
        "tf.reduce_mean({x}, [1, 2], keepdims={flag})",
        "tf.nn.avg_pool2d({x}, {x}.shape[1:3], {x}.shape[1:3], 'VALID')",
        "tf.nn.conv2d({x}, weights({seed}, 2, 2, {last}, 2) + {number} * 8, 2, 'VALID')",
    ),
]

# The values decide these results' shapes, so no other step could rely on them. They only end a program.
ENDINGS = recipes(
    "exact",
    NUMBER,
    AXES,
    "tf.boolean_mask({x}, {mask})",
    "tf.abs(tf.boolean_mask({x}, {mask}))[::2]",
    "tf.where({mask})",
)

# A family that is listed twice is chosen twice as often.
FAMILIES = [
    *[ELEMENTWISE] * 3,
    *[SPECIAL, REDUCTIONS, LAYERS, RESHAPES, SLICES, SHAPES] * 2,
    COMPARISONS,
    INTEGERS,
    GATHERS,
    RANKINGS,
    POOLS,
    RESIZES,
    PRODUCTS,
    NORMALIZATIONS,
    SIGNALS,
    MASKS,
    CONTROL_FLOW,
]
