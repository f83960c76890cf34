"""LiteRT lets tensors share memory. No file may lose a value by it, whichever target it is for."""

import numpy as np
import pytest
import runtime
import tensorflow as tf
from consumers import micro
from harness import assert_close, convert, normal, save, save_data, scratch_path

MICRO = ["--target", "micro"]
WRITERS = {
    "SOFTMAX": tf.nn.softmax,
    "ADD": lambda x: x + np.linspace(2, 3, 12, dtype=np.float32),
    "MUL": lambda x: x * np.linspace(-3, -2, 12, dtype=np.float32),
}


def quantized(mode, samples):
    return [] if mode == "float" else ["--quantize", mode, "--calibration", save_data(x0=samples)]


def on_litert(path, x):
    return [runtime.run(path, [(None, {"0": x})], xnnpack)[0]["0"] for xnnpack in (True, False)]


def assert_near(got, want, mode):
    if mode == "float":
        assert_close(got, want)
    else:
        assert np.linalg.norm(got - want) < 0.1 * np.linalg.norm(want)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    "target, mode",
    [("gpu", "float"), ("gpu", "int8"), ("edgetpu", "int8"), *(("micro", m) for m in ("float", "int8", "int16x8"))],
)
def test_an_op_in_place_spares_a_tensor_that_is_read_again(target, mode, writer):
    def model(x):
        kept = tf.sigmoid(x) + x
        return tf.reshape(WRITERS[writer](tf.reshape(kept, [1, 12])), [1, 3, 4]) + kept * 0.5

    samples = normal(32, 3, 4)
    x, header = samples[:1], scratch_path(".h")
    firmware = ["--c-array", header.with_suffix(".cc")] if target == "micro" else []
    converted = convert(save(model, x), "--target", target, *quantized(mode, samples), *firmware)
    results = on_litert(converted.path, x)
    if target == "micro":
        assert "AddShape" in header.read_text()
        results += micro.run(converted.path, [[x]], converted.report["c_array"]["arena_bytes"])[0]
    else:
        assert "SHAPE" not in converted.ops
    for got in results:
        assert_near(got, model(x).numpy(), mode)


@pytest.mark.parametrize("target", ["gpu", "micro"])
def test_a_residual_block_needs_no_guard(target):
    def model(x):
        kept = tf.sigmoid(x) + x
        return tf.nn.softmax(tf.tanh(kept) + kept)

    assert convert(save(model, normal(1, 12)), "--target", target).ops.total() == 5


STEPS = {
    "swap": lambda a, b, c: (b, a, c + a),
    "rotate": lambda a, b, c: (c, a, b),
    "shift": lambda a, b, c: (tf.tanh(c) - a, a, b),
    "repeat": lambda a, b, c: (c * 0.5, a, a),
}


@pytest.mark.parametrize("mode", ["float", "int8"])
@pytest.mark.parametrize("step", STEPS)
def test_a_loop_for_micro_moves_its_variables(step, mode):
    def model(x):
        body = lambda i, *parts: (i + 1, *STEPS[step](*parts))  # noqa: E731
        return tf.concat(tf.while_loop(lambda i, *_: i < 4, body, (0, x, tf.tanh(x), -x))[1:], 1)

    samples = normal(32, 6)
    x = samples[:1]
    first = convert(save(model, x), *MICRO, *quantized(mode, samples))
    assert first.ops["WHILE"] == 1
    for converted in (first, convert(first.path, *MICRO)):
        for got in [*on_litert(converted.path, x), *micro.run(converted.path, [[x]])[0]]:
            assert_near(got, model(x).numpy(), mode)


@pytest.mark.parametrize("mode", ["float", "int8"])
def test_a_branch_for_micro_returns_a_tensor_twice(mode):
    def model(x):
        twice = lambda: [tf.tanh(x)] * 2  # noqa: E731
        return tf.concat(tf.cond(tf.reduce_max(x) > 1, twice, lambda: [x * x, -x]), 1)

    samples = normal(32, 6)
    converted = convert(save(model, samples[:1]), *MICRO, *quantized(mode, samples))
    for x in samples[np.argsort(samples.max(1))[[0, -1]], None]:
        for got in [*on_litert(converted.path, x), *micro.run(converted.path, [[x]])[0]]:
            assert_near(got, model(x).numpy(), mode)
