"""--minimize-arena and --max-arena: the same bits on TFLite Micro, by a plan that is safe for any kernels."""

import itertools
import json
import math
import os

import harness
import numpy as np
import pytest
import runtime
import tensorflow as tf
from consumers import arena, micro
from harness import ROOT, convert, flag, normal, number, pick, refusal, save, save_data, scratch_path, tf2lite
from tflite_files import OP_NAMES, TYPE_NAMES, load

MICRO = ["--target", "micro"]
COPIES = {"RESHAPE", "SQUEEZE", "EXPAND_DIMS", "SLICE", "CONCATENATION"}
ELEMENTWISE = {
    "ADD",
    "SUB",
    "MUL",
    "MAXIMUM",
    "RELU",
    "RELU6",
    "LEAKY_RELU",
    "HARD_SWISH",
    "LOGISTIC",
    "TANH",
    "QUANTIZE",
}


def weights(*shape):
    return normal(*shape) / math.sqrt(math.prod(shape[:-1]))


def convolution(x, width, stride=1, padding="SAME"):
    size = [min(pick([1, 2, 3, 3, 5]), extent) for extent in x.shape[1:3]]
    dilation = 2 if stride == 1 and padding == "SAME" and flag() else 1
    return tf.nn.relu(tf.nn.conv2d(x, weights(*size, x.shape[3], width), stride, padding, dilations=dilation) + 0.1)


def inverted_residual(x):
    wide, stride = convolution(x, 4 * x.shape[3]), pick([1, 2])
    wide = tf.nn.depthwise_conv2d(wide, weights(3, 3, wide.shape[3], 1), [1, stride, stride, 1], "SAME")
    narrow = tf.nn.conv2d(tf.nn.relu6(wide), weights(1, 1, wide.shape[3], x.shape[3]), 1, "VALID")
    return narrow + x if stride == 1 else narrow


def branches(x):
    parts = [convolution(convolution(x, number(8, 24)), 4) for _ in range(number(2, 3))]
    return tf.concat(parts, -1) if flag() else parts[0] * tf.sigmoid(parts[1])


def pooled(x):
    return pick([tf.nn.max_pool2d, tf.nn.avg_pool2d])(convolution(x, 24), number(1, 3), number(1, 2), "SAME")


def padded(x):
    return convolution(tf.pad(x, [[0, 0], [number(0, 2), 1], [1, 0], [0, 0]]), number(8, 20), number(1, 2), "VALID")


def enlarged(x):
    rows, columns = 2 * x.shape[1], 2 * x.shape[2]
    if flag():
        return convolution(tf.image.resize(x, [rows, columns], "nearest"), 3)
    return tf.nn.conv2d_transpose(x, weights(number(1, 4), 3, 5, x.shape[3]), [1, rows, columns, 5], 2)


def dense(x):
    rows = tf.reshape(x, [1, x.shape[1], -1])
    return tf.reshape(tf.nn.softmax(tf.tanh(rows @ weights(rows.shape[2], 96)) @ weights(96, 8)), [1, -1, 2, 4])


def random_network(x):
    """Some blocks' results are outputs too, and so must stay whole."""
    outputs = []
    for _ in range(number(2, 4)):
        blocks = [inverted_residual, inverted_residual, branches, pooled, padded, enlarged, dense]
        x = pick(blocks)(x)
        outputs += [x] if number(0, 5) == 0 else []
    return [*outputs, tf.reduce_mean(convolution(x, 32), [1, 2])]


class Plan:
    """Each planned tensor of a file, with its bytes and its lifetime."""

    def __init__(self, path):
        model = load(path)
        self.graph = model.subgraphs[0]
        codes = [OP_NAMES[max(code.builtinCode, code.deprecatedBuiltinCode)] for code in model.operatorCodes]
        self.ops = [(codes[op.opcodeIndex], op) for op in self.graph.operators]
        entries = [entry for entry in model.metadata if entry.name == b"OfflineMemoryAllocation"]
        self.offsets = np.frombuffer(model.buffers[entries[0].buffer].data, "<i4")[3:] if entries else []
        self.first = dict.fromkeys(self.graph.inputs, -1)
        self.last = {}
        for step, (_, op) in enumerate(self.ops):
            self.first |= dict.fromkeys(op.outputs, step)
            self.last |= dict.fromkeys([*op.inputs, *op.outputs], step)
        self.last |= dict.fromkeys(self.graph.outputs, len(self.ops))

    def span(self, index):
        tensor = self.graph.tensors[index]
        size = math.prod(tensor.shape) * np.dtype(TYPE_NAMES[tensor.type]).itemsize
        return range(self.offsets[index], self.offsets[index] + size)

    def overlapping_pairs(self):
        """Those that are alive at once, each with the earlier tensor first."""
        planned = sorted((index for index in self.first if len(self.offsets)), key=self.first.get)
        for old, new in itertools.combinations(planned, 2):
            one, other = self.span(old), self.span(new)
            if self.first[new] <= self.last[old] and one.start < other.stop and other.start < one.stop:
                yield old, new


def assert_safe(path, x):
    """Two live tensors may overlap only where they hold the same bytes, or where an op overwrites its operand."""
    plan = Plan(path)
    assert all(offset == -1 or offset % 16 == 0 for offset in plan.offsets)
    values = runtime.tensor_bytes(path, x, list(plan.first))
    for old, new in plan.overlapping_pairs():
        name, op = plan.ops[plan.first[new]]
        one, other = plan.span(old), plan.span(new)
        if name in ELEMENTWISE and old in op.inputs and one == other and plan.last[old] == plan.first[new]:
            continue
        start, stop = max(one.start, other.start), min(one.stop, other.stop)
        assert name in COPIES, (name, old, new)
        assert (
            values[old][start - one.start : stop - one.start] == values[new][start - other.start : stop - other.start]
        )


def multiply_adds(path):
    return sum(cost["multiply_adds"] for cost in json.loads(tf2lite("inspect", path, "--json").stdout)["costs"])


def memory(path):
    return json.loads(tf2lite("inspect", path, *MICRO, "--json").stdout)["memory"]


def assert_same_bits(plain, other, x):
    wanted = micro.run(plain, [[x]])[0]
    for got, want in zip(micro.run(other, [[x]], memory(other)["arena_bytes"])[0], wanted, strict=True):
        assert got.tobytes() == want.tobytes()


@pytest.mark.parametrize("seed", range(int(os.environ.get("TF2LITE_ARENA_SEEDS", 24))))
def test_random_networks_keep_their_bits_by_a_safe_plan(seed):
    x = normal(1, *pick([[1, 300], [number(20, 48), number(9, 30)], [32, 32]]), number(1, 3))
    source = harness.freeze(random_network, x)
    mode = ["float", "int8", "int8", "int16x8"][seed % 4]
    flags = [] if mode == "float" else ["--quantize", mode, "--calibration", save_data(arr_0=x), "--effort", "fast"]
    plain = convert(*source, *MICRO, *flags).path
    small = convert(plain, *MICRO, "--minimize-arena").path

    assert_same_bits(convert(plain, *MICRO).path, small, x)
    assert_safe(small, x)
    assert memory(small)["arena_bytes"] <= memory(plain)["arena_bytes"]
    assert multiply_adds(small) <= 1.25 * multiply_adds(plain)
    runtime.run(small, [(None, {"0": x})])


@pytest.fixture(scope="module")
def wide_then_narrow():
    first, second = normal(3, 3, 1, 32), normal(3, 3, 32, 4)
    x = normal(1, 64, 64, 1)
    function = lambda x: tf.nn.conv2d(tf.nn.relu(tf.nn.conv2d(x, first, 1, "SAME")), second, 2, "SAME")  # noqa: E731
    return convert(save(function, x), *MICRO).path, x


def test_the_estimate_of_a_planned_arena_is_close(wide_then_narrow):
    plain, x = wide_then_narrow
    small = convert(plain, *MICRO, "--minimize-arena", "--c-array", scratch_path(".cc"))
    least = arena.smallest(small.path)
    assert least <= small.report["c_array"]["arena_bytes"] <= 1.1 * least < arena.smallest(plain) / 4


def test_a_limit_costs_only_the_work_that_it_takes(wide_then_narrow):
    plain, x = wide_then_narrow
    files = [convert(plain, *MICRO, "--max-arena", limit).path for limit in ("1MB", "300kB", "120kB")]
    assert files[0].read_bytes() == convert(plain, *MICRO).path.read_bytes()
    assert multiply_adds(files[0]) <= multiply_adds(files[1]) < multiply_adds(files[2])
    assert arena.smallest(files[1]) <= 300_000 and arena.smallest(files[2]) <= 120_000
    assert_same_bits(plain, files[2], x)


def test_a_limit_out_of_reach_names_the_smallest_arena_and_the_peak(wide_then_narrow):
    plain, _ = wide_then_narrow
    smallest = memory(convert(plain, *MICRO, "--minimize-arena").path)
    message = refusal(plain, *MICRO, "--max-arena", "10kB")
    assert str(smallest["arena_bytes"]) in message and "'x0'" in message and "\\n" not in message
    assert "--target micro" in refusal(plain, "--minimize-arena")


def test_state_and_loops_survive_a_plan():
    history, filters = tf.Variable(tf.zeros([1, 16, 16, 1])), normal(3, 3, 1, 16)

    def step(x):
        wide = tf.nn.max_pool2d(tf.nn.conv2d(x + history, filters, 1, "SAME"), 4, 4, "VALID")
        history.assign(x * 0.5)
        return tf.while_loop(lambda y: tf.reduce_max(y) > 1, lambda y: [y * 0.5], [wide])[0]

    calls = [[normal(1, 16, 16, 1)] for _ in range(3)]
    source = save(step, *calls[0], holds=history)
    plain, small = convert(source, *MICRO).path, convert(source, *MICRO, "--minimize-arena").path
    assert memory(small)["arena_bytes"] < memory(plain)["arena_bytes"]
    np.testing.assert_array_equal(micro.run(small, calls, memory(small)["arena_bytes"]), micro.run(plain, calls))


def test_inspect_shows_the_peak_also_of_a_file_that_needs_converting():
    figures = memory(convert(ROOT / "models/digits").path)
    assert figures["peak"][0]["bytes"] == 16 * 16 * 24 * 4
    assert max(step["bytes"] for step in figures["steps"]) == sum(tensor["bytes"] for tensor in figures["peak"])

    open_reshape = convert(save(lambda x: tf.tile(x, [1, 3]), normal(1, 4), shapes=[[None, 4]])).path
    assert "gives an open batch the size 1" in tf2lite("inspect", open_reshape, *MICRO).stdout

    page = scratch_path(".html")
    assert tf2lite("inspect", ROOT / "models/digits", *MICRO, "--html", page).returncode == 0
    assert page.read_text().count("<rect") == len(figures["steps"])


def test_stripped_names_save_flash_and_keep_the_ports():
    named, stripped = (convert(ROOT / "models/digits", *MICRO, *flags).path for flags in ([], ["--strip-names"]))
    assert [tensor.name for tensor in load(stripped).subgraphs[0].tensors if tensor.name] == [
        b"image",
        b"probabilities",
    ]
    assert stripped.stat().st_size < named.stat().st_size
    assert_same_bits(named, stripped, normal(1, 16, 16, 1))


@pytest.mark.parametrize(("frame", "fft"), [(32, 32), (100, 128), (480, 512)])
def test_an_audio_front_end_runs_on_micro(frame, fft):
    def log_mel(sound):
        spectrum = tf.signal.stft(sound, frame, frame // 2, fft)
        mel = tf.abs(spectrum) @ tf.signal.linear_to_mel_weight_matrix(10, fft // 2 + 1, 16000, 100, 7000)
        return tf.concat([tf.math.log(mel + 1e-3), tf.math.real(spectrum), tf.math.imag(spectrum)], -1)

    x = normal(1, 1600)
    harness.assert_close(micro.run(convert(save(log_mel, x), *MICRO).path, [[x]])[0][0], log_mel(x), 1e-3)


def test_int4_weights_run_on_micro_in_a_planned_arena():
    samples = ["--calibration", ROOT / "models/digits-calibration.npz"]
    plain = convert(ROOT / "models/digits", *MICRO, "--quantize", "int8x4", *samples).path
    assert "int4" in {TYPE_NAMES[tensor.type] for tensor in load(plain).subgraphs[0].tensors}
    assert_same_bits(plain, convert(plain, *MICRO, "--minimize-arena").path, normal(1, 16, 16, 1))
