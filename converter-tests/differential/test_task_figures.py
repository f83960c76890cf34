"""The figures for classifiers and embeddings, the gates on them, and how a comparison is shown."""

import json
import re

import numpy as np
import pytest
import runtime
import tensorflow as tf
from harness import convert, normal, save, save_data, scratch_path, tf2lite
from quantizing import DIGITS, fixed

X = normal(200, 64)
WEIGHTS = fixed(64, 24) / 2
LABELS = (X @ WEIGHTS).argmax(1)


def results(path):
    runs = runtime.run(path, [("serving_default", {"x0": x[None]}) for x in X], False)
    return np.concatenate([run["y"] for run in runs])


def file_of(function, *flags):
    return convert(save(lambda x: {"y": function(x)}, X[:1]), *flags).path


def compared(*arguments, data=None):
    done = tf2lite(*arguments, "--json", "--data", data or save_data(x0=X, label=LABELS))
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)


def noisy(size):
    return WEIGHTS + np.float32(size) * fixed(24, 64).T


@pytest.mark.parametrize("form", [tf.identity, tf.nn.log_softmax, tf.nn.softmax])
def test_a_classifiers_figures_are_the_runtimes(form):
    first, second = (file_of(lambda x, weights=weights: form(x @ weights)) for weights in (WEIGHTS, noisy(0.1)))
    wanted, got = results(first), results(second)
    [figures] = compared("diff", first, second)["outputs"]

    as_logits = (lambda y: np.log(np.maximum(y, 1 / 512))) if form is tf.nn.softmax else (lambda y: y)
    p, q = (tf.nn.log_softmax(as_logits(y)).numpy() for y in (wanted, got))
    assert figures["kl_divergence"] == pytest.approx(np.mean(np.sum(np.exp(p) * (p - q), 1)), rel=1e-3)
    assert figures["top1_agreement"] == np.mean(wanted.argmax(1) == got.argmax(1)) < 1
    assert figures["accuracy"] == [1, figures["top1_agreement"]] and figures["cosine"] is None


def test_one_probability_is_two_classes():
    first, second = (file_of(lambda x, w=weights: tf.sigmoid(x @ w[:, :1])) for weights in (WEIGHTS, noisy(0.2)))
    wanted, got = results(first) > 0.5, results(second) > 0.5
    [figures] = compared("diff", first, second, data=save_data(x0=X, labels=wanted.astype(np.int64)))["outputs"]
    assert figures["top1_agreement"] == figures["accuracy"][1] == np.mean(wanted == got) < 1


def test_an_embeddings_cosine_is_the_runtimes():
    first, second = (file_of(lambda x, at=at: tf.tanh(x @ (fixed(64, 48) / 8) + at)) for at in (0.0, 0.3))
    wanted, got = (y / np.linalg.norm(y, axis=1, keepdims=True) for y in map(results, (first, second)))
    cosine, data = np.mean(np.sum(wanted * got, 1)), save_data(x0=X)
    [figures] = compared("diff", first, second, data=data)["outputs"]
    assert figures["cosine"] == pytest.approx(cosine, abs=1e-5) and figures["top1_agreement"] is None
    for offset in (-0.01, 0.01):
        assert compared("diff", first, second, "--min-agreement", cosine + offset, data=data)["passed"] == (offset < 0)


def test_pixels_are_no_classes():
    source = save(lambda x: tf.nn.conv2d(x, fixed(1, 1, 3, 3), 1, "SAME") + 128, normal(1, 8, 8, 3))
    [figures] = json.loads(tf2lite("verify", source, convert(source).path, "--json").stdout)["outputs"]
    assert figures["top1_agreement"] is None and figures["cosine"] is None


def test_labels_tell_a_better_model_from_a_damaged_one():
    shipped, better, damaged = (file_of(lambda x, size=size: x @ noisy(size)) for size in (0.2, 0.0, 0.4))
    verdicts = [compared("diff", shipped, new, "--max-accuracy-drop", 0) for new in (better, damaged)]
    assert [verdict["passed"] for verdict in verdicts] == [True, False]
    assert abs(verdicts[0]["outputs"][0]["snr_db"] - verdicts[1]["outputs"][0]["snr_db"]) < 0.1

    one_hot = save_data(x0=X, label=np.eye(24)[LABELS])
    assert compared("diff", shipped, better, data=one_hot)["outputs"] == verdicts[0]["outputs"]
    done = tf2lite("diff", shipped, better, "--max-accuracy-drop", 0, "--data", save_data(x0=X))
    assert done.returncode == 2 and "no output has labels" in done.stderr


def test_verify_gates_on_the_classes():
    source = save(lambda x: {"y": x @ WEIGHTS}, X[:1])
    model = convert(source, "--quantize", "int4").path
    [figures] = compared("verify", source, model)["outputs"]
    agreement, divergence = figures["top1_agreement"], figures["kl_divergence"]
    assert compared("verify", source, model, "--min-agreement", agreement, "--max-divergence", 1.1 * divergence)[
        "passed"
    ]
    assert not compared("verify", source, model, "--min-agreement", agreement + 0.01)["passed"]
    assert not compared("verify", source, model, "--max-divergence", 0.9 * divergence)["passed"]


@pytest.mark.parametrize("mode", ["float16", "dynamic", "int4", "int8"])
def test_a_conversion_reports_its_accuracy_in_every_mode(mode):
    source = save(lambda x: {"y": x @ WEIGHTS}, X[:1])
    converted = convert(source, "--quantize", mode, "--calibration", save_data(x0=X, label=LABELS))
    [figures] = converted.report["accuracy"]
    real = np.mean(results(converted.path).argmax(1) == LABELS)
    assert figures["accuracy"] == pytest.approx([1, real], abs=0.011) and figures["top1_agreement"] <= real + 0.011


def test_the_verdict_comes_first_and_repeats_are_summed_up():
    def stack(gain):
        def model(x):
            for layer in range(6):
                x = tf.tanh(x @ (fixed(64, 64 + layer)[:, :64] * np.float32(gain / 8)))
            return x

        return file_of(model)

    page = scratch_path(".html")
    lines = tf2lite("diff", stack(1), stack(1.1), "--html", page).stdout.splitlines()
    assert lines[0] == "6 changes" and len(lines) == 3
    assert re.search(r"FULLY_CONNECTED '.*': weights: 4096 of 4096 values differ.*; likewise 5 more", lines[2])
    assert page.read_text().split("</h1>")[1].lstrip().startswith('<p class="verdict failed">Failed: 6 changes')


@pytest.mark.parametrize("command", ["convert", "verify"])
def test_layers_rank_by_their_effect_and_not_by_their_own_error(command):
    def model(x):
        coarse = tf.matmul(x, fixed(64, 32) ** 5, name="coarse")
        return {"y": tf.tanh(coarse / 100) / 1000 + tf.matmul(x, fixed(64, 32), name="vital")}

    source, page, data = save(model, X[:1]), scratch_path(".html"), save_data(x0=X)
    if command == "convert":
        convert(source, "--quantize", "dynamic", "--calibration", data, "--html", page)
    else:
        tf2lite("verify", source, convert(source, "--quantize", "dynamic").path, "--data", data, "--html", page)
    ranking = page.read_text().split("Layers, worst first")[1]
    assert ranking.index("vital") < ranking.index("coarse")


def test_equalized_tensors_are_not_taken_for_errors():
    model = convert(DIGITS, "--quantize", "int8", "--calibration", DIGITS.with_name("digits-calibration.npz")).path
    verdict = compared("verify", DIGITS, model, data=DIGITS.with_name("digits-calibration.npz"))
    assert verdict["passed"] and min(layer["snr_db"] for layer in verdict["layers"]) > 20


def test_labels_that_count_from_one_pass_no_gate():
    shipped, damaged = (file_of(lambda x, size=size: x @ noisy(size)) for size in (0.0, 4.0))
    done = tf2lite("diff", shipped, damaged, "--max-accuracy-drop", 0, "--data", save_data(x0=X, label=LABELS + 1))
    assert done.returncode == 2 and "counted from 0" in done.stderr
