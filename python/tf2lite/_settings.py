"""The enums and small classes with which `tf.lite` scripts configure a conversion."""

import enum
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any


class Optimize(enum.Enum):
    DEFAULT = "DEFAULT"
    OPTIMIZE_FOR_SIZE = "OPTIMIZE_FOR_SIZE"
    OPTIMIZE_FOR_LATENCY = "OPTIMIZE_FOR_LATENCY"
    EXPERIMENTAL_SPARSITY = "EXPERIMENTAL_SPARSITY"


class OpsSet(enum.Enum):
    TFLITE_BUILTINS = "TFLITE_BUILTINS"
    SELECT_TF_OPS = "SELECT_TF_OPS"
    TFLITE_BUILTINS_INT8 = "TFLITE_BUILTINS_INT8"
    EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8 = (
        "EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8"
    )
    EXPERIMENTAL_STABLEHLO_OPS = "EXPERIMENTAL_STABLEHLO_OPS"


class TargetSpec:
    def __init__(
        self,
        supported_ops: Iterable[Any] | None = None,
        supported_types: Iterable[Any] | None = None,
        experimental_select_user_tf_ops: Iterable[str] | None = None,
        experimental_supported_backends: Iterable[str] | None = None,
    ) -> None:
        self.supported_ops: Any = {OpsSet.TFLITE_BUILTINS} if supported_ops is None else supported_ops
        self.supported_types: Any = supported_types or set()
        self.experimental_select_user_tf_ops: Any = experimental_select_user_tf_ops or set()
        self.experimental_supported_backends: Any = experimental_supported_backends or set()


class RepresentativeDataset:
    def __init__(self, input_gen: Callable[[], Iterable[Any]]) -> None:
        self.input_gen = input_gen


constants = SimpleNamespace(
    FLOAT="float32",
    FLOAT16="float16",
    INT8="int8",
    INT16="int16",
    INT32="int32",
    INT64="int64",
    QUANTIZED_UINT8="uint8",
    STRING="string",
    TFLITE="TFLITE",
    GRAPHVIZ_DOT="GRAPHVIZ_DOT",
)


def name_of(value: Any) -> str:
    """The name of an enum member or a dtype, whether it is ours, TensorFlow's or NumPy's."""
    return str(getattr(value, "name", None) or getattr(value, "__name__", value))


def names_of(values: Any) -> set[str]:
    """Scripts give a list, a set or one bare value."""
    several = isinstance(values, list | tuple | set | frozenset)
    return {name_of(value) for value in (values if several else [values]) if value is not None}
