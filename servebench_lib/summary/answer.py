"""One answer for a run, a comparison or many runs. That of a run joins its budget with its predictions."""

from dataclasses import dataclass, field

from ..capacity.predictions import WhatIf
from ..capacity.questions import what_if
from ..compare.result import Comparison
from ..compare.runs import RunsAnalysis
from ..core.results import Findings, Result
from ..pipeline.budget import Budget
from ..pipeline.findings import leading_anomaly

Subject = Budget | Comparison | RunsAnalysis


@dataclass(frozen=True)
class Summary(Result):
    """The answer for a `subject`, which `summary.show` and `summary.plot_slide` display with its figure."""

    findings: Findings
    subject: Subject = field(repr=False)

    @property
    def label(self) -> str:
        """The name of the data, for a figure."""
        return self.subject.label


def summarise(subject: Subject, levers: WhatIf | None = None) -> Summary:
    """Give the answer that opens a review. For a budget, that is the bottleneck and what to try.

    Args:
        subject: What `explain`, `compare_runs` or `analyse_runs` returned.
        levers: The predictions to show for a budget. By default, the usual changes are ranked.

    Returns:
        The summary. `summary.show` displays it with its figure, and `summary.plot_slide` makes a slide of it.

    Example:
        >>> import servebench_lib as sb
        >>> "Try a link 2× as fast" in sb.summarise(sb.explain(sb.load_requests(sb.sample()))).headline
        True
    """
    if not isinstance(subject, Budget):
        return Summary(subject.findings, subject)
    measured = subject.findings
    predictions = levers or what_if(subject)
    simulated = predictions.findings
    tables = dict(measured.tables)
    details = simulated.details | measured.details
    if simulated.tables:  # its first row repeats the measured latency
        details = {"Latency": tables.pop("Latency")} | details
    caveats = [*measured.coded(), *simulated.coded()]
    advice = simulated.headline if subject.largest else ""
    anomaly = leading_anomaly(subject)
    simulated_cure = predictions.advice and anomaly and (anomaly.fix or subject.limit)
    if anomaly and not predictions.asked and not simulated_cure:
        caveats.append(("other_advice" if predictions.made else "declined", advice))
        advice = anomaly.action
    headline = f"{measured.headline} {advice}".strip()
    findings = Findings.of(
        headline,
        context=measured.context,
        tables=simulated.tables | tables,
        details=details,
        caveats=caveats,
        numbers=vars(measured.numbers) | vars(simulated.numbers) | {"summary": {"verdict": headline}},
    )
    return Summary(findings, subject)
