"""Non-maximum suppression where TFLite's kernel and TensorFlow's part: identical boxes, equal scores, soft mode."""

import numpy as np
import pytest
import runtime
import tensorflow as tf
from harness import check, convert, normal, rng, save, save_data

raw = tf.raw_ops
OPEN = [[None, 4], [None]]


def crowd(count):
    """Boxes on a small grid, so that many are identical, flipped or without area."""
    return rng.integers(0, 3, (count, 4)).astype(np.float32)


def tied_scores(count):
    return rng.integers(1, 4, count).astype(np.float32) / 4


def with_scores(boxes, scores, sigma, most=12, overlap=0.5, least=0.05, pad=False):
    limits = {"max_output_size": most, "iou_threshold": overlap, "score_threshold": least}
    return list(
        raw.NonMaxSuppressionV5(boxes=boxes, scores=scores, soft_nms_sigma=sigma, pad_to_max_output_size=pad, **limits)
    )


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("sigma", [0.0, 0.5])
@pytest.mark.parametrize("most, least", [(12, 0.05), (50, -np.inf), (50, -0.3), (0, 0.0)])
def test_identical_boxes_with_scores(most, least, sigma, pad):
    def choose(boxes, scores):
        return with_scores(boxes, scores, sigma, most, least=least, pad=pad)

    assert ("WHILE" in check(choose, crowd(30), normal(30)).ops) == (sigma > 0) or most == 0
    others = [[crowd(count), normal(count)] for count in (0, 1, 40)]
    check(choose, crowd(9), normal(9), shapes=OPEN, also=others)


def test_copies_of_a_box_lose_score_in_turn():
    boxes, scores = np.tile(np.float32([1, 2, 3, 5]), (5, 1)), np.float32([0.5, 0.9, 0.9, -np.inf, np.nan])
    check(lambda boxes, scores: with_scores(boxes, scores, 0.8, least=-np.inf), boxes, scores)


def test_every_setting_is_an_input():
    settings = [(0.3, 9, 0.5, 0.1), (0.0, 30, 0.4, 0.0), (0.0, 30, 1.0, -1.0), (2.0, 99, 0.0, 9.0)]
    first, *others = [
        [crowd(20), normal(20), np.float32(sigma), np.int32(most), np.float32(overlap), np.float32(least)]
        for sigma, most, overlap, least in settings
    ]
    check(with_scores, *first, also=others)


def test_soft_suppression_of_halves():
    boxes, scores = np.float16([[0, 0, 1, 1], [0, 0, 1, 1], [0, 0, 1, 2]]), np.float16([0.9, 0.8, 0.3])
    half = np.float16
    check(lambda *x: with_scores(*x, half(0.5), 3, half(0.5), half(0.01)), boxes, scores, tolerance=5e-3)


def test_a_threshold_of_one_keeps_identical_boxes():
    def choose(boxes, scores, overlap):
        combined = tf.image.combined_non_max_suppression(boxes[None, :, None], scores[None, :, None], 30, 30, overlap)
        return [tf.image.non_max_suppression(boxes, scores, 30, overlap), *combined]

    boxes, scores = crowd(30), np.abs(normal(30))
    check(lambda *x: choose(*x, 1.0), boxes, scores)
    check(choose, boxes, scores, np.float32(1), also=[[boxes, scores, np.float32(0.5)]])


def test_of_equal_scores_the_first_wins():
    def choose(boxes, scores):
        return [tf.image.non_max_suppression(boxes, scores, 20, 0.3, 0.3), *with_scores(boxes, scores, 0.0, pad=True)]

    spoiled = tied_scores(40)
    spoiled[::7] = np.nan
    check(choose, crowd(40), tied_scores(40), also=[[crowd(40), spoiled]])
    check(choose, crowd(40), tied_scores(40), shapes=OPEN, also=[[crowd(n), tied_scores(n)] for n in (0, 1, 9)])


def test_of_equal_scores_the_first_wins_in_padded_suppression():
    def choose(boxes, scores):
        return tf.image.non_max_suppression_padded(boxes, scores, 8, 0.3, pad_to_max_output_size=True)

    corners = np.abs(normal(30, 2))
    assert "WHILE" not in check(choose, np.concatenate([corners, corners + 1], 1), tied_scores(30)).ops


@pytest.mark.parametrize("sigma", [0.0, 0.5])
def test_suppression_in_a_quantized_model(sigma):
    def choose(boxes, scores):
        return with_scores(boxes[0] * 2, tf.sigmoid(scores[0]), sigma, most=6, pad=True)[1]

    corners, scores = rng.uniform(0, 4, (20, 400, 2)).astype(np.float32), normal(20, 400)
    boxes = np.concatenate([corners, corners + 1], 2)
    calibration = save_data(x0=boxes, x1=scores)
    converted = convert(save(choose, boxes[:1], scores[:1]), "--quantize", "int8", "--calibration", calibration)
    [got] = runtime.run(converted.path, [("serving_default", {"x0": boxes[:1], "x1": scores[:1]})])
    np.testing.assert_allclose(got["output_0"], choose(boxes[:1], scores[:1]), atol=0.05)
