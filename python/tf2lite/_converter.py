"""A stand-in for `tf.lite.TFLiteConverter`, in both its TF2 and its TF1 form."""

import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from . import _export, _keras_files
from ._functions import Model, convert, inspect
from ._settings import OpsSet, TargetSpec, name_of, names_of

INT16_OPS = OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8.name
# tf2lite always behaves as these values ask, so they call for no warning.
ALWAYS_SO = {
    "experimental_new_converter": True,
    "experimental_new_quantizer": True,
    "experimental_enable_resource_variables": True,
    "_experimental_lower_tensor_list_ops": True,
    "_experimental_default_to_single_batch_in_tensor_list_ops": False,
    "unfold_batchmatmul": False,
    "change_concat_input_ranges": False,
    "reorder_across_fake_quant": False,
    "exclude_conversion_metadata": True,
    "output_format": "TFLITE",
}


class TFLiteConverter:
    """Make one with a `from_` method, set its attributes, and call `convert`."""

    def __init__(self, model: Model, **options: Any) -> None:
        self._model, self._options = model, options
        self.optimizations: Any = set()
        self.target_spec: Any = TargetSpec()
        self.representative_dataset: Any = None
        self.inference_input_type: Any = None
        self.inference_output_type: Any = None
        self.allow_custom_ops = False
        self.allow_narrowing = False
        self._experimental_disable_per_channel = False
        self._experimental_disable_per_channel_quantization_for_dense_layers = False
        self.inference_type: Any = None
        self.quantized_input_stats: Mapping[str, tuple[float, float]] = {}
        self.default_ranges_stats: tuple[float, float] | None = None
        self.post_training_quantize = False
        self.target_ops: Any = None
        self._known = {*vars(self), "_known"}

    def __getattr__(self, name: str) -> Any:
        if name in ALWAYS_SO:
            return ALWAYS_SO[name]
        raise AttributeError(f"'TFLiteConverter' object has no attribute '{name}'")

    @classmethod
    def _exported(cls, export: Callable[[Path], None], **options: Any) -> "TFLiteConverter":
        scratch = tempfile.mkdtemp(prefix="tf2lite-")
        converter = cls(Path(scratch) / "model", **options)
        weakref.finalize(converter, shutil.rmtree, scratch, ignore_errors=True)
        export(Path(scratch) / "model")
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
        inputs, outputs = (
            [tensor.name.removesuffix(":0") for tensor in side] for side in (input_tensors, output_tensors)
        )
        return cls(_export.frozen_session(sess, output_tensors), inputs=inputs, outputs=outputs)

    def get_input_arrays(self) -> list[str]:
        if self._options.get("inputs"):
            return list(self._options["inputs"])
        report = inspect(self._model, allow_custom_ops=True, allow_narrowing=True, **self._options)["model"]
        return [tensor["name"] for tensor in report["signatures"][0]["inputs"]] if report else []

    def convert(self) -> bytes:
        for name in self._without_effect():
            warnings.warn(f"{name} has no effect in tf2lite", stacklevel=2)
        ops = names_of(self.target_spec.supported_ops if self.target_ops is None else self.target_ops)
        options = self._options | self._quantization(ops)
        options |= {"allow_flex": "SELECT_TF_OPS" in ops, "allow_custom_ops": bool(self.allow_custom_ops)}
        options["allow_narrowing"] = bool(self.allow_narrowing)
        return convert(self._model, **options).content or b""

    def _without_effect(self) -> list[str]:
        settings = vars(self).items()
        names = [name for name, value in settings if name not in self._known and ALWAYS_SO.get(name, self) != value]
        extras = vars(self.target_spec).items()
        names += [f"target_spec.{name}" for name, value in extras if value and not name.startswith("supported_")]
        chosen = names_of(self.optimizations) | names_of(self.target_spec.supported_ops)
        chosen |= names_of(self.target_spec.supported_types)
        return names + sorted(chosen & {"EXPERIMENTAL_SPARSITY", "EXPERIMENTAL_STABLEHLO_OPS", "bfloat16"})

    def _quantization(self, ops: set[str]) -> dict[str, Any]:
        types, inference_type = names_of(self.target_spec.supported_types), name_of(self.inference_type)
        optimizes = bool(names_of(self.optimizations) - {"EXPERIMENTAL_SPARSITY"} or self.post_training_quantize)
        dataset = getattr(self.representative_dataset, "input_gen", self.representative_dataset)
        # TF1's way to ask for integers; scripts that calibrate leave it in, and TF2 ignores it.
        by_ranges = inference_type in ("uint8", "int8") and bool(self.quantized_input_stats) and dataset is None
        wants_integers = INT16_OPS in ops or "TFLITE_BUILTINS_INT8" in ops or "int8" in types
        ports = {"input_type": self.inference_input_type, "output_type": self.inference_output_type}
        options: dict[str, Any] = {k: name_of(v) for k, v in ports.items() if v is not None}
        if by_ranges:
            options = {"input_type": inference_type, "output_type": inference_type, **options}
            options["default_range"] = self.default_ranges_stats
            mode = "int8"
        elif optimizes and "float16" in types:
            mode = "float16"
        elif wants_integers or (optimizes and (dataset is not None or self._is_quantization_aware())):
            mode = "int16x8" if INT16_OPS in ops else "int8"
            options["calibration"] = dataset() if callable(dataset) else dataset
            options["integer_only"] = wants_integers and not ops & {"TFLITE_BUILTINS", "SELECT_TF_OPS"}
        else:
            mode = "dynamic" if optimizes else ""
        if options.get("input_type") in ("uint8", "int8") and "calibration" not in options:
            options["input_range"] = {
                k: _range(options["input_type"], *v) for k, v in self.quantized_input_stats.items()
            }
        per_tensor = {
            "per_tensor": "_experimental_disable_per_channel",
            "per_tensor_dense": "_experimental_disable_per_channel_quantization_for_dense_layers",
        }
        idle = {
            "representative_dataset": dataset is not None and "calibration" not in options,
            "inference_type": self.inference_type is not None and inference_type != "float32" and not by_ranges,
            "target_spec.supported_types": "float16" in types and mode != "float16",
            "quantized_input_stats": self.quantized_input_stats and not options.get("input_range"),
            "default_ranges_stats": self.default_ranges_stats and not by_ranges,
        } | {name: getattr(self, name) and not mode for name in per_tensor.values()}
        for name in filter(idle.get, idle):
            warnings.warn(f"{name} has no effect with these settings", stacklevel=3)
        if mode:
            options |= {"quantize": mode} | {option: bool(getattr(self, name)) for option, name in per_tensor.items()}
        return options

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
