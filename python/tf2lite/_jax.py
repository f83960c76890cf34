"""Gets StableHLO out of JAX's objects, with the caller's JAX."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol, runtime_checkable


@runtime_checkable
class Exported(Protocol):
    """What `jax.export.export` gives."""

    @property
    def mlir_module_serialized(self) -> bytes: ...


def _export(function: Callable[..., Any], arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    jax = importlib.import_module("jax")
    export = importlib.import_module("jax.export").export
    return export(jax.jit(function, keep_unused=True), platforms=["cpu"])(*arguments, **keywords)


def module_of(exported: Any) -> bytes:
    """A module for several platforms does not say which is which, so it is exported again for the CPU alone."""
    if len(exported.platforms) > 1:
        jax = importlib.import_module("jax")
        inputs = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in exported.in_avals]
        exported = _export(exported.call, *exported.in_tree.unflatten(inputs))
    return bytes(exported.mlir_module_serialized)


def module_of_function(function: Callable[..., Any], inputs: Sequence[tuple[str, Any]]) -> bytes:
    """`inputs` are the name and an example of each argument."""

    def named(*arguments: Any) -> Any:
        return function(*arguments)

    # JAX names a module's inputs after the parameters.
    if all(name.isidentifier() for name, _ in inputs):
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name, _ in inputs]
        named.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return module_of(_export(named, [example for _, example in inputs], {}))
