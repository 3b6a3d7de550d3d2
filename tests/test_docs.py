"""Every example in the docs runs, every link leads somewhere, and generated sections are current."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cubesim.cli import main
from tests.torch.triage.dumps import Recorder

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
TRITON_PAGE = ROOT / "docs" / "guides" / "triton.md"  # run by tests/triton
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(page):
    return page.read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"^```(python|console)\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)


def run_examples(page):
    """In the working directory. A block whose first line is `# NAME.py` is only saved under that name."""
    namespace = {"__name__": "example"}
    if "cubesim triage dump/" in read(page):
        recorder = Recorder(Path("dump"))
        recorder.call("Functional.linear", torch.randn(4, 32).half(), torch.randn(8, 32).half())
        recorder.write()
    for index, (language, text) in enumerate(examples(page)):
        if language == "console":
            for command in re.findall(r"^\$ cubesim (.*)", text.replace("\\\n", " "), re.MULTILINE):
                assert cubesim_command(shlex.split(command, comments=True)) == command.endswith("# fails"), command
            for command in re.findall(r"^\$ (pytest .*)", text, re.MULTILINE):
                subprocess.run([sys.executable, "-m", *shlex.split(command)], check=True)
        elif named := re.match(r"# (\w+\.py)\n", text):
            Path(named[1]).write_text(text, encoding="utf-8")
        else:
            path = Path(f"example{index}.py").resolve()  # Triton and the budget read the source
            path.write_text(text, encoding="utf-8")
            exec(compile(text, path, "exec"), namespace)


def cubesim_command(words):
    if words[0] == "run":  # it adds a device to torch for good
        return subprocess.run([sys.executable, "-m", "cubesim", *words]).returncode
    return main(words)


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p) and p != TRITON_PAGE], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


def test_the_readme_shows_what_its_command_prints(capsys):
    command, shown = re.search(r"bin/cubesim (.*?)\n```\s+```text\n(.*?)```", read(PAGES[0]), re.DOTALL).groups()
    assert main(command.split()) == 0
    printed = iter(line.split() for line in capsys.readouterr().out.splitlines())
    assert all(line.split() in printed for line in shown.splitlines())


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", read(page), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_generated_sections_are_current():
    regenerated = runpy.run_path(str(ROOT / "docs" / "generate.py"))["regenerated"]
    stale = [page.name for page in PAGES if regenerated(read(page)) != read(page)]
    assert not stale, "run python docs/generate.py"
