"""The Python package and the old flags: the usual recipes go through both converters with only the import changed."""

import gc
import itertools
import subprocess
import sys
import textwrap
import threading
import warnings
from pathlib import Path

import harness
import keras
import numpy as np
import pytest
import runtime
import tensorflow as tf
import tf2lite
import tf_keras
import tflite_files
from ai_edge_litert.interpreter import Interpreter
from harness import ROOT, normal, save, scratch_path, write_graph

DIGITS = str(ROOT / "models/digits")
IMAGES = np.load(ROOT / "models/digits-calibration.npz")["image"]
DETECTIONS = [f"TFLite_Detection_PostProcess{suffix}" for suffix in ("", ":1", ":2", ":3")]


def stored(content):
    path = scratch_path(".tflite")
    path.write_bytes(content)
    return path


def ports(content, key=lambda d: (d["dtype"], d["shape_signature"].tolist())):
    interpreter = Interpreter(model_content=content)
    return [[key(d) for d in side] for side in (interpreter.get_input_details(), interpreter.get_output_details())]


def results(content, *inputs):
    """Real outputs for real inputs, by position."""
    (in_scales, out_scales), (in_types, _) = ports(content, lambda d: d["quantization"]), ports(content)
    feeds = {
        str(i): np.clip(np.round(x / s) + z, np.iinfo(t).min, np.iinfo(t).max).astype(t) if s else x
        for i, (x, (s, z), (t, _)) in enumerate(zip(inputs, in_scales, in_types, strict=True))
    }
    (outputs,) = runtime.run(stored(content), [(None, feeds)])
    return [(y - np.float32(z)) * s if s else y for y, (s, z) in zip(outputs.values(), out_scales, strict=True)]


def assert_alike(recipe, *inputs, tolerance=1e-4, official=tf.lite):
    ours, theirs = recipe(tf2lite), recipe(official)
    assert ports(ours) == ports(theirs)
    signatures = [Interpreter(model_content=content).get_signature_list() for content in (ours, theirs)]
    assert signatures[0] == signatures[1] or not signatures[1]
    for got, want in zip(results(ours, *inputs), results(theirs, *inputs), strict=True):
        np.testing.assert_allclose(got, want, atol=tolerance)
    assert len(ours) < 1.1 * len(theirs)


def configure(converter, lite, mode):
    converter.optimizations = [] if mode == "float" else [lite.Optimize.DEFAULT]
    converter.target_spec.supported_types = [tf.float16] if mode == "float16" else []
    if mode in ("integer", "16x8"):
        converter.representative_dataset = lambda: ([image[None]] for image in IMAGES)
    if mode == "integer":
        converter.target_spec.supported_ops = [lite.OpsSet.TFLITE_BUILTINS_INT8]
        converter.inference_input_type, converter.inference_output_type = tf.uint8, tf.int8
    if mode == "16x8":
        converter.target_spec.supported_ops = [lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8]
    return converter


@pytest.mark.parametrize(
    ("mode", "tolerance"), [("float", 1e-4), ("float16", 5e-3), ("dynamic", 0.03), ("integer", 0.06), ("16x8", 0.03)]
)
def test_the_quantization_recipes(mode, tolerance):
    def recipe(lite):
        return configure(lite.TFLiteConverter.from_saved_model(DIGITS), lite, mode).convert()

    assert_alike(recipe, IMAGES[:8], tolerance=tolerance)


def small_network(k):
    image = k.Input((6, 6, 2), name="image")
    return k.Model(image, k.layers.Dense(3)(k.layers.Flatten()(k.layers.Conv2D(4, 3, activation="relu")(image))))


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
def test_keras_models_functions_and_files(k):
    model, x = small_network(k), normal(2, 6, 6, 2)
    assert_alike(lambda lite: lite.TFLiteConverter.from_keras_model(model).convert(), x)

    # The official converter drops a Keras 3 model's weights here, so TensorFlow is the reference.
    function = tf.function(lambda image: model(image)).get_concrete_function(tf.TensorSpec(x.shape))
    harness.assert_close(
        results(tf2lite.TFLiteConverter.from_concrete_functions([function], model).convert(), x)[0], model(x)
    )
    model.save(file := str(scratch_path(".h5")))
    harness.assert_close(results(tf2lite.TFLiteConverter.from_keras_model_file(file).convert(), x)[0], model(x))


def test_a_concrete_function():
    module = tf.Module()
    module.weights = tf.Variable(normal(3, 2))
    function = tf.function(lambda x: tf.tanh(x @ module.weights)).get_concrete_function(tf.TensorSpec([1, 3], name="x"))
    assert_alike(lambda lite: lite.TFLiteConverter.from_concrete_functions([function], module).convert(), normal(1, 3))


def test_a_session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, [1, 3], "x")
        y = tf.nn.relu(x @ tf.Variable(normal(3, 2)), "y")
        session.run(tf.compat.v1.global_variables_initializer())
        recipe = lambda lite: lite.TFLiteConverter.from_session(session, [x], [y]).convert()  # noqa: E731
        assert_alike(recipe, normal(1, 3), official=tf.compat.v1.lite)


@pytest.fixture
def frozen_ssd():
    """As the Object Detection API exports one that was trained for quantization."""
    with tf.Graph().as_default() as graph:
        image = tf.compat.v1.placeholder(tf.float32, [1, 4, 4, 3], "normalized_input_image_tensor")

        def head(width):
            weights = tf.quantization.fake_quant_with_min_max_args(normal(2, 2, 3, width), -2, 2, narrow_range=True)
            cells = tf.quantization.fake_quant_with_min_max_args(tf.nn.conv2d(image, weights, 2, "VALID"), -8, 8)
            return tf.reshape(cells, [1, 4, width])

        anchors = tf.constant([[y, x, 0.4, 0.4] for y in (0.25, 0.75) for x in (0.25, 0.75)])
        operands = [head(4), tf.sigmoid(head(3)), anchors]
    definition = graph.as_graph_def()
    node = definition.node.add(name=DETECTIONS[0], op=DETECTIONS[0], input=[tensor.name for tensor in operands])
    for name, value in dict(max_detections=3, max_classes_per_detection=1, num_classes=2).items():
        node.attr[name].i = value
    for name, value in dict(
        nms_score_threshold=0.1, nms_iou_threshold=0.5, y_scale=10, x_scale=10, h_scale=5, w_scale=5
    ).items():
        node.attr[name].f = value
    return str(write_graph(definition))


def ssd_recipe(lite, graph):
    name = "normalized_input_image_tensor"
    converter = lite.TFLiteConverter.from_frozen_graph(graph, [name], DETECTIONS, {name: [1, 4, 4, 3]})
    converter.allow_custom_ops = True
    return converter


def test_the_frozen_ssd_recipe_in_python_and_as_flags(frozen_ssd):
    image = np.round(np.clip(normal(1, 4, 4, 3), -1, 0.99) * 128) / 128
    ours, theirs = (ssd_recipe(lite, frozen_ssd).convert() for lite in (tf2lite, tf.compat.v1.lite))
    assert ports(ours, lambda d: (d["name"], d["dtype"])) == ports(theirs, lambda d: (d["name"], d["dtype"]))
    for got, want in zip(results(ours, image), results(theirs, image), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)

    converter, out = ssd_recipe(tf2lite, frozen_ssd), scratch_path(".tflite")
    converter.inference_type, converter.quantized_input_stats = tf.uint8, {converter.get_input_arrays()[0]: (128, 128)}
    flags = f"""--graph_def_file={frozen_ssd} --output_file {out} --input_shape=1,4,4,3
        --input_format=TENSORFLOW_GRAPHDEF
        --input_array normalized_input_image_tensor --output_arrays={",".join(DETECTIONS)} --mean_values=128
        --inference_type=QUANTIZED_UINT8 --std_dev_values=128 --change_concat_input_ranges=false --allow_custom_ops"""
    done = harness.tf2lite(*flags.split())
    assert (done.returncode, done.stderr) == (0, "warning: --input_format has no effect\n")
    assert out.read_bytes() == converter.convert()
    assert ports(out.read_bytes(), lambda d: (d["dtype"], d["quantization"]))[0] == [(np.uint8, (1 / 128, 128))]
    for got, want in zip(results(out.read_bytes(), image), results(theirs, image), strict=True):
        np.testing.assert_allclose(got, want, atol=0.03)


@pytest.mark.parametrize(
    ("flags", "outcome"),
    [
        ("--post_training_quantize --quantize_to_float16", "wrote"),
        ("--saved_model_signature_key=serving_default --saved_model_tag_set serve --target_ops=SELECT_TF_OPS", "wrote"),
        ("--input_arrays=image --inference_type=int8 --mean_values=-128 --std_dev_values=255", "--calibration"),
        (
            "--input_arrays=image --inference_type=int8 --mean_values=-128 --std_dev_values=255"
            " --default_ranges_min=-6 --default_ranges_max=6",
            "image: int8",
        ),
        ("--input=image", "could be"),
        ("--quantize_to_float16", "--quantize_to_float16 has no effect"),
        ("--target_ops=TFLITE_BUILTINS_INT8", "TFLITE_BUILTINS_INT8 has no effect"),
        ("--input_arrays=image --mean_values=0 --std_dev_values=255", "--mean_values has no effect"),
        ("--input_arrays=image --inference_input_type=UINT8 --mean_values=0 --std_dev_values=255", "image: uint8"),
        ("--target micro", "use `tf2lite convert`"),
        ("--input_arrays", "needs a value"),
        ("--help", "Usage:"),
        ("--input_shapes=1,16,16,1:1,8", "one item for each"),
    ],
)
def test_old_flags(flags, outcome):
    done = harness.tf2lite("--saved_model_dir", DIGITS, f"--output_file={scratch_path()}", *flags.split())
    assert outcome in done.stdout + done.stderr


def test_the_packages_command_takes_a_keras_file():
    model, x, out = small_network(keras), normal(1, 6, 6, 2), scratch_path(".tflite")
    model.save(file := scratch_path(".keras"))
    flags = [f"--keras_model_file={file}", f"--output_file={out}"]
    subprocess.run([Path(sys.executable).with_name("tf2lite"), *flags], check=True, capture_output=True)
    harness.assert_close(results(out.read_bytes(), x)[0], model(x))


def test_match_gives_the_order_and_names_of_a_shipped_file():
    inputs = [normal(size) for size in (1, 2, 3)]
    source = harness.save(lambda *x: {f"y{i}": tf.tile(tf.sin(x[i % 3]), [i + 1]) for i in range(7)}, *inputs)
    old = tf.lite.TFLiteConverter.from_saved_model(str(source)).convert()
    new, named = tf2lite.convert(source, match=stored(old)).content, lambda d: (d["name"], d["shape"].tolist())
    assert ports(new, named) == ports(old, named) != ports(tf2lite.convert(source).content, named)
    comparison = tf2lite.diff(old, new, numeric=True)
    assert not [change for change in comparison["changes"] if change["kind"] == "interface"]
    assert min(output["snr_db"] for output in comparison["outputs"]) > 100
    with pytest.raises(ValueError, match="--match"):
        tf2lite.convert(DIGITS, match=stored(old))


def test_an_attribute_without_effect_warns_once():
    converter = tf2lite.TFLiteConverter.from_saved_model(DIGITS)
    converter.experimental_new_converter, converter.unfold_batchmatmul, converter.made_up = True, True, 3
    converter.optimizations = {tf.lite.Optimize.EXPERIMENTAL_SPARSITY}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert converter.convert() == tf2lite.convert(DIGITS).content
    assert [str(w.message).split()[0] for w in caught] == ["unfold_batchmatmul", "made_up", "--sparse:"]


def test_every_form_of_sample_gives_the_same_model():
    forms = [lambda x: [x], lambda x: {"image": tf.constant(x)}, lambda x: ("serving_default", {"image": x})]
    contents = {tf2lite.convert(DIGITS, quantize="int8", calibration=map(f, IMAGES[:9, None])).content for f in forms}
    assert len(contents) == 1


def test_a_sample_serves_only_the_signature_that_it_names():
    module, folder, spec = tf.Module(), str(scratch_path()), [tf.TensorSpec([1, 4], name="x")]
    module.a, module.b = (tf.function(lambda x, k=k: x * k, input_signature=spec) for k in (2.0, 3.0))
    tf.saved_model.save(module, folder, {"a": module.a, "b": module.b})
    x = np.array([[0, 0.2, 0.5, 1]], np.float32)
    samples = [("a", {"x": x}), ("b", {"x": 1000 * x})]
    both = tf2lite.convert(folder, quantize="int8", input_type=np.int8, calibration=lambda: samples)
    scales = [signature["inputs"][0]["quantization"]["scale"] for signature in both.report["signatures"]]
    np.testing.assert_allclose(scales, [1 / 255, 1000 / 255], rtol=1e-6)

    whole, half = (tf2lite.convert(folder, signature=keys).content for keys in (["a", "b"], ["a"]))
    assert tf2lite.diff(whole, whole, min_snr=90)["passed"] and not tf2lite.diff(whole, half, min_snr=40)["passed"]
    assert [tf2lite.verify(folder, file, real_runtimes=True)["passed"] for file in (whole, half)] == [True, False]


def test_the_functions_take_the_commands_flags_as_python_values():
    page, options = scratch_path(".html"), {"quantize": "int8", "calibration": {"image": IMAGES}}
    content, report = tf2lite.convert(DIGITS, shape=[2, 16, 16, 1], html=page, verify=True, **options)
    assert report["calibration_samples"] == 50 and "<svg" in page.read_text()
    assert [tf2lite.verify(DIGITS, content, min_snr=least)["passed"] for least in (15, 90)] == [True, False]
    with pytest.raises(ValueError, match="per_tensor needs quantize"):
        tf2lite.convert(DIGITS, per_tensor=True)


def test_an_output_feeds_an_input():
    source = save(lambda x, state: {"next": 0.5 * state + x}, normal(1, 4), normal(1, 4))
    samples = {"x0": normal(20, 4)}
    content, report = tf2lite.convert(source, quantize="int8", calibration=samples, feedback={"next": "x1"})
    assert report["measured_samples"] == 20 and tf2lite.verify(source, content, feedback="next=x1")["passed"]


def test_a_float_model_takes_pixels():
    def recipe(lite):
        converter = lite.TFLiteConverter.from_frozen_graph(str(graph), ["x0"], ["Identity"])
        converter.inference_input_type, converter.quantized_input_stats = tf.uint8, {"x0": (128, 64)}
        return converter.convert()

    graph, *_ = harness.freeze(lambda x: tf.sin(x) * 3, normal(1, 50))
    assert_alike(recipe, normal(1, 50), official=tf.compat.v1.lite)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("quantized_input_stats", {"image": (0, 1)}),
        ("default_ranges_stats", (0, 6)),
        ("_experimental_disable_per_channel", True),
    ],
)
def test_a_setting_that_the_others_leave_idle_warns(name, value):
    converter = tf2lite.TFLiteConverter.from_saved_model(DIGITS)
    setattr(converter, name, value)
    with pytest.warns(UserWarning, match=f"{name} has no effect"):
        converter.convert()


def test_dense_layers_alone_can_be_per_tensor():
    converter = configure(tf2lite.TFLiteConverter.from_saved_model(DIGITS), tf2lite, "integer")
    converter._experimental_disable_per_channel_quantization_for_dense_layers = True
    tensors = Interpreter(model_content=converter.convert()).get_tensor_details()
    weights = [t for t in tensors if t["name"].split(":")[0].endswith("weights")]
    assert {(len(t["shape"]), len(t["quantization_parameters"]["scales"]) > 1) for t in weights} == {
        (4, True),
        (2, False),
    }


def test_errors_have_the_official_types_and_a_generators_own_comes_through():
    with pytest.raises(OSError):
        tf2lite.TFLiteConverter.from_saved_model("nowhere")
    with pytest.raises(ValueError, match="calibration"):
        tf2lite.convert(DIGITS, quantize="int8")
    with pytest.raises(ValueError, match="frobnicate"):
        tf2lite.convert(DIGITS, frobnicate=True)
    with pytest.raises(tf2lite.ConverterError, match="Acme"):
        tf2lite.convert(b'node { name: "y" op: "Acme" }')
    with pytest.raises(ZeroDivisionError):
        tf2lite.convert(DIGITS, quantize="int8", calibration=([IMAGES[:1] * (1 / n)] for n in (1, 0)))


def test_verify_on_the_real_runtimes_notices_another_model():
    content, other = tf2lite.convert(DIGITS).content, tf2lite.convert(DIGITS, quantize="int4").content
    ratio = lambda model, real: tf2lite.verify(DIGITS, model, real_runtimes=real)["outputs"][0]["snr_db"]  # noqa: E731
    assert min(ratio(content, True), ratio(content, False)) > 80 > ratio(other, True)
    assert tf2lite.inspect(content)["model"]["ops"]["CONV_2D"] == 3


def test_converting_needs_neither_tensorflow_nor_numpy():
    script = f"import sys, tf2lite; tf2lite.convert({DIGITS!r}); print({{'tensorflow', 'numpy'}} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_samples_are_drawn_on_the_calling_thread():
    threads = []
    samples = (threads.append(threading.get_ident()) or [image] for image in IMAGES[:2, None])
    tf2lite.convert(DIGITS, quantize="int8", calibration=samples)
    assert threads == [threading.get_ident()] * 2


def run_script(body, *arguments):
    header = "import os, signal, sys, numpy as np, tf2lite\nimage = [np.ones((1, 16, 16, 1), 'f')]\n"
    command = [sys.executable, "-c", header + textwrap.dedent(body), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_ctrl_c_stops_a_conversion_that_runs_no_python(tmp_path):
    body = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        tf2lite.convert(sys.argv[1], sys.argv[2], quantize="int8", calibration=sys.argv[3])
    """
    folder = tmp_path / "samples"
    folder.mkdir()
    np.save(tmp_path / "images.npy", np.ones((2000, 16, 16, 1), "f"))
    for number in range(2000):
        (folder / f"{number}.npy").symlink_to(tmp_path / "images.npy")
    done = run_script(body, DIGITS, tmp_path / "m.tflite", folder)
    assert "KeyboardInterrupt" in done.stderr and not (tmp_path / "m.tflite").exists()


def endless_loop():
    def count(x):
        return tf.while_loop(lambda i, _: i < 10**9, lambda i, y: (i + 1, tf.sin(y)), (0, x))[1]

    return harness.freeze(count, normal(4))[0]


@pytest.mark.parametrize("call", ["verify(sys.argv[1], content", "diff(content, content, numeric=True"])
@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_check_shows_progress_and_stops_on_ctrl_c(call, is_terminal):
    body = f"""
        content = tf2lite.convert(sys.argv[1]).content
        sys.stderr = type("Stream", (), dict(write=sys.stdout.write, flush=int, isatty=lambda _: {is_terminal}))()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 1.2)
        try:
            tf2lite.{call}, budget=1e6)
        except KeyboardInterrupt:
            print("stopped")
    """
    said = run_script(body, endless_loop()).stdout
    assert said.endswith("stopped\n") and ("tf2lite: verifying" in said) == is_terminal


def test_a_child_converts_after_a_fork():
    body = """
        job = lambda: tf2lite.convert(sys.argv[1], quantize="int8", calibration=[image] * 2).content
        content = job()
        if os.fork() == 0:
            signal.alarm(60)
            os._exit(job() != content)
        sys.exit(os.wait()[1] != 0)
    """
    assert run_script(body, DIGITS).returncode == 0


def test_a_thousand_conversions_leak_nothing():
    graph = harness.freeze(lambda x: x @ normal(128, 128), normal(1, 128))[0].read_bytes()

    def resident_after(count):
        for content in itertools.repeat(graph, count):
            tf2lite.convert(content)
        gc.collect()
        return int(subprocess.check_output(["sh", "-c", "awk '{print $2}' /proc/$PPID/statm || ps -o rss= -p $PPID"]))

    # Keeping each 64 kB model would add 16,000 pages.
    assert -resident_after(100) + resident_after(1000) < 2000


def test_completions_know_the_flags():
    assert "--calibration" in harness.tf2lite("completions", "bash").stdout


def input_widths(content):
    from ai_edge_litert.interpreter import Interpreter

    return [detail["shape"][-1] for detail in Interpreter(model_content=content).get_input_details()]


@pytest.mark.parametrize("names", [("query", "context"), (None, None), ("Z", "A")])
def test_a_concrete_function_keeps_the_order_of_its_arguments(names):
    scale = tf.Variable(2.0)
    function = tf.function(lambda query, context: scale * tf.concat([query, context], 1))
    concrete = function.get_concrete_function(*map(tf.TensorSpec, [[1, 3], [1, 5]], ["float32"] * 2, names))
    assert input_widths(tf2lite.TFLiteConverter.from_concrete_functions([concrete]).convert()) == [3, 5]


@pytest.mark.parametrize("k", [keras, tf_keras], ids=["keras3", "keras2"])
def test_a_keras_model_keeps_the_order_of_its_inputs_and_so_do_its_samples(k):
    wide, narrow = k.Input((6,), name="wide"), k.Input((4,), name="narrow")
    model = k.Model([wide, narrow], k.layers.Dense(3)(wide) + k.layers.Dense(3)(narrow))
    converter = tf2lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf2lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([normal(1, 6), normal(1, 4)] for _ in range(8))
    assert input_widths(converter.convert()) == [6, 4]


def test_the_analyzer_prints_ops_and_a_verdict_for_the_gpu(capsys):
    content = tf2lite.convert(DIGITS, shape=[1, 16, 16, 1]).content
    tf2lite.experimental.Analyzer.analyze(model_content=content, gpu_compatibility=True)
    printed = capsys.readouterr().out
    assert "CONV_2D" in printed and "takes every op" in printed
    assert tf2lite.experimental.OpResolverType.BUILTIN_REF and callable(tf2lite.experimental.load_delegate)


def test_the_debugger_measures_layers_and_keeps_denied_ops_in_float():
    converter = tf2lite.TFLiteConverter.from_saved_model(DIGITS)
    converter.optimizations = [tf2lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([image[None]] for image in IMAGES[:16])
    debugger = tf2lite.experimental.QuantizationDebugger(
        converter=converter,
        debug_dataset=converter.representative_dataset,
        debug_options=tf2lite.experimental.QuantizationDebugOptions(denylisted_ops=["CONV_2D"]),
    )
    debugger.run()
    assert 15 < min(layer["snr_db"] for layer in debugger.layer_statistics.values()) < 80
    path = scratch_path(".tflite")
    path.write_bytes(debugger.get_nondebug_quantized_model())
    assert {types[1] for types in tflite_files.operand_types(path, "CONV_2D")} == {"float32"}


def test_an_official_default_can_be_read_and_set_without_a_warning():
    converter = tf2lite.TFLiteConverter.from_saved_model(DIGITS)
    converter.enable_debug = converter.enable_debug
    converter._experimental_strict_qdq = True
    with pytest.warns() as caught:
        converter.convert()
    assert [str(warning.message) for warning in caught] == ["_experimental_strict_qdq has no effect in tf2lite"]
