"""Adds the README, the changelog and the notebooks to the site, and mends the links to them."""

import pathlib
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = pathlib.Path(__file__).parents[1]


def on_files(files: Files, config: Any) -> Files:
    """The README is the first page, and the notebooks are downloads."""
    files.append(File.generated(config, "index.md", abs_src_path=str(ROOT / "README.md")))
    files.append(File.generated(config, "CHANGELOG.md", abs_src_path=str(ROOT / "CHANGELOG.md")))
    for path in ROOT.glob("notebooks/*.ipynb"):
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """In the site, every page lies beside the README."""
    markdown = markdown.replace("](../README.md", "](index.md")
    return markdown.replace("](docs/", "](").replace("](../", "](")
