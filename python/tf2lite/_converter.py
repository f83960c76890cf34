"""A stand-in for `tf.lite.TFLiteConverter`, in both its TF2 and its TF1 form."""

import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import _export, _jax, _keras_files
from ._attributes import ALWAYS_SO, DEFAULTS
from ._functions import Model, convert, inspect
from ._settings import OpsSet, TargetSpec, name_of, names_of

INT16_OPS = OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8.name
# Options of `convert`, and the attributes that set them.
PER_TENSOR = {
    "per_tensor": "_experimental_disable_per_channel",
    "per_tensor_dense": "_experimental_disable_per_channel_quantization_for_dense_layers",
}


class TFLiteConverter:
    """Make one with a `from_` method, set its attributes, and call `convert`."""

    def __init__(self, model: Model, **options: Any) -> None:
        self._model = model
        self._options = options
        self.optimizations: Any = set()
        self.target_spec: Any = TargetSpec()
        self.representative_dataset: Any = None
        self.inference_input_type: Any = None
        self.inference_output_type: Any = None
        self.allow_custom_ops = False
        self.allow_narrowing = False
        self.min_snr: float | None = None
        self.feedback: dict[str, str] | None = None
        self._experimental_disable_per_channel = False
        self._experimental_disable_per_channel_quantization_for_dense_layers = False
        self._experimental_sparsify_model = False
        self.inference_type: Any = None
        self.quantized_input_stats: Mapping[str, tuple[float, float]] = {}
        self.default_ranges_stats: tuple[float, float] | None = None
        self.post_training_quantize = False
        self.target_ops: Any = None
        self._known = {*vars(self), "_known"}

    def __getattr__(self, name: str) -> Any:
        if name in ALWAYS_SO or name in DEFAULTS:
            return (DEFAULTS | ALWAYS_SO)[name]
        raise AttributeError(f"'TFLiteConverter' object has no attribute '{name}'")

    @classmethod
    def _exported(cls, export: Callable[[Path], list[str]], **options: Any) -> "TFLiteConverter":
        scratch = tempfile.mkdtemp(prefix="tf2lite-")
        converter = cls(Path(scratch) / "model", **options)
        weakref.finalize(converter, shutil.rmtree, scratch, ignore_errors=True)
        inputs = export(Path(scratch) / "model")
        converter._options["inputs"] = options.get("inputs") or inputs
        return converter

    @classmethod
    def from_saved_model(
        cls,
        saved_model_dir: Any,
        signature_keys: Iterable[str] | None = None,
        tags: Iterable[str] | None = None,
        *,
        input_arrays: Sequence[str] | None = None,
        input_shapes: Mapping[str, Any] | None = None,
        output_arrays: Sequence[str] | None = None,
        tag_set: Iterable[str] | None = None,
        signature_key: str | None = None,
    ) -> "TFLiteConverter":
        os.stat(saved_model_dir)
        signatures = [signature_key] if signature_key else list(signature_keys or [])
        cut = _cut(input_arrays, output_arrays, input_shapes)
        return cls(saved_model_dir, signature=signatures, tags=list(tags or tag_set or []), **cut)

    @classmethod
    def from_frozen_graph(
        cls,
        graph_def_file: Any,
        input_arrays: Sequence[str],
        output_arrays: Sequence[str],
        input_shapes: Mapping[str, Any] | None = None,
    ) -> "TFLiteConverter":
        os.stat(graph_def_file)
        return cls(graph_def_file, **_cut(input_arrays, output_arrays, input_shapes))

    @classmethod
    def from_keras_model(cls, model: Any) -> "TFLiteConverter":
        return cls._exported(lambda folder: _export.keras_model(model, folder))

    @classmethod
    def from_keras_model_file(
        cls,
        model_file: Any,
        input_arrays: Sequence[str] | None = None,
        input_shapes: Mapping[str, Any] | None = None,
        output_arrays: Sequence[str] | None = None,
        custom_objects: Any = None,
    ) -> "TFLiteConverter":
        os.stat(model_file)
        model = _keras_files.load(model_file, custom_objects)
        cut = _cut(input_arrays, output_arrays, input_shapes)
        return cls._exported(lambda folder: _export.keras_model(model, folder), **cut)

    @classmethod
    def from_concrete_functions(cls, funcs: Sequence[Any], trackable_obj: Any = None) -> "TFLiteConverter":
        return cls._exported(lambda folder: _export.concrete_functions(funcs, trackable_obj, folder))

    @classmethod
    def from_session(cls, sess: Any, input_tensors: Sequence[Any], output_tensors: Sequence[Any]) -> "TFLiteConverter":
        inputs = [tensor.name.removesuffix(":0") for tensor in input_tensors]
        outputs = [tensor.name.removesuffix(":0") for tensor in output_tensors]
        return cls(_export.frozen_session(sess, output_tensors), inputs=inputs, outputs=outputs)

    @classmethod
    def experimental_from_jax(
        cls, serving_funcs: Sequence[Callable[..., Any]], inputs: Sequence[Sequence[tuple[str, Any]]]
    ) -> "TFLiteConverter":
        if len(serving_funcs) != 1 or len(inputs) != 1:
            raise ValueError("experimental_from_jax needs a list of one function, and a list of one list of inputs")
        return cls(_jax.module_of_function(serving_funcs[0], inputs[0]))

    def get_input_arrays(self) -> list[str]:
        if self._options.get("inputs"):
            return list(self._options["inputs"])
        report = inspect(self._model, allow_custom_ops=True, allow_narrowing=True, **self._options)["model"]
        return [tensor["name"] for tensor in report["signatures"][0]["inputs"]] if report else []

    def convert(self) -> bytes:
        return convert(self._model, **self._convert_options()).content or b""

    def _convert_options(self) -> dict[str, Any]:
        for name in self._without_effect():
            warnings.warn(f"{name} has no effect in tf2lite", stacklevel=3)
        ops = names_of(self.target_spec.supported_ops if self.target_ops is None else self.target_ops)
        options = self._options | self._quantization(ops)
        options["allow_flex"] = "SELECT_TF_OPS" in ops
        options["flex_ops"] = sorted(self.target_spec.experimental_select_user_tf_ops)
        options["allow_custom_ops"] = bool(self.allow_custom_ops)
        options["allow_narrowing"] = bool(self.allow_narrowing)
        options["min_snr"] = self.min_snr
        options["sparse"] = self._experimental_sparsify_model or "EXPERIMENTAL_SPARSITY" in names_of(self.optimizations)
        options["feedback"] = self.feedback
        return options

    def _without_effect(self) -> list[str]:
        settings = vars(self).items()
        idle = DEFAULTS | ALWAYS_SO
        names = [name for name, value in settings if name not in self._known and idle.get(name, self) != value]
        extras = vars(self.target_spec).items()
        used = ("supported_", "experimental_select_user_tf_ops")
        names += [f"target_spec.{name}" for name, value in extras if value and not name.startswith(used)]
        chosen = names_of(self.optimizations) | names_of(self.target_spec.supported_ops)
        chosen |= names_of(self.target_spec.supported_types)
        return names + sorted(chosen & {"EXPERIMENTAL_STABLEHLO_OPS", "bfloat16"})

    def _quantization(self, ops: set[str]) -> dict[str, Any]:
        options = self._mode(ops)
        if self.inference_input_type is not None:
            options["input_type"] = name_of(self.inference_input_type)
        if self.inference_output_type is not None:
            options["output_type"] = name_of(self.inference_output_type)
        if options.get("input_type") in ("uint8", "int8") and "calibration" not in options:
            statistics = self.quantized_input_stats.items()
            options["input_range"] = {name: _range(options["input_type"], *both) for name, both in statistics}
        if "quantize" in options:
            options |= {option: bool(getattr(self, attribute)) for option, attribute in PER_TENSOR.items()}
        for name in self._idle_settings(options):
            warnings.warn(f"{name} has no effect with these settings", stacklevel=4)
        return options

    def _mode(self, ops: set[str]) -> dict[str, Any]:
        """The `quantize` option that the settings ask for, with the options that go with it."""
        if self._quantizes_by_ranges():
            dtype = name_of(self.inference_type)
            return {
                "quantize": "int8",
                "input_type": dtype,
                "output_type": dtype,
                "default_range": self.default_ranges_stats,
            }

        types = names_of(self.target_spec.supported_types)
        optimizes = bool(names_of(self.optimizations) - {"EXPERIMENTAL_SPARSITY"} or self.post_training_quantize)
        if optimizes and "float16" in types:
            return {"quantize": "float16"}

        dataset = self._dataset()
        wants_integers = INT16_OPS in ops or "TFLITE_BUILTINS_INT8" in ops or "int8" in types
        if wants_integers or (optimizes and (dataset is not None or self._is_quantization_aware())):
            return {
                "quantize": "int16x8" if INT16_OPS in ops else "int8",
                "calibration": dataset() if callable(dataset) else dataset,
                "integer_only": wants_integers and not ops & {"TFLITE_BUILTINS", "SELECT_TF_OPS"},
            }
        return {"quantize": "dynamic"} if optimizes else {}

    def _dataset(self) -> Any:
        return getattr(self.representative_dataset, "input_gen", self.representative_dataset)

    def _quantizes_by_ranges(self) -> bool:
        """TF1's way to ask for integers. Scripts that calibrate leave it in, and TF2 ignores it."""
        is_integer = name_of(self.inference_type) in ("uint8", "int8")
        return is_integer and bool(self.quantized_input_stats) and self._dataset() is None

    def _idle_settings(self, options: Mapping[str, Any]) -> list[str]:
        """Those that are set, but have not found their way into `options`."""
        mode = options.get("quantize")
        by_ranges = self._quantizes_by_ranges()
        is_float = self.inference_type is None or name_of(self.inference_type) == "float32"
        asks_for_float16 = "float16" in names_of(self.target_spec.supported_types)
        is_idle = {
            "representative_dataset": self._dataset() is not None and "calibration" not in options,
            "inference_type": not is_float and not by_ranges,
            "target_spec.supported_types": asks_for_float16 and mode != "float16",
            "quantized_input_stats": self.quantized_input_stats and not options.get("input_range"),
            "default_ranges_stats": self.default_ranges_stats and not by_ranges,
        }
        is_idle |= {attribute: getattr(self, attribute) and not mode for attribute in PER_TENSOR.values()}
        return [name for name, idle in is_idle.items() if idle]

    def _is_quantization_aware(self) -> bool:
        ops = inspect(self._model, **self._options)["tensorflow_ops"]
        return any(op.startswith(("FakeQuantWithMinMax", "QuantizeAndDequantize")) for op in ops)


def _range(dtype: str, mean: float, deviation: float) -> list[float]:
    if not deviation > 0:
        raise ValueError("quantized_input_stats needs a standard deviation above zero")
    lowest = -128 if dtype == "int8" else 0
    return [(lowest - mean) / deviation, (lowest + 255 - mean) / deviation]


def _cut(
    inputs: Sequence[str] | None, outputs: Sequence[str] | None, shapes: Mapping[str, Any] | None
) -> dict[str, Any]:
    known = {name: list(shape) for name, shape in (shapes or {}).items() if shape is not None}
    return {"inputs": list(inputs or []), "outputs": list(outputs or []), "shape": known}
