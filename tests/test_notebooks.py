"""The notebooks run from top to bottom, and draw their pictures."""

import nbclient
import nbformat
import pytest
from helpers import ROOT


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.stem)
@pytest.mark.optimized
def test_a_notebook_runs(path, tmp_path, monkeypatch):
    def pictures():
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return sum("image/png" in output.get("data", {}) for output in outputs)

    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    stored = pictures()
    nbclient.execute(notebook, cwd=str(tmp_path), timeout=900)
    assert pictures() == stored > 0
