"""The docs' links resolve, and their Python blocks run on a small model, as do those of 0.1.0."""

import multiprocessing
import re
import runpy
from pathlib import Path

import pytest

from ata_integrations.backends import local_engine
from ata_integrations.model import DEFAULT_MODEL
from tests.conftest import SMALL_MODEL_ID
from tests.test_notebooks import NOTEBOOK_PATHS, get_code_cells, read_notebook, use_small_model

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED_PAGES = sorted(ROOT.glob("tests/docs_0_1_0/*.md"))
PYTHON_BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)\n```$", re.M | re.S)
PRELOADED_MODULES = ["langchain.agents", "llama_index.core", "sentence_transformers"]
TIMEOUT_SECONDS = 900
SCRIPT_HEADER = """
import os
os.chdir({directory!r})
os.environ["ATA_HOME"] = {directory!r}
from tests.test_docs import replace_default_model
replace_default_model()
del os, replace_default_model
"""


def replace_default_model():
    """Load the small model wherever a page uses the default one."""
    get_engine = local_engine.get_shared_engine
    local_engine.get_shared_engine = lambda model, *settings: get_engine(
        SMALL_MODEL_ID if model == DEFAULT_MODEL else model, *settings
    )


def read_python_blocks(page):
    return PYTHON_BLOCK.findall(page.read_text())


def find_changed_released_pages():
    """Return the released pages whose code no current page or notebook starts with."""
    current = [read_python_blocks(page) for page in PAGES]
    current += [
        [cell.source for cell in get_code_cells(read_notebook(path))] for path in NOTEBOOK_PATHS
    ]
    return [
        page
        for page in RELEASED_PAGES
        for released in [read_python_blocks(page)]
        if all(blocks[: len(released)] != released for blocks in current)
    ]


def format_page_id(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", PAGES, ids=format_page_id)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", title.replace(" ", "-")) for title in titles]


def test_released_pages_have_python_blocks():
    assert len(RELEASED_PAGES) == 13
    assert all(map(read_python_blocks, RELEASED_PAGES))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [*filter(read_python_blocks, PAGES), *find_changed_released_pages()], ids=format_page_id
)
def test_python_blocks_run(page, tmp_path):
    script = tmp_path / "page.py"
    header = SCRIPT_HEADER.format(directory=str(tmp_path))
    script.write_text("\n".join([header, *map(use_small_model, read_python_blocks(page))]))

    # Pages set global state, so each needs a process. The fork server imports the libraries once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    process = context.Process(target=runpy.run_path, args=(str(script), None, "__main__"))
    process.start()
    try:
        process.join(TIMEOUT_SECONDS)
        assert process.exitcode == 0
    finally:
        process.kill()
