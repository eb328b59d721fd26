"""Executed notebooks as one offline page, and their findings as Markdown."""

import copy
import html
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbconvert import HTMLExporter
from nbformat import NotebookNode

from ..findings import MIME_TYPE, html_list, markdown_text
from .execute import has_tag

Notebooks = Mapping[str, NotebookNode]


def _title(notebook: NotebookNode) -> str:
    return str(notebook.cells[0].source).splitlines()[0].lstrip("# ")


def _sentences(notebook: NotebookNode, *, leading: bool) -> list[str]:
    cells = [cell for cell in notebook.cells if has_tag(cell, "findings") == leading]
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    return list(dict.fromkeys(s for output in outputs for s in output.get("data", {}).get(MIME_TYPE, ())))


def markdown_findings(notebooks: Notebooks) -> str:
    lines = ["# Findings", "", "Ranges in brackets are 95% intervals unless the sentence says otherwise."]
    for notebook in notebooks.values():
        sentences = dict.fromkeys(_sentences(notebook, leading=True) + _sentences(notebook, leading=False))
        lines += ["", f"## {_title(notebook)}", "", *(f"- {markdown_text(s)}" for s in sentences)]
    return "\n".join(lines) + "\n"


def _body(notebook: NotebookNode) -> str:
    """Figures, readings and prose. Code, progress and the parts for JupyterLab are left out."""
    shown = copy.deepcopy(notebook)
    shown.cells = [cell for cell in shown.cells if not (has_tag(cell, "findings") or has_tag(cell, "lab-only"))]
    for cell in (cell for cell in shown.cells if cell.cell_type == "code"):
        cell.outputs = [output for output in cell.outputs if output.output_type != "stream"]
        for output in cell.outputs:
            if "image/png" in output.data:
                alt, image = (html.escape(output.data["text/plain"]), output.data["image/png"].strip())
                output.data = {"text/html": f'<img alt="{alt}" src="data:image/png;base64,{image}">'}
    exporter = HTMLExporter(
        template_name="basic",
        exclude_input=True,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
    )
    return str(exporter.from_notebook_node(shown)[0])


def html_report(notebooks: Notebooks, manifest: Mapping[str, Any]) -> str:
    titles = {stem: html.escape(_title(notebook)) for stem, notebook in notebooks.items()}
    contents = "".join(f'<li><a href="#{stem}">{title}</a></li>' for stem, title in titles.items())
    findings = "".join(
        f'<h2><a href="#{stem}">{titles[stem]}</a></h2>{html_list(_sentences(notebook, leading=True))}'
        for stem, notebook in notebooks.items()
    )
    sections = "".join(f'<section id="{stem}">{_body(nb)}</section>' for stem, nb in notebooks.items())
    inputs = html.escape(", ".join(Path(item["path"]).name for item in manifest["inputs"]))
    style = Path(__file__).with_name("report.css").read_text(encoding="utf-8")
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>servebench review: {inputs}</title><style>{style}</style></head>
<body><nav aria-label="Contents"><b>Contents</b>
<ul><li><a href="#findings">Findings</a></li>{contents}</ul></nav>
<main><section id="findings"><h1>Findings</h1>
<p class="note">{inputs}; {manifest["date"][:10]}; servebench {manifest["versions"]["servebench"]}.
Ranges in brackets are 95% intervals unless the sentence says otherwise.</p>
{findings}</section>{sections}</main></body></html>
"""
