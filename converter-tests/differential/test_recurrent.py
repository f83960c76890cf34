"""Recurrent layers of Keras 2 and Keras 3. Every model is called several times, with no reset in between."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from harness import check, check_saved, export_keras, integers, normal, save

both_keras = pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"


def check_layer(k, layer, batch=2, steps=5):
    """Keras 3 exports an open batch whatever the model says, so the flag fixes it."""
    sequence, flags = k.Input((steps, 3), batch_size=batch, name="x"), ["--shape", f"x={batch or -1},{steps or -1},3"]
    calls = [{"x": normal(batch or 1 + run, steps or 3 + run, 3)} for run in range(2)]
    return check_saved(export_keras(k.Model(sequence, layer(sequence))), *calls, flags=flags)


@both_keras
@pytest.mark.parametrize(("batch", "steps", "sequences"), [(2, 5, True), (1, 5, False), (2, None, True)])
def test_an_lstm_is_one_op(k, batch, steps, sequences):
    ops = check_layer(k, k.layers.LSTM(4, return_sequences=sequences), batch, steps).ops
    assert ops[LSTM] == 1 and "WHILE" not in ops and "TRANSPOSE" not in ops


@both_keras
@pytest.mark.parametrize("batch", [1, 2])
def test_a_bidirectional_lstm_is_two(k, batch):
    ops = check_layer(k, k.layers.Bidirectional(k.layers.LSTM(4, return_sequences=True)), batch).ops
    assert ops == {LSTM: 2, "FILL": 4, "REVERSE_V2": 2, "CONCATENATION": 1}


def test_a_time_major_lstm():
    layer = tf_keras.layers.LSTM(4, time_major=True, return_sequences=True, go_backwards=True)
    assert check_layer(tf_keras, layer).ops[LSTM] == 1


@both_keras
def test_initial_states_are_kept_whether_given_or_constant(k):
    layer, constant = k.layers.LSTM(4), tf.constant(normal(2, 4))
    calls = [{"x0": normal(2, 5, 3), "x1": normal(2, 4)} for _ in range(2)]

    def model(x, hidden):
        return layer(x, initial_state=[hidden, constant])

    model(*map(tf.constant, calls[0].values()))
    weights = [getattr(weight, "value", weight) if k is keras else weight for weight in layer.weights]
    assert check_saved(save(model, *calls[0].values(), holds=weights), *calls).ops[LSTM] == 1


def test_a_cell_state_above_ten_is_not_clipped():
    layer = keras.layers.LSTM(2, return_sequences=True, kernel_initializer="ones", bias_initializer="ones")
    sequence = keras.Input((30, 1), batch_size=1, name="x")
    model = keras.Model(sequence, layer(sequence))
    kernel, recurrent, bias = layer.get_weights()
    # The gates stay open, and the input alone counts the cell state up to 15 and back down.
    layer.set_weights([kernel * [0, 0, 0, 0, 1, 1, 0, 0], recurrent * 0, bias * [9, 9, 9, 9, 0, 0, 9, 9]])
    ramp = tf.constant([9.0] * 15 + [-9.0] * 15)[None, :, None].numpy()
    assert check_saved(export_keras(model), {"x": ramp}, flags=["--shape", "x=1,30,1"], tolerance=1e-3).ops[LSTM] == 1


@both_keras
@pytest.mark.parametrize("name", ["LSTM", "GRU", "SimpleRNN"])
def test_open_batches_and_final_states_run_as_loops(k, name):
    layer = getattr(k.layers, name)(4, return_sequences=True, return_state=True)
    # A sequence of open length is filled through a window, by a second loop.
    assert check_layer(k, layer, batch=None, steps=None).ops["WHILE"] == 2


@both_keras
def test_a_masked_lstm_stays_a_loop(k):
    words = k.Input((5,), batch_size=2, dtype="int32", name="x")
    model = k.Model(words, k.layers.LSTM(4)(k.layers.Embedding(4, 3, mask_zero=True)(words)))
    assert LSTM not in check_saved(export_keras(model), {"x": integers(0, 4, 2, 5)}, flags=["--shape", "x=2,5"]).ops


def test_another_activation_is_not_taken_for_an_lstm():
    assert LSTM not in check_layer(keras, keras.layers.LSTM(4, activation="softsign")).ops


def block_weights():
    return dict(w=normal(7, 16), b=normal(16), wci=normal(4), wcf=normal(4), wco=normal(4))


@pytest.mark.parametrize("options", [{}, dict(use_peephole=True, cell_clip=0.5), dict(cell_clip=-1)])
@pytest.mark.parametrize("op", ["BlockLSTM", "BlockLSTMV2"])
def test_block_lstm(op, options):
    weights = block_weights()

    def function(length, x, cell, hidden):
        results = getattr(tf.raw_ops, op)(seq_len_max=length, x=x, cs_prev=cell, h_prev=hidden, **weights, **options)
        # Past the length, TensorFlow defines only the two states.
        return [results.cs, results.h, *(result[:length] for result in results)]

    runs = [
        [np.int64(length), normal(steps, 2, 3), 3 * normal(2, 4), normal(2, 4)] for length, steps in [(5, 5), (3, 6)]
    ]
    check(function, *runs[0], shapes=[[], [None, 2, 3], [2, 4], [2, 4]], also=runs[1:])


def test_block_cells():
    weights, gru = block_weights(), dict(w_ru=normal(7, 8), w_c=normal(7, 4), b_ru=normal(8), b_c=normal(4))

    def function(x, cell, hidden):
        lstm = tf.raw_ops.LSTMBlockCell(x=x, cs_prev=cell, h_prev=hidden, forget_bias=0.3, **weights)
        return [*lstm, *tf.raw_ops.GRUBlockCell(x=x, h_prev=hidden, **gru)]

    check(function, normal(2, 3), 3 * normal(2, 4), normal(2, 4))
