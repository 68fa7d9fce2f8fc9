"""The examples of the manual run as they are written. Those of one page share their variables."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^( *)```python\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def program_of(page):
    """The page with all but its examples blanked out, so that a traceback gives the page's line numbers."""
    text, lines = page.read_text("utf-8"), []
    for example in EXAMPLE.finditer(text):
        lines += [""] * (text.count("\n", 0, example.start(2)) - len(lines))
        lines += [line.removeprefix(example[1]) for line in example[2].splitlines()]
    return "\n".join(lines)


@pytest.mark.parametrize("page", [page for page in PAGES if program_of(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path):
    # A file, since compiling reads the source of functions. A process, since examples change global settings.
    (tmp_path / "examples.py").write_text(program_of(page), "utf-8")
    # The guide to the op table imports it.
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": path}, "timeout": 300}
    done = subprocess.run([sys.executable, "examples.py"], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)[^)]*\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
