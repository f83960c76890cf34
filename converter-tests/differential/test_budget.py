"""Small files that ask for huge jobs, and long lists."""

import struct
import subprocess

import keras
import numpy as np
import pytest
import runtime
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers
from harness import BINARY, check, convert, freeze, integers, normal, refusal, scratch_path, tf2lite, write_graph
from test_composite_bodies import unpooling
from tflite_files import saved
from tflite_writer import OPS, TYPES, Writer


def capped(megabytes, *arguments):
    command = ["bash", "-c", f'ulimit -d {megabytes << 10}; exec "$@"', "-", BINARY, *map(str, arguments)]
    return subprocess.run([*command, "--threads", "2"], capture_output=True, text=True, timeout=100)


def filled_constants(count, size):
    graph = tf.Graph()
    with graph.as_default():
        y = tf.compat.v1.placeholder(tf.float32, [size])
        for number in range(count):
            value = tf.compat.v1.AttrValue(tensor=tf.make_tensor_proto([1.0, 2.0 + number], shape=[size]))
            attrs = {"value": value, "dtype": tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)}
            y = tf.tanh(y * graph.create_op("Const", [], [tf.float32], attrs=attrs).outputs[0])
    return write_graph(graph.as_graph_def())


def test_filled_constants_count_together():
    model = filled_constants(20, 20_000)
    done = tf2lite("convert", model, "-o", scratch_path(), "--budget", 0.001, "--json")
    assert "over_budget" in done.stdout and "--budget" in done.stderr

    x = normal(20_000)
    (got,) = runtime.run(convert(model).path, [(None, {"0": x})])
    for number in range(20):
        x = np.tanh(x * np.float32([1] + [2 + number] * 19_999))
    np.testing.assert_allclose(got["0"], x, atol=1e-4)


def doubled(times):
    def double(x):
        constant = tf.constant(normal(64))
        for _ in range(times):
            constant = tf.concat([constant, -constant], 0)
        return x + constant

    return freeze(double, normal(1))


def test_constants_that_double():
    assert "the model's constants grow past the budget" in refusal(*doubled(14), "--budget", 0.002)
    assert convert(*doubled(14), "--budget", 0.1).report["bytes"] > 4 << 20


def test_copies_of_one_constant_count_in_the_file():
    weights = normal(128, 128)

    def fan_out(x):
        shared = tf.constant(weights)
        return [x @ (shared * normal(128)) for _ in range(60)]

    assert "budget" in refusal(*freeze(fan_out, normal(1, 128)), "--budget", 0.001)


def test_nested_loops_count_together():
    def nest(x, depth=3):
        step = (lambda y: nest(y, depth - 1)) if depth > 1 else tf.sin
        return tf.while_loop(lambda i, _: i < 1000, lambda i, y: (i + 1, step(y)), (0, x))[1]

    source = freeze(nest, normal(4))
    done = tf2lite("verify", source[0], convert(*source).path, *source[1:], "--budget", 0.001)
    assert done.returncode == 2 and "one run of the model goes past the budget" in done.stderr


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: tf.reduce_sum(tf.tanh(tf.tile(x, [40_000, 40_000]))), "grow past the budget"),
        (lambda x: tf.reduce_sum(tf.tanh(tf.tile(x, [20_000, 20_000]))), "there is no memory"),
    ],
)
def test_huge_tensors_in_a_run(function, words):
    source = freeze(function, normal(1, 1))
    done = capped(2048, "verify", source[0], convert(*source).path, *source[1:])
    assert done.returncode == 2 and words in done.stderr, done.stderr


def test_an_op_that_widens_its_operand_asks_for_the_memory():
    """The tensor has 300 MB, and its elements in eight bytes each would not fit."""
    source = freeze(lambda x: tf.reduce_max(tf.tile(x, [20_000, 15_000])), integers(0, 9, 1, 1, dtype=np.int8))
    done = capped(2048, "verify", source[0], convert(*source).path, *source[1:])
    assert done.returncode == 2 and "there is no memory" in done.stderr, done.stderr


def test_the_patches_of_a_huge_filter_count():
    def convolve(x):
        return tf.nn.conv2d(x, tf.tile(x[0, :1, :1, :, None], [3000, 3000, 1, 1]), 1, "SAME")

    source = freeze(convolve, normal(1, 16, 16, 1))
    done = capped(2048, "verify", source[0], convert(*source).path, *source[1:])
    assert done.returncode == 2 and "grow past the budget" in done.stderr, done.stderr


def test_the_pairs_of_boxes_in_a_suppression_count():
    def suppress(boxes, scores):
        return tf.image.non_max_suppression(boxes, scores, 200_000)

    source = freeze(suppress, normal(5, 4), normal(5), shapes=[[200_000, 4], [200_000]])
    done = tf2lite("verify", source[0], convert(*source).path, *source[1:])
    assert done.returncode == 2 and "steps" in done.stderr, done.stderr


def test_a_graph_that_is_spelled_out_counts():
    path = scratch_path(".keras")
    keras.Sequential([keras.Input([60, 2]), keras.layers.GRU(2, unroll=True)]).save(path)
    assert "the model's graph grows past the budget" in refusal(path, "--budget", 0.001)
    assert convert(path, "--budget", 0.02).ops["FULLY_CONNECTED"] >= 60


LONG = 700_000_000
# By name: a function whose conversion makes constants as long as an axis, and the shape of its input.
LONG_CONSTANTS = {
    "reverse": (lambda x: x[::-1], [LONG]),
    "stride": (lambda x: x[::2], [LONG]),
    "mirror": (lambda x: tf.pad(x, [[1, 1]], "REFLECT"), [LONG]),
    "one_hot": (lambda x: tf.one_hot(tf.cast(x, tf.int32), LONG), [1]),
    "planes": (lambda x: tf.nn.conv3d(x, normal(2, 1, 1, 1, 1), [1] * 5, "VALID"), [1, LONG, 1, 1, 1]),
    "twiddles": (lambda x: tf.abs(tf.signal.rfft(x, [1 << 29])), [1 << 29]),
    "diagonal": (lambda x: tf.linalg.set_diag(x, x[:, 0]), [5, 10_000_000]),
    "many_offsets": (lambda x: [tf.linalg.inv(x), tf.linalg.det(x)], [4_166_664, 12, 12]),
    "strings": (lambda x: tf.raw_ops.ZerosLike(x=tf.broadcast_to("a", tf.shape(x))), [LONG]),
}


@pytest.mark.parametrize("platform", ["--target=gpu", "--target=micro", "--min-runtime=2.3"])
@pytest.mark.parametrize("name", LONG_CONSTANTS)
def test_constants_as_long_as_a_huge_axis_count(name, platform):
    function, shape = LONG_CONSTANTS[name]
    source = freeze(function, normal(*np.minimum(shape, 12)), shapes=[shape])
    done = capped(2048, "convert", *source, platform, "-o", scratch_path(".tflite"))
    assert done.returncode in (0, 1) and "fault in tf2lite" not in done.stderr, done.stderr


def test_a_long_quantized_axis_is_not_reversed_slice_by_slice():
    writer, shape = Writer(), [1, 40_000_000, 4]
    x = writer.input(*shape, dtype=TYPES.INT8)
    for tensor in (x, writer.result(OPS.REVERSE_V2, [x, writer.ints([1])], shape, TYPES.INT8)):
        parameters = writer.graph.tensors[tensor].quantization = schema.QuantizationParametersT()
        parameters.scale, parameters.zeroPoint = [0.5], [0]
    done = capped(2048, "convert", saved(writer.model), "--target", "gpu", "-o", scratch_path(".tflite"))
    assert done.returncode in (0, 1) and "fault in tf2lite" not in done.stderr, done.stderr


def test_the_samples_that_try_a_fusion_ask_for_their_memory():
    unpool = unpooling([1, 32768, 32768, 1], 2, 2, "SAME")
    source = freeze(lambda x: unpool(x, tf.cast(x, tf.int32)), normal(1, 2, 2, 1), shapes=[[1, 16384, 16384, 1]])
    done = capped(2048, "convert", *source, "-o", scratch_path(".tflite"))
    assert done.returncode == 1 and "there is no memory" in done.stderr, done.stderr


def huge_unpooling(writer):
    valid = 2
    options = struct.pack("<5i", valid, 1, 1, 30_000, 30_000)
    writer.custom_op("MaxUnpooling2D", options, [writer.input(1, 1, 1, 1), writer.ints([[[[0]]]])])


def huge_pooling_window(writer):
    options = {"ksize": [1, 1000, 1000, 1], "strides": [1, 1, 1, 1], "padding": "SAME"}
    builder = flexbuffers.Builder()
    with builder.Map():
        for key, value in options.items():
            builder.Key(key)
            builder.String(value) if key == "padding" else builder.TypedVectorFromElements(value)
    writer.custom_op("MaxPoolWithArgmax", builder.Finish(), [writer.input(1, 1000, 1000, 1)])


def huge_spectrogram(writer):
    options = flexbuffers.Dumps({"window_size": 30_000, "stride": 1})
    writer.custom_op("AudioSpectrogram", options, [writer.input(60_000, 1)])


def huge_cepstrum(writer):
    options = {"filterbank_channel_count": 10**6, "dct_coefficient_count": 10**6, "upper_frequency_limit": 4000}
    writer.custom_op("Mfcc", flexbuffers.Dumps(options), [writer.input(1, 1, 8), writer.ints(16000)])


def countless_detections(writer):
    options = {"max_detections": 400_000_000, "max_classes_per_detection": 1, "num_classes": 2}
    operands = [writer.input(1, 3, 4), writer.input(1, 3, 2), writer.weights(3, 4)]
    writer.custom_op("TFLite_Detection_PostProcess", flexbuffers.Dumps(options), operands)


def countless_random_numbers(writer):
    writer.last_op(OPS.RANDOM_UNIFORM, [writer.ints([30_000, 30_000])], [30_000, 30_000])


def countless_draws(writer):
    writer.last_op(OPS.MULTINOMIAL, [writer.input(1, 10**5), writer.ints(10**6)], [1, 10**6], TYPES.INT64)


@pytest.mark.parametrize(
    "write",
    [
        huge_unpooling,
        huge_pooling_window,
        huge_spectrogram,
        huge_cepstrum,
        countless_detections,
        countless_random_numbers,
        countless_draws,
    ],
)
def test_custom_and_random_ops_ask_the_budget(write):
    writer = Writer()
    write(writer)
    model = saved(writer.model)
    done = capped(2048, "diff", model, model, "--numeric", "--json")
    assert done.returncode == 2 and "over_budget" in done.stdout, done.stderr


def test_one_huge_product_is_refused_before_it_starts():
    def multiply(x):
        square = tf.tile(x, [2000, 2000])
        return square @ square

    source = freeze(multiply, normal(1, 1))
    done = tf2lite("verify", source[0], convert(*source).path, *source[1:], "--budget", 0.005)
    assert done.returncode == 2 and "steps" in done.stderr


def test_a_long_chain_of_recipes_keeps_its_value():
    weights = normal(40, 40)
    scale = 1 + normal(40) / 100

    def chain(x):
        scaled = tf.constant(weights)
        for _ in range(300):
            scaled = tf.transpose(scaled * scale)
        return x @ scaled

    check(chain, normal(2, 40))


@pytest.mark.parametrize("options", [{"size": 600}, {"size": 0, "dynamic_size": True}])
def test_filling_a_list_takes_steps_by_the_row(options):
    def collect(x):
        start = (0, x, tf.TensorArray(tf.float32, element_shape=[1024], **options))
        end = tf.while_loop(lambda i, *_: i < 600, lambda i, y, rows: (i + 1, tf.sin(y), rows.write(i, y)), start)
        return end[2].stack()

    # Copying the list for each row would take over 180,000 steps.
    check(collect, normal(1024), flags=["--budget", 0.003])


def test_a_list_that_is_read_again_is_not_changed_in_place():
    def update(x, row):
        before = tf.tanh(x)
        return tf.tensor_scatter_nd_update(before, [[1]], row), tf.concat([before, row], 0), -before

    check(update, normal(3, 4), normal(1, 4))


def test_a_budget_must_be_positive():
    assert "--budget must be above 0" in refusal(*freeze(tf.tanh, normal(2)), "--budget", 0)


def test_long_lists_are_still_rejoined_and_picked_from():
    rejoined = check(lambda x: tf.tanh(tf.stack(tf.unstack(x))), normal(100, 3))
    assert rejoined.ops == {"TANH": 1}

    def pick(x):
        return tf.stack([tf.sin(x * (place + 2.0)) for place in range(100)])[70]

    assert check(pick, np.float32(0.01)).ops == {"MUL": 1, "SIN": 1}
