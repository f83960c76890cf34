"""Stand-ins for the tools in `tf.lite.experimental`."""

import csv
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import IO, Any

from ._converter import TFLiteConverter
from ._functions import convert, diff, inspect

__all__ = ["Analyzer", "QuantizationDebugOptions", "QuantizationDebugger"]


class Analyzer:
    @staticmethod
    def analyze(model_path: Any = None, model_content: bytes | None = None, gpu_compatibility: bool = False) -> None:
        """Prints a file's ops, their costs and its signatures, as `tf2lite inspect` does."""
        if model_path is None and model_content is None:
            raise ValueError("analyze needs model_path or model_content")
        content = Path(model_path).read_bytes() if model_content is None else model_content
        ops = inspect(content)["model"]["ops"]
        with tempfile.TemporaryDirectory(prefix="tf2lite-") as scratch:
            (Path(scratch) / "model.tflite").write_bytes(content)
            for flags in (["--graph"], []):
                command = [sys.executable, "-m", "tf2lite", "inspect", "model.tflite", *flags]
                print(subprocess.check_output(command, cwd=scratch, encoding="utf-8"))
        if gpu_compatibility:
            print(_gpu_verdict(content, ops))


def _gpu_verdict(content: bytes, ops: Mapping[str, int]) -> str:
    on_gpu = inspect(content, target="gpu")
    if on_gpu["blocked_by"]:
        return f"Not for the GPU delegate: {on_gpu['blocked_by']}"
    if on_gpu["model"]["ops"] != ops:
        return "For the GPU delegate, convert the file with --target gpu, which changes some ops."
    return "The GPU delegate takes every op."


class QuantizationDebugOptions:
    def __init__(
        self,
        *,
        denylisted_ops: Iterable[str] | None = None,
        denylisted_nodes: Iterable[str] | None = None,
        **others: Any,
    ) -> None:
        self.denylisted_ops = list(denylisted_ops or [])
        self.denylisted_nodes = list(denylisted_nodes or [])
        for name in (name for name, value in others.items() if value):
            warnings.warn(f"{name} has no effect in tf2lite", stacklevel=2)


class QuantizationDebugger:
    """Quantizes with some ops left in float, and measures each layer against the float model."""

    def __init__(
        self,
        *,
        converter: TFLiteConverter,
        debug_dataset: Callable[[], Iterable[Any]],
        debug_options: QuantizationDebugOptions | None = None,
    ) -> None:
        denied = debug_options or QuantizationDebugOptions()
        self._converter = converter
        self._dataset = debug_dataset
        self._options = converter._convert_options()
        self._options["keep_float"] = denied.denylisted_ops + denied.denylisted_nodes
        self._quantized = convert(converter._model, **self._options)
        self.layer_statistics: dict[str, dict[str, float]] = {}

    def get_nondebug_quantized_model(self) -> bytes:
        return self._quantized.content or b""

    def run(self) -> None:
        allowances = {key: value for key, value in self._options.items() if key.startswith("allow_")}
        plain = convert(self._converter._model, **self._converter._options, **allowances).content or b""
        with tempfile.TemporaryDirectory(prefix="tf2lite-") as scratch:
            self._save_samples(Path(scratch))
            comparison = diff(plain, self.get_nondebug_quantized_model(), numeric=True, data=os.fspath(scratch))
        self.layer_statistics = {
            layer["name"]: {"max_abs_error": layer["max_error"], "snr_db": layer["snr_db"]}
            for layer in comparison["layers"]
        }

    def layer_statistics_dump(self, file: IO[str]) -> None:
        writer = csv.DictWriter(file, ["tensor_name", "max_abs_error", "snr_db"])
        writer.writeheader()
        writer.writerows({"tensor_name": name, **row} for name, row in self.layer_statistics.items())

    def _save_samples(self, folder: Path) -> None:
        import numpy as np

        names = self._converter.get_input_arrays()
        for number, sample in enumerate(self._dataset()):
            arrays = sample if isinstance(sample, Mapping) else dict(zip(names, sample, strict=True))
            np.savez(folder / f"{number:06}.npz", **arrays)


def __getattr__(name: str) -> Any:
    """What goes with the interpreter comes from the runtime that is installed."""
    if name in ("load_delegate", "OpResolverType"):
        from . import _runtimes

        return getattr(sys.modules[_runtimes.interpreter_class().__module__], name)
    raise AttributeError(f"module 'tf2lite.experimental' has no attribute '{name}'")
