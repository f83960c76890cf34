from collections.abc import Iterator, Sequence
from os import PathLike

_Path = str | PathLike[str]
_Model = _Path | bytes
_Sample = list[tuple[str, str, tuple[int, ...], bytes]]

class ConverterError(Exception): ...

def convert(
    model: _Model, out: _Path | None, c_array: _Path | None, flags: Sequence[str], samples: Iterator[_Sample] | None
) -> tuple[bytes | None, str]: ...
def compare(
    models: Sequence[_Model], verifies: bool, numeric: bool, data: _Path | None, flags: Sequence[str]
) -> str: ...
def inspect(model: _Model, flags: Sequence[str]) -> str: ...
def main(arguments: Sequence[str]) -> int: ...
