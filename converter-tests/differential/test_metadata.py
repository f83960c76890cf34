"""--metadata, judged by MediaPipe Tasks: with the metadata alone, it must get from pixels to LiteRT's results."""

import json
import zipfile

import numpy as np
import pytest
import runtime
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from consumers import tasks
from harness import ROOT, convert, normal, refusal, save, save_data, scratch_path, tf2lite
from tflite_files import edited, load

SSD = ROOT / "models/ssd"
LABELS = ["cat", "dog", "Möwe", "sea lion", "猫"]
THINGS = ["car", "bus", "tram"]
PIXELS = np.random.default_rng(1).integers(0, 256, (32, 32, 3), np.uint8)
HOSTILE = "a\x1b[2J\u202e<b>"


def described(description, files=None, encoding="utf-8"):
    """The flag for a JSON file in a folder of its own, with `files` beside it."""
    folder = scratch_path()
    folder.mkdir()
    for name, content in (files or {}).items():
        (folder / name).write_bytes(content)
    text = description if isinstance(description, str) else json.dumps(description, indent=1, ensure_ascii=False)
    (folder / "about.json").write_text(text, encoding, newline="\r\n")
    return ["--metadata", folder / "about.json"]


def quantized(low, high, *flags):
    samples = np.random.default_rng(2).uniform(low, high, (8, 32, 32, 3)).astype(np.float32)
    return ["--quantize", "int8", "--calibration", save_data(arr_0=samples), *flags]


CENTRED = {"mean": 127.5, "std": 127.5}
UINT8 = ["--input-type", "uint8", "--output-type", "uint8"]


def scores(x, seed=3):
    weights = np.random.default_rng(seed).normal(0, 0.03, (32 * 32 * 3, len(LABELS))).astype(np.float32)
    return tf.nn.softmax(tf.reshape(x, [-1, 32 * 32 * 3]) @ weights)


@pytest.fixture(scope="module")
def classifier():
    return save(lambda x: {"animal": scores(x)}, normal(1, 32, 32, 3), shapes=[[None, 32, 32, 3]])


@pytest.fixture(scope="module")
def two_heads():
    return save(lambda x: {"animal": scores(x), "other": scores(x, 4)}, normal(1, 32, 32, 3))


def real(mean, std):
    return ((PIXELS[None] - np.float32(mean)) / np.float32(std)).astype(np.float32)


def assert_scores(categories, expected, labels=LABELS, tolerance=1e-4):
    assert not isinstance(categories, str), categories
    assert [(index, label) for index, label, *_ in sorted(categories)] == list(enumerate(labels))
    np.testing.assert_allclose([score for *_, score in sorted(categories)], np.ravel(expected), atol=tolerance)


def stored(path):
    return json.loads(tf2lite("inspect", path, "--json").stdout)["model"]["metadata"]


def changes(first, second):
    listed = json.loads(tf2lite("diff", first, second, "--json").stdout)["changes"]
    return {change["subject"]: change["detail"] for change in listed if change["kind"] == "metadata"}


def test_mediapipe_classifies_as_tensorflow_does(classifier):
    plain, labelled = convert(classifier).path, described({"labels": LABELS})
    centred = described({"labels": LABELS} | CENTRED)
    shifted = described({"labels": LABELS, "mean": 100, "std": [50, 50, 50]})
    # The model, its flags, the normalization that MediaPipe must apply, and the tolerance.
    cases = [
        (classifier, centred, (127.5, 127.5), 1e-4),
        (classifier, shifted, (100, 50), 1e-4),
        (convert(plain, *described({"labels": list("abcde")})).path, shifted, (100, 50), 1e-4),
        (classifier, [*described({"labels": LABELS, "mean": 0, "std": 255}), *quantized(0, 1)], (0, 255), 0.02),
        (classifier, [*labelled, *quantized(0, 1, *UINT8)], (0, 255), 0.02),
        (plain, [*shifted, *quantized(-2, 3, *UINT8, "--input-range", "x0=-2,3.1")], (100, 50), 0.03),
    ]
    converted = [convert(model, *flags) for model, flags, *_ in cases]
    assert not any("MediaPipe" in each.warnings for each in converted)
    results = tasks.classify([plain] + [each.path for each in converted], PIXELS)
    assert "NormalizationOptions" in results[0]
    for result, (*_, normalization, tolerance) in zip(results[1:], cases, strict=True):
        assert_scores(result["animal"], scores(real(*normalization)), tolerance=tolerance)


def test_heads_keep_their_labels_thresholds_and_translations_when_reordered(two_heads):
    old = convert(two_heads).path
    swapped = edited(old, lambda model: setattr(model.subgraphs[0], "outputs", model.subgraphs[0].outputs[::-1].copy()))
    other = np.ravel(scores(real(127.5, 127.5), 4))
    french, threshold = [f"le {label}" for label in LABELS], float(np.sort(other)[-3:-1].mean())
    heads = {
        "animal": {"labels": LABELS, "display_names": {"de": list("vwxyz"), "fr": french}},
        "other": {"labels": list("abcde"), "score_threshold": threshold},
    }
    paths = [
        convert(two_heads, "--match", model, *described({"outputs": heads} | CENTRED)).path for model in (old, swapped)
    ]
    results = tasks.classify(paths, PIXELS, display_names_locale="fr")
    assert list(results[0]) == list(results[1])[::-1]
    for result in results:
        assert_scores(result["animal"], scores(real(127.5, 127.5)))
        assert [name for _, _, name, _ in sorted(result["animal"])] == french
        assert [label for _, label, *_ in result["other"]] == ["abcde"[index] for index in np.argsort(-other)[:2]]
    assert "pass --metadata" in refusal(paths[0], "--match", swapped)
    moved = convert(paths[0], "--match", swapped, "--metadata", "{}").path
    assert tasks.classify([moved], PIXELS, display_names_locale="fr") == results[1:]


def test_what_mediapipe_refuses_has_a_warning(classifier, two_heads):
    x = normal(1, 32, 32, 3)
    module = tf.Module()
    module.serve = tf.function(scores, input_signature=[tf.TensorSpec(x.shape)])
    tf.saved_model.save(module, str(signatures := scratch_path()), signatures={"a": module.serve, "b": module.serve})
    cases = {
        "--input-type uint8": (classifier, {}, quantized(-1, 1, "--input-type", "int8")),
        "--output-type uint8": (classifier, {}, quantized(-1, 1, "--output-type", "int8")),
        "only with 'mean' and 'std'": (classifier, {}, []),
        "one mean": (classifier, {"mean": [124, 116, 104], "std": 58}, []),
        "one image at a time": (classifier, {}, ["--shape", "x0=2,32,32,3"]),
        "colour": (ROOT / "models/digits", {}, []),
        "--signature": (signatures, {}, []),
    }
    converted = [convert(model, *described(about), *flags) for model, about, flags in cases.values()]
    for advice, each, result in zip(cases, converted, tasks.classify([c.path for c in converted], PIXELS), strict=True):
        assert advice in each.warnings and isinstance(result, str), (advice, result)


@pytest.mark.parametrize("flags", [[], ["--input-type", "int8"], UINT8])
def test_no_normalization_is_guessed(classifier, flags):
    for path in (convert(classifier, "--metadata", "{}", *more).path for more in ([], quantized(0, 1, *flags))):
        assert "process_units" not in stored(path)["subgraph_metadata"][0]["input_tensor_metadata"][0]


def test_what_mediapipe_would_run_wrongly_is_refused(classifier):
    about = described({"mean": 127.5, "std": 127.5})
    assert "--input-range x0=-1,1" in refusal(classifier, *about, *quantized(0, 1, *UINT8))
    assert "--input-range x0=-1,1" in refusal(convert(classifier, *about).path, *quantized(0, 1, *UINT8))
    assert stored(convert(convert(classifier, *about).path, *quantized(-1, 1, *UINT8)).path)
    any_size = save(lambda x: tf.reduce_mean(x, [1, 2]), normal(1, 8, 8, 3), shapes=[[1, None, None, 3]])
    assert "--shape x0=1,HEIGHT,WIDTH,3" in refusal(any_size, *about)


def test_mediapipe_detects_as_litert_does():
    loaded, plain = tf.saved_model.load(str(SSD)), convert(SSD).path
    serve = loaded.signatures["serving_default"]

    def renamed(x):
        found = serve(image=x)
        boxes = tf.gather(found["boxes"], [1, 0, 3, 2], axis=2)
        return {"a": found["scores"], "b": found["count"], "c": boxes, "d": found["classes"]}

    def reorder(model):
        model.subgraphs[0].outputs = model.subgraphs[0].outputs[[1, 3, 0, 2]]

    labelled = described({"labels": "things.txt"} | CENTRED, {"things.txt": "\n".join(THINGS).encode()})
    roles = {"a": {"role": "scores"}, "b": {"role": "count"}, "c": {"role": "boxes"}, "d": {"role": "classes"}}
    by_hand = described({"labels": THINGS, "outputs": roles, "box_order": ["left", "top", "right", "bottom"]} | CENTRED)
    int8, uint8 = (convert(SSD, *labelled, *quantized(-1, 1, *flags)).path for flags in ([], UINT8))
    # The file for MediaPipe, and the one that LiteRT runs.
    cases = [
        (convert(SSD, *labelled).path, plain),
        (convert(plain, *labelled, "--match", edited(plain, reorder)).path, plain),
        (convert(SSD, *labelled, "--no-composites").path, plain),
        (convert(save(renamed, normal(1, 32, 32, 3), holds=loaded), *by_hand).path, plain),
        (int8, int8),
        (uint8, uint8),
        (convert(SSD, *described(CENTRED)).path, plain),
    ]
    for (path, reference), found in zip(cases, tasks.detect([path for path, _ in cases], PIXELS), strict=True):
        image = PIXELS[None] if reference == uint8 else real(127.5, 127.5)
        [want] = runtime.run(reference, [("serving_default", {"image": image})])
        count = int(want["count"][0])
        assert len(found) == count > 1
        top, left, bottom, right = 32 * want["boxes"][0, :count].T
        sizes = np.stack([left.clip(0), top.clip(0), right - left, bottom - top], 1)
        np.testing.assert_allclose([box for box, _ in found], sizes, atol=1.01)
        np.testing.assert_allclose([category[3] for _, category in found], want["scores"][0, :count], atol=0.01)
        names = [None] * len(THINGS) if path == cases[-1][0] else THINGS
        assert [category[1] for _, category in found] == [names[int(index)] for index in want["classes"][0, :count]]


def test_mediapipe_segments_and_hears():
    def masks(x):
        return tf.nn.softmax(x * [1, 2, -1])

    path = convert(save(masks, normal(1, 32, 32, 3)), *described({"labels": THINGS, "mean": 0, "std": 255})).path
    found = tasks.segment(path, PIXELS)
    np.testing.assert_allclose(np.stack([found[label] for label in THINGS], -1), masks(real(0, 255))[0], atol=1e-4)

    sound = normal(1, 32 * 32 * 3)
    path = convert(save(scores, sound), *described({"labels": LABELS, "sample_rate": 8000})).path
    assert_scores(tasks.classify_sound(path, sound[0], 8000), scores(sound))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_work_as_editors_save_them(classifier, encoding):
    about = {"name": "Tiere", "description": "ä\nb", "version": "1.2", "author": "Zoë", "license": "MIT"}
    lines = ("\r\n".join(LABELS) + " \r\n\r\n").encode(encoding)
    saved = convert(classifier, *described(about | {"labels": "l.txt"}, {"l.txt": lines}, encoding)).path
    inline = convert(classifier, "--metadata", json.dumps(about | {"labels": LABELS})).path
    assert saved.read_bytes() == inline.read_bytes()
    assert about.items() <= stored(saved).items()
    [member] = zipfile.ZipFile(saved).infolist()
    assert member.date_time[0] == 1980 and zipfile.ZipFile(saved).read(member).decode().splitlines() == LABELS


def test_metadata_added_in_steps_is_as_if_given_at_once(classifier):
    steps = [{"labels": list("abcde"), "mean": 0, "std": 1}, {"author": "Ann"}, {"labels": LABELS} | CENTRED, {}]
    steps += [{"display_names": {"fr": list("vwxyz")}, "score_threshold": 0.5}]
    path = classifier
    for step in steps:
        path = convert(path, *described(step)).path
    at_once = convert(classifier, *described({key: value for step in steps for key, value in step.items()})).path
    assert stored(path) == stored(at_once)


MISTAKES = [
    ('{"labels": [],}', ["not JSON", "line 1"]),
    ("[]", ["must hold an object"]),
    ({"lables": LABELS}, ["'lables'", "did you mean 'labels'"]),
    ({"licence": "MIT"}, ["did you mean 'license'"]),
    ({"inputs": {"x0": {"means": 1}}}, ["'inputs.x0.means'", "did you mean 'mean'"]),
    ({"outputs": {"animals": {}}}, ["'outputs.animals'", "did you mean 'animal'"]),
    ({"labels": THINGS}, ["'labels'", "3 labels", "5 classes"]),
    ({"labels": LABELS, "display_names": {"fr": THINGS}}, ["'display_names.fr'", "3 labels"]),
    ({"labels": LABELS, "display_names": {"../fr": LABELS}}, ["must be a locale"]),
    ({"display_names": {"fr": LABELS}}, ["has 'labels' too"]),
    ({"labels": "absent.txt"}, ["'labels'", "absent.txt"]),
    ({"labels": "latin.txt"}, ["'labels'", "save it as UTF-8"]),
    ({"labels": "empty.txt"}, ["'labels'", "no labels"]),
    ({"labels": ["a\nb", *THINGS]}, ["'labels.0'", "one line"]),
    ({"labels": LABELS, "outputs": {"animal": {"labels": LABELS}}}, ["'outputs.animal.labels'", "keep one"]),
    ({"mean": [1, 2], "std": 1}, ["'mean'", "2 numbers", "3 channels"]),
    ({"mean": 1}, ["both 'mean' and 'std'"]),
    ({"mean": 1e99, "std": 1}, ["'mean'", "a number"]),
    ({"mean": 0, "std": 0}, ["'std'", "above 0"]),
    ({"version": 2}, ["'version'", "in quotes"]),
    ({"content": "audio"}, ["'sample_rate'"]),
    ({"box_order": ["left", "top", "right", "bottom"]}, ["a detector's boxes"]),
    ({"outputs": {"animal": {"role": "scores"}}}, ['0 outputs have the role "boxes"']),
]


def test_mistakes_name_the_file_and_the_key(classifier, two_heads):
    cases = [(classifier, *mistake) for mistake in MISTAKES] + [
        (two_heads, {"labels": LABELS}, ["2 outputs", "put it under"]),
        (SSD, {"labels": ["background", *THINGS]}, ["4 labels", "3 classes", "background"]),
        (SSD, {"outputs": {"scores": {"labels": THINGS}}}, ["the detector's classes"]),
        (SSD, {"outputs": {"scores": {"role": "classes"}}}, ["gives its scores here"]),
    ]
    for model, about, phrases in cases:
        message = refusal(model, *described(about, {"latin.txt": "Möwe".encode("latin-1"), "empty.txt": b"\n"}))
        assert all(phrase in message for phrase in ["about.json", *phrases]), message


def foreign_metadata(table):
    """Metadata with parts that tf2lite never writes. `table` makes an object from a table's name and its fields."""

    def union(key, name, /, **fields):
        return {f"{key}_type": name, key: table(name, **fields)}

    def unit(name, **fields):
        return table("ProcessUnit", **union("options", name, **fields))

    def file(name, kind):
        return table("AssociatedFile", name=name, type=kind, version="2")

    size = table("ImageSize", width=32, height=16)
    content = table("Content", **union("content_properties", "ImageProperties", color_space="RGB", default_size=size))
    image = {"content": content, "process_units": [unit("NormalizationOptions", mean=[127.5], std=[127.5])]}
    image |= {"stats": table("Stats", max=[1.0], min=[-0.1]), "dimension_names": ["n", "y", "x", "c"]}
    result = {
        "process_units": [unit("ScoreCalibrationOptions", score_transformation="LOG", default_score=0.25)],
        "associated_files": [file("names.txt", "TENSOR_AXIS_LABELS"), file("fit.csv", "TENSOR_AXIS_SCORE_CALIBRATION")],
    }
    subgraph = table(
        "SubGraphMetadata",
        input_tensor_metadata=[table("TensorMetadata", **image)],
        output_tensor_metadata=[table("TensorMetadata", **result)],
        input_process_units=[
            unit("RegexTokenizerOptions", delim_regex_pattern=" +", vocab_file=[file("v", "VOCABULARY")])
        ],
        input_tensor_groups=[table("TensorGroup", name="all", tensor_names=["a", "bc"])],
    )
    return table("ModelMetadata", name="theirs", subgraph_metadata=[subgraph], min_parser_version="1.4.1")


@pytest.fixture
def theirs(classifier):
    def annotate(model):
        buffer = tasks.pack_metadata(foreign_metadata(lambda name, /, **fields: {"table": name, **fields}))
        model.metadata.append(schema.MetadataT(name="TFLITE_METADATA", buffer=len(model.buffers)))
        model.buffers.append(schema.BufferT(data=list(buffer)))

    theirs = edited(convert(classifier).path, annotate)
    with zipfile.ZipFile(theirs, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("names.txt", "\n".join(LABELS))
        archive.writestr("fit.csv", "1,1,0\n" * len(LABELS))
        archive.writestr("labels.txt", "of something else")
    return theirs


def test_adding_to_another_writers_metadata_keeps_all_of_it(theirs):
    added = convert(theirs, *described({"author": "Ann", "labels": list("abcde")})).path
    assert all(
        detail.startswith("added") for subject, detail in changes(theirs, added).items() if "labels" not in subject
    )
    with zipfile.ZipFile(theirs) as old, zipfile.ZipFile(added) as new:
        assert sorted(new.namelist()) == ["fit.csv", "labels-2.txt", "labels.txt"]
        assert all(new.read(name) == old.read(name) for name in ("fit.csv", "labels.txt"))
        assert new.read("labels-2.txt").split() == [b"a", b"b", b"c", b"d", b"e"]


def test_inspect_and_diff_read_another_writers_metadata(classifier, theirs):
    read = stored(theirs)
    labels = {name: file["labels"] for name, file in read.pop("files").items()}
    assert labels == {"names.txt": LABELS, "fit.csv": None, "labels.txt": None}
    assert read == foreign_metadata(lambda _, /, **fields: fields)
    text = tf2lite("inspect", theirs).stdout
    assert "normalization.mean: 127.5" in text and f"labels: {', '.join(LABELS)}" in text
    assert changes(theirs, convert(theirs).path) == {}

    ours = convert(
        classifier, *described({"labels": [*LABELS[:4], "owl"], "mean": 0, "std": 127.5, "author": "A"})
    ).path
    found = changes(theirs, ours)
    assert found["output 'animal' labels"] == '1 of 5 differ; 4: "猫" -> "owl"'
    assert found["input 'x0' normalization.mean"] == "127.5 -> 0.0" and "input 'x0' normalization.std" not in found
    assert found["author"] == "added: A" and found["output 'animal' score_calibration.default_score"].startswith(
        "removed"
    )
    assert tf2lite("diff", theirs, ours, "--only", "metadata").returncode == 1
    assert changes(convert(classifier).path, ours) == {"TFLITE_METADATA": "added", "appended archive": "added"}


def test_text_in_metadata_stays_text(classifier):
    hostile = convert(classifier, *described({"name": HOSTILE, "labels": [HOSTILE, *LABELS[1:]]})).path
    plain, page = convert(classifier, *described({"labels": LABELS})).path, scratch_path(".html")
    for arguments in [
        ("inspect", hostile),
        ("diff", plain, hostile, "--html", page),
        ("convert", hostile, "-o", page.with_suffix("")),
    ]:
        printed = tf2lite(*arguments).stdout
        assert "[2J" in printed and "\x1b" not in printed and "\u202e" not in printed
    assert "[2J" in page.read_text() and "<b>" not in page.read_text()
    assert stored(hostile)["name"] == HOSTILE


def test_damaged_metadata_is_a_warning():
    path = convert(SSD, *described({"labels": THINGS})).path
    content, model = path.read_bytes(), load(path)
    [buffer] = [bytes(model.buffers[item.buffer].data) for item in model.metadata if item.name == b"TFLITE_METADATA"]
    places = [
        *range(content.index(buffer), content.index(buffer) + len(buffer), 7),
        *range(len(content) - 150, len(content), 5),
    ]
    warned, damaged = 0, scratch_path(".tflite")
    for place in places:
        damaged.write_bytes(content[:place] + b"\xf7" + content[place + 1 :])
        inspected = tf2lite("inspect", damaged)
        assert inspected.returncode == 0 and tf2lite("diff", path, damaged).returncode in (0, 1), inspected.stderr
        warned += "cannot be read" in inspected.stdout
    assert warned > len(places) / 10


def test_an_integer_count_becomes_the_float_that_mediapipe_reads():
    def detector(image):
        rows = tf.reshape(image, [1, 12, 4])
        count = tf.reduce_sum(tf.cast(rows[..., 0] > 0, tf.int32), axis=1)
        return {"boxes": rows, "scores": rows[..., 0], "classes": rows[..., 1], "count": count}

    image = normal(1, 4, 4, 3)
    converted = convert(save(detector, image), *described(CENTRED))
    [got] = runtime.run(converted.path, [("serving_default", {"x0": image})])
    assert got["count"].dtype == np.float32 and got["count"] == detector(image)["count"].numpy()
    assert "MediaPipe" not in converted.warnings
