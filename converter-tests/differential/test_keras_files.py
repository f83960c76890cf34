"""Keras files, converted with no Python and compared with Keras's own results on LiteRT."""

import json
import zipfile
from pathlib import Path

import harness
import keras
import keras_models
import numpy as np
import pytest
import runtime
import tensorflow as tf
import tf_keras
from harness import assert_close, convert, normal, refusal, scratch_path

both = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])


def saved(model, suffix=".keras", **options):
    harness.move_weights(model)
    model.save(path := str(scratch_path(suffix)), **options)
    return path


def check(model, path, *inputs, flags=()):
    converted = convert(path, *flags)
    expected = tf.nest.flatten(model(list(inputs) if len(inputs) > 1 else inputs[0], training=False))
    call = (None, {str(i): x for i, x in enumerate(inputs)})
    harness.compare(converted.path, [call], [{str(i): y for i, y in enumerate(expected)}], tolerance=1e-3)
    return converted


def names(converted, role):
    return [port["name"] for port in converted.report["signatures"][0][role]]


def small(k):
    x = k.Input((6, 6, 2), name="image")
    features = k.layers.Conv2D(3, 3, activation="relu", name="features")(x)
    return k.Model(x, k.layers.Dense(4, name="scores")(k.layers.Flatten()(features)))


def rewritten(path, edit):
    """A copy of the archive, with `edit` applied to its configuration."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy := scratch_path(".keras"), "w") as new:
        for name in old.namelist():
            content = old.read(name)
            new.writestr(name, json.dumps(edit(json.loads(content))) if name == "config.json" else content)
    return copy


@both
@pytest.mark.parametrize("seed", range(24))
def test_random_models_over_images_and_signals(k, seed):
    model, x = keras_models.spatial_model(k)
    check(model, saved(model, [".keras", ".h5"][seed % 2] if k is tf_keras else ".keras"), x)


@both
@pytest.mark.parametrize("seed", range(10))
def test_random_models_over_sequences(k, seed):
    model, x = keras_models.sequence_model(k)
    check(model, saved(model), x)


def test_every_container_gives_the_same_file():
    model = small(keras)
    archive = saved(model)
    model.save(legacy := str(scratch_path(".h5")))
    model.save(folder := str(scratch_path()), zipped=False)
    files = [check(model, path, normal(2, 6, 6, 2)).path.read_bytes() for path in (archive, legacy, folder)]
    assert files[0] == files[1] == files[2]


def test_sharded_weights():
    model = keras.Sequential([keras.Input((64,))] + [keras.layers.Dense(64) for _ in range(4)])
    folder = saved(model, "", zipped=False)
    (Path(folder) / "model.weights.h5").unlink()
    model.save_weights(f"{folder}/model.weights.json", max_shard_size=4e-5)
    assert len(list(Path(folder).glob("*.weights.h5"))) > 1
    check(model, folder, normal(2, 64))


@both
def test_ports_have_the_authors_names_and_order(k):
    second, first = k.Input((3,), name="z"), k.Input((2,), name="a")
    model = k.Model([second, first], [k.layers.Dense(1, name="y")(second), k.layers.Dense(2, name="b")(first)])
    converted = check(model, saved(model), normal(1, 3), normal(1, 2))
    assert (names(converted, "inputs"), names(converted, "outputs")) == (["z", "a"], ["y", "b"])


def test_a_model_is_cut_at_layers():
    model = small(keras)
    path = saved(model)
    middle = model.get_layer("features").output
    check(keras.Model(model.input, middle), path, normal(3, 6, 6, 2), flags=["--outputs", "features"])
    check(keras.Model(middle, model.output), path, normal(3, 4, 4, 3), flags=["--inputs", "features"])
    assert "features" in refusal(path, "--outputs", "featurs")


@both
def test_a_stateful_layer_goes_on_where_it_stopped(k):
    model = k.Sequential([k.Input((3, 2), batch_size=1, name="x"), k.layers.GRU(4, stateful=True)])
    converted, pieces = convert(saved(model)), [normal(1, 3, 2) for _ in range(3)]
    for got, piece in zip(runtime.run(converted.path, [(None, {"0": x}) for x in pieces]), pieces, strict=True):
        assert_close(got["0"], model(piece), 1e-3)


def test_bins_have_the_type_that_keras_gives():
    for k in (keras, tf_keras):
        model = k.Sequential([k.Input((5,)), k.layers.Discretization([-1.0, 0.0, 0.5])])
        check(model, saved(model), normal(2, 5))


def test_a_slice_is_read_whatever_the_order_of_its_keys():
    def in_order(keys):
        def edit(value):
            if isinstance(value, dict) and set(value) == set(keys):
                return {key: value[key] for key in keys}
            if isinstance(value, dict):
                return {key: edit(item) for key, item in value.items()}
            return [edit(item) for item in value] if isinstance(value, list) else value

        return edit

    x = keras.Input((5, 6))
    model = keras.Model(x, x[:, 1:4, ::2])
    for keys in (["start", "stop", "step"], ["start", "step", "stop"]):
        check(model, rewritten(saved(model), in_order(keys)), normal(2, 5, 6))


def test_an_unknown_option_is_refused():
    def add_option(config):
        config["config"]["layers"][1]["config"]["rotate_filters"] = True
        return config

    message = refusal(rewritten(saved(small(keras)), add_option))
    assert "rotate_filters" in message and "features" in message


def test_all_code_is_named_at_once():
    class Twice(keras.layers.Layer):
        def call(self, x):
            return x * 2

    model = keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x + 1, name="plus"), Twice()])
    message = refusal(saved(model))
    assert all(word in message for word in ("plus", "Twice", ".export("))


def test_weights_alone_and_damaged_weights_are_refused():
    model = small(keras)
    model.save_weights(weights := str(scratch_path(".weights.h5")))
    assert "only weights" in refusal(weights)

    path = Path(saved(model))
    content, kernel = bytearray(path.read_bytes()), model.get_weights()[0].tobytes()
    content[content.index(kernel)] ^= 1
    path.write_bytes(content)
    assert "checksum" in refusal(path)


def test_the_other_commands_and_quantization_take_a_keras_file():
    sample, data = harness.ROOT / "models/digits.keras", harness.ROOT / "models"
    assert "Conv2D" in harness.tf2lite("inspect", sample).stdout
    converted = convert(sample, "--quantize", "int8", "--calibration", data / "digits-calibration.npz")
    assert harness.tf2lite("verify", sample, convert(sample).path).returncode == 0
    assert harness.tf2lite("diff", sample, convert(sample).path, "--numeric").returncode == 0

    held_out = np.load(data / "digits-test.npz")
    scores = runtime.run(converted.path, [(None, {"0": held_out["image"]})])[0]["0"]
    assert np.mean(scores.argmax(1) == held_out["label"]) > 0.95


@both
def test_an_unrolled_backward_layer_is_masked_as_keras_masks_it(k):
    layer = k.layers.Bidirectional(k.layers.GRU(3, return_sequences=True, unroll=True))
    model = k.Sequential([k.Input((5,), dtype="int32"), k.layers.Embedding(9, 4, mask_zero=True), layer])
    check(model, saved(model), np.array([[3, 1, 4, 0, 0]], np.int32))


def test_an_input_that_names_an_inner_layer_is_refused():
    def edit(model):
        model["config"]["input_layers"] = model["config"]["output_layers"]
        return model

    x = keras.Input([3])
    assert "no input layer" in refusal(rewritten(saved(keras.Model(x, keras.layers.Dense(2)(x))), edit))


def test_a_normalization_of_a_scalar_is_refused():
    def drop_axes(config):
        source, norm = (layer["config"] for layer in config["config"]["layers"])
        source["batch_shape"], norm["axis"] = [], None
        return config

    model = keras.Sequential([keras.Input([4]), keras.layers.BatchNormalization(name="norm")])
    assert "norm" in refusal(rewritten(saved(model), drop_axes))


@pytest.mark.parametrize("token", [[], [1, 2]])
def test_a_mask_that_is_not_one_token_is_refused(token):
    def set_mask(config):
        config["config"]["layers"][-1]["config"]["mask_token"] = token
        return config

    lookup = keras.layers.IntegerLookup(vocabulary=[5, 7], mask_token=0)
    model = keras.Sequential([keras.Input([4], dtype="int64"), lookup])
    assert "must be one token" in refusal(rewritten(saved(model), set_mask))


def test_a_count_of_repeats_for_each_element():
    x = keras.Input((4, 2))
    model = keras.Model(x, keras.ops.repeat(x, [2, 0, 1, 3], axis=1))
    check(model, saved(model), normal(1, 4, 2))
