"""Executed notebooks as one offline page, and their findings as Markdown."""

import copy
import html
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2
from nbconvert import HTMLExporter
from nbformat import NotebookNode

from ..core.findings import MIME_TYPE, markdown_text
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
    chapters = [
        {"id": stem, "title": _title(notebook), "findings": _sentences(notebook, leading=True), "body": _body(notebook)}
        for stem, notebook in notebooks.items()
    ]
    inputs = ", ".join(Path(item["path"]).name for item in manifest["inputs"])
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    return templates.get_template("report.html.jinja").render(chapters=chapters, inputs=inputs, manifest=manifest)
