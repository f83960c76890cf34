"""Every op that has an integer kernel."""

import numpy as np
import pytest
import tensorflow as tf
from harness import convert, freeze, integers, normal, rng, save_data
from quantizing import (
    MASK,
    STORED,
    fixed,
    flags_for,
    image,
    images,
    integer_modes,
    positive,
    quantized,
    whole_numbers,
    worst_snr,
)
from tflite_files import OP_NAMES, edited, operand_types


def update(x, y):
    from tensorflow.compiler.tf2xla.python import xla

    return xla.dynamic_update_slice(x, y[:, :2], [0, 1, 0, 0])


# An op's name, and a function that becomes it, with its inputs.
KERNELS = {
    "CONV_2D": (lambda x: tf.nn.conv2d(x, fixed(3, 3, 4, 5), 1, "SAME", dilations=2) + fixed(5), image),
    "CONV_2D grouped": (lambda x: tf.nn.conv2d(x, fixed(3, 3, 2, 6), 1, "SAME") + fixed(6), image),
    "DEPTHWISE_CONV_2D": (lambda x: tf.nn.depthwise_conv2d(x, fixed(3, 3, 4, 2), [1] * 4, "SAME"), image),
    "FULLY_CONNECTED": (lambda x: tf.nn.relu(x @ fixed(4, 7) + fixed(7)), image),
    "FULLY_CONNECTED unbiased": (lambda x: x @ fixed(4, 7), image),
    "TRANSPOSE_CONV": (lambda x: tf.nn.conv2d_transpose(x, fixed(3, 3, 5, 4), [1, 12, 12, 5], 2) + fixed(5), image),
    "TRANSPOSE_CONV unbiased": (lambda x: tf.nn.conv2d_transpose(x, fixed(3, 3, 5, 4), [1, 12, 12, 5], 2), image),
    "ADD": (tf.add, images),
    "SUB": (tf.subtract, images),
    "MUL": (tf.multiply, images),
    **{
        f"{name} broadcast": (f, lambda: [np.sin(normal(2, 1, 3, 1, 4)), np.sin(normal(3, 1, 2, 4))])
        for name, f in {"ADD": tf.add, "SUB": tf.subtract, "MUL": tf.multiply, "MAXIMUM": tf.maximum}.items()
    },
    "DIV": (tf.divide, lambda: [image(), positive()]),
    "DIV negative": (tf.divide, lambda: [image(), -positive()]),
    "DIV broadcast": (tf.divide, lambda: [image(), np.abs(normal(4)) + 1]),
    "ABS": (tf.abs, image),
    "MEAN": (lambda x: tf.reduce_mean(x, [1, 2], keepdims=True), positive),
    "MEAN last": (lambda x: tf.reduce_mean(x, -1), image),
    "SUM": (lambda x: tf.reduce_sum(x, 1), image),
    "REDUCE_PROD": (lambda x: tf.reduce_prod(x, -1), positive),
    "REDUCE_PROD long": (lambda x: tf.reduce_prod(x, [1, 2]), lambda: 1 + 0.05 * image()),
    "REDUCE_MAX": (lambda x: tf.reduce_max(x, 1), image),
    "REDUCE_MIN": (lambda x: tf.reduce_min(x, 1), image),
    "RELU": (tf.nn.relu, image),
    "RELU6": (tf.nn.relu6, lambda: 4 * image()),
    "RELU_N1_TO_1": (lambda x: tf.clip_by_value(x, -1, 1), image),
    "LEAKY_RELU": (tf.nn.leaky_relu, image),
    "PRELU": (lambda x: tf.nn.relu(x) + -fixed(4) * tf.nn.relu(-x), image),
    "HARD_SWISH": (lambda x: x * tf.nn.relu6(x + 3) * (1 / 6), image),
    "ELU": (tf.nn.elu, image),
    "GELU": (tf.nn.gelu, image),
    "RSQRT": (tf.math.rsqrt, positive),
    "SQRT": (tf.sqrt, positive),
    "EXP": (tf.exp, image),
    "LOG": (tf.math.log, positive),
    "BATCH_MATMUL": (lambda x, y: tf.matmul(x, y, transpose_b=True), images),
    "BATCH_MATMUL constant": (lambda x: x @ fixed(6, 4, 3), image),
    "SQUARED_DIFFERENCE": (tf.math.squared_difference, images),
    "SOFTMAX": (tf.nn.softmax, image),
    "LOGISTIC": (tf.sigmoid, image),
    "TANH": (tf.tanh, image),
    "LOG_SOFTMAX": (tf.nn.log_softmax, image),
    "L2_NORMALIZATION": (lambda x: tf.nn.l2_normalize(x, -1), image),
    "RESHAPE": (lambda x: tf.reshape(x, [4, -1]), image),
    "SELECT_V2": (lambda x, y: tf.where(MASK[0, 0], x, y), images),
    "AVERAGE_POOL_2D": (lambda x: tf.nn.avg_pool(x, 2, 1, "SAME"), image),
    "MAX_POOL_2D": (lambda x: tf.nn.max_pool(x, 2, 2, "SAME"), image),
    "CONCATENATION": (lambda x, y: tf.concat([x, y], 1), images),
    "PACK": (lambda x, y: tf.stack([x, y], 2), images),
    "UNPACK": (lambda x: tf.unstack(x, axis=3), image),
    "SPLIT": (lambda x: tf.split(x, 2, 1), image),
    "SPLIT_V": (lambda x: tf.split(x, [2, 4], 1), image),
    "PAD": (lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]]), positive),
    "PADV2": (lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]], constant_values=7), image),
    "MIRROR_PAD": (lambda x: tf.pad(x, [[0, 0], [1, 2], [0, 1], [0, 0]], "REFLECT"), image),
    "SLICE": (lambda x: tf.slice(x, [0, 1, 2, 0], [1, 3, 3, 4]), image),
    "STRIDED_SLICE": (lambda x: x[:, ::2, 1::2], image),
    "GATHER": (lambda x, i: tf.gather(x, i, axis=1), lambda: [image(), integers(0, 6, 5)]),
    "GATHER_ND": (tf.gather_nd, lambda: [normal(6, 6, 4), integers(0, 6, 5, 2)]),
    "SPACE_TO_BATCH_ND": (lambda x: tf.space_to_batch(x, [2, 2], [[1, 1], [0, 0]]), positive),
    "BATCH_TO_SPACE_ND": (lambda x: tf.batch_to_space(x, [2, 2], [[1, 0], [0, 0]]), lambda: normal(4, 3, 3, 2)),
    "SPACE_TO_DEPTH": (lambda x: tf.nn.space_to_depth(x, 2), image),
    "DEPTH_TO_SPACE": (lambda x: tf.nn.depth_to_space(x, 2), image),
    "RESIZE_BILINEAR": (lambda x: tf.image.resize(x, [9, 11]), image),
    "RESIZE_NEAREST_NEIGHBOR": (lambda x: tf.image.resize(x, [9, 11], "nearest"), image),
    "MAXIMUM": (tf.maximum, images),
    "MINIMUM": (tf.minimum, images),
    "TRANSPOSE": (lambda x: tf.transpose(x, [0, 3, 1, 2]), image),
    "TILE": (lambda x: tf.tile(x, [1, 2, 1, 2]), image),
    "BROADCAST_TO": (lambda x: tf.broadcast_to(x, [3, 6, 6, 4]), image),
    "FILL": (lambda x, n: tf.fill(n, x), lambda: [normal(), np.int32([2, 3])]),
    "REVERSE_V2": (lambda x: tf.reverse(x, [1]), image),
    "DYNAMIC_UPDATE_SLICE": (update, images),
    "TOPK_V2": (lambda x: tf.math.top_k(x, 2)[0], image),
    "ARG_MAX": (lambda x: tf.argmax(x, 0), lambda: rng.permutation(48).reshape(6, 8).astype(np.float32)),
    "ARG_MIN": (lambda x: tf.argmin(x, 1), lambda: rng.permutation(48).reshape(6, 8).astype(np.float32)),
    "LESS": (tf.less, whole_numbers),
    "LESS_EQUAL": (tf.less_equal, whole_numbers),
    "GREATER": (tf.greater, whole_numbers),
    "GREATER_EQUAL": (tf.greater_equal, whole_numbers),
    "EQUAL": (tf.equal, whole_numbers),
    "NOT_EQUAL": (tf.not_equal, whole_numbers),
}
SPELLED_OUT_IN_INT16 = ["SQUARED_DIFFERENCE", "HARD_SWISH", "RELU_N1_TO_1"]
ONLY_INT8 = """ELU GELU DIV PRELU LOG_SOFTMAX L2_NORMALIZATION
SPACE_TO_DEPTH DEPTH_TO_SPACE TOPK_V2 ARG_MAX ARG_MIN LESS LESS_EQUAL GREATER GREATER_EQUAL EQUAL NOT_EQUAL""".split()


@integer_modes
@pytest.mark.parametrize("case", KERNELS)
def test_integer_kernels(case, mode):
    name, (function, draw) = case.split()[0], KERNELS[case]
    converted = quantized(function, draw, mode, "--min-snr=-99", least=24 if mode == "int8" else 40)
    if mode == "int16x8" and name in SPELLED_OUT_IN_INT16:
        assert not converted.ops[name] and not converted.warnings
        return
    [types] = operand_types(converted.path, name)
    assert (STORED[mode] in types) == (mode == "int8" or name not in ONLY_INT8)
    assert (name in converted.warnings) == (STORED[mode] not in types)


@pytest.mark.parametrize(
    ("name", "stand_in", "function"),
    [
        ("RELU_0_TO_1", lambda x: tf.nn.relu6(x), lambda x: tf.clip_by_value(x, 0, 1)),
        ("SELECT", lambda x: tf.where(MASK, x, fixed(1, 6, 6, 4)), lambda x: tf.where(MASK, x, fixed(1, 6, 6, 4))),
    ],
)
def test_integer_kernels_that_only_other_converters_ask_for(name, stand_in, function):
    def recode(model):
        [code] = model.operatorCodes
        code.builtinCode = next(number for number, own in OP_NAMES.items() if own == name)
        code.deprecatedBuiltinCode, model.subgraphs[0].operators[0].builtinOptionsType = min(code.builtinCode, 127), 0

    x = image()
    source = edited(convert(*freeze(stand_in, x)).path, recode)
    converted = convert(source, *flags_for("int8", save_data(x0=x)), "--integer-only")
    assert operand_types(converted.path, name)[0][-1] == "int8" and worst_snr(converted.path, function, [[x]]) > 30


WITHOUT_KERNEL = {
    "SQUARE": lambda x, y: tf.square(x),
    "NEG": lambda x, y: -x,
    "ADD_N": lambda x, y: tf.add_n([x, y, tf.tanh(x)]),
    "ZEROS_LIKE": lambda x, y: tf.concat([tf.zeros_like(x), y], 1),
    "CAST": lambda x, y: x * tf.cast(tf.range(tf.shape(x)[1]) < 3, tf.float32)[:, None, None],
    "DIV": lambda x, y: x / np.float32([3, 0.7, -5, 0.01]),
}


@integer_modes
@pytest.mark.parametrize("name", WITHOUT_KERNEL)
def test_an_op_without_a_kernel_becomes_others(name, mode):
    (x, y), function = images(), WITHOUT_KERNEL[name]
    source = freeze(function, x, y, shapes=[[1, None, 6, 4]] * 2)
    flags = [*flags_for(mode, save_data(x0=x, x1=y)), "--integer-only"]
    converted = convert(*source, *flags)
    # In int8, one scale cannot hold a third of x beside a hundred times x.
    assert ("columns 0, 2" in converted.warnings) == ((name, mode) == ("DIV", "int8"))
    assert not converted.ops[name] and worst_snr(converted.path, function, [[x, y]]) > 28


def test_equal_numbers_of_different_ranges_stay_equal():
    quantized(tf.equal, lambda: [integers(0, 3, 99, dtype=np.float32), whole_numbers()[0][:1]], "int8", least=99)


@integer_modes
def test_ops_on_open_shapes(mode):
    def model(x):
        return tf.reshape(tf.squeeze(tf.tanh(x)[:, None], 1), tf.reverse(tf.shape(x), [0]))

    x = normal(3, 5)
    converted = convert(*freeze(model, x, shapes=[[None, None]]), *flags_for(mode, save_data(x0=x)), "--integer-only")
    assert worst_snr(converted.path, model, [[x[:2]]]) > 30


@integer_modes
@pytest.mark.parametrize("size", [1e-8, 1e-4, 1e4, 1e12])
@pytest.mark.parametrize("case", ["ADD", "MUL", "SOFTMAX", "TANH", "MEAN", "GREATER", "FULLY_CONNECTED", "RSQRT"])
def test_extreme_ranges_run(case, size, mode):
    function, draw = KERNELS[case]
    quantized(function, lambda: [np.float32(size) * x for x in tf.nest.flatten(draw())], mode, least=15)
