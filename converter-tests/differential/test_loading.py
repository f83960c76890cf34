"""Every form in which a model is saved converts, and every bad input gets a short, useful error."""

import gzip
import shutil
import time

import harness
import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from harness import check_saved, compare, convert, normal, refusal, save, scratch_path, tf2lite, write_graph
from tensorflow.core.protobuf import saved_model_pb2

v1 = tf.compat.v1
X = np.arange(-5, 7, dtype=np.float32).reshape(2, 6) / 4
INPUT = """node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } }
  attr { key: "shape" value { shape { dim { size: 2 } dim { size: 6 } } } } }\n"""


def write(content, suffix=".pbtxt"):
    path = scratch_path(suffix)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def node(name, op, *inputs, kind="node", **attrs):
    fields = [f'input: "{source}"' for source in inputs]
    fields += [f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attrs.items()]
    return f'{kind} {{ name: "{name}" op: "{op}" {" ".join(fields)} }}\n'


def constant(name, shape, values="float_val: 1"):
    dims = " ".join(f"dim {{ size: {size} }}" for size in shape)
    return node(name, "Const", value=f"tensor {{ dtype: DT_FLOAT tensor_shape {{ {dims} }} {values} }}")


def assert_gives(model, want, *flags, feeds=(X,)):
    converted = convert(model, *flags)
    compare(converted.path, [(None, {str(i): x for i, x in enumerate(feeds)})], [{"0": want}])
    return converted


def assert_refused(model, *words, flags=(), seconds=5):
    start = time.monotonic()
    message = refusal(model, *flags)
    assert time.monotonic() - start < seconds
    assert all(str(word) in message for word in words), message
    assert len(message) < 1500 and message.count("\n") <= 8, message
    return message


def dense_graph():
    """A frozen graph, and its result for X."""
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = v1.placeholder(tf.float32, [None, 6], "x")
        hidden = tf.nn.leaky_relu(tf.matmul(x, normal(6, 4)), name="hidden")
        y = tf.reduce_sum(tf.nn.bias_add(hidden, normal(4)), 1, name="y")
        return graph.as_graph_def(), session.run(y, {x: X})


# ---- SavedModels ----


def save_v1(resource=False, partitioner=None, renamed=False, sharded=False):
    """Exports a model with one graph for serving and two others. Returns its folder, and what it gives for X."""
    path, devices = scratch_path(), v1.ConfigProto(device_count={"CPU": 2})
    builder = v1.saved_model.Builder(str(path))
    with tf.Graph().as_default(), v1.Session(config=devices) as session:
        x = y = v1.placeholder(tf.float32, [None, 6], "x")
        for index, name in enumerate("ab"):
            with tf.device(f"/cpu:{index}"):
                y = tf.matmul(y, v1.get_variable(name, [6, 6], partitioner=partitioner, use_resource=resource))
        session.run(v1.global_variables_initializer())
        # Each variable is stored under the other's name.
        saver = v1.train.Saver(
            dict(zip("ba", v1.global_variables(), strict=True)) if renamed else None, sharded=sharded
        )

        def signature(result):
            return {"serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": result})}

        builder.add_meta_graph_and_variables(session, ["train"], signature(2 * y), saver=saver)
        builder.add_meta_graph(["serve", "gpu"], signature(-y), saver=saver)
        builder.add_meta_graph(["serve"], signature(y), saver=saver)
        builder.save()
        return path, session.run(y, {x: X})


@pytest.mark.parametrize("resource", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"renamed": True},
        {"sharded": True},
        {"partitioner": v1.fixed_size_partitioner(4)},
        {"partitioner": v1.fixed_size_partitioner(2, axis=1), "sharded": True},
    ],
    ids=["plain", "renamed", "sharded", "rows", "columns"],
)
def test_tf1_variables(resource, form):
    path, want = save_v1(resource, **form)
    assert len(list(path.glob("variables/*.data-*"))) == (2 if form.get("sharded") else 1)
    assert_gives(path, want)


def test_tags_choose_the_graph():
    path, want = save_v1()
    assert_gives(path, -want, "--tags", "gpu,serve")
    assert_gives(path, 2 * want, "--tags", "train")
    assert_refused(path, "--tags", "'gpu,serve'", "did you mean 'train'", flags=["--tags", "trian"])


def test_signatures_share_their_weights():
    module, path, spec = tf.Module(), scratch_path(), [tf.TensorSpec([2, 256], name="x")]
    module.w = tf.Variable(normal(256, 256) / 16)
    functions = {"linear": lambda x: x @ module.w, "squashed": lambda x: tf.tanh(x @ module.w)}
    tf.saved_model.save(module, str(path), {k: tf.function(f, spec, autograph=False) for k, f in functions.items()})
    converted = check_saved(path, *[(key, {"x": normal(2, 256)}) for key in functions])
    assert converted.path.stat().st_size < 1.1 * module.w.numpy().nbytes
    assert_refused(path, "--signature", "did you mean 'linear'", flags=["--signature", "liner"])


@pytest.mark.parametrize("difference", ["none", "op", "constant", "variable", "order"])
def test_serve_is_dropped_only_if_it_computes_the_same(difference):
    module = tf.Module()
    module.gains = [tf.Variable(2.0), tf.Variable(3.0)]

    def signature(change):
        def function(a, b):
            a, b = (b, a) if change == "order" else (a, b)
            activation = tf.sigmoid if change == "op" else tf.tanh
            return {"y": activation(a - b) * module.gains[change == "variable"] + (change == "constant")}

        specs = [tf.TensorSpec(X.shape, name=name) for name in "ab"]
        return tf.function(function, autograph=False).get_concrete_function(*specs)

    tf.saved_model.save(
        module, path := str(scratch_path()), {"serving_default": signature(""), "serve": signature(difference)}
    )
    keys = ["serving_default"] if difference == "none" else ["serving_default", "serve"]
    converted = check_saved(path, *[(key, {"a": X, "b": X * X}) for key in keys])
    assert [signature["key"] for signature in converted.report["signatures"]] == keys


def test_outputs_are_in_natural_order():
    converted = convert(save(lambda x: [x + float(i) for i in range(12)], X))
    compare(converted.path, [(None, {"0": X})], [{str(i): X + i for i in range(12)}])


@pytest.fixture(scope="module")
def exported():
    weights = tf.Variable(np.arange(24, dtype=np.float32).reshape(6, 4))
    return save(lambda x: x @ weights, X, holds=weights), X @ weights.numpy()


@pytest.fixture
def model(exported):
    """A SavedModel that the test may damage."""
    return shutil.copytree(exported[0], scratch_path() / "1700000000")


def test_paths_to_a_saved_model(model, exported):
    for path in (model, model / "saved_model.pb", model.parent):
        assert_gives(path, exported[1])
    shutil.copytree(model, model.parent / "1700000001")
    assert_refused(model.parent, "several", "1700000000", "1700000001")


def test_saved_model_as_text(model, exported):
    binary = model / "saved_model.pb"
    (model / "saved_model.pbtxt").write_text(str(saved_model_pb2.SavedModel.FromString(binary.read_bytes())))
    binary.unlink()
    assert_gives(model, exported[1])


# ---- Frozen graphs ----

SPELLINGS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: ("# exported\n" + text).replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "comments": lambda text: ("# modèle {\n" + text.replace("{\n", '{ # "\n')).encode("cp1252"),
    "one line": lambda text: text.replace("\n", "\t").encode(),
    "unneeded fields": lambda text: text.replace(
        "node {", 'node { device: "}" experimental_debug_info < original_node_names: ["a", "b"] >'
    ).encode(),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_text_graphs(spelling):
    graph, want = dense_graph()
    assert_gives(write(SPELLINGS[spelling](text_format.MessageToString(graph)), ".txt"), want)


def test_a_string_in_another_encoding_is_not_guessed():
    assert_refused(write((INPUT + node("modèle", "Relu", "x")).encode("cp1252")), "line 3", "save the file as UTF-8")


def test_a_binary_graph_that_starts_like_json():
    graph, want = dense_graph()
    while graph.node[0].ByteSize() < ord("{"):
        graph.node[0].device += "/"
    assert graph.SerializeToString().startswith(b"\n{")
    assert_gives(write(graph.SerializeToString(), ".pb"), want)


@pytest.mark.parametrize("right, wrong", [("float_val", "float_vals"), ("dim", "dims"), ("input", "inptu")])
def test_a_misspelt_field_is_named(right, wrong):
    text = INPUT + constant("gain", [1]) + node("y", "Mul", "x", "gain", T="type: DT_FLOAT")
    assert_refused(write(text.replace(right, wrong)), f"'{wrong}'", f"did you mean '{right}'", "line ")


def test_every_field_that_tensorflow_has_is_known():
    """Each message that conversion reads, with all its fields set."""

    def filled(message, depth):
        for field in message.DESCRIPTOR.fields:
            value = getattr(message, field.name)
            if field.message_type is None:
                scalar = {field.CPPTYPE_STRING: b"a", field.CPPTYPE_BOOL: True}.get(field.cpp_type, 1)
                value.append(scalar) if hasattr(value, "append") else setattr(message, field.name, scalar)
            elif depth and field.message_type.GetOptions().map_entry:
                if field.message_type.fields_by_name["value"].message_type:
                    filled(
                        value["a" if field.message_type.fields[0].cpp_type == field.CPPTYPE_STRING else 1], depth - 1
                    )
            elif depth:
                filled(value.add() if hasattr(value, "add") else value, depth - 1)
        return message

    model = filled(saved_model_pb2.SavedModel(), 7)
    meta = model.meta_graphs[0]
    filled(meta.graph_def.node[0].attr["b"].tensor, 2)
    filled(meta.graph_def.node[0].attr["c"].list, 2)
    filled(meta.signature_def["a"].inputs["b"].coo_sparse, 1)
    for kind in ("node_list", "bytes_list", "int64_list", "float_list"):
        filled(getattr(meta.collection_def[kind], kind), 1)
    message = refusal(write(str(model)))
    assert "has no field" not in message and "line " not in message, message


def test_missing_default_attributes():
    graph, want = dense_graph()
    for definition in graph.node:
        for name in ("transpose_a", "transpose_b", "alpha", "data_format", "keep_dims", "Tidx"):
            definition.attr.pop(name, None)
    assert_gives(write_graph(graph), want)


def test_cuts_at_inner_tensors():
    with tf.Graph().as_default() as graph:
        decoded = tf.io.decode_raw(v1.placeholder(tf.string, []), tf.float32)
        halves = tf.split(tf.reshape(decoded, [4, 6]), 2, name="halves")
        tf.strings.as_string(tf.square(halves[1], name="square"))
    assert_gives(write_graph(graph.as_graph_def()), X * X, "--inputs", "halves:1", "--outputs", "square")


def test_placeholder_with_default():
    with tf.Graph().as_default() as graph:
        tf.multiply(v1.placeholder(tf.float32, [2, 6], "x"), v1.placeholder_with_default(3.0, [], "gain"))
    path = write_graph(graph.as_graph_def())
    assert_gives(path, 3 * X)
    assert_gives(path, 5 * X, "--inputs", "x,gain", feeds=[X, np.array(5, np.float32)])


def test_training_leftovers():
    with tf.Graph().as_default() as graph:
        x, labels = v1.placeholder(tf.float32, [2, 6], "x"), v1.placeholder(tf.float32, name="labels")
        checked = tf.stop_gradient(tf.debugging.check_numerics(x, "x"))
        with tf.control_dependencies([tf.Assert(tf.reduce_all(x < 100), [x])]):
            y = tf.tanh(checked, name="y")
        loss = tf.reduce_sum((y * v1.get_variable("w", []) - labels) ** 2)
        v1.train.AdamOptimizer().minimize(loss)
        v1.summary.scalar("loss", loss)
        v1.train.Saver()
    assert_gives(write_graph(graph.as_graph_def()), np.tanh(X), "--outputs", "y")


LISTS = {"float32": "float_val", "float64": "double_val", "int64": "int64_val", "bool": "bool_val"}
LISTS |= {"uint32": "uint32_val", "uint64": "uint64_val", "float16": "half_val", "bfloat16": "half_val"}
LISTS |= {"complex64": "scomplex_val", "complex128": "dcomplex_val", "string": "string_val"}
LISTS |= dict.fromkeys(["int8", "int16", "int32", "uint8", "uint16"], "int_val")


@pytest.mark.parametrize("name", LISTS)
def test_constants_in_every_encoding(name):
    dtype, graph = tf.as_dtype(name), v1.GraphDef()
    numbers = np.array([3, -100, 0, 7.5, 1, 2]) + (1j if dtype.is_complex else 0)
    values = (np.abs(numbers) if dtype.is_unsigned else numbers).astype(
        "S" if name == "string" else dtype.as_numpy_dtype
    )
    listed = values.view(np.uint16) if dtype.size == 2 and dtype.is_floating else values
    listed = values.view(dtype.real_dtype.as_numpy_dtype) if dtype.is_complex else listed
    # Packed, then listed: all, one, a few whose last repeats, and none.
    for count in (None, 6, 1, 3, 0):
        definition = graph.node.add(name=f"c{count}", op="Const")
        tensor = definition.attr["value"].tensor
        definition.attr["dtype"].type = tensor.dtype = dtype.as_datatype_enum
        tensor.tensor_shape.CopyFrom(tf.TensorShape([2, 3]).as_proto())
        if count is None:
            tensor.tensor_content = bytes(map(len, values)) + b"".join(values) if name == "string" else values.tobytes()
        else:
            getattr(tensor, LISTS[name]).extend(listed[: count * len(listed) // 6].tolist())
    with tf.Graph().as_default() as whole, v1.Session() as session:
        results = tf.import_graph_def(graph, return_elements=[f"{c.name}:0" for c in graph.node])
        # LiteRT's Python binding cannot return bfloat16.
        results = [tf.cast(c, tf.float32) if name == "bfloat16" else tf.identity(c) for c in results]
        want = {str(i): value for i, value in enumerate(session.run(results))}
    for path in (write_graph(whole.as_graph_def()), write(str(whole.as_graph_def()))):
        compare(convert(path, "--outputs", ",".join(c.name for c in results)).path, [(None, {})], [want])


# ---- Bad input ----


def test_ambiguous_outputs_are_listed():
    path = write(INPUT + node("scores", "Relu", "x") + node("boxes", "Tanh", "x"))
    assert_refused(path, "--outputs", "'scores', 'boxes'")


@pytest.mark.parametrize(
    ("flag", "value", "nearest"),
    [("--outputs", "hiden", "hidden"), ("--inputs", "Hidden:0", "hidden"), ("--shape", "X=1,6", "x")],
)
def test_misspelt_names(flag, value, nearest):
    assert_refused(write_graph(dense_graph()[0]), flag, f"did you mean '{nearest}'", flags=[flag, value])


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"
DAMAGE = {
    "flipped": (lambda content: content[:20] + bytes([content[20] ^ 1]) + content[21:], "download"),
    "cut short": (lambda content: content[:40], "download"),
    "empty": (lambda content: b"", "download"),
    "pointer": (lambda content: LFS_POINTER, "git lfs pull"),
    "missing": (None, "whole folder"),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["variables.index", "variables.data-00000-of-00001"])
def test_damaged_checkpoints(model, name, damage):
    file, (change, advice) = model / "variables" / name, DAMAGE[damage]
    file.write_bytes(change(file.read_bytes())) if change else file.unlink()
    assert_refused(model, name, advice)


def test_a_failure_keeps_the_earlier_result(model):
    file, out = model / "saved_model.pb", model.parent / "out.tflite"
    file.write_bytes(file.read_bytes()[:-100])
    assert_refused(model, "saved_model.pb", "cut short")
    out.write_text("earlier")
    assert tf2lite("convert", model, "-o", out).returncode == 1
    assert out.read_text() == "earlier" and set(model.parent.iterdir()) == {model, out}


@pytest.mark.parametrize(
    ("suffix", "content", "advice"),
    [
        (".pb", b"", "is empty"),
        (".pb", LFS_POINTER, "git lfs pull"),
        (".pb", b"\n\n<!DOCTYPE html><html></html>", "raw file"),
        (".onnx", b"\x08\x07\x12\x07pytorch", "ONNX"),
        (".pb", b"\x08\x07\x12\x07pytorch", "not a TensorFlow model"),
        (".h5", b"\x89HDF\r\n\x1a\n", "damaged"),
        (".json", b'{"format": "graph-model"}', "JSON"),
        (".tar.gz", gzip.compress(b"model", mtime=0), "unpack"),
        (".zip", b"PK\x03\x04\x14\x00", "unpack"),
        (".pbtxt", INPUT.encode()[:-10], "line 2"),
    ],
    ids=range(10),
)
def test_files_that_are_no_model(suffix, content, advice):
    path = write(content, suffix)
    assert_refused(path, path.name, advice)


def test_bare_checkpoint():
    folder = scratch_path()
    tf.train.Checkpoint(w=tf.Variable(1.0)).save(str(folder / "model"))
    for path in (folder, folder / "model-1", folder / "model-1.index", folder / "model-1.data-00000-of-00001"):
        assert_refused(path, path, "checkpoint", "export a SavedModel")


def calls(bodies):
    """A graph that calls f0. Each body has a node `r`, which is its result."""
    signature = 'input_arg { name: "a" type: DT_FLOAT } output_arg { name: "b" type: DT_FLOAT }'
    functions = [
        f'function {{ signature {{ name: "f{i}" {signature} }} {body} ret {{ key: "b" value: "r:b:0" }} }}'
        for i, body in enumerate(bodies)
    ]
    return write(INPUT + node("y", "f0", "x") + f"library {{ {' '.join(functions)} }}")


def step(name, op, source="a"):
    return node(name, op, source, kind="node_def")


def test_cycles_and_recursion():
    loop = node("a", "AddV2", "x", "b") + node("b", "Relu", "a") + node("y", "Tanh", "b")
    assert_refused(write(INPUT + loop), "node 'b'", "its own result")
    assert_refused(calls([step("r", "f1"), step("r", "f0")]), "'f0' calls itself")


def test_a_call_tree_that_doubles():
    bodies = [step("q", f"f{i + 1}") + step("r", f"f{i + 1}", "q:b:0") for i in range(60)]
    assert_refused(calls([*bodies, step("r", "Tanh")]), "limit of 4000000 nodes")


def test_deep_nesting():
    assert_gives(calls([*(step("r", f"f{i + 1}") for i in range(900)), step("r", "Tanh")]), np.tanh(X))
    assert_refused(calls([*(step("r", f"f{i + 1}") for i in range(1100)), step("r", "Tanh")]), "limit of 1000 levels")
    assert_refused(write("debug_info { " + "a { " * 100_000), "limit of 100 levels")


def test_huge_constants():
    def added(shape, *values):
        return write(INPUT + constant("c", shape, *values) + node("y", "AddV2", "x", "c"))

    assert convert(added([100_000_000, 1, 1])).path.stat().st_size < 10_000
    assert_refused(added([1 << 40, 1, 1]), "node 'c'", "limit")
    assert_refused(added([2_000_000_000], "float_val: [1, 2]"), "node 'c'", "--budget")
    assert_refused(added([1] * 50_000), "node 'c'", "limit of 254")


@pytest.mark.parametrize("stride", [0, -1, (1 << 32) + 1])
def test_impossible_strides(stride):
    convolution = node("y", "Conv2D", "x", "w", strides=f"list {{ i: [1, {stride}, 1, 1] }}", padding='s: "SAME"')
    image = INPUT.replace("dim { size: 6 }", "dim { size: 6 } " * 3)
    assert_refused(write(image + constant("w", [2, 2, 6, 1]) + convolution), "node 'y'", "stride")


def test_strings_where_numbers_belong():
    strings = constant("w", [1, 1, 1, 1], "").replace("DT_FLOAT", "DT_STRING")
    convolution = node("y", "Conv2D", "w", "w", strides="list { i: [1, 1, 1, 1] }", padding='s: "SAME"')
    assert_refused(write(strings + convolution), "node 'y'", "string")


@pytest.mark.parametrize("count", [300, 2_000_000_000])
@pytest.mark.parametrize(
    ("op", "inputs"), [("Transpose", "xs"), ("Reshape", "xs"), ("Fill", "sc"), ("BroadcastTo", "cs")]
)
def test_operands_that_list_too_many_axes(op, inputs, count):
    sizes = constant("s", [count], "int_val: 1").replace("DT_FLOAT", "DT_INT32")
    assert_refused(write(INPUT + sizes + constant("c", []) + node("y", op, *inputs)), "node 'y'")


def test_every_unsupported_op_is_counted():
    typed = {"T": "type: DT_FLOAT"}
    chain = node("a", "Warp", "x", **typed) + node("b", "Relu", "a")
    chain += node("c", "Warp", "b", **typed) + node("d", "Blur", "c", **typed)
    message = assert_refused(write(INPUT + chain + node("e", "Unused", "x")), flags=["--outputs", "d"])
    assert "Warp x2, first at 'a'" in message and "Blur x1" in message and "--allow-custom-ops" in message
    assert "Unused" not in message


NAME = r"a\nforged\033[2J"


@pytest.mark.parametrize(
    "nodes",
    [
        node(NAME, "Warp", "x"),
        node("y", NAME, "x"),
        node("y", "Relu", NAME),
        node(NAME, "Relu", "x", "x"),
        node(NAME, "Relu", "x") * 2,
        node(NAME, "Relu", "x") + node("y", "Tanh", "x"),
        node("y", "Relu", "x", **{NAME: "i: 1"}),
        node("y", "PartitionedCall", "x", f=f'func {{ name: "{NAME}" }}'),
        node("y", "BiasAdd", "x", "x", data_format=f's: "{NAME}"'),
    ],
    ids=range(9),
)
def test_names_stay_text(nodes):
    assert_refused(write(INPUT + nodes), r"a\nforged\u{1b}[2J")


def test_names_stay_text_in_summaries():
    path = write(INPUT.replace('"x"', f'"{NAME}"') + node("y" + NAME, "Relu", NAME))
    for arguments in (["convert", path, "-o", scratch_path(".tflite")], ["inspect", path]):
        printed = tf2lite(*arguments).stdout
        assert r"a\nforged" in printed and "\nforged" not in printed


def test_a_long_name_is_shortened():
    assert_refused(write(INPUT + node("n" * 1_000_000, "Relu", "x", "x")), "(Relu)")


def test_a_saved_model_is_cut_at_a_node_inside_its_functions():
    """What follows the cut has no lowering, and a node in a loop is no tensor of the model."""

    def model(x):
        with tf.name_scope("body"):
            features = tf.sin(x, name="features")
        total = tf.while_loop(lambda y: y[0] < 9, lambda y: [tf.add(y, 1, name="step")], [features])[0]
        return tf.strings.as_string(total)

    x = normal(3)
    source = harness.save(model, x)
    cut = harness.convert(source, "--outputs", "body/features")
    harness.compare(cut.path, [("serving_default", {"x0": x})], [{"body/features": np.sin(x)}])
    assert "outside loops" in harness.refusal(source, "--outputs", "step")
