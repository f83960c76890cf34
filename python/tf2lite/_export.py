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


def keras_model(model: Any, folder: Path) -> None:
    if _is_keras_3(model):
        # The export prints a summary.
        with contextlib.redirect_stdout(io.StringIO()):
            model.export(str(folder))
    else:
        model.save(str(folder), save_format="tf", include_optimizer=False)


def concrete_functions(functions: Sequence[Any], trackable: Any, folder: Path) -> None:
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


def frozen_session(session: Any, outputs: Sequence[Any]) -> bytes:
    graph_util = importlib.import_module("tensorflow").compat.v1.graph_util
    output_nodes = [tensor.op.name for tensor in outputs]
    frozen = graph_util.convert_variables_to_constants(session, session.graph_def, output_nodes)
    return bytes(frozen.SerializeToString())
