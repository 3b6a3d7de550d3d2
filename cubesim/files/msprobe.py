"""msprobe's dump.json, which lists each call's arguments and results and names their files in dump_tensor_data/."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cubesim.errors import CubeSimError, about, invalid
from cubesim.files.archive import open_archive
from cubesim.files.npy import read_npy
from cubesim.files.pt import read_pt
from cubesim.files.source import Source, open_source
from cubesim.files.stored import MAX_RANK, Stored, choose, damaged, flatten, header_shape, json_object
from cubesim.formats.catalog import BFLOAT16, FLOAT32
from cubesim.formats.convert import cast
from cubesim.json_fields import typed

_INDEX, _MODULES, _STACKS, _FOLDER = "dump.json", "construct.json", "stack.json", "dump_tensor_data"
_READERS = {".pt": read_pt, ".npy": read_npy}
_STATISTICS = ("Max", "Min", "Mean", "Norm")
# How msprobe spells the parts of a call in its files' names.
_PARTS = {"input_args": "input", "input_kwargs": "kwargs"}
_CALLS_START, _NAME = re.compile(r'"data"\s*:\s*(?=\{)'), re.compile(r'\s*[{,]\s*"([^"]*)"\s*:\s*')


@dataclass(frozen=True)
class DumpedTensor:
    """A tensor as dump.json lists it. Its data stays on disk until `load`."""

    dtype: str  # as msprobe spells it, such as "torch.bfloat16"
    shape: tuple[int, ...]
    statistics: Mapping[str, Any]  # Max, Min, Mean and Norm
    requires_grad: bool
    folder: Path
    file_name: str | None
    sharded: bool = False  # this rank's part of a DTensor

    @property
    def saved(self) -> bool:
        return self.file_name is not None and Path(self.file_name).suffix in _READERS

    def load(self, mmap: bool = False) -> np.ndarray:
        name = str(self.file_name)
        if not self.saved:
            raise invalid("it was not saved; msprobe saves no tensors in statistics mode, and no FRACTAL_NZ ones")
        if Path(name).name != name or not name.isprintable():
            raise damaged(f"the data_name {name!r:.80} is not a plain file name")
        if not (file := self.folder / name).is_file():
            raise invalid(f"its data should be in {_FOLDER}/{name}, which is not there")
        with about(name), open_source(file, mapped=mmap) as source:
            x = _READERS[file.suffix](source).data
        if x.shape != self.shape:
            raise damaged(f"{name} has shape {x.shape}, but is listed with {self.shape!r:.80}")
        widened = x.dtype == FLOAT32.dtype and self.dtype.lower().endswith(BFLOAT16.name)  # as MindSpore saves it
        return cast(x, BFLOAT16) if widened else x

    def check_sums(self) -> None:
        """Refuse a .pt file whose bytes have changed since it was written. Torch's loader does not look."""
        if self.saved and (file := self.folder / str(self.file_name)).suffix == ".pt":
            with about(self.file_name), open_archive(file) as archive:
                if all(member.CRC for member in archive.infolist() if member.file_size) and archive.testzip():
                    raise damaged("its checksum is wrong")


@dataclass(frozen=True)
class DumpedCall:
    """A forward or backward call. `parts` holds plain values, lists, dicts and `DumpedTensor`s.

    They are under "input", "kwargs", "output" and, for a module, "parameters". A backward call's inputs are the
    gradients of the forward call's outputs. A value that msprobe only describes stays the dict that it wrote.
    """

    name: str
    parts: Mapping[str, Any]

    def tensors(self) -> dict[str, DumpedTensor]:
        """By the key that `load` takes, such as "Functional.linear.0.forward.input.0"."""
        return flatten({self.name: dict(self.parts)}, lambda item: isinstance(item, DumpedTensor))


class Dump(Mapping[str, DumpedCall]):
    """The calls of one step and rank by name, in the order of their recording. The file is parsed once.

    With `salvage`, a file that breaks off gives the calls before the break, and `truncated` is set.
    """

    def __init__(self, path: Path, content: bytes, salvage: bool = False) -> None:
        self.truncated = False
        try:
            document = json_object(content)
        except CubeSimError:
            if not (salvage and (document := _whole_calls(content))):
                raise
            self.truncated = True
        if not isinstance(document.get("data"), dict):
            raise invalid("it is not an msprobe dump.json, which lists calls under 'data'")
        self.path, self._entries = path, document["data"]
        self.task, self.level, self.framework = (document.get(key) for key in ("task", "level", "framework"))

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __getitem__(self, name: str) -> DumpedCall:
        entry, folder = typed(self._entries[name], dict, f"call {name!r:.80}"), self.path.parent / _FOLDER
        return DumpedCall(name, {_PARTS.get(part, part): _decoded(item, folder) for part, item in entry.items()})

    @cached_property
    def modules(self) -> Mapping[str, Any]:
        """The call of the module in which each call was made, if construct.json tells."""
        # Under Megatron the module comes with the number of its micro-batch.
        listed = _optional(self.path.with_name(_MODULES))
        return {name: item[0] if isinstance(item, list) and item else item for name, item in listed.items()}

    def files(self) -> list[str]:
        """The names of the tensor files, whether or not a call lists them."""
        folder = self.path.with_name(_FOLDER)
        return os.listdir(folder) if folder.is_dir() else []


def read_dump(path: str | os.PathLike[str], salvage: bool = False) -> Dump:
    with about(path), open_source(Path(path)) as source:
        return Dump(source.path, source.content(), salvage)


def read_stack(dump_path: Path, name: str) -> list[str]:
    """The Python frames of a forward call, the innermost first, if stack.json has them."""
    for key, item in _optional(dump_path.with_name(_STACKS)).items():
        match item:
            case [list(names), list(frames)] if name in names:  # calls with one stack share an entry
                return list(map(str, frames))
            case list(frames) if key == name:
                return list(map(str, frames))
    return []


def find_dumps(path: str | os.PathLike[str]) -> list[Path]:
    """The file itself, or each dump.json below a folder, by step and then by rank."""
    if not Path(path).exists():
        raise invalid(f"there is no file or folder {os.fspath(path)}")
    if not Path(path).is_dir():
        return [Path(path)]
    found = sorted(Path(path).rglob(_INDEX), key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(20), str(each)))
    if not found:
        raise invalid(f"there is no {_INDEX} in {os.fspath(path)} or below it")
    return found


def read_msprobe(source: Source) -> Stored:
    """The key is a tensor's place in its call, or the name of its file with or without the suffix."""
    dump = Dump(source.path, source.content())
    tensors = {key: tensor for call in dump.values() for key, tensor in call.tensors().items()}
    by_file = {name: x for x in tensors.values() if x.file_name for name in (x.file_name, Path(x.file_name).stem)}
    key = source.key if source.key in by_file else choose(tensors, source.key)
    with about(repr(key)):
        return Stored((by_file | tensors)[str(key)].load(source.mapped))


def _optional(path: Path) -> dict[str, Any]:
    with about(path):
        return json_object(path.read_bytes().strip() or b"{}") if path.is_file() else {}


def _whole_calls(content: bytes) -> dict[str, Any]:
    """The start of a dump.json, up to the first call that is not whole. Empty if there is none."""
    text, calls, decoder = content.decode(errors="replace"), {}, json.JSONDecoder()
    document = {}
    with suppress(ValueError, RecursionError):
        if start := _CALLS_START.search(text):
            document, position = json.loads(text[: start.end()] + "{}}"), start.end()
            while name := _NAME.match(text, position):
                calls[name[1]], position = decoder.raw_decode(text, name.end())
    return document | {"data": calls} if calls else {}


def _decoded(item: Any, folder: Path, level: int = 0) -> Any:
    if level > MAX_RANK:
        raise damaged(f"an argument is nested more than {MAX_RANK} deep")
    match item:
        case {"dtype": str(dtype), "shape": list(shape)}:
            statistics, name = {key: item[key] for key in _STATISTICS if key in item}, item.get("data_name")
            wanted = item.get("requires_grad") is True
            name = name if type(name) is str else None
            return DumpedTensor(dtype, header_shape(shape), statistics, wanted, folder, name, "placements" in item)
        case {"type": "slice", "value": [start, stop, step]}:
            return slice(start, stop, step)
        case {"type": str(), "value": value}:
            return value
        case dict():
            return {key: _decoded(each, folder, level + 1) for key, each in item.items()}
        case list():
            return [_decoded(each, folder, level + 1) for each in item]
    return item
