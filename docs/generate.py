"""Rewrite the generated sections of the docs from the code: `python docs/generate.py`."""

import inspect
import re
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from cubesim.atomic import atomic_write
from cubesim.hardware.evidence import Evidence

SECTION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
MODULES = ("", ".vector", ".layouts", ".schedules", ".testing", ".testing.strategies", ".torch", ".catlass", ".atk")
DESCRIBED_IN_GUIDES = (".vector", ".layouts", ".schedules", ".testing.strategies", ".catlass", ".atk")


def table(columns: list[str], rows: Iterable[Iterable[str]]) -> Iterator[str]:
    yield f"| {' | '.join(columns)} |"
    yield "|---" * len(columns) + "|"
    for row in rows:
        yield f"| {' | '.join(cell.replace('|', '&#124;') for cell in row)} |"


def levels() -> Iterator[str]:
    return table(["Level", "Meaning"], ((level, level.meaning) for level in Evidence))


def _parameters(item: Any) -> str:
    if inspect.isclass(item) and issubclass(item, (BaseException, int, str)):
        return ""
    signature = inspect.signature(item)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    text = str(signature.replace(parameters=bare, return_annotation=signature.empty))
    text = re.sub(r"<\w+\.\w+: ('\w+')>", r"\1", text)  # an enum member is given by its word
    return re.sub(r"<[^>]*>", "...", text)


def api() -> Iterator[str]:
    for suffix in MODULES:
        module = import_module(f"cubesim{suffix}")
        names = getattr(module, "__all__", None) or [
            name
            for name, item in vars(module).items()
            if not name.startswith("_") and getattr(item, "__module__", None) == module.__name__
        ]
        yield from (f"## `cubesim{suffix}`", "")
        for name in names:
            item = getattr(module, name)
            if callable(item):
                summary = " ".join((inspect.getdoc(item) or "").split("\n\n")[0].split())
                summary = "" if summary.startswith(f"{name}(") else summary  # a dataclass's automatic docstring
                line = f"- **`{name}`**`{_parameters(item)}`".replace("``", "")
                yield line if suffix in DESCRIBED_IN_GUIDES else f"{line}  \n  {summary}"
        yield ""


def regenerated(text: str) -> str:
    sections = {"levels": levels, "api": api}
    return SECTION.sub(lambda match: match[1] + "\n".join(sections[match[2]]()).rstrip() + "\n" + match[3], text)


if __name__ == "__main__":
    for page in Path(__file__).parent.rglob("*.md"):
        text = regenerated(page.read_text(encoding="utf-8"))
        with atomic_write(page) as stream:
            stream.write(text.encode())
