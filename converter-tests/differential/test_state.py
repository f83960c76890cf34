"""Variables that signatures write, and hash tables."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import check_saved, compare, convert, integers, normal, refusal, save, scratch_path, tf2lite


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_reads_and_writes_keep_their_order(shape):
    total, frozen = tf.Variable(normal(*shape)), tf.Variable(normal(*shape))

    def model(x):
        before = total.read_value()
        total.assign(x * frozen + before)
        middle = total.read_value()
        total.assign_sub(tf.tanh(before))
        total.assign_add(x)
        return {"before": before * 1.5, "middle": middle + before, "after": total * 2}

    model = save(model, normal(*shape), holds=[total, frozen])
    assert check_saved(model, *({"x0": normal(*shape)} for _ in range(3))).ops["VAR_HANDLE"] == 2


def test_a_write_whose_value_needs_no_read_still_follows_it():
    last = tf.Variable(normal(4))

    def model(x):
        previous = tf.sin(tf.cast(tf.cast(last * 8, tf.int32), tf.float32)) + last
        last.assign(x)
        return previous

    check_saved(save(model, normal(4), holds=last), *({"x0": normal(4)} for _ in range(3)))


def test_signatures_share_a_variable():
    module, path = tf.Module(), scratch_path()
    module.total = tf.Variable(normal(2))
    signatures = {
        "add": tf.function(lambda x: {"y": module.total.assign_add(x)}),
        "scale": tf.function(lambda x: {"y": module.total * x}),
    }
    spec = tf.TensorSpec([2], name="x")
    tf.saved_model.save(module, str(path), {key: f.get_concrete_function(spec) for key, f in signatures.items()})
    check_saved(path, *((key, {"x": normal(2)}) for key in ("scale", "add", "scale", "add", "add", "scale")))
    assert "READ_VARIABLE" not in convert(path, "--signature", "scale").ops


def test_a_variable_whose_shape_changes():
    history = tf.Variable(normal(1, 2), shape=[None, 2])
    model = save(lambda x: history.assign(tf.concat([history, x * 2], 0)) + 1, normal(2, 2), holds=history)
    check_saved(model, *({"x0": normal(2, 2)} for _ in range(3)))


def test_scattering_into_a_variable_inside_a_loop():
    rows = tf.Variable(normal(5, 2))

    def model(at, x):
        def step(i):
            rows.scatter_add(tf.IndexedSlices(x, at))
            return [i + 1]

        rows.scatter_update(tf.IndexedSlices(x[:1], at[:1]))
        tf.while_loop(lambda i: i < 2, step, [0])
        return rows.read_value()

    calls = [{"x0": integers(0, 5, 3), "x1": normal(3, 2)} for _ in range(2)]
    check_saved(save(model, *calls[0].values(), holds=rows), *calls)


def test_reads_and_writes_keep_their_order_around_branches_and_loops():
    total = tf.Variable(normal(4))

    def model(x, n):
        def step(i, seen):
            before = total * 2
            tf.cond(i > 0, lambda: total.assign(x + seen), lambda: total.assign_add(x))
            return i + 1, tf.tanh(before - total)

        first = tf.sin(total)
        total.assign(x * 3)
        seen = tf.while_loop(lambda i, _: i < n, step, (0, x))[1]
        after = total + first
        total.assign(x - 1)
        return seen, after, total * x

    calls = [{"x0": normal(4), "x1": np.array(n, np.int32)} for n in (3, 0, 1, 2)]
    check_saved(save(model, *calls[0].values(), holds=total), *calls)


def test_keras_variables_that_are_saved_as_copies():
    model, path = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), keras.layers.Dense(3)]), scratch_path()
    model.set_weights([normal(*weight.shape) for weight in model.weights])
    tf.saved_model.save(model, str(path))
    x = normal(2, 3)
    compare(convert(path).path, [("serving_default", {"inputs": x})], [{"output_0": model(x)}])


WORDS, NUMBERS = np.array([b"ant", b"bee", b"cat", b"dog", b"eel"]), np.array([40, -3, 7, 1 << 40, 8])


@pytest.mark.parametrize("keys", [WORDS, NUMBERS, np.int32([9, 2, 5, -1, 0])], ids=["string", "int64", "int32"])
@pytest.mark.parametrize(
    "values", [WORDS[::-1], np.int32([7, 8, 9, 1, 2]), np.float32([1, 2, 3, 4, 5])], ids=["s", "i", "f"]
)
def test_tables_of_every_kind(keys, values):
    initializer = tf.lookup.KeyValueTensorInitializer(tf.constant(keys[:3]), tf.constant(values[:3]))
    table = tf.lookup.StaticHashTable(initializer, tf.constant(values[4]))
    wanted = keys[[3, 0, 2, 4, 1, 0]].reshape(2, 3)
    check_saved(save(lambda x: (table.lookup(x), table.size()), wanted, holds=table), {"x0": wanted})


def vocabulary_model(content):
    vocabulary = scratch_path(".txt")
    vocabulary.write_bytes(content)
    table = tf.lookup.StaticHashTable(tf.lookup.TextFileInitializer(str(vocabulary), tf.string, -2, tf.int64, -1), -1)
    return save(table.lookup, WORDS, holds=table), vocabulary


def test_a_vocabulary_with_windows_line_ends():
    check_saved(vocabulary_model(b"cat\r\nant\r\neel")[0], {"x0": WORDS})


def test_an_asset_outside_the_model_is_not_read():
    model, original = vocabulary_model(b"cat\n")
    asset = model / "assets" / original.name
    asset.unlink()
    asset.symlink_to(original)
    assert "not in the model's folder" in refusal(model)


def test_a_model_that_is_made_of_links():
    store, linked = vocabulary_model(b"cat\nant\n")[0], scratch_path()
    for file in (path for path in store.rglob("*") if path.is_file()):
        link = linked / file.relative_to(store)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(file)
    assert convert(linked).path.read_bytes() == convert(store).path.read_bytes()

    [asset] = (store / "assets").iterdir()
    assert tf2lite("convert", linked, "-o", asset).returncode == 2 and asset.read_bytes() == b"cat\nant\n"


def test_assigning_to_a_slice():
    cache, row = tf.Variable(normal(2, 4, 3)), normal(2, 3)

    def write(position, row):
        cache[:, position].assign(row)
        cache.scatter_nd_sub([[1, 0]], row[:1])
        return [cache + 0, cache.gather_nd([[0, position % 4]])]

    model = save(write, np.int32(0), row, holds=cache)
    check_saved(model, *({"x0": np.array(position, np.int32), "x1": normal(2, 3)} for position in (2, -1, 0)))


def test_a_mutable_table_keeps_the_last_value_of_each_key():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, -1.0)
    table.insert(np.int64([7, 2**40]), np.float32([0.5, 1.5]))

    def model(keys, values):
        before = table.lookup(keys)
        table.insert(keys, values)
        table.remove(keys[:1])
        return {"before": before, "after": table.lookup(keys), "size": table.size()}

    model = save(model, np.int64([0, 0, 0]), normal(3), holds=table)
    calls = [[1, 7, 3], [3, 5, 5], [2**40, 5, 1], [2**40, 7, 3]]
    check_saved(model, *({"x0": np.int64(keys), "x1": normal(3)} for keys in calls))
