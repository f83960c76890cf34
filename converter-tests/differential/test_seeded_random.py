"""Random numbers that follow from a seed are TensorFlow's own."""

import keras
import numpy as np
import pytest
import runtime
import tensorflow as tf
from harness import check, check_saved, convert, export_keras, freeze, normal, refusal, save

DRAWS = {
    "uniform": lambda shape, seed: tf.random.stateless_uniform(shape, seed, -2, 3),
    "normal": tf.random.stateless_normal,
    "integers": lambda shape, seed: tf.random.stateless_uniform(shape, seed, -(2**31), 2**31 - 5, tf.int32),
    "first_form": lambda shape, seed: tf.raw_ops.StatelessRandomUniform(shape=shape, seed=seed),
}


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("name", DRAWS)
def test_stateless(name, dtype):
    def function(x, seed):
        return [DRAWS[name](tf.shape(x), seed), DRAWS[name]([5], tf.constant([1, 2], dtype))]

    also = [[normal(100, 3), np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)]]
    check(function, normal(3, 3), np.array([7, -9], dtype), shapes=[[None, 3], [2]], also=also)


def test_a_generator_advances():
    generator, x = tf.random.Generator.from_seed(2**32 - 300), normal(2, 3)
    model = save(lambda x: x + generator.normal(tf.shape(x)), x, shapes=[[None, 3]], holds=generator)
    check_saved(model, {"x0": x}, {"x0": x}, {"x0": normal(5, 3)})


def test_keras_sampling_layer():
    class Sampling(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator(3)

        def call(self, x):
            return x + keras.random.normal(keras.ops.shape(x), seed=self.seeds)

    model = keras.Sequential([keras.Input([4], name="x"), Sampling()])
    check_saved(export_keras(model), {"x": normal(2, 4)}, {"x": normal(3, 4)})


def test_other_widths_are_refused():
    source = freeze(lambda seed: tf.random.stateless_uniform([3], seed, dtype=tf.float64), np.int32([1, 2]))
    assert "draw float32 and cast it" in refusal(*source)


def test_shuffle_permutes_rows_anew():
    x = np.arange(60, dtype=np.float32).reshape(30, 2)
    first, second = runtime.run(convert(*freeze(tf.random.shuffle, x)).path, [(None, {"0": x})] * 2)
    assert sorted(first["0"].tolist()) == sorted(second["0"].tolist()) == x.tolist()
    assert x.tolist() != first["0"].tolist() != second["0"].tolist()


@pytest.mark.parametrize("samples", [1, 5])
def test_categorical_samples_are_tensorflows(samples):
    def sample(logits, seed):
        return tf.random.stateless_categorical(logits, samples, seed)

    others = [[normal(3, 20), np.int32([seed, 9])] for seed in range(8)]
    check(sample, normal(3, 20), np.int32([1, 2]), also=others)
