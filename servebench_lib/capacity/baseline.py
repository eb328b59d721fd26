"""The simulation with nothing changed, beside the run. It says whether to believe a prediction, and how far.

A prediction's interval is widened, on a log scale, by twice this simulation's miss, a tenth of the predicted change,
and a share of the change in the largest batch. As that batch grows K times, rare delays become common, so the upper end
of TTFT p90 is at least the run's quantile 1 − 0.1/K².
"""

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ..core.errors import InputError
from ..core.stats import Array, Estimate, interval_of_draws, quantile_interval
from ..core.words import heading
from ..pipeline.anomaly import Anomaly
from ..pipeline.causes import TIME_NAMES
from ..pipeline.fitted import FittedRun, Scope
from ..pipeline.model import MOST_UNEXPLAINED, Model
from ..pipeline.run import DECODE_WORKER, PREFILL_WORKER
from .evidence import cannot_simulate, not_simulated, out_of_reach
from .levers import Levers
from .outcomes import measured, outcomes, pooled

# The most by which the simulation with no change may miss each percentile of the run, as a ratio.
_TOLERANCES = {"p50_s": 1.4, "p90_s": 1.6, "tpot_p50_s": 1.15, "tpot_p90_s": 1.25}
_MISS_RATE_TOLERANCE = 1.3
_CHAOTIC = 2.5  # a miss up to this ratio passes if it is within the noise of the refits or of the run
_PAST_BUSIEST_ERROR = 0.15  # of the growth of the largest batch, on a log scale: no run shows the costs there
MAX_CLIENTS = 100_000
MAX_TRAFFIC = 100_000
MODEL_ERROR = 0.1  # of a predicted change, on a log scale: the model is simpler than the system


class _Unchanged(NamedTuple):
    measured: dict[str, float]
    draws: pd.DataFrame
    pooled: pd.DataFrame


@dataclass(frozen=True)
class Baseline:
    """What every prediction from one run starts from.

    Attributes:
        model: None if the run cannot be simulated at all.
        declined: Why nothing can be predicted from this run, if so.
        covers: Whether the times are TTFT, or KV time for a run that has no more.
        of_requests: How many requests the budget covers. The model may have fewer.
        executor: Simulates the draws in parallel, while a question is being answered.
    """

    model: Model | None = field(repr=False)
    declined: str
    covers: Scope
    of_requests: int = 0
    executor: Executor | None = field(default=None, repr=False)
    _unchanged: dict[bytes, _Unchanged] = field(default_factory=dict, repr=False)

    @classmethod
    def of(
        cls,
        pipeline: FittedRun,
        closed_loop: int | None,
        *,
        kv_only: bool = False,
        anomalies: Sequence[Anomaly] = (),
        executor: Executor | None = None,
    ) -> Self:
        """Return a run's baseline. A change can remove the faults among `anomalies`."""
        if closed_loop is not None and not (closed_loop >= 0 and closed_loop % 1 == 0):
            raise InputError(f"closed_loop={closed_loop!r}: must be a number of clients, or 0 for an open loop")
        covers: Scope = "kv" if kv_only else pipeline.scope
        reason = cannot_simulate(pipeline, kv_only=covers == "kv")
        if pipeline.pinned_at and not reason:
            reason = "the file lacks the output lengths that a simulation of the engine needs"
        if reason:
            return cls(None, reason, covers)
        model = replace(Model.of(pipeline, closed_loop and int(closed_loop), kv_only=kv_only), anomalies=anomalies)
        if model.shares["unexplained"] > MOST_UNEXPLAINED:
            return cls(None, not_simulated(model, TIME_NAMES[covers]), covers)
        covered = pipeline.covered if pipeline.first_run is None else pipeline.covered & pipeline.first_run
        baseline = cls(model, "", covers, int(covered.sum()), executor)
        failed = baseline.check.index[~baseline.check["passed"]]
        if failed.empty:
            return baseline
        if not model.colocated and failed.str.startswith("tpot").all():  # the stages before decoding still hold
            return cls(replace(model, has_tpot=False), "", covers, baseline.of_requests, executor)
        missed = heading(failed[0].removesuffix("_s"))
        return replace(baseline, declined=f"the simulation with no change does not reproduce the run's {missed}")

    def with_token_size(self, kv_bytes_per_token: float) -> Self:
        """Return the baseline of a model that knows the size of a token's KV."""
        return replace(self, model=self.model and replace(self.model, kv_bytes_per_token=kv_bytes_per_token))

    def without_executor(self) -> Self:
        """Return the baseline that a result keeps, since the caller may shut the executor down."""
        return replace(self, executor=None) if self.executor else self

    def _without_change(self, among: Array) -> _Unchanged:
        """Return the run's numbers and those of its simulation, for these requests. Each is computed once."""
        assert self.model
        key = among.tobytes()
        if key not in self._unchanged:
            draws = outcomes(self.model, Levers(), among, self.executor)
            self._unchanged[key] = _Unchanged(measured(self.model, among), draws, pooled(draws))
        return self._unchanged[key]

    def measured(self, *, both_routes: bool = False) -> dict[str, float]:
        """Return the run's own numbers, as an `outcome` has them."""
        return self._without_change(self.among(both_routes)).measured

    def unchanged_draws(self, *, both_routes: bool = False) -> pd.DataFrame:
        """Return the `outcomes` with no change."""
        return self._without_change(self.among(both_routes)).draws

    def unchanged(self, *, both_routes: bool = False) -> pd.DataFrame:
        """Return those `pooled`."""
        return self._without_change(self.among(both_routes)).pooled

    def declines(self, levers: Levers) -> str:
        """Return the reason why this change cannot be predicted, or nothing."""
        return self.declined or (out_of_reach(self.model, levers) if self.model else "")

    def require_simulable(self, levers: Levers) -> None:
        """Refuse a change whose simulation would be too large. A closed loop's memory grows with its clients."""
        if levers.traffic > MAX_TRAFFIC:
            raise InputError(f"traffic={levers.traffic!r}: at most {MAX_TRAFFIC:,} times the traffic is simulated")
        clients = levers.clients_of(self.model) if self.model else 0
        if clients > MAX_CLIENTS:
            raise InputError(
                f"traffic={levers.traffic!r} means {clients:,} clients, and at most {MAX_CLIENTS:,} are simulated"
            )

    def among(self, both_routes: bool) -> Array:
        assert self.model
        return self.model.succeeded if both_routes else self.model.scored

    @cached_property
    def check(self) -> pd.DataFrame:
        """The p50 and p90 of TTFT and TPOT: the run's, the median of the refits, and whether they agree.

        Refits have resampled residuals, so they cannot match by construction. Requests that tuned the fit are left out.
        """
        assert self.model
        model = self.model
        held_out = self._without_change(model.held_out)
        refits = held_out.draws[1:]
        tolerance = pd.Series(_TOLERANCES).rename(lambda name: name if "tpot" in name else f"{self.covers}_{name}")
        if model.simulates_sessions_cache:
            tolerance["miss_rate"] = _MISS_RATE_TOLERANCE
        run = pd.Series(held_out.measured)[tolerance.index].dropna()
        refits = refits[run.index]
        ratio = refits.median() / run
        miss = np.maximum(ratio, 1 / ratio)
        within_noise = run.between(refits.min(), refits.max())
        for name, interval in self._run_intervals().items():
            within_noise[name] |= interval.low <= refits[name].median() <= interval.high
        passed = (miss <= tolerance[run.index]) | (within_noise & (miss <= _CHAOTIC))
        return pd.DataFrame({"run": run, "simulated": refits.median(), "ratio": ratio, "passed": passed})

    @property
    def _run_s(self) -> Array:
        """The covered time of each of the model's requests, as the run measured it."""
        assert self.model
        return np.asarray(self.model.traffic.first - self.model.traffic.start + self.model.before_s)

    def _run_intervals(self) -> dict[str, Estimate]:
        """Return the run's own p50 and p90 of the covered time, with their intervals."""
        assert self.model
        time_s = self._run_s[self.model.held_out]
        return {f"{self.covers}_p{level}_s": quantile_interval(time_s, level / 100) for level in (50, 90)}

    @property
    def miss(self) -> float:
        """The share by which the refits miss the run's median."""
        return abs(float(self.check["ratio"].iloc[0]) - 1)

    @property
    def clients(self) -> int:
        return self.model.traffic.clients if self.model else 0

    @property
    def requests(self) -> int:
        """How many of those that the budget covers are simulated."""
        return int(self.model.scored.sum()) if self.model else 0

    @property
    def today(self) -> dict[str, int | None]:
        """The run's own numbers of workers, replicas and clients."""
        workers = self.model.workers if self.model else {}
        counts = {"prefill_workers": workers.get(PREFILL_WORKER), "decode_workers": workers.get(DECODE_WORKER)}
        colocated = self.model and self.model.colocated
        return counts | {"replicas": counts["decode_workers"] if colocated else None, "clients": self.clients}

    def estimate(self, name: str, after: pd.DataFrame, *, both_routes: bool = False) -> Estimate:
        """Return one column of the `pooled` outcomes of a change, with its interval.

        Beside the draws' scatter, its interval holds what the unchanged simulation misses the run by, and a share of
        how far the change takes this number, and the batch, from the run's.
        """
        assert self.model
        before = self.unchanged(both_routes=both_routes).iloc[0]
        run = self.measured(both_routes=both_routes)
        moved, batch_moved = (math.log(after[key][0] / before[key]) for key in (name, "most_decoding"))
        batch_error = _PAST_BUSIEST_ERROR * batch_moved if batch_moved > 0 else -MODEL_ERROR * batch_moved
        error = MODEL_ERROR * abs(moved) + batch_error * (self.model.colocated or name.startswith("tpot"))
        if name in ("miss_rate", "makespan_s", "session_p50_s"):
            error = MODEL_ERROR * abs(moved)
        if name.endswith("per_s") and not self.clients and after["utilisation"][0] < 1:  # it follows the traffic
            error *= MODEL_ERROR
        estimate = interval_of_draws(after[name].to_numpy(), error, 2 * math.log(before[name] / run[name]))
        if name != f"{self.covers}_p90_s" or min(moved, batch_moved) <= 0:
            return estimate
        # At K times the load, a rare delay comes K times as often and meets K times as many requests.
        rare_s = np.quantile(self._run_s[self.among(both_routes)], 1 - 0.1 / math.exp(2 * batch_moved))
        return estimate._replace(high=max(estimate.high, float(rare_s)))

    def to_dict(self) -> dict[str, Any]:
        """Return the key `replay` of `--json`."""
        found: dict[str, Any] = {"declined": self.declined, "covers": self.covers} | self.today
        model = self.model
        if not model:
            return found
        run = self.measured()
        unchanged = self.unchanged().iloc[0]
        for stat in ("p50_s", "p90_s"):
            found |= {f"run_{stat}": run[f"{self.covers}_{stat}"], f"replay_{stat}": unchanged[f"{self.covers}_{stat}"]}
        return found | {
            "run_tpot_p50_s": run["tpot_p50_s"],
            "replay_tpot_p50_s": unchanged["tpot_p50_s"],
            "miss": self.miss,
            "check": self.check.to_dict("index"),
            "clients_from": model.traffic.clients_from,
            "requests": self.requests,
            "of_requests": self.of_requests,
        }
