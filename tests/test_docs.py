"""Every Python block in the docs is a program that runs, or an excerpt of an example that other tests run."""

import importlib
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SUBMODULES = ["agents", "durable", "inspection", "lowlevel", "remote", "testing"]
PUBLIC_MODULES = ["uvactor", "uvactor_servers", *(f"uvactor.{name}" for name in SUBMODULES)]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCKS = {
    f"{page.name}:{number}": textwrap.dedent(block)
    for page in PAGES
    for number, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL), 1)
}


def strip_indentation(code):
    return "\n".join(line.strip() for line in code.strip().splitlines())


@pytest.mark.parametrize("block_id", BLOCKS)
def test_a_snippet_runs_or_quotes_an_example(block_id, tmp_path):
    examples = (strip_indentation(path.read_text()) for path in ROOT.glob("examples/**/*.py"))
    if not any(strip_indentation(BLOCKS[block_id]) in example for example in examples):
        (tmp_path / "snippet.py").write_text(BLOCKS[block_id])
        process = subprocess.run(
            [sys.executable, "snippet.py"], cwd=tmp_path, capture_output=True, text=True, timeout=60
        )
        assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_every_public_name_is_documented(module_name):
    module = importlib.import_module(module_name)
    all_docs = "".join(page.read_text() for page in PAGES)
    assert [name for name in module.__all__ if not re.search(rf"\b{name}\b", all_docs)] == []
