"""What an engine held over time, and the limit at which that stayed while requests waited."""

import numpy as np

from ..core.stats import Array, alike
from ..engine.system import PREFILL, Engine
from ..readers.limits import CAP, KV_CACHE
from .steps import StepFit

PINNED = 0.9  # of a limit: slots that were just freed take a step or two to fill
JITTER = 0.02  # by which a client's timestamps may overstate the sequences running


def prefill_s(steps: StepFit, engine: Engine, terms: Array, end: Array) -> Array:
    """Return the time of the steps that prefill these prompts, a row of `Prefills.terms` each, and that `end` then."""
    chunks = np.ceil(terms[:, 0] / engine.max_num_batched_tokens).clip(1)
    before = end - steps.batches.step_s / 4
    free = np.minimum(np.maximum(engine.free_tokens - steps.batches.at(before)[0], 0) * chunks, terms[:, 0])
    added_s = np.column_stack([terms, chunks]) @ engine.cost[PREFILL] - free * engine.cost.per_prefill_token_s
    return np.asarray(chunks * steps.step_s(before) + added_s)


class Occupancy:
    """What the engine held between each two `times`, on the clock of `Batches`.

    Attributes:
        admitted: When each request's prefill began, at the latest.
        running: The requests that were admitted and not done. `tokens` are theirs.
        committed: Those tokens, and the memory that the engine keeps free for their outputs.
        next_prompt: The memory that the request which was admitted next needed.
    """

    def __init__(self, steps: StepFit, engine: Engine) -> None:
        self._steps = steps
        batches = steps.batches
        prefills = batches.prefills
        size = batches.rows.size
        began = np.maximum(prefills.end - prefill_s(steps, engine, prefills.terms, prefills.end), prefills.begin)
        self.admitted = np.maximum(began[prefills.step_of], batches.start).clip(max=batches.first)
        self.times = np.unique(np.r_[batches.times, batches.start, self.admitted])
        self._middle = (self.times[1:] + self.times[:-1]) / 2
        decoding, context = batches.at(self._middle)
        self.running = decoding + self.count(self.admitted, batches.first)
        self.tokens = context + self.count(self.admitted, batches.first, size)
        self.committed = self.tokens + self._kept_free(engine.output_reserve)
        order = self.admitted.argsort(kind="stable")
        needed = size + np.minimum(batches.steps, engine.output_reserve)
        self.next_prompt = np.r_[needed[order], 0][self.admitted[order].searchsorted(self._middle)]

    def _kept_free(self, reserve: float) -> Array:
        """Return the sum of the running requests' remaining outputs, each up to `reserve` tokens."""
        if not reserve:
            return np.zeros(len(self._middle))
        batches = self._steps.batches
        kept = np.minimum(batches.steps, reserve)
        shrinks_from = np.clip(batches.done - kept * batches.tpot_s, batches.first, batches.done)
        rate = np.divide(1, batches.tpot_s, out=np.zeros(len(kept)), where=batches.tpot_s > 0)
        shrinking = self.count(shrinks_from, batches.done, rate * batches.done)
        shrinking -= self._middle * self.count(shrinks_from, batches.done, rate)
        return self.count(self.admitted, shrinks_from, kept) + shrinking

    def count(self, since: Array, until: Array, amount: Array | None = None) -> Array:
        """Return how many of these intervals are open between each two `times`, or the sum of their amounts."""
        opened, closed = (np.bincount(self.times.searchsorted(at), amount, len(self.times)) for at in (since, until))
        return np.asarray((opened - closed).cumsum()[:-1])

    def waited_s(self, during: Array) -> Array:
        """Return each request's wait for admission within the stretches between `times` that are marked."""
        so_far = np.r_[0, (np.diff(self.times) * during).cumsum()]
        since, until = (np.interp(at, self.times, so_far) for at in (self._steps.batches.start, self.admitted))
        return np.asarray(until - since)

    def pinned(self) -> dict[str, float]:
        """Return the limit at which the run would be, if the engine stayed at one level while requests waited long.

        Requests that all hold the same tokens fill either limit alike, so both are then returned.
        """
        steps = self._steps
        batches = steps.batches
        own_s = steps.cost.prefill_s(batches.rows.size, batches.rows.uncached)
        long = self.admitted - batches.start > np.maximum(own_s, 4 * steps.step_s(batches.first))
        stalled_s = np.diff(self.times) * (self.count(batches.start[long], self.admitted[long]) > 0)
        stalled_s *= self.count(self.admitted, batches.first) == 0  # while it prefills, they wait for compute
        if long.sum() < 3 or not stalled_s.any():
            return {}
        spread = {}
        value = {}
        for name, level in {CAP: self.running, KV_CACHE: self.committed + self.next_prompt / 2}.items():
            low, high, value[name] = np.quantile(level, [0.3, 0.9, 0.98], weights=stalled_s, method="inverted_cdf")
            spread[name] = 1 - low / max(high, 1)
            # Preempted requests pass for held. There are none just after an admission, since they are resumed first.
            after = level[np.minimum(self.times.searchsorted(batches.first[long]), len(level) - 1)]
            after = after[after >= PINNED**2 * low]
            if name == KV_CACHE and len(after):
                value[name] = np.median(after)
        beyond_s = np.diff(batches.times)[batches.running > value[CAP] * (1 + JITTER)].sum()
        if beyond_s > JITTER * stalled_s.sum():  # no sequence limit is ever exceeded
            del spread[CAP]
        one_length = alike(np.r_[batches.rows.size, batches.rows.size + batches.steps])
        names = list(spread) if one_length else [min(spread, key=spread.__getitem__)]
        return {name: round(value[name]) for name in names if spread[name] < 2 * (1 - PINNED) and value[name] >= 1}
