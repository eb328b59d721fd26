"""A review's contents as one offline page, and as Markdown."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from ..core.findings import markdown_text
from .contents import Part

_INTERVALS = "Ranges in brackets are 95% intervals unless the sentence says otherwise."


def markdown_findings(parts: Sequence[Part]) -> str:
    pieces = ["# Findings", *(block.markdown for block in parts[0].summary)]
    for part in parts:
        pieces += [f"## {part.title}", markdown_text(part.line)]
        pieces += [block.markdown for block in part.summary if part is not parts[0]]
        pieces += [block.markdown for section in part.sections for block in section.blocks]
    return "\n\n".join(filter(None, [*pieces, _INTERVALS])) + "\n"


def html_report(parts: Sequence[Part], manifest: Mapping[str, Any]) -> str:
    names = [Path(item["path"]) for item in manifest["inputs"]]
    inputs = ", ".join(
        f"{p.parent.name}/{p.name}" if [q.name for q in names].count(p.name) > 1 else p.name for p in names
    )
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = templates.get_template("report.html.jinja")
    return page.render(parts=parts, inputs=inputs, manifest=manifest, intervals=_INTERVALS)
