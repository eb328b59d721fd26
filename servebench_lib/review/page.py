"""What executed notebooks say, with nothing twice and no empty section, as one offline page and as Markdown."""

import html
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import jinja2
import mistune
from nbformat import NotebookNode

from ..core.render import markdown_text
from ..core.results import SENTENCES_TYPE
from ..present.notebook import FIGURE_TYPE
from .chapters import Chapter, has_tag

_INTERVALS = "Ranges in brackets are 95% confidence intervals unless stated otherwise."


class Block(NamedTuple):
    """A "lack" says why there is no figure."""

    kind: Literal["prose", "findings", "figure", "lack", "other"]
    html: str
    markdown: str = ""


@dataclass
class Section:
    heading: str = ""
    blocks: list[Block] = field(default_factory=list)
    has_code: bool = False

    @property
    def shows(self) -> bool:
        return any(block.kind in ("figure", "other") for block in self.blocks)

    @property
    def says(self) -> bool:
        return self.shows or any(block.kind == "findings" for block in self.blocks)

    @property
    def only_prose(self) -> bool:
        return all(block.kind == "prose" for block in self.blocks)


@dataclass
class PageChapter:
    """A chapter of the page. Without figures or tables, it is only its `line`."""

    name: str
    title: str
    summary: list[Block] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    line: str = ""


def contents(chapters: Sequence[Chapter]) -> list[PageChapter]:
    said: dict[str, set[str]] = {}
    drawn: set[str] = set()
    return [_part(chapter, _new_outputs(said.setdefault(chapter.side, set()), drawn)) for chapter in chapters]


def _new_outputs(said: set[str], drawn: set[str]) -> Callable[[NotebookNode], list[Block]]:
    """Return a function that gives a cell's blocks, without the results in `said` and the figures in `drawn`."""

    def blocks_of(cell: NotebookNode) -> list[Block]:
        blocks = []
        for data in (output.get("data", {}) for output in cell.outputs):  # warnings have none; the findings repeat them
            seen, content = (drawn, data["image/png"]) if "image/png" in data else (said, data.get("text/html"))
            is_note = data.get(SENTENCES_TYPE) == []
            if data and content not in seen and not is_note:
                blocks.append(_block(data))
                if seen is drawn or SENTENCES_TYPE in data:
                    seen.add(content)
        return blocks

    return blocks_of


def _part(chapter: Chapter, blocks_of: Callable[[NotebookNode], list[Block]]) -> PageChapter:
    part = PageChapter(chapter.name, chapter.name)
    sections = [Section()]
    sentences = []
    for cell in (cell for cell in chapter.notebook.cells if not has_tag(cell, "lab-only")):
        if cell.cell_type == "markdown":
            first, _, prose = cell.source.partition("\n")
            if first.startswith("# ") and part.title == chapter.name:
                part.title = first[2:]
            elif first.startswith("## "):
                sections.append(Section(first[3:]))
            else:
                prose = cell.source
            if prose.strip():
                sections[-1].blocks.append(Block("prose", str(mistune.html(prose))))
        elif cell.cell_type == "code":
            sections[-1].has_code = True
            blocks = part.summary if has_tag(cell, "summary") else sections[-1].blocks
            blocks += blocks_of(cell)
            if has_tag(cell, "findings"):
                sentences += [each for out in cell.outputs for each in out.get("data", {}).get(SENTENCES_TYPE, ())]
    if chapter.side:
        part.title = f"{chapter.side.capitalize()}: {part.title}"
    if part.summary or chapter.own or any(section.shows for section in sections):
        part.sections = sections[:1] + [each for each in sections[1:] if not (each.has_code and each.only_prose)]
    else:
        part.line = " ".join(dict.fromkeys(sentences)) or "There is nothing to show for this run."
    return part


def _block(data: Mapping[str, Any]) -> Block:
    """Return one output of a cell, from its forms by media type."""
    text = data.get("text/plain", "")
    markup = data.get("text/html") or data.get("image/svg+xml")
    markdown = data.get("text/markdown", "")
    if "image/png" in data:
        return _figure(text, data["image/png"], data.get(FIGURE_TYPE, {}).get("files", []))
    if FIGURE_TYPE in data:
        return Block("lack", html.escape(text))
    if markup:
        only_sentences = SENTENCES_TYPE in data and "<table" not in markup
        return Block("findings" if only_sentences else "other", markup, markdown)
    if markdown:
        return Block("other", str(mistune.html(markdown)), markdown)
    return Block("other", f"<pre>{html.escape(text)}</pre>")


def _figure(title: str, png: str, files: list[str]) -> Block:
    image = f'<img alt="{html.escape(title)}" src="data:image/png;base64,{png.strip()}">'
    if not files:
        return Block("figure", image)
    links = " ".join(f'<a href="{quote(file)}">{Path(file).suffix[1:].upper()}</a>' for file in files)
    linked = f'<figure><a href="{quote(files[0])}">{image}</a><figcaption>{links}</figcaption></figure>'
    return Block("figure", linked, f"![{markdown_text(title)}]({files[0]})")


def markdown_findings(parts: Sequence[PageChapter]) -> str:
    pieces = ["# Findings", *(block.markdown for block in parts[0].summary)]
    for part in parts:
        texts = [markdown_text(part.line), *(block.markdown for block in part.summary if part is not parts[0])]
        texts += [block.markdown for section in part.sections for block in section.blocks]
        pieces += [f"## {part.title}", *texts] if any(texts) else []
    return "\n\n".join(filter(None, [*pieces, _INTERVALS])) + "\n"


def html_report(parts: Sequence[PageChapter], manifest: Mapping[str, Any]) -> str:
    names = [Path(item["path"]) for item in manifest["inputs"]]
    inputs = ", ".join(
        f"{p.parent.name}/{p.name}" if [q.name for q in names].count(p.name) > 1 else p.name for p in names
    )
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = templates.get_template("report.html.jinja")
    return page.render(parts=parts, inputs=inputs, manifest=manifest, intervals=_INTERVALS)
