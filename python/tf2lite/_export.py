"""Exports live TensorFlow and Keras objects to files. Nothing else in conversion uses the caller's TensorFlow."""

import contextlib
import importlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any


def _is_keras_3(model: Any) -> bool:
    packages = {base.__module__.partition(".")[0] for base in type(model).__mro__}
    if "keras" not in packages:
        return False
    major = importlib.import_module("keras").__version__.partition(".")[0]
    return int(major) >= 3


def _in_order(folder: Path, *candidates: list[str]) -> list[str]:
    """The inputs of an export in the caller's order, which a signature does not record.

    That is the first of `candidates` that names just the default signature's inputs. Empty if none does.
    """
    saved = importlib.import_module("tensorflow.core.protobuf.saved_model_pb2").SavedModel()
    saved.ParseFromString((folder / "saved_model.pb").read_bytes())
    names = sorted(saved.meta_graphs[0].signature_def["serving_default"].inputs)
    # A comma would split a name in two.
    if len(names) < 2 or any("," in name for name in names):
        return []
    return next((candidate for candidate in candidates if sorted(candidate) == names), [])


def keras_model(model: Any, folder: Path) -> list[str]:
    """Returns the names of the inputs in the model's order, where that matters and is known."""
    if _is_keras_3(model):
        # The export prints a summary.
        with contextlib.redirect_stdout(io.StringIO()):
            model.export(str(folder))
    else:
        model.save(str(folder), save_format="tf", include_optimizer=False)

    tensor_names = [tensor.name for tensor in getattr(model, "inputs", None) or []]
    return _in_order(folder, list(getattr(model, "input_names", None) or []), tensor_names)


def concrete_functions(functions: Sequence[Any], trackable: Any, folder: Path) -> list[str]:
    """Returns the names of a single function's inputs in the order of its arguments, as `keras_model` does."""
    tf = importlib.import_module("tensorflow")
    if not functions or not all(hasattr(function, "graph") for function in functions):
        raise ValueError(
            "from_concrete_functions needs a list of concrete functions; call get_concrete_function() first"
        )

    module = tf.Module()
    # The functions know their own variables, whichever Keras made them. Only tables and assets need `trackable`.
    module.held = [variable for function in functions for variable in function.variables]
    module.owner = None if _is_keras_3(trackable) else trackable

    keys = ["serving_default"] if len(functions) == 1 else [function.graph.name for function in functions]
    tf.saved_model.save(module, str(folder), signatures=dict(zip(keys, functions, strict=True)))

    if len(functions) > 1:
        return []
    arguments = functions[0].inputs[: len(functions[0].inputs) - len(functions[0].captured_inputs)]
    given_names = [tensor.op.node_def.attr["_user_specified_name"].s.decode() for tensor in arguments]
    return _in_order(folder, given_names, [tensor.op.name for tensor in arguments])


def frozen_session(session: Any, outputs: Sequence[Any]) -> bytes:
    graph_util = importlib.import_module("tensorflow").compat.v1.graph_util
    output_nodes = [tensor.op.name for tensor in outputs]
    frozen = graph_util.convert_variables_to_constants(session, session.graph_def, output_nodes)
    return bytes(frozen.SerializeToString())
