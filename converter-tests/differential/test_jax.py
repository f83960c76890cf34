"""StableHLO from JAX, as bytecode, as text and in a SavedModel, compared with JAX's own results on LiteRT."""

import os
import re

import flax.linen as linen
import harness
import jax
import jax.numpy as jnp
import jax_programs
import numpy as np
import pytest
import runtime
import tensorflow as tf
import tf2lite as package
from harness import assert_close, convert, integers, normal, refusal, scratch_path
from jax import export, lax
from jax.experimental import jax2tf

FORMS = ["bytecode", "text", "generic", "saved_model"]


def written(function, *inputs, form="bytecode"):
    """An input is an array, or a ShapeDtypeStruct."""
    jitted = jax.jit(function, keep_unused=True)
    if form == "saved_model":
        return harness.save(jax2tf.convert(function, with_gradient=False), *inputs)
    if form == "bytecode":
        content = export.export(jitted)(*inputs).mlir_module_serialized
    elif form == "text":
        content = jitted.lower(*inputs).as_text(debug_info=True).encode()
    else:
        content = jitted.lower(*inputs).compiler_ir().operation.get_asm(print_generic_op_form=True).encode()
    (path := scratch_path(".mlir")).write_bytes(content)
    return path


def check(function, *runs, form="bytecode", declared=None, tolerance=2e-4):
    converted = convert(written(function, *(declared or runs[0]), form=form))
    calls = [(None, {str(i): x for i, x in enumerate(run)}) for run in runs]
    expected = [{str(i): y for i, y in enumerate(jax.tree.leaves(jax.jit(function)(*run)))} for run in runs]
    harness.compare(converted.path, calls, expected, tolerance)
    return converted


def open_sizes(sizes, dtype=np.float32):
    return jax.ShapeDtypeStruct(export.symbolic_shape(sizes), dtype)


@pytest.mark.parametrize("seed", range(int(os.environ.get("TF2LITE_JAX_SEEDS", 60))))
def test_random_programs(seed):
    function, shape = jax_programs.program()
    runs = [(normal(*shape), jax_programs.indices()) for _ in range(2)]
    check(function, *runs, form=FORMS[seed % len(FORMS)], tolerance=1e-3)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.int32, np.uint32])
def test_integers_at_their_edges(dtype):
    def function(x, y):
        shifts = [shift(x, y) for shift in (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)]
        return [*shifts, lax.div(x, y), lax.rem(x, y), x // 3, x % 3, x & y, x | y, lax.clz(x), lax.population_count(x)]

    bounds = np.iinfo(dtype)
    x = np.array([bounds.min + 1, bounds.max, 0, 1, 7, 100, bounds.max - 1, bounds.min // 2], dtype)
    check(function, (x, np.array([3, 0, 1, bounds.bits, 0, 5, bounds.bits - 1, 100], dtype)))


def test_rounding_and_converting_floats():
    def function(x):
        narrow = [lax.reduce_precision(x, 5, 10), lax.reduce_precision(x, 4, 3)]
        return [lax.round(x), jnp.round(x), x.astype(np.int32), x.astype(np.uint8), x.astype(bool), *narrow]

    check(function, (np.array([0.49999997, 0.5, -0.5, 1.5, 2.5, -2.5, 0, 1e-6, 300.7, -7e4, 3e9, -3e9], np.float32),))


def test_sorting_has_the_order_of_jax():
    x = np.array([[1, np.nan, -np.inf, 0, -0.0, np.inf, 1, -3]], np.float32)
    check(lambda x, k: [jnp.argsort(x), jnp.lexsort([x[0], k]), lax.top_k(k, 3)[1]], (x, integers(0, 3, 8)))


def test_seeded_random_numbers_have_the_bits_of_jax():
    check(lambda seed: jax.random.bits(jax.random.key(seed), (3, 5)), (np.int32(7),), (np.int32(-1),))


def test_open_sizes_stay_open():
    kernel = normal(3, 3, 2, 4)

    def function(x):
        y = lax.conv_general_dilated(x, kernel, (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        return [linen.max_pool(y, (2, 2), (2, 2), "SAME"), jnp.cumsum(x, 1), x[:, ::2].mean((1, 2))]

    check(function, (normal(1, 5, 8, 2),), (normal(3, 6, 3, 2),), declared=[open_sizes("b, h, w, 2")])


def test_layers_come_back_as_builtins():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = linen.avg_pool(linen.relu(linen.Conv(4, (3, 3))(x)), (7, 7), (2, 2), "SAME", count_include_pad=False)
            x = linen.gelu(linen.Dense(5)(x.mean((1, 2))), approximate=False)
            return linen.softmax(x), x.argmax(-1)

    x = normal(2, 9, 9, 3)
    weights = jax.tree.map(lambda weight: normal(*weight.shape), Block().init(jax.random.key(0), x))
    ops = check(lambda x: Block().apply(weights, x), (x,)).ops
    assert set(ops.values()) == {1}
    assert set(ops) == {"CONV_2D", "AVERAGE_POOL_2D", "MEAN", "FULLY_CONNECTED", "GELU", "SOFTMAX", "ARG_MAX"}


def test_every_op_without_a_lowering_is_named_with_its_line():
    def function(x):
        return jnp.linalg.eigh(jnp.linalg.cholesky(x))[0]

    for form in ("bytecode", "text"):
        message = refusal(written(function, normal(3, 3), form=form))
        assert "potrf" in message and "syevd" in message and re.search(r"test_jax\.py:\d+", message)


def test_a_size_that_the_export_excludes_is_refused():
    source = written(lambda x: x.reshape(-1, 2), open_sizes("2 * n"))
    assert "remainder" in refusal(source, "--shape", "x=7")


def test_variables_that_are_assigned_themselves_stay_constants():
    weights = tf.Variable(normal(3))

    def function(x):
        y, same = jax2tf.convert(lambda x, w: (x * w, w))(x, weights)
        weights.assign(same)
        return y

    x = normal(2, 3)
    assert harness.check_saved(harness.save(function, x, holds=weights), {"x0": x}).ops == {"MUL": 1}


def test_inspect_and_verify_take_a_module():
    source = written(lambda image: {"edges": jnp.tanh(image)}, normal(2, 3))
    converted = convert(source)
    signature = converted.report["signatures"][0]
    assert (signature["inputs"][0]["name"], signature["outputs"][0]["name"]) == ("image", "edges")
    assert "tanh" in harness.tf2lite("inspect", source).stdout
    assert harness.tf2lite("verify", source, converted.path).returncode == 0


def test_the_package_takes_what_jax_has():
    def function(x, y):
        return jnp.sin(x) - y

    x, y = normal(2, 3), normal(3)
    from_function = package.TFLiteConverter.experimental_from_jax([function], [[("angle", x), ("offset", y)]])
    assert from_function.get_input_arrays() == ["angle", "offset"]
    contents = [from_function.convert()]
    for platforms in (["cpu"], ["cuda", "cpu"]):
        contents.append(package.convert(export.export(jax.jit(function), platforms=platforms)(x, y)).content)
    for content in contents:
        (path := scratch_path(".tflite")).write_bytes(content)
        assert_close(runtime.run(path, [(None, {"0": x, "1": y})])[0]["0"], function(x, y))
