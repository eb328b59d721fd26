"""What goes into each of an engine's steps, after vLLM's V1 scheduler.

A step makes a token for each decoding request, then spends the rest of the token budget on prompts, first come first
served and a long one in chunks. A request is admitted only if a slot and KV memory are free. When memory runs out, the
last one admitted is preempted, and is computed again later. SGLang's scheduler also keeps memory free for the
outputs, and preempts the request that has made the fewest tokens.
"""

import bisect
import heapq
import math
from collections import deque
from math import inf

from .clock import Callback, Clock, Job
from .link import Fcfs
from .loop import Burst, Loop
from .prefix_cache import PrefixCache
from .system import Engine


class Scheduler:
    """Calls `on_first` when a request gets its first token and `on_done` when it leaves.

    Attributes:
        work_s: The time of all steps so far, without the fixed cost of those that decode, which more load would share.
        slot_s: The integral over time of the requests admitted, as `token_s` is that of the KV tokens held.
    """

    def __init__(
        self,
        engine: Engine,
        clock: Clock,
        loop: Loop,
        on_first: Callback,
        on_done: Callback,
        cache: PrefixCache | None = None,
    ) -> None:
        self.engine = engine
        self._clock = clock
        self._loop = loop
        self._on_first = on_first
        self._on_done = on_done
        self._cache = cache
        self._host_link = Fcfs(clock, self._reloaded)
        loop.ranks.append(self)
        self._grows = engine.memory == "grows"
        self._cost = tuple(map(float, engine.cost))  # NumPy's scalars are several times slower
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, None] = {}  # in order of admission
        self.preemptions = 0
        self.work_s = self.slot_s = self.token_s = 0.0
        self._reserving: deque[tuple[Job, Callback]] = deque()
        self._transferred: list[Job] = []  # they have their memory, and join at the next step
        self._prefilling: list[Job] = []
        self._ends: list[tuple[int, int, Job]] = []
        self._slots = self._decoding = self._steps = 0
        self._context = self._held = 0.0
        self._unmade = 0.0  # output tokens of the admitted requests that have no memory yet
        self._long: dict[Job, None] = {}  # the admitted requests whose output may exceed the engine's reserve
        self._batch = 0  # the sequences that decode in the burst in progress
        self._chunks: list[tuple[Job, float]] = []

    def add(self, job: Job) -> None:
        """Take a prompt, or a request whose KV has been transferred."""
        job.queued_at = self._clock.now
        if job.has_memory:
            self._transferred.append(job)
        elif self.engine.cached_first:
            bisect.insort(self.waiting, job, key=lambda each: each.uncomputed - each.tokens)
        else:
            self.waiting.append(job)
        self._loop.wake(changes_batch=job.has_memory or self.waiting[0] is job)

    def reserve(self, job: Job, then: Callback) -> None:
        """Hold a slot and memory for a request whose prompt is computed elsewhere, as soon as there is room."""
        self._reserving.append((job, then))
        self._grant()

    def _grant(self) -> None:
        while self._reserving and self._take_room(self._reserving[0][0]):
            job, then = self._reserving.popleft()
            then(job)

    def _take_room(self, job: Job) -> bool:
        """One that is too large even for an empty engine is let in alone, so that no simulation hangs."""
        engine = self.engine
        needed = self._room_needed(job)
        if self._cache:
            needed -= self._cache.in_use(job)
        full = self._slots >= engine.max_num_seqs or (self._slots and self._held + needed > engine.kv_cache_tokens)
        if full and job.reserved:
            return False
        self.hold(job)
        return True

    def _room_needed(self, job: Job) -> float:
        """Return the KV tokens that must be free to admit this request."""
        reserve = self.engine.output_reserve
        if not self._grows:
            return job.reserved
        if not reserve:
            return job.tokens + 1 + self._decoding
        unreserved = sum(max(each.reserved - each.held - self._decoded(each) - reserve, 0) for each in self._long)
        return min(job.reserved, job.tokens + 1 + reserve) + self._unmade - unreserved

    def _decoded(self, job: Job) -> int:
        """Return the decode steps that a request has had since its last admission."""
        return job.steps - (job.last_step - self._steps) if job.last_step >= 0 else 0

    def hold(self, job: Job) -> None:
        """Give a request its slot and its memory, whether there is room or not."""
        tokens = job.tokens + 1 if self._grows else job.reserved
        if self._cache:
            self._use_cache(self._cache, job)
        job.has_memory = True
        job.held = tokens
        self._unmade += job.reserved - tokens
        if 0 < self.engine.output_reserve < job.reserved - tokens:
            self._long[job] = None
        self._slots += bool(job.reserved)
        self._held += tokens

    def _use_cache(self, cache: PrefixCache, job: Job) -> None:
        """Spare a request what the cache has of its prompt, and count once what running requests already hold."""
        cache.evict(self.engine.kv_cache_tokens - self._held)
        in_gpu = cache.found(job)
        found = max(in_gpu, cache.reloadable(job))
        job.reload_s = (found - in_gpu) * self.engine.host_per_token_s
        job.uncomputed = min(job.uncomputed, max(job.tokens - found, 1))
        if math.isnan(job.found):
            job.found = job.tokens - job.uncomputed
        self._held -= cache.in_use(job)
        cache.acquire(job)

    def _reloaded(self, job: Job) -> None:
        self._prefilling.append(job)
        self.running[job] = None
        self._loop.wake(changes_batch=True)

    def next_burst(self, visible_from: float) -> Burst | None:
        """Form a batch of the requests that came by `visible_from`, and return its steps, or None if it is empty."""
        engine = self.engine
        while self._transferred:
            self._start_decoding(self._transferred.pop(0))
            self._grant()
        preempted = False
        while self._grows and self._held + self._decoding > engine.kv_cache_tokens and len(self.running) > 1:
            self._preempt(self._victim())
            preempted = True
        self._chunks = self._take_prompts(visible_from, preempted) if self.waiting or self._prefilling else []
        self._batch = 0 if self._chunks and engine.prefill_first else self._decoding
        return self._cost_burst(1 if preempted else inf) if self._batch or self._chunks else None

    def missed(self, visible_from: float) -> bool:
        """Return whether the request that is next in line came too late for the batch."""
        return bool(self.waiting) and self.waiting[0].queued_at > visible_from

    def _take_prompts(self, visible_from: float, preempted: bool) -> list[tuple[Job, float]]:
        """The chunks of the next step. A step that preempts admits nobody."""
        engine = self.engine
        waiting = self.waiting
        prefilling = self._prefilling
        budget = engine.max_num_batched_tokens - (0 if engine.prefill_first else self._decoding)
        chunks: list[tuple[Job, float]] = []
        while budget > 0:
            if len(chunks) == len(prefilling):
                if preempted or not waiting or waiting[0].queued_at > visible_from:
                    break
                too_long = chunks and not engine.chunked_prefill and waiting[0].uncomputed > budget
                if too_long or not self._take_room(waiting[0]):
                    break
                job = waiting.popleft()
                if job.reload_s:
                    self._host_link.add(job, job.reload_s)
                    continue
                prefilling.append(job)
                self.running[job] = None
            job = prefilling[len(chunks)]
            chunk = job.uncomputed
            if engine.chunked_prefill and (chunk > budget or chunk > engine.long_prefill_token_threshold):
                chunk = min(budget, engine.long_prefill_token_threshold)
            chunks.append((job, chunk))
            budget -= chunk
        return chunks

    def _cost_burst(self, length: float) -> Burst:
        """Return the batch's steps until a request ends, a prompt does, or memory runs out, and at most `length`."""
        engine = self.engine
        batch = self._batch
        first_s, per_sequence_s, per_context_s, per_token_s, per_pair_s, per_prompt_s, mixed_s, per_root_s = self._cost
        growth_s = prompt_tokens = 0.0
        if batch:
            first_s += per_sequence_s * batch + per_context_s * self._context
            first_s += per_root_s * math.sqrt(min(batch, engine.all_experts_batch))
            if batch > engine.cliff_batch:
                first_s += engine.cliff_s
            growth_s = per_context_s * batch
            length = min(length, self._ends[0][0] - self._steps)
            if self._grows and self._held + length * batch > engine.kv_cache_tokens and len(self.running) > 1:
                length = (engine.kv_cache_tokens - self._held) // batch
        if self._chunks:
            first_s += mixed_s
        for job, chunk in self._chunks:
            before = job.tokens - job.uncomputed
            first_s += job.prefill_factor * chunk * (per_token_s + per_pair_s * (before + chunk / 2))
            prompt_tokens += chunk
            if chunk == job.uncomputed:
                first_s += job.prefill_factor * per_prompt_s
                length = 1
            else:
                growth_s += job.prefill_factor * per_pair_s * chunk * chunk
                length = min(length, (job.uncomputed - 1) // chunk)
        if engine.free_tokens:  # the roofline: compute is paid for all tokens beyond these, and for none within them
            first_s += per_token_s * max(batch - engine.free_tokens, -prompt_tokens)
        return first_s, growth_s, length

    def advance(self, length: int, took_s: float) -> None:
        """Account for the steps that the batch has run, and let the requests that are done leave."""
        batch = self._batch
        ends = self._ends
        if batch or self._chunks:
            self.work_s += took_s
        self.slot_s += took_s * self._slots
        self.token_s += took_s * self._held
        if batch:
            self.work_s -= self._cost[0] * length
            self._steps += length
            self._context += batch * length
            self._held += batch * length * self._grows
            self._unmade -= batch * length * self._grows
        for job, chunk in self._chunks:
            job.uncomputed -= chunk * length
            if job.uncomputed <= 0:
                self._prefilling.remove(job)
                self._start_decoding(job)
        while ends and (ends[0][0] <= self._steps or ends[0][0] != ends[0][2].last_step):
            last_step, _, job = heapq.heappop(ends)
            if last_step == job.last_step:  # otherwise it was preempted since
                self._leave(job)
                self._on_done(job)
        if self._reserving:
            self._grant()

    def _start_decoding(self, job: Job) -> None:
        """The step that ends a prefill makes a token: the first, or after a preemption the next."""
        if math.isnan(job.first):
            self._on_first(job)
        elif job in self.running:
            job.steps -= 1
        self.running[job] = None
        if job.steps <= 0:
            self._leave(job)
            self._on_done(job)
            return
        job.last_step = self._steps + job.steps
        self._decoding += 1
        self._context += job.tokens + 1
        heapq.heappush(self._ends, (job.last_step, job.index, job))

    def _leave(self, job: Job) -> None:
        """Give back its slot and its memory. Its `tokens` and `steps` are brought up to date."""
        if job.last_step >= 0:
            made = self._decoded(job)
            job.made += 1 + made
            job.tokens += 1 + made
            job.steps -= made
            job.last_step = -1
            job.held += made * self._grows
            self._decoding -= 1
            self._context -= job.tokens
        del self.running[job]
        self._long.pop(job, None)
        self._unmade -= job.reserved - job.held
        job.has_memory = False
        self._slots -= bool(job.reserved)
        self._held -= job.held
        if self._cache:
            self._cache.release(job)
            self._held += self._cache.in_use(job)

    def _victim(self) -> Job:
        """Return the last request admitted, or in SGLang the one with the least output and then the longest prompt."""
        if not self.engine.prefill_first:
            return next(reversed(self.running))

        def progress(job: Job) -> tuple[float, float]:
            made = job.made + (job.last_step >= 0) + self._decoded(job)
            return made, job.made - job.tokens

        return min(reversed(self.running), key=progress)

    def _preempt(self, job: Job) -> None:
        if job in self._prefilling:
            self._prefilling.remove(job)
        self._leave(job)
        job.uncomputed = job.tokens
        self.preemptions += 1
        if self.engine.prefill_first:
            self.waiting.append(job)
        else:
            self.waiting.appendleft(job)
        while self._ends and self._ends[0][0] != self._ends[0][2].last_step:
            heapq.heappop(self._ends)
