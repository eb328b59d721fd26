"""The first screen: a verdict, one figure, what would help and how sure that is, as text, a page and a slide."""

from __future__ import annotations

import html
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from .capacity.baseline import Baseline
from .capacity.predictions import WhatIf
from .capacity.questions import what_if
from .compare.plots import plot_parts, plot_verdict
from .compare.result import Comparison
from .compare.wording import LEADING
from .core.findings import NO_MATH, Findings, Result, markdown_text, table_html
from .core.table import rows_removed
from .core.words import capitalised, in_words, number, percent, seconds
from .pipeline.budget import Budget
from .pipeline.causes import PARTS
from .pipeline.engine_wording import limit_and_flag, tpot_headline
from .pipeline.plots import plot_budget
from .pipeline.settings import LIMITS
from .pipeline.wording import headline, no_budget, part_name, ranked_parts, stage_sentences, stages, time_name
from .present import figures as f
from .present.output import ShownFigure

if TYPE_CHECKING:
    from matplotlib.axes import Axes


__all__ = ["plot_slide", "show", "summarise"]

_BAR_WIDTH, _TEXT_WIDTH = 40, 110
_MOST_WORDS = 126  # which leaves room for the names in a terminal's bars
_MOST_WARNING_WORDS = 30
_MOST_GAINS = 3
_ACTS_ON = {"link_speed": "copy", "prefill_workers": "prefill_wait", "decode_memory": "memory_wait"}
_SLIDE_INCHES, _MARGIN = (40 / 3, 7.5), 0.04


@dataclass(frozen=True)
class Summary(Result):
    """What `summarise` gave.

    Attributes:
        findings: The few sentences of the first screen.
        levers: In words, the simulation of no change and then each change, best first, with what it buys and how sure.
        details: The subject's other findings, without those that are said here.
    """

    findings: Findings
    subject: Budget | Comparison = field(repr=False)
    levers: pd.DataFrame = field(default_factory=pd.DataFrame)
    details: Findings = field(default_factory=Findings, repr=False)

    @classmethod
    def of(cls, verdict: str, lead: list[str], sure: list[str], subject: Budget | Comparison, **rest: Any) -> Self:
        groups = {"lead": lead, "sure": sure}
        sentences = {f"{name}_{index}": text for name, texts in groups.items() for index, text in enumerate(texts)}
        return cls(Findings(verdict=verdict, **sentences), subject, **rest)

    @property
    def verdict(self) -> str:
        """The answer, in one sentence."""
        return self.findings["verdict"]

    @property
    def lead(self) -> list[str]:
        """The main numbers, and any warning that changes the answer."""
        return [text for topic, text in self.findings.items() if topic.startswith("lead_")]

    @property
    def sure(self) -> list[str]:
        """What the verdict rests on, and what would confirm it."""
        return [text for topic, text in self.findings.items() if topic.startswith("sure_")]

    @property
    def label(self) -> str:
        return self.subject.label

    def shown(self) -> tuple[Findings, pd.DataFrame]:
        return self.findings, self.levers

    @property
    def words(self) -> int:
        return len(" ".join([self.verdict, *self.lead, *map(" ".join, self.rows), *self.sure]).split())

    @property
    def rows(self) -> list[list[str]]:
        """The table of levers with its heading, if there is one."""
        return [list(self.levers.columns), *self.levers.to_numpy().tolist()] if len(self.levers) else []

    def to_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "lead": self.lead, "levers": self.levers.to_numpy(), "sure": self.sure}

    def opening(self) -> dict[str, str]:
        """What stands above the figure, by media type."""
        lead = " ".join(self.lead)
        page = f"<strong>{html.escape(self.verdict)}</strong> {html.escape(lead)}"
        return {
            "text/plain": f.wrapped(f"{self.verdict} {lead}", _TEXT_WIDTH),
            "text/html": f'<p class="verdict {NO_MATH}">{page}</p>',
            "text/markdown": f"**{markdown_text(self.verdict)}** {markdown_text(lead)}",
        }

    def closing(self) -> dict[str, str]:
        """What stands below it."""
        sure, rows = " ".join(self.sure), self.rows
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        plain = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        marked = [f"| {' | '.join(map(markdown_text, row))} |" for row in rows]
        marked[1:1] = ["|---" * len(widths) + "|"] if rows else []
        table = f'<div class="levers">{table_html(self.levers)}</div>' if rows else ""
        return {
            "text/plain": "\n".join([*plain, "", f.wrapped(sure, _TEXT_WIDTH)]).strip(),
            "text/html": f'{table}<p class="sure {NO_MATH}">{html.escape(sure)}</p>',
            "text/markdown": "\n".join([*marked, "", markdown_text(sure)]).strip(),
        }

    def __str__(self) -> str:
        return "\n\n".join(filter(None, [self.opening()["text/plain"], self._bars(), self.closing()["text/plain"]]))

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": str(self), "text/html": self.opening()["text/html"] + self.closing()["text/html"]}

    def _bars(self) -> str:
        """The figure, for a terminal."""
        if not isinstance(budget := self.subject, Budget):
            return ""
        shares = {part_name(budget, part): budget.parts["share"][part] for part in ranked_parts(budget.parts)[:4]}
        width = max(map(len, shares), default=0)
        return "\n".join(
            f"  {name:<{width}} {percent(share):>5} {'█' * round(share * _BAR_WIDTH)}" for name, share in shares.items()
        )


def summarise(subject: Budget | Comparison, levers: WhatIf | None = None) -> Summary:
    """The answer in at most 150 words, as it opens a review.

    Args:
        subject: What `explain` or `compare_runs` gave.
        levers: The predictions to show for a budget. By default, the usual levers are ranked.

    Returns:
        The summary. `summary.show` displays it with its figure, and `summary.plot_slide` makes a slide of it.

    Example:
        >>> import servebench_lib as sb
        >>> sb.summarise(sb.explain(sb.load_requests(sb.sample()))).levers["try"][1]
        'a link 2× as fast'
    """
    if isinstance(subject, Comparison):
        return _of_comparison(subject)
    return _of_budget(subject, levers or what_if(subject))


def _of_comparison(c: Comparison) -> Summary:
    """Topics go to the details, the least important first, until the rest fits."""
    found = c.findings
    topics = [topic for topic in (*LEADING, "noise") if topic in found]
    synthetic = ["Synthetic data."] if any(run.source.synthetic for side in c.budgets for run in side) else []
    while True:
        lead = [found[topic] for topic in topics[1:] if topic not in ("paired", "noise")]
        sure = [found[topic] for topic in topics if topic in ("paired", "noise")] + synthetic
        summary = Summary.of(found["verdict"], lead, sure, c, details=found.without(*topics))
        if summary.words <= _MOST_WORDS + 20 or len(topics) == 1:
            return summary
        topics.pop()


def _of_budget(budget: Budget, levers: WhatIf) -> Summary:
    found = budget.findings | levers.findings
    if budget.largest is None:
        verdict, *lead = no_budget(budget)
        if (stated_s := budget.source.summary.get("ttft_p50")) and budget.pipeline.requests.empty:
            verdict, lead = f"The file states a median TTFT of {seconds(stated_s)}, but has no requests to split.", []
        lead += _reading_warnings(budget)
        return Summary.of(verdict, lead, [f"From {budget.label}."], budget, details=budget.findings.without("verdict"))
    table, reason = lever_rows(budget, levers)
    mechanisms = _mechanisms(budget)
    warnings = _warnings(budget, levers)
    lead = [_numbers(budget), *(mechanisms + warnings if budget.pipeline.engine else warnings + mechanisms)]
    sure = [*([f"No prediction: {reason}."] if reason else []), *_basis(budget)]
    summary = Summary.of(f"{headline(budget)}.", lead, sure, budget, levers=table)
    while summary.words > _MOST_WORDS and (len(summary.levers) > 2 or summary.lead[1:]):
        shorter_table = len(summary.levers) > 3 or not summary.lead[1:]
        summary = (
            replace(summary, levers=summary.levers[:-1])
            if shorter_table
            else replace(summary, findings=summary.findings.without(f"lead_{len(summary.lead) - 1}"))
        )
    details = found.without("verdict") | {"stages": stages(budget, without=summary.lead)}
    return replace(summary, details=details if details["stages"] else details.without("stages"))


def _numbers(budget: Budget) -> str:
    whose = "offloaded requests" if budget.offloaded_only else "requests"
    kind = "synthetic " if budget.source.synthetic else "selected " if budget.source.narrowed else ""
    text = (
        f"Over {len(budget.requests):,} {kind}{whose}, median {time_name(budget)} is {seconds(budget.time['p50_s'])} "
        f"and p90 {seconds(budget.time['p90_s'])}"
    )
    return f"{text}; {percent(budget.failed_share)} of all failed." if budget.failed_share > 0 else f"{text}."


def _warnings(budget: Budget, levers: WhatIf) -> list[str]:
    """Those that change the answer."""
    ranked, found = ranked_parts(budget.parts), []
    if rows_removed(budget.pipeline.requests):
        found.append("Rows were removed after loading, so the split may be wrong.")
    if (rest := budget.without_episodes) and rest.largest:
        first = budget.episodes.sort_values("share").iloc[-1]
        without = (
            f"; without such bursts, {part_name(rest, rest.largest)} leads" if rest.largest != budget.largest else ""
        )
        found.append(f"One burst, {first['start_s']:,.0f} s in, holds {percent(first['share'])} of the time{without}.")
    found += budget.findings.on("stuck").values()
    if len(ranked) > 1 and not budget.lead.low > 0:
        found.append(f"Another run could put {part_name(budget, ranked[1])} first.")
    if (model := levers.baseline.model) and model.traffic.clients_from == "arrivals" and model.traffic.clients > 1:
        found.append(
            f"This looks like a benchmark with {model.traffic.clients:,} clients that each wait for their answer."
        )
    return [*_reading_warnings(budget), *found]


def _reading_warnings(budget: Budget) -> list[str]:
    warnings = [text for text in budget.source.warnings if text not in budget.source.remarks]
    if len(" ".join(warnings).split()) > _MOST_WARNING_WORDS:
        return ["Read the warnings about this file first."]
    return [f"Warning: {text}." for text in warnings]


def _mechanisms(budget: Budget) -> list[str]:
    """How the largest wait comes about, and any slow worker; of one engine, its limit and its time per token."""
    effects, run = budget.effects, budget.pipeline.run
    if fit := budget.pipeline.engine:
        return [*([limit_and_flag(fit)] if fit.limit else []), f"{tpot_headline(budget)}."]
    if budget.largest == "copy" and (doubt := budget.pipeline.link_doubt):
        return [f"{capitalised(doubt)}."]
    inferred = [e for e in effects if e.share >= 0.1 and budget.parts["basis"][e.stage.part] == "inferred"]
    found = [stage_sentences(effect, run)[0] for effect in inferred[:1]]
    marks = [text for effect in effects for text in reversed(effect.stage.marks(run).values())]
    return list(dict.fromkeys([*marks[:1], *found]))


def _basis(budget: Budget) -> list[str]:
    assert budget.largest
    unexplained, measured = budget.parts["share"]["unexplained"], budget.parts["basis"][budget.largest] == "measured"
    if budget.largest == "unexplained":
        return [f"To settle it, log {in_words(budget.to_log) or 'what each request waits for'}."]
    inferred = "Inferred from a client's timestamps" if budget.client_only else "Inferred by a model of the run"
    basis = "Measured by timestamps" if measured else inferred
    found = [f"{basis}; {percent(unexplained)} is unexplained." if unexplained >= 0.005 else f"{basis}."]
    if not measured and (missing := PARTS[budget.largest].to_measure):
        found.append(f"To confirm, log {missing}.")
    return found


def lever_rows(budget: Budget, levers: WhatIf) -> tuple[pd.DataFrame, str]:
    """The simulation of no change, the levers that buy most, and one that does not. If there are none, the reason."""
    pulled = {p.lever: levers.changes[p.lever].pulled for p in levers.made}
    gains = [p for p in levers.made if levers.asked or p.effect in ("better", "tail")]
    gains.sort(key=lambda p: LIMITS.get(budget.limit or "") not in pulled[p.lever])  # the lead names that limit
    mended = [p for p in gains[_MOST_GAINS:] if "mend_slow_worker" in pulled[p.lever]]  # the lead names that worker
    gains = gains[: _MOST_GAINS - len(mended)] + mended
    idle = [p for name in _ACTS_ON for p in levers.made if p.effect == "none" and name in pulled[p.lever]]
    shown = gains + ([] if levers.asked else idle[:1]) or levers.made[:1]
    if not shown:
        return pd.DataFrame(), levers.baseline.declined or levers.predictions[0].declined
    rows = [
        _unchanged(shown[0], levers.baseline),
        *((p.change, _buys(p), _sure(p, pulled[p.lever], budget)) for p in shown),
    ]
    whose = " of both routes" if shown[0].both_routes else ""
    return pd.DataFrame(rows, columns=["try", f"median {time_name(budget)}{whose} would be", "how sure"]), ""


def _unchanged(p: Any, baseline: Baseline) -> tuple[str, str, str]:
    run = "the run" if p.both_routes else f"the run's {seconds(baseline.to_dict()['run_p50_s'])}"
    return "no change", seconds(p.baseline_p50_s), f"matches {run} within {percent(max(baseline.miss, 0.01))}"


def _buys(p: Any) -> str:
    if p.effect == "none":
        return "no gain"
    if p.effect == "tail":
        return f"the same; p90 {seconds(p.p90_s)}, from {seconds(p.baseline_p90_s)}"
    scale = 1e3 if p.p50_s < 0.9995 else 1
    return f"{seconds(p.p50_s)} ({number(p.p50_low_s * scale)} to {number(p.p50_high_s * scale)})"


def _sure(p: Any, pulled: Collection[str], budget: Budget) -> str:
    parts = [part for name, part in _ACTS_ON.items() if name in pulled]
    if p.effect == "none" and len(parts) == len(pulled) == 1:
        share = percent(round(budget.parts["share"][parts[0]], 3))
        return f"{part_name(budget, parts[0])} is {share} of {time_name(budget)}"
    if p.at_best:
        return f"only if {p.only_if}"
    if p.tpot_effect in ("better", "worse"):
        return f"simulated; a token {'slows to' if p.tpot_effect == 'worse' else 'takes'} {seconds(p.tpot_p50_s)}"
    if p.utilisation >= 1 and p.effect == "worse":
        return "past saturation, so it keeps growing"
    return "may not move at all" if p.effect == "unsure" else "simulated"


def _figure(summary: Summary, ax: Axes | None = None) -> Axes:
    if isinstance(subject := summary.subject, Budget):
        return plot_budget(subject, ax=ax)
    return plot_parts(subject, ax=ax) if subject.parts_show_it else plot_verdict(subject, ax=ax)


def show(summary: Summary) -> None:
    """Display the verdict, the figure, the levers and how sure all that is."""
    from IPython.display import display as put

    put(summary.opening(), raw=True)
    put(ShownFigure(_figure(summary), summary))
    put(summary.closing(), raw=True)


def plot_slide(summary: Summary) -> Axes:
    """The whole summary as one 16:9 figure. Returns the axes of its chart, for `save_figure`."""
    with f.style():
        return _slide(summary)


def _slide(summary: Summary) -> Axes:
    import matplotlib.pyplot as plt

    slide = plt.figure(figsize=_SLIDE_INCHES)
    verdict, lead = f.wrapped(summary.verdict, 68), f.wrapped(" ".join(summary.lead), 118)
    sure = f.wrapped(" ".join(summary.sure), 130)
    rows = summary.rows
    table_inches = 0.33 * len(rows)
    heights = [0.2 + 0.4 * _lines(verdict), 0.1 + 0.25 * _lines(lead), 0, 0.1 + table_inches, 0.2 + 0.23 * _lines(sure)]
    heights[2] = _SLIDE_INCHES[1] - sum(heights)
    top, middle, body, table, foot = slide.subfigures(5, 1, squeeze=False, height_ratios=heights).ravel()
    top.text(_MARGIN, 0.1, verdict, size=22, weight="bold", va="bottom", color=f.INK)
    middle.text(_MARGIN, 0.95, lead, size=14, va="top", color=f.INK)
    foot.text(_MARGIN, 0.9, sure, size=12, va="top", color="#555555")
    for index, row in enumerate(rows):
        for x, cell, width in zip((_MARGIN, 0.36, 0.64), row, (42, 38, 46), strict=True):
            text, size = f.wrapped(cell, width * 3 // 2), 13 if len(cell) <= width else 9
            table.text(
                x, 1 - (index + 0.5) / len(rows), text, size=size, va="center", weight="normal" if index else "bold"
            )
    ax = _figure(summary, body.add_subplot(body.add_gridspec(1, 3, width_ratios=(1, 30, 1))[1]))
    ax.set_title("", loc="left")
    for footnote in ax.texts[-1:] if ax.axison else ():
        footnote.set_text(f.wrapped(footnote.get_text(), 135))
    for label in legend.get_texts() if (legend := ax.get_legend()) else ():  # a slide is short of height, not width
        label.set_text(f.wrapped(label.get_text(), 44))
    chart = f.chart_of(ax)
    assert chart
    data = pd.DataFrame({"verdict": [summary.verdict]}) if chart.data is None else chart.data
    return f.keep(ax, replace(chart, name="summary", title=summary.verdict, data=data, whole_page=True))


def _lines(text: str) -> int:
    return text.count("\n") + 1
