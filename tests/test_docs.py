import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import model_templates
import pmnlme as nl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * ("pm.do(" in code_of(page)), id=page.name)
        for page in filter(code_of, PAGES)
    ],
)
def test_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), page.name, "exec"), {})


def test_links_lead_somewhere_and_every_name_is_documented():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page, target)
    api, catalogue = (
        (ROOT / "docs" / name).read_text("utf-8") for name in ("api.md", "templates.md")
    )
    assert [name for name in nl.__all__ if f"`{name}" not in api] == []
    assert [name for name in model_templates.__all__ if f"`{name}`" not in catalogue] == []


def test_the_main_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = runpy.run_path(str(ROOT / "examples" / "select_markers.py"), run_name="__main__")
    assert found["selection"].selected["midpoint"] == found["true"]
    assert (tmp_path / "selection_path.png").stat().st_size > 10_000


def test_a_fit_imports_nothing_slow():
    program = (
        "import sys, pmnlme as nl, benchmarks.reference as r; nl.summary(nl.fit(r.orange())); "
        "print([name for name in ('pymc', 'arviz', 'matplotlib', 'xarray') if name in sys.modules])"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip()
        == "[]"
    )


@pytest.mark.notebooks
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs(path):
    import nbformat
    from nbclient import NotebookClient

    done = NotebookClient(
        nbformat.read(path, 4), timeout=1200, resources={"metadata": {"path": path.parent}}
    ).execute()
    assert any(
        "image/png" in output.get("data", {})
        for cell in done.cells
        for output in cell.get("outputs", ())
    )
