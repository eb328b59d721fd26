"""What executed notebooks say, with nothing twice and no empty section, as one offline page and as Markdown."""

import html
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

import jinja2
import mistune
from nbformat import NotebookNode

from ..core.render import markdown_text
from ..core.results import SENTENCES_TYPE
from ..present.output import FIGURE_TYPE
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
    return [_part(chapter, said.setdefault(chapter.side, set())) for chapter in chapters]


def _part(chapter: Chapter, said: set[str]) -> PageChapter:
    part, sections, sentences, has_code = PageChapter(chapter.name, chapter.name), [Section()], [], set()
    for cell in (cell for cell in chapter.notebook.cells if not has_tag(cell, "lab-only")):
        if cell.cell_type == "markdown":
            first, _, rest = cell.source.partition("\n")
            if first.startswith("# ") and part.title == chapter.name:
                part.title = first[2:]
            elif first.startswith("## "):
                sections.append(Section(first[3:]))
            else:
                rest = cell.source
            sections[-1].blocks += [Block("prose", str(mistune.html(rest)))] if rest.strip() else []
        elif cell.cell_type == "code":
            has_code.add(len(sections) - 1)
            leading = cell.outputs if has_tag(cell, "findings") else ()
            sentences += [s for output in leading for s in output.get("data", {}).get(SENTENCES_TYPE, ())]
            blocks = [block for output in cell.outputs for block in _blocks(output, said)]
            (part.summary if has_tag(cell, "summary") else sections[-1].blocks).extend(blocks)
    part.title = f"{chapter.side.capitalize()}: {part.title}" if chapter.side else part.title
    part.sections = [s for index, s in enumerate(sections) if not (s.only_prose and index and index in has_code)]
    if not part.summary and not any(section.shows for section in sections) and not chapter.own:
        part.sections, part.line = [], " ".join(dict.fromkeys(sentences)) or "There is nothing to show for this run."
    return part


def _blocks(output: NotebookNode, said: set[str]) -> Iterator[Block]:
    """Streams, which hold progress and warnings that the findings repeat, give nothing."""
    data = output.get("data", {})
    text, page = data.get("text/plain", ""), data.get("text/html", "")
    if page in said or data.get(SENTENCES_TYPE) == []:  # the second is a note for JupyterLab alone
        return
    if SENTENCES_TYPE in data:
        said.add(page)
        yield Block("other" if "<table" in page else "findings", page, data["text/markdown"])
    elif "image/png" in data:
        if data["image/png"] in said:
            return
        said.add(data["image/png"])
        image = f'<img alt="{html.escape(text)}" src="data:image/png;base64,{data["image/png"].strip()}">'
        files = data.get(FIGURE_TYPE, {}).get("files", [])
        links = " ".join(f'<a href="{quote(file)}">{Path(file).suffix[1:].upper()}</a>' for file in files)
        linked = (
            f'<figure><a href="{quote(files[0])}">{image}</a><figcaption>{links}</figcaption></figure>'
            if files
            else image
        )
        yield Block("figure", linked, f"![{markdown_text(text)}]({files[0]})" if files else "")
    elif FIGURE_TYPE in data:
        yield Block("lack", html.escape(text))
    elif page or "image/svg+xml" in data:
        yield Block("other", page or data["image/svg+xml"], data.get("text/markdown", ""))
    elif "text/markdown" in data:
        yield Block("other", str(mistune.html(data["text/markdown"])), data["text/markdown"])
    elif text:
        yield Block("other", f"<pre>{html.escape(text)}</pre>")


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
