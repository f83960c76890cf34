"""The figures of convert, verify and diff as gates: they fail a wrong file and pass a right one."""

import json
import subprocess
import sys

import numpy as np
import pytest
import runtime
import tensorflow as tf
from harness import BINARY, ROOT, convert, normal, refusal, save, save_data, scratch_path, tf2lite
from quantizing import both_ways, fixed, flags_for, snr

KEY = "serving_default"


def status(*arguments):
    done = tf2lite(*arguments)
    assert "fault in tf2lite" not in done.stderr, done.stderr
    return done.returncode


def figures(*arguments):
    done = tf2lite(*arguments, "--json")
    assert done.returncode in (0, 1), done.stderr
    return {output["name"]: output for output in json.loads(done.stdout)["outputs"]}


def int8(source, samples, *flags):
    return convert(source, *flags_for("int8", save_data(x0=samples)), *flags)


def on_litert(path, samples):
    """Each output over all samples, by name."""
    results = runtime.run(path, [(KEY, {"x0": sample[None]}) for sample in samples])
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


# Which samples are measured.


@pytest.mark.parametrize(("loud", "quiet"), [(8, 56), (150, 1350)], ids=["all", "spread"])
def test_the_ratio_does_not_depend_on_the_order(loud, quiet):
    weights = normal(2048, 4) / 45
    x = np.concatenate([normal(loud, 2048), 0.05 * normal(quiet, 2048)])
    source = save(lambda x: {"y": x @ weights}, x[:1])
    for samples in (x, x[::-1]):
        converted = int8(source, samples)
        real = snr(on_litert(converted.path, x)["y"], x @ weights)
        assert converted.report["snr_db"]["y"] == pytest.approx(real, abs=1)
        assert min(len(x), 900) <= converted.report["measured_samples"] <= min(len(x), 1024)


def test_a_goal_holds_on_the_samples_that_the_first_search_skips():
    weights, x = normal(2048, 4) / 45, 0.05 * normal(40, 2048)
    x[0] *= 20
    source = save(lambda x: {"y": x @ weights}, x[:1])
    goal = int8(source, x).report["snr_db"]["y"] + 1
    assert snr(on_litert(int8(source, x, "--min-snr", goal).path, x)["y"], x @ weights) >= goal


# Columns.


def pixels_and_scores(x):
    return tf.concat([640 * tf.sigmoid(x @ fixed(8, 4)), tf.sigmoid(x @ fixed(8, 3))], -1)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)], ids=["rows", "channels"])
def test_scores_beside_pixels_survive(order):
    x = normal(8, 32, 8)
    source = save(lambda x: {"y": tf.transpose(pixels_and_scores(x), order)}, x[:1])
    got = on_litert(int8(source, x).path, x)["y"].transpose(order)
    assert snr(got[..., 4:], pixels_and_scores(x)[..., 4:]) > 20

    flags = [*flags_for("int8", save_data(x0=x)), "--integer-only"]
    wide = convert(source, *flags)
    assert "s 4, 5, 6)" in wide.warnings and "are int16x8: CONCATENATION" in wide.warnings
    assert snr(on_litert(wide.path, x)["y"].transpose(order)[..., 4:], pixels_and_scores(x)[..., 4:]) > 20
    lossy = convert(source, *flags, "--min-snr", "-inf").path
    assert status("verify", source, lossy, "--data", save_data(x0=x)) == 1


def test_a_small_result_of_one_layer_survives():
    x, weights = normal(32, 8), fixed(8, 2) * np.float32([500, 1])
    got = on_litert(int8(save(lambda x: {"y": x @ weights}, x[:1]), x).path, x)["y"]
    assert snr(got[:, 1], (x @ weights)[:, 1]) > 25


CLASSIFIERS = {
    "probabilities": lambda x: tf.nn.softmax(x @ fixed(8, 5) / 4 + np.float32([9, 9, 0, -1, 0])),
    "logarithms": lambda x: tf.nn.log_softmax(x @ fixed(8, 5) / 20 + np.float32([9, 0, 0, 0, 0])),
    "logits": lambda x: x @ fixed(8, 5) / 300 + np.float32([9, -7, 0, 5, -4]),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_an_unlikely_class_is_no_collapse(name):
    x = normal(32, 8)
    converted = int8(save(lambda x: {"y": CLASSIFIERS[name](x)}, x[:1]), x, "--integer-only")
    assert converted.report["snr_db"]["y"] > 25


# Detections.

CENTRES = np.float32([[y, x] for y in np.linspace(0.1, 0.9, 6) for x in np.linspace(0.1, 0.9, 6)])


def candidates(x):
    middles = CENTRES + 0.002 * (x @ fixed(16, 2))
    return tf.concat([middles - 0.05, middles + 0.05], -1), tf.sigmoid(x @ fixed(16, 3) / 4)


def combined(x):
    boxes, scores = candidates(x)
    found = tf.image.combined_non_max_suppression(boxes[:, :, None], scores, 12, 12, 0.5, 0.3)
    return dict(zip(["boxes", "scores", "classes", "count"], found, strict=True))


def gathered(x, sigma=0.0):
    boxes, scores = (part[0] for part in candidates(x))
    chosen, best = tf.image.non_max_suppression_with_scores(boxes, tf.reduce_max(scores, 1), 12, 0.5, 0.3, sigma)
    return {"boxes": tf.gather(boxes, chosen), "scores": best, "classes": tf.gather(tf.argmax(scores, 1), chosen)}


def in_rows(x):
    found = gathered(x)
    columns = [tf.cast(found["classes"], tf.float32)[:, None], found["scores"][:, None], 640 * found["boxes"]]
    return {"rows": tf.concat(columns, 1)}


DETECTORS = {"combined": combined, "gathered": gathered, "soft": lambda x: gathered(x, 0.5), "rows": in_rows}


@pytest.mark.parametrize("name", DETECTORS)
def test_detections_match_in_any_order_but_not_in_another_place(name):
    def backwards(x):
        axis = int(name == "combined")
        return {key: y if key == "count" else tf.reverse(y, [axis]) for key, y in detect(x).items()}

    detect, x = DETECTORS[name], normal(1, 36, 16)
    source = save(detect, x)
    assert status("verify", source, convert(save(backwards, x)).path) == 0
    assert status("verify", source, convert(save(lambda x: detect(x[:, ::-1]), x)).path) == 1


@pytest.mark.parametrize(("output", "change"), [("classes", lambda y: 2 - y), ("scores", lambda y: 0.9 * y)])
def test_a_detection_needs_its_class_and_its_score(output, change):
    def changed(x):
        found = combined(x)
        return found | {output: change(found[output])}

    x = normal(1, 36, 16)
    right, wrong = (convert(save(function, x)).path for function in (combined, changed))
    assert status("diff", right, wrong, "--min-snr", 30) == 1


@pytest.mark.parametrize("name", ["gathered", "rows"])
def test_detections_match_in_the_official_file(name):
    def backwards(x):
        return {key: tf.reverse(y, [0]) for key, y in DETECTORS[name](x).items()}

    paths = []
    for function in (DETECTORS[name], backwards):
        paths.append(scratch_path(".tflite"))
        paths[-1].write_bytes(
            tf.lite.TFLiteConverter.from_saved_model(str(save(function, normal(1, 36, 16)))).convert()
        )
    assert status("diff", *paths, "--min-snr", 90) == 0


def test_an_int8_detector_keeps_whole_classes_and_reports_what_it_finds():
    x = normal(16, 36, 16)
    source = save(combined, x[:1])
    converted = int8(source, x)
    got, want = on_litert(converted.path, x), combined(x)
    is_near = np.abs(got["boxes"][:, None] - want["boxes"].numpy()[:, :, None]).max(-1) < 0.02
    share = (is_near & (got["classes"][:, None] == want["classes"].numpy()[:, :, None])).any(-1).mean()
    assert share > 0.9 and not converted.report["kept_float"]
    assert converted.report["snr_db"]["classes"] <= -20 * np.log10(1 - share + 1e-9) + 3
    assert status("verify", source, converted.path, "--data", save_data(x0=x)) == 0


# Open sizes.


def with_open_sizes(function, shape):
    return save(function, np.zeros([size or 2 for size in shape], np.float32), shapes=[shape])


WRONG_AT_SOME_SIZES = {
    "odd": lambda x: x + tf.cast(tf.shape(x)[1] % 2, tf.float32),
    "batch": lambda x: x * tf.cast(tf.shape(x)[0], tf.float32),
    "unequal": lambda x: x + tf.cast(tf.shape(x)[1] - tf.shape(x)[2], tf.float32),
    "fails": lambda x: tf.reshape(tf.reshape(x, [-1, 2]) + np.float32([1e-9, 0]), tf.shape(x)),
}


@pytest.mark.parametrize("name", WRONG_AT_SOME_SIZES)
def test_a_file_that_is_wrong_only_at_some_sizes_fails(name):
    source = with_open_sizes(lambda x: tf.tanh(x), [None] * 3)
    wrong = convert(with_open_sizes(lambda x: WRONG_AT_SOME_SIZES[name](tf.tanh(x)), [None] * 3)).path
    assert status("verify", source, wrong, "--shape", "1,32,32") == 0
    assert status("verify", source, wrong) == 1
    assert status("diff", convert(source).path, wrong, "--min-snr", 60) == 1


def test_verify_agrees_with_the_runtime_about_a_computed_size():
    def parity(x):
        return {"y": tf.shape(tf.reshape(x, [tf.shape(x)[0] * 2, -1]))[1] % 2}

    x = normal(3, 6)
    source = with_open_sizes(parity, [None, None])
    path = convert(source).path
    [got] = runtime.run(path, [(KEY, {"x0": x})])
    assert status("verify", source, path, "--data", save_data(x0=x)) == int(got["y"] != parity(x)["y"])


def test_sizes_that_the_source_rejects_are_skipped_but_one_must_run():
    frames, primes = (with_open_sizes(lambda x, n=n: tf.tanh(tf.reshape(x, [-1, n])), [None]) for n in (160, 101))
    assert status("verify", frames, convert(frames).path) == 0
    path = convert(primes).path
    assert "--shape" in tf2lite("verify", primes, path).stderr and status("verify", primes, path) == 2
    assert status("verify", primes, path, "--shape", "202") == 0
    assert status("diff", path, path, "--numeric", "--shape", "202") == 0
    assert status("diff", path, path, "--numeric", "--shape", "other=202") == 2


# Nothing passes that was not compared.


def with_signatures(held=(), **functions):
    module, path = tf.Module(), scratch_path()
    module.held = held
    traced = {
        key: tf.function(function, input_signature=[tf.TensorSpec([4], name="x")], autograph=False)
        for key, function in functions.items()
    }
    tf.saved_model.save(module, str(path), traced)
    return path


def with_cache(factor):
    cache = tf.Variable(tf.zeros([4]))

    def prefill(x):
        with tf.control_dependencies([cache.assign(factor * x)]):
            return {"y": x + 1}

    def reset(x):
        with tf.control_dependencies([cache.assign(tf.zeros([4]))]):
            return {"y": x + 1}

    return with_signatures(cache, decode=lambda x: {"y": x + cache}, prefill=prefill, reset=reset)


def test_state_that_another_signature_reads():
    source = with_cache(2.0)
    right, wrong = convert(source).path, convert(with_cache(-7.0)).path
    for flags in ([], ["--data", save_data(x=normal(3, 4))]):
        assert [status("verify", source, path, *flags) for path in (right, wrong)] == [0, 1]
        assert status("diff", right, wrong, "--min-snr", 60, *flags) == 1


def test_a_model_with_variables_runs_data_of_changing_sizes():
    def with_total(factor):
        total = tf.Variable(0.0)

        def add(x):
            return {"y": total.assign_add(factor * tf.reduce_sum(x)) + x}

        return save(add, normal(2), shapes=[[None]], holds=total)

    folder, total = scratch_path(), 0
    folder.mkdir()
    for number, length in enumerate([3, 5, 3]):
        x = normal(length)
        total += x.sum()
        save_data(x0=x, y=total + x).rename(folder / f"{number}.npz")
    source = with_total(1.0)
    paths = [convert(model).path for model in (source, with_total(1.1))]
    assert [status("verify", source, path, "--data", folder) for path in paths] == [0, 1]


def test_a_signature_that_the_data_skips_still_runs():
    source, other = (with_signatures(a=lambda x: {"y": -x}, b=lambda x, k=k: {"y": k * x}) for k in (2.0, 3.0))
    data = save_data(**{"a/x": normal(4)})
    done = tf2lite("verify", source, convert(source).path, "--data", data)
    assert done.returncode == 0 and "signature 'b'" in done.stderr
    assert status("verify", source, convert(other).path, "--data", data) == 1


def test_expected_outputs_are_never_ignored():
    x = normal(8, 4)
    source = save(lambda x: {"y": tf.tanh(x)}, x[:1])
    path = convert(source).path

    def verify(name, y):
        return status("verify", source, path, "--data", save_data(x0=x, **{name: y}))

    for name in ("y", "out:y", f"{KEY}/y", f"{KEY}/out:y", f"out:{KEY}/y"):
        assert [verify(name, y) for y in (np.tanh(x), x, np.tanh(x[:1]))] == [0, 1, 1], name
    for name in ("result", "out:result", "other/y", "other/out:y"):
        assert verify(name, np.tanh(x)) == 2, name
    assert verify("label", np.arange(8)) == 0


def test_results_that_are_all_nan_show_nothing():
    x = normal(8, 4)
    source = save(lambda x: tf.nn.softmax(x @ fixed(4, 3) + np.float32([0, np.nan, 0])), x[:1])
    assert "NaN" in refusal(source, "--verify") and "NaN" in refusal(source, *flags_for("int8", save_data(x0=x)))
    path = convert(source).path
    assert status("diff", path, path, "--min-snr", 0) == 1
    convert(save(lambda x: tf.reduce_sum(tf.math.log(x)), x), "--verify")


def test_verify_does_not_hold_every_inner_tensor():
    def rotations(x):
        for step in range(100):
            x = tf.concat([x[1000 + step :], x[: 1000 + step]], 0)
        return x

    source = save(rotations, normal(1 << 20))
    command = [BINARY, "verify", source, convert(source).path]
    # A child's peak starts from its parent's, so a small process stands between.
    report = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    done = subprocess.run([sys.executable, "-S", "-c", report, *command], capture_output=True, text=True, check=True)
    assert "agrees with" in done.stdout and int(done.stdout.split()[-1]) < 300_000  # the tensors take 1,600 MB


# Streaming models.

FEEDBACK = ["--feedback", "next=x1"]


def stream(decay):
    def step(x, state):
        return {"y": tf.tanh(state @ fixed(8, 3) / 8), "next": decay * state + x @ fixed(4, 8) / 4}

    return step, save(step, normal(1, 4), normal(1, 8), shapes=[[None, 4], [None, 8]])


def played(step, samples):
    state, results = np.zeros((1, 8), np.float32), []
    for sample in samples:
        results.append(step(sample[None], state))
        state = results[-1]["next"]
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


def test_a_stream_is_calibrated_and_measured_on_its_own_state():
    (step, source), x = stream(0.9), normal(100, 4)
    data = save_data(x0=x)
    assert "'x1'" in refusal(source, *flags_for("int8", data))
    converted = convert(source, *flags_for("int8", data), *FEEDBACK, "--verify", "--data", data)
    assert converted.report["measured_samples"] == 100

    def on_runtime(x, state):
        return both_ways(converted.path, [(KEY, {"x0": x, "x1": state})])[0][0]

    got, want = played(on_runtime, x), played(step, x)
    verified = figures("verify", source, converted.path, "--data", data, *FEEDBACK)
    for name in want:
        real = snr(got[name], want[name])
        assert real > 20 and converted.report["snr_db"][name] == pytest.approx(real, abs=2)
        assert verified[name]["snr_db"] == pytest.approx(real, abs=2)


def test_each_model_feeds_on_its_own_outputs():
    (step, source), (other_step, other), x = stream(0.95), stream(0.94), normal(50, 4)
    right, wrong, lone = convert(source).path, convert(other).path, scratch_path(".npy")
    np.save(lone, x)
    real = snr(played(other_step, x)["y"], played(step, x)["y"])
    for arguments in (["verify", source, wrong], ["diff", right, wrong]):
        assert figures(*arguments, "--data", lone, *FEEDBACK)["y"]["snr_db"] == pytest.approx(real, abs=0.01)
    assert [status("verify", source, path, *FEEDBACK) for path in (right, wrong)] == [0, 1]
    assert status("verify", source, right, "--data", save_data(x0=x, **played(step, x)), *FEEDBACK) == 0


def test_a_state_that_grows_starts_from_the_data():
    def step(x, cache):
        longer = tf.concat([cache, x[:, None]], 1)
        return {"y": tf.reduce_mean(longer, 1), "next": longer}

    x, first = normal(5, 4), normal(1, 1, 4)
    source = save(step, x[:1], first, shapes=[[1, 4], [1, None, 4]])
    path = convert(source).path
    means = np.cumsum(np.concatenate([first[0], x]), 0)[1:] / np.arange(2, 7)[:, None]
    assert status("verify", source, path, "--data", save_data(x0=x, x1=first, y=means), *FEEDBACK) == 0
    assert "first value" in tf2lite("verify", source, path, "--data", save_data(x0=x), *FEEDBACK).stderr


@pytest.mark.parametrize(
    ("links", "words"),
    [
        (["nxt=x1"], "did you mean 'next'"),
        (["next=state"], "inputs"),
        (["y=x1"], "takes"),
        (["y=x1", "next=x1"], "two"),
    ],
)
def test_feedback_that_does_not_fit_is_refused(links, words):
    assert words in refusal(stream(0.9)[1], "--verify", *(f"--feedback={link}" for link in links))


# What the verdict is based on.


def offset_model():
    """Its inputs lie around 100, far from any seeded ones."""
    weights, samples = normal(8, 4), 100 + normal(32, 8)
    return save(lambda x: {"y": tf.nn.relu(x - 90) @ weights}, samples[:1]), samples


@pytest.mark.parametrize("is_piped", [False, True])
def test_a_calibrated_model_is_verified_on_its_samples(is_piped):
    source, samples = offset_model()
    data = save_data(x0=samples, weights_of_samples=np.ones((32, 4), np.float32))
    flags = ["--quantize", "int8", "--calibration", "/dev/stdin" if is_piped else data, "--verify"]
    out = scratch_path(".tflite")
    done = subprocess.run([BINARY, "convert", source, "-o", out, *flags], input=data.read_bytes(), capture_output=True)
    assert done.returncode == 0, done.stderr

    printed = float(done.stdout.split(b"verified y: ")[1].split()[0])
    on_samples = figures("verify", source, out, "--data", save_data(x0=samples))["y"]["snr_db"]
    assert printed == pytest.approx(on_samples, abs=0.1)


def test_a_calibrated_model_need_not_be_accurate_on_noise():
    flags = flags_for("int16x8", ROOT / "models/digits-calibration.npz")
    verified = convert(ROOT / "models/digits", *flags, "--verify")
    assert status("verify", ROOT / "models/digits", verified.path) == 1


def test_each_output_is_called_what_the_gate_finds():
    source, samples = offset_model()
    command = ["verify", source, int8(source, samples).path, "--data", save_data(x0=samples)]
    assert "y: agrees" in tf2lite(*command).stdout
    assert "y: differs" in tf2lite(*command, "--min-snr", 90).stdout


def test_the_only_input_takes_the_only_array_whatever_its_name():
    source, samples = offset_model()
    named = int8(source, samples).path
    unnamed = save_data(images=samples, label=np.zeros(32, np.int32))
    assert convert(source, *flags_for("int8", unnamed)).path.read_bytes() == named.read_bytes()
    assert status("verify", source, named, "--data", unnamed) == 0

    ambiguous = save_data(train=samples, test=samples)
    assert "no array for input 'x0'" in tf2lite("verify", source, named, "--data", ambiguous).stderr


def test_verifying_takes_only_some_of_many_samples():
    """All of them in one run would go past this budget."""
    weights, samples = normal(64, 512), normal(8000, 64)
    source = save(lambda x: {"y": tf.reduce_sum(tf.tanh(x @ weights), 1)}, samples[:1], shapes=[[None, 64]])
    assert int8(source, samples, "--verify", "--budget", 0.003).report["calibration_samples"] == len(samples)


def test_a_gate_in_percent_may_have_its_sign():
    assert status("diff", ROOT / "models/digits", ROOT / "models/digits", "--max-growth", "1%") == 0
