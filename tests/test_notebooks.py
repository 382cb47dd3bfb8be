"""The notebooks run from top to bottom, and are saved with clean outputs."""

import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.conftest import SMALL_MODEL_ID

NOTEBOOK_DIRECTORY = Path(__file__).parents[1] / "notebooks"
NOTEBOOK_PATHS = sorted(NOTEBOOK_DIRECTORY.glob("*.ipynb"))
MODEL_LINE = re.compile(r'^MODEL = "[^"]+"', re.MULTILINE)


@pytest.fixture(params=NOTEBOOK_PATHS, ids=lambda path: path.stem)
def notebook(request):
    return read_notebook(request.param)


def read_notebook(path):
    return nbformat.read(path, as_version=4)


def use_small_model(source):
    return MODEL_LINE.sub(f'MODEL = "{SMALL_MODEL_ID}"', source)


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def test_saved_outputs_come_from_one_clean_run(notebook):
    cells = get_code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell.outputs]
    assert outputs
    assert not [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"]
    assert "site-packages" not in json.dumps(outputs)


def test_relative_links_resolve(notebook):
    markdown = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    links = re.findall(r"\]\(([^)#]+)", markdown)
    assert "../docs/quality.md" in links
    assert [link for link in links if not (NOTEBOOK_DIRECTORY / link).exists()] == []


@pytest.mark.slow
def test_notebook_runs_on_small_model(notebook, tmp_path, monkeypatch):
    monkeypatch.setenv("ATA_HOME", str(tmp_path))  # One notebook stores a profile.
    [cell] = [cell for cell in get_code_cells(notebook) if MODEL_LINE.search(cell.source)]
    cell.source = use_small_model(cell.source)
    has_output = [bool(cell.outputs) for cell in get_code_cells(notebook)]

    NotebookClient(notebook, timeout=600).execute(cwd=str(tmp_path))

    for cell, expected in zip(get_code_cells(notebook), has_output, strict=True):
        assert not expected or any(output.get("name") != "stderr" for output in cell.outputs)
