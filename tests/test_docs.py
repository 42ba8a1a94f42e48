"""Every Python block of the manual runs, and so does every notebook."""

import doctest
import operator
import re
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import pytest
from nbclient import NotebookClient

import rhobayes_numpyro as rb

ROOT = Path(__file__).parents[1]
NAMES_WITHOUT_PARAMETERS = {"__version__", "plots", "ModelError", "RhoWarning"}
PUBLIC_NAMES = [
    *sorted(set(rb.__all__) - NAMES_WITHOUT_PARAMETERS),
    *(f"plots.{name}" for name in rb.plots.__all__),
    *(f"Geometry.{name}" for name in vars(rb.Geometry) if not name.startswith("_")),
]
PAGES = {
    path.name: re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL)
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
}


@pytest.mark.parametrize("page", [name for name, blocks in PAGES.items() if blocks])
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(PAGES[page]), page, "exec"), {})


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_a_public_docstring_has_an_example_that_runs(name):
    docstring = operator.attrgetter(name)(rb).__doc__
    assert "Parameters\n" in docstring
    example = doctest.DocTestParser().get_doctest(docstring, dict(vars(rb)), name, None, None)
    results = doctest.DocTestRunner().run(example)
    plt.close("all")
    assert results.attempted and not results.failed


def test_the_reference_names_every_public_object():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert not [
        name
        for name in rb.__all__ + rb.plots.__all__
        if not re.search(rf"`(plots\.)?{name}\b", reference)
    ]


@pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem
)
def test_a_notebook_runs_and_is_stored_with_its_figures(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    assert any(
        "image/png" in output.get("data", {})
        for cell in notebook.cells
        for output in cell.get("outputs", [])
    )
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
