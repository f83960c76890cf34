"""Quantized models on the real runtime, with and without XNNPACK."""

import numpy as np
import pytest
import runtime
import tensorflow as tf
import tf_keras as keras
from harness import ROOT, check, convert, export_keras, freeze, integers, normal, refusal, rng, save, save_data
from harness import scratch_path as scratch
from tflite_files import OP_NAMES, edited, load, operand_types

DIGITS, CALIBRATION = ROOT / "models/digits", ROOT / "models/digits-calibration.npz"
STORED = {"int8": "int8", "int16x8": "int16"}
LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
integer_modes = pytest.mark.parametrize("mode", STORED)


def snr(got, want):
    got, want = (np.asarray(values, np.float64) for values in (got, want))
    assert got.shape == want.shape
    return 10 * np.log10((np.sum(want**2) + 1e-60) / (np.sum((got - want) ** 2) + 1e-80))


def both_ways(path, calls):
    return [runtime.run(path, calls, xnnpack) for xnnpack in (True, False)]


def worst_snr(path, function, runs):
    """Of any output over all runs, with or without XNNPACK."""
    wanted = [tf.nest.flatten(function(*map(tf.constant, run))) for run in runs]
    results = both_ways(path, [(None, {str(i): x for i, x in enumerate(run)}) for run in runs])
    columns = range(len(wanted[0]))
    return min(snr([r[str(i)] for r in got], [w[i] for w in wanted]) for got in results for i in columns)


def quantized(function, draw, mode, *flags, least, samples=4):
    """Converts `function`, and holds it to `least` dB on the inputs from `draw` that it was calibrated on."""
    runs = [tf.nest.flatten(draw()) for _ in range(samples)]
    data = save_data(**{f"arr_{i}": np.stack(column) for i, column in enumerate(zip(*runs, strict=True))})
    calibration = ["--calibration", data] if mode in STORED else []
    converted = convert(*freeze(function, *runs[0]), "--quantize", mode, *calibration, *flags)
    assert worst_snr(converted.path, function, runs) >= least
    return converted


def flags_for(mode, data=CALIBRATION):
    name, *rest = mode.split()
    return ["--quantize", name, *rest, *(["--calibration", data] if name in STORED else [])]


# Each mode's largest size as a share of the float file's, and the type of the dense weights.
MODES = {
    "float16": (0.56, "float32"),
    "dynamic": (0.36, "int8"),
    "dynamic --per-tensor": (0.36, "int8"),
    "int4": (0.28, "int4"),
    "int4 --per-tensor": (0.28, "int4"),
    "int8": (0.36, "int8"),
    "int8 --per-tensor": (0.33, "int8"),
    "int16x8": (0.36, "int8"),
    "int16x8 --per-tensor": (0.33, "int8"),
}


@pytest.fixture(scope="module")
def float_digits():
    return convert(DIGITS).path


@pytest.mark.parametrize("mode", MODES)
def test_the_sample_keeps_its_accuracy_from_either_source(mode, float_digits):
    (share, weights), test = MODES[mode], np.load(ROOT / "models/digits-test.npz")
    for source in (DIGITS, float_digits):
        converted = convert(source, *flags_for(mode))
        assert not converted.warnings and converted.report["bytes"] <= share * float_digits.stat().st_size
        assert operand_types(converted.path, "FULLY_CONNECTED")[0][1] == weights
        for [got] in both_ways(converted.path, [("serving_default", {"image": test["image"]})]):
            assert np.mean(got["probabilities"].argmax(1) == test["label"]) >= 0.98  # in float: 0.983
    scales = [t.quantization.scale for t in load(converted.path).subgraphs[0].tensors if t.quantization]
    assert mode == "float16" or all(len(scale) == 1 for scale in scales) == ("--per-tensor" in mode)


@pytest.mark.parametrize("mode", ["dynamic", "int8"])
def test_a_float16_file_quantizes_as_a_float_one(mode):
    test, converted = np.load(ROOT / "models/digits-test.npz"), convert(DIGITS, *flags_for("float16"))
    converted = convert(converted.path, *flags_for(mode))
    assert not converted.warnings and operand_types(converted.path, "FULLY_CONNECTED")[0][1] == "int8"
    for [got] in both_ways(converted.path, [("serving_default", {"image": test["image"]})]):
        assert np.mean(got["probabilities"].argmax(1) == test["label"]) >= 0.98
    assert "already quantized" in convert(converted.path, *flags_for("int4")).warnings


@pytest.mark.parametrize(("mode", "dtype"), [("int8", "int8"), ("int8", "uint8"), ("int16x8", "int16")])
def test_integer_inputs_and_outputs(mode, dtype):
    def model(x):
        y = tf.tanh(x)
        return [y, y, x, tf.sin(x), tf.argsort(tf.shape(x))]

    x = normal(1, 64)
    flags = [*flags_for(mode, save_data(arr_0=x)), "--input-type", dtype, "--output-type", dtype]
    converted = convert(*freeze(model, x), *flags)
    graph, limits = load(converted.path).subgraphs[0], np.iinfo(dtype)
    given, *results = (graph.tensors[index].quantization for index in [*graph.inputs, *graph.outputs])
    stored = np.round(x / given.scale[0] + given.zeroPoint[0]).clip(limits.min, limits.max).astype(dtype)
    for [got] in both_ways(converted.path, [(None, {"0": stored})]):
        assert [y.dtype.name for y in got.values()] == [dtype] * 4 + ["int32"]
        for y, by, want in list(zip(got.values(), results, model(x), strict=True))[:4]:
            assert snr((y.astype(np.float64) - by.zeroPoint[0]) * by.scale[0], want) > 30


def image():
    return normal(1, 6, 6, 4)


def images():
    return [image(), 2 * image() + 1]


def positive():
    return np.abs(image()) + 0.5


def whole_numbers():
    return [integers(-3, 4, 64, dtype=np.float32) for _ in range(2)]


def fixed(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def update(x, y):
    from tensorflow.compiler.tf2xla.python import xla

    return xla.dynamic_update_slice(x, y[:, :2], [0, 1, 0, 0])


MASK = fixed(1, 6, 6, 4) > 0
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
        f"{name} broadcast": (f, lambda: [normal(2, 1, 3, 1, 4), normal(3, 1, 2, 4)])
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
ONLY_INT8 = """GELU SQUARED_DIFFERENCE DIV HARD_SWISH PRELU RELU_N1_TO_1 LOG_SOFTMAX L2_NORMALIZATION
SPACE_TO_DEPTH DEPTH_TO_SPACE TOPK_V2 ARG_MAX ARG_MIN LESS LESS_EQUAL GREATER GREATER_EQUAL EQUAL NOT_EQUAL""".split()


@integer_modes
@pytest.mark.parametrize("case", KERNELS)
def test_integer_kernels(case, mode):
    name, (function, draw) = case.split()[0], KERNELS[case]
    converted = quantized(function, draw, mode, "--min-snr=-99", least=24 if mode == "int8" else 40)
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


def test_equal_numbers_of_different_ranges_stay_equal():
    quantized(tf.equal, lambda: [integers(0, 3, 99, dtype=np.float32), whole_numbers()[0][:1]], "int8", least=99)


@integer_modes
def test_ops_on_open_shapes(mode):
    def model(x):
        return tf.reshape(tf.squeeze(tf.tanh(x)[:, None], 1), tf.reverse(tf.shape(x), [0]))

    x = normal(3, 5)
    converted = convert(*freeze(model, x, shapes=[[None, None]]), *flags_for(mode, save_data(x0=x)), "--integer-only")
    assert worst_snr(converted.path, model, [[x[:2]]]) > 30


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


@pytest.mark.parametrize("mode", ["dynamic", *STORED])
def test_a_loop_is_quantized_inside(mode):
    def model(x):
        return tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, tf.tanh(h @ (fixed(32, 32) / 6))), [0, x])[1]

    converted = quantized(model, lambda: normal(2, 32), mode, least=24)
    assert converted.ops["WHILE"] == 1 and operand_types(converted.path, "FULLY_CONNECTED")[0][1] == "int8"


def test_a_branch_that_no_sample_takes_stays_float():
    def model(x):
        return tf.cond(tf.reduce_sum(x) > 0, lambda: tf.tanh(x), lambda: tf.exp(x))

    converted = quantized(model, positive, "int8", least=30)
    assert "EXP" in converted.warnings and operand_types(converted.path, "TANH") == [["int8"]]
    assert worst_snr(converted.path, model, [[-positive() / 2]]) > 30


@pytest.fixture(scope="module")
def lstm():
    sequence = keras.Input((5, 32), batch_size=1, name="x")
    return export_keras(keras.Model(sequence, keras.layers.Dense(40)(keras.layers.LSTM(32)(sequence))))


@pytest.mark.parametrize("mode", ["float16", "dynamic", *STORED])
def test_a_fused_lstm(mode, lstm):
    x, plain = normal(4, 5, 32), convert(lstm)
    converted = convert(lstm, *flags_for(mode, save_data(x=x)))
    assert converted.ops[LSTM] == 1 and converted.report["bytes"] < 0.6 * plain.report["bytes"]
    calls = [("serving_default", {"x": row[None]}) for row in x]
    want = [[*y.values()] for y in runtime.run(plain.path, calls)]
    assert all(snr([[*y.values()] for y in got], want) > 25 for got in both_ways(converted.path, calls))


def test_each_signature_is_calibrated_by_the_arrays_that_it_takes():
    module, path, data = tf.Module(), scratch(), {"a": normal(3, 8), "b": 9 * normal(5, 6)}
    module.first = tf.function(lambda a: {"y": a @ fixed(8, 4)}, input_signature=[tf.TensorSpec([None, 8], name="a")])
    module.second = tf.function(lambda b: {"y": b @ fixed(6, 4)}, input_signature=[tf.TensorSpec([None, 6], name="b")])
    tf.saved_model.save(module, str(path), signatures={"first": module.first, "second": module.second})
    converted = convert(path, *flags_for("int8", save_data(**data)), "--integer-only")
    assert list(converted.report["snr_db"]) == ["first: y", "second: y"]
    for first, second in both_ways(converted.path, [("first", {"a": data["a"]}), ("second", {"b": data["b"]})]):
        assert min(snr(first["y"], module.first(data["a"])["y"]), snr(second["y"], module.second(data["b"])["y"])) > 30
    for partial in ({"a": data["a"]}, {"a": data["a"], "b": normal(5, 7)}):
        assert "input 'b'" in refusal(path, *flags_for("int8", save_data(**partial)))


@pytest.mark.parametrize("mode", ["int8", "int16x8", "int8 --output-type uint8 --integer-only"])
def test_a_quantized_detector_finds_the_same_objects(mode):
    x = normal(4, 32, 32, 3)
    converted = convert(ROOT / "models/ssd", *flags_for(mode, save_data(image=x)))
    assert len(converted.report["snr_db"]) == 2 and not converted.warnings
    calls = [("serving_default", {"image": x[:1]})]
    [want] = runtime.run(convert(ROOT / "models/ssd").path, calls)
    for [got] in both_ways(converted.path, calls):
        assert got["count"] == want["count"] and snr(got["scores"], want["scores"]) > 30


def fake(x, low, high, **options):
    return tf.quantization.fake_quant_with_min_max_args(x, low, high, **options)


def trained_per_tensor(x):
    weights = fake(fixed(3, 3, 4, 32), -2.5, 2.5, narrow_range=True)
    return fake(tf.nn.relu(tf.nn.conv2d(fake(x, -3, 3.5), weights, 1, "SAME") + fixed(32)), 0, 16)


def trained_per_channel(x):
    most = np.abs(fixed(3, 3, 4, 32)).max((0, 1, 2))
    weights = tf.quantization.fake_quant_with_min_max_vars_per_channel(fixed(3, 3, 4, 32), -most, most, 8, True)
    return fake(tf.nn.conv2d(fake(x, -3, 3.5), weights, 1, "SAME"), -16, 16)


def trained_by_round_trips(x):
    def trip(x, most):
        return tf.quantization.quantize_and_dequantize_v2(x, -most, most, range_given=True, narrow_range=True)

    return trip(tf.nn.conv2d(trip(x, 3.0), trip(fixed(3, 3, 4, 32), 2.5), 1, "SAME"), 16.0)


@pytest.mark.parametrize("flags", [[], ["--quantize", "int8", "--integer-only"], ["--quantize", "dynamic"]], ids=str)
@pytest.mark.parametrize("model", [trained_per_tensor, trained_per_channel, trained_by_round_trips])
def test_trained_ranges_need_no_calibration(model, flags):
    x = 2 * image()
    converted = convert(*freeze(model, x), *flags)
    assert worst_snr(converted.path, model, [[x]]) > (38 if "dynamic" in flags else 50)
    assert converted.report["bytes"] < 4 * fixed(3, 3, 4, 32).size
    assert operand_types(converted.path, "CONV_2D")[0][0] == ("int8" if "int8" in flags else "float32")


@pytest.mark.parametrize("bits", [4, 8, 12])
@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("bounds", [(-0.1, 1.0), (0.5, 2.0), (-3.0, -1.0)])
def test_a_trained_grid_is_exact(bits, narrow, bounds):
    check(lambda x: fake(x, *bounds, num_bits=bits, narrow_range=narrow), 2 * normal(50))


def saved(suffix, write):
    path = scratch(suffix)
    write(path)
    return path


def folder_of(arrays, write):
    folder = scratch()
    folder.mkdir()
    for number, array in enumerate(arrays):
        write(folder / f"{number:03}", array)
    return folder


def test_every_form_of_calibration_data_gives_the_same_file():
    x = np.load(CALIBRATION)["image"][:6]
    forms = [
        save_data(image=x, label=np.arange(6)),
        save_data(arr_0=x),
        save_data(image=x.astype(np.float64)),
        save_data(image=np.asfortranarray(x)),
        save_data(image=x.astype(">f4")),
        save_data(image=x[:, None]),
        saved(".npz", lambda path: np.savez_compressed(path, image=x)),
        saved(".npy", lambda path: np.save(path, x)),
        folder_of(x, np.save),
        folder_of(x[:, None], np.save),
        folder_of([x[:2], x[2:]], lambda path, array: np.savez(path, image=array)),
    ]
    assert len({convert(DIGITS, *flags_for("int8", form)).path.read_bytes() for form in forms}) == 1


def test_bad_calibration_data_is_an_error_that_names_the_input():
    x = np.load(CALIBRATION)["image"][:2]
    for arrays in (
        {},
        {"imgae": x},
        {"image": x[:0]},
        {"image": x[:, 1:]},
        {"image": x * np.nan},
        {"image": x + np.inf},
        {"image": x.astype(np.float64) * 1e300},
        {"image": x.astype("S")},
    ):
        assert "input 'image'" in refusal(DIGITS, *flags_for("int8", save_data(**arrays)))
    cut_short = saved(".npz", lambda path: path.write_bytes(CALIBRATION.read_bytes()[:999]))
    for path in (scratch(".npz"), folder_of([], np.save), cut_short, save_data(image=np.array([x, None], object))):
        assert str(path) in refusal(DIGITS, *flags_for("int8", path))


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--quantize", "int8"], "--calibration"),
        (["--quantize", "dynamic", "--calibration", CALIBRATION], "--calibration applies only"),
        (["--quantize", "dynamic", "--input-type", "int8"], "needs --quantize int8"),
        ([*flags_for("int8"), "--output-type", "int16"], "needs --quantize int16x8"),
        ([*flags_for("int8"), "--min-snr", "nan"], "--min-snr"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, advice):
    assert advice in refusal(DIGITS, *flags)


@integer_modes
@pytest.mark.parametrize("flags", [[], ["--per-tensor"]], ids=str)
@pytest.mark.parametrize("gains", [[0, 1e-12, 1e-6, 1], [0, 0, 0, 0], [1e-9] * 4], ids=str)
def test_dead_channels_keep_their_bias(mode, flags, gains):
    def model(x):
        return tf.nn.conv2d(x, fixed(3, 3, 4, 4) * np.float32(gains), 1, "SAME") + np.float32([30, -20, 10, 1])

    quantized(model, image, mode, "--integer-only", *flags, least=35)


@integer_modes
def test_a_tensor_that_is_always_zero(mode):
    def model(x, y):
        dead = tf.nn.relu(-tf.abs(x) - 1)
        return [dead, dead + y, dead * y + y, dead @ fixed(4, 4) + fixed(4), tf.nn.softmax(dead), tf.sigmoid(dead)]

    quantized(model, images, mode, "--integer-only", least=30)


@integer_modes
@pytest.mark.parametrize("size", [1e-8, 1e-4, 1e4, 1e12])
@pytest.mark.parametrize("case", ["ADD", "MUL", "SOFTMAX", "TANH", "MEAN", "GREATER", "FULLY_CONNECTED", "RSQRT"])
def test_extreme_ranges_run(case, size, mode):
    function, draw = KERNELS[case]
    quantized(function, lambda: [np.float32(size) * x for x in tf.nest.flatten(draw())], mode, least=15)


@pytest.mark.parametrize("gain", [1e6, 1e-9])
def test_float16_leaves_what_it_cannot_hold(gain):
    quantized(lambda x: x @ (gain * fixed(4, 16)), image, "float16", least=60)


def test_float16_keeps_an_epsilon_and_a_mask():
    floor, mask = np.full((6, 6, 4), 1e-12, np.float32) * (1 + fixed(6, 6, 4) ** 2), np.where(MASK, 0, np.float32(-1e9))
    quantized(lambda x: [tf.math.log(tf.nn.relu(x) + floor), x + mask], image, "float16", least=60)


def joined(x):
    return tf.concat([tf.tanh(x), 1000 * tf.sigmoid(x)], -1) @ np.concatenate([fixed(4, 9), fixed(4, 9) / 1000])


def masked(x):
    return tf.nn.softmax(x @ fixed(4, 4) + np.where(fixed(6, 4) > 0.8, np.float32(-1e9), 0)) @ fixed(4, 5)


def masked_by_infinity(x):
    return tf.nn.softmax(tf.where([True, False, True, True], x, -np.inf))


def with_nan_inside(x):
    return tf.where(tf.math.is_nan(root := 2 * tf.sqrt(x)), x, root)


@integer_modes
@pytest.mark.parametrize("model", [joined, masked, masked_by_infinity, with_nan_inside])
def test_what_integers_cannot_hold_stays_float(model, mode):
    quantized(model, image, mode, least=22)


def test_a_repair_names_the_cause_and_leaves_the_rest_integer():
    converted = quantized(masked, image, "int8", least=26)
    assert 1 <= len(converted.report["kept_float"]) <= 2 and "ADD" in converted.warnings
    assert [types[0] for types in operand_types(converted.path, "FULLY_CONNECTED")] == ["int8", "int8"]
    assert "COLLAPSED" in quantized(masked, image, "int8", "--integer-only", least=-20).warnings


def test_a_collapse_behind_a_class_index_is_repaired():
    assert quantized(lambda x: tf.argmax(masked(x), -1), image, "int8", least=8).report["kept_float"]


@integer_modes
def test_a_guarded_division_survives_a_zero_that_calibration_never_saw(mode):
    def model(x):
        return x / (tf.reduce_sum(tf.abs(x), -1, keepdims=True) + 1e-7)

    converted = quantized(model, positive, mode, least=25)
    assert worst_snr(converted.path, model, [[0 * image()]]) > 25


def test_a_goal_keeps_ops_in_float():
    plain, better = (convert(DIGITS, *flags_for("int8"), *flags) for flags in ([], ["--min-snr", "60"]))
    assert plain.report["snr_db"]["probabilities"] < 60 <= better.report["snr_db"]["probabilities"]
    assert better.report["kept_float"] and not plain.report["kept_float"]
    missed = convert(DIGITS, *flags_for("int8"), "--min-snr", "60", "--integer-only").warnings
    assert "below --min-snr" in missed and "COLLAPSED" not in missed


def test_the_reported_ratio_is_the_runtimes():
    def model(x):
        return tf.tanh(x @ fixed(4, 8)) @ fixed(8, 3)

    x = image()
    converted = convert(*freeze(model, x), *flags_for("int8", save_data(x0=x)))
    assert [*converted.report["snr_db"].values()] == [pytest.approx(worst_snr(converted.path, model, [[x]]), abs=0.5)]


def test_ops_stay_float_by_name_or_path():
    def model(x):
        return tf.matmul(tf.tanh(x @ fixed(4, 8)), fixed(8, 3), name="head_logits")

    for pattern, types in (("FULLY_CONNECTED", ["float32"] * 2), ("he*logits", ["int8", "float32"])):
        converted = quantized(model, lambda: normal(5, 4), "int8", "--keep-float", pattern, least=25)
        assert [own[1] for own in operand_types(converted.path, "FULLY_CONNECTED")] == types
    assert "no op matches 'tail'" in quantized(model, image, "int8", "--keep-float", "tail", least=25).warnings


def test_integer_only_names_an_op_without_a_kernel():
    model = save(tf.sin, image())
    assert "SIN '" in refusal(model, *flags_for("int8", save_data(x0=image())), "--integer-only")


def test_the_page_ranks_the_layers_and_names_what_stays_float():
    page = scratch(".html")
    quantized(masked, image, "int8", "--html", page, least=26)
    text = page.read_text()
    assert "Layers, worst first" in text and "FULLY_CONNECTED" in text and "<svg" in text
    assert "stays in float" in text
