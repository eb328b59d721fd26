"""The best model of one span: each stage in turn offers its forms, until none improves the score."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from .reading import Model, Reading, read
from .run import Span
from .stage import Server, Stage
from .stages import STAGES, plain_server

_SWEEPS = 4
_QUICK_ROUNDS, _FINALISTS = 5, 3
_HOPELESS = 0.5  # loss a request, by which a quick reading may trail the best and still be finished


@dataclass(frozen=True)
class Search:
    """`plain` is the reading with no waits, and `scores` has every model that was tried."""

    best: Reading
    plain: Reading
    scores: dict[Model, float]


def search(span: Span) -> Search:
    """A stage that wins the score without being borne out is some other queue, and is left out."""
    tried: dict[Model, Reading] = {}
    plain = _best_of(span, [Model(plain_server(span))], tried)
    refuted: set[Hashable] = set()
    server = type(plain.model.server)
    waits = [kind for kind in STAGES if not kind.last_resort and not issubclass(kind, Server)]
    while True:
        best = _descend(plain, [*waits, server], tried, refuted)
        if best.window.waits:  # a wait before the server, found first, can stand in for the server's own queue
            best = min(best, _descend(plain, [server, *waits], tried, refuted), key=lambda reading: reading.score)
        false = [stage for stage in best.model.stages if holds_up(stage) and not best.bears_out(stage)]
        if not false:
            return Search(best, plain, {reading.model: reading.score for reading in tried.values()})
        weakest = min(false, key=lambda stage: (best.belongs * best.waits[stage]).sum())
        refuted.add((type(weakest), weakest.family))


def holds_up(stage: Stage) -> bool:
    return stage.sharing != "none" if isinstance(stage, Server) else not stage.is_cost


def with_stage(model: Model, stage: Stage) -> Model:
    if isinstance(stage, Server):
        return Model(stage, model.waits)
    waits = [*without(model, type(stage)).waits, stage]
    return Model(model.server, tuple(sorted(waits, key=lambda wait: (wait.after_copy, STAGES.index(type(wait))))))


def without(model: Model, kind: type[Stage]) -> Model:
    if isinstance(model.server, kind):
        return Model(model.server.unqueued(), model.waits)
    return Model(model.server, tuple(stage for stage in model.waits if not isinstance(stage, kind)))


def _descend(best: Reading, kinds: list[type[Stage]], tried: dict[Model, Reading], refuted: set[Hashable]) -> Reading:
    for _ in range(_SWEEPS):
        before = best
        for kind in kinds:
            forms = [form for form in kind.candidates(best) if not (holds_up(form) and (kind, form.family) in refuted)]
            models = [without(best.model, kind), *(with_stage(best.model, form) for form in forms)]
            found = _best_of(best.span, [best.model, *models], tried)
            best = found if found.score < best.score - 0.5 or found.model == models[0] else best
        if best.model == before.model:
            break
    return best


def _best_of(span: Span, models: Iterable[Model], tried: dict[Model, Reading]) -> Reading:
    """A few rounds of fitting are enough to tell which of the new models deserve the rest."""
    models = list(dict.fromkeys(models))
    tried |= {model: read(span, model, rounds=_QUICK_ROUNDS) for model in models if model not in tried}
    quick = {model: tried[model] for model in models if not tried[model].settled}
    known = min((tried[model].score for model in models if model not in quick), default=float("inf"))
    for model in sorted(quick, key=lambda model: quick[model].score)[:_FINALISTS]:
        if quick[model].score < known + _HOPELESS * quick[model].n:
            tried[model] = read(span, model)
            known = min(known, tried[model].score)
    return min((tried[model] for model in models), key=lambda reading: reading.score)
