"""Synthetic dumps whose cause is known."""

from dataclasses import replace

import numpy as np
import pandas as pd

from ..core.errors import InputError, require_positive
from ..core.source import Source
from ..core.stats import Array
from ..core.table import OFFLOAD_CLASS
from ..core.tidy import tidy
from ..pipeline.causes import CAUSES
from ..pipeline.clock import World
from ..pipeline.decode import Memory, Stall, Step
from ..pipeline.link import Link, SlowWorkers
from ..pipeline.prefill import Prefill
from ..pipeline.replay.arrivals import Timetable
from ..pipeline.replay.routes import Route, play
from ..pipeline.run import DECODE_WORKER, Run
from ..pipeline.stage import Stage

KNOWN_CAUSES = [cause for cause in CAUSES if cause != "too_few"]
_STEP_OVER_COPY = 6


def synthetic_dump(
    cause: str,
    *,
    transfers: int = 400,
    seed: int = 0,
    setup_s: float = 0.08,
    s_per_1k: float = 0.021,
    noise: float = 0.05,
    utilisation: float = 0.7,
    link_speed: float = 1.0,
    workers: int = 4,
    block_tokens: int = 8192,
    slow_factor: float = 3.0,
    capacity_tokens: int = 140_000,
) -> pd.DataFrame:
    """A synthetic request table in which one known cause sets KV time.

    Args:
        cause: Any cause that `diagnose` names. `unexplained` is noise, and under `decode_step` a step takes as long
            as six typical copies.
        transfers: How many requests are offloaded. Half as many again are served in place.
        seed: The same seed gives the same traffic.
        setup_s: A transfer's fixed cost.
        s_per_1k: Its cost for 1,000 tokens.
        noise: The spread of the log of that cost.
        utilisation: The share of the time for which the bursty arrivals would keep one link busy.
        link_speed: Divides the cost per token and changes nothing else.
        workers: The number of decode workers.
        block_tokens: The block size, under `blocks`.
        slow_factor: How much slower the worker d1 is, under `slow_worker`.
        capacity_tokens: Each worker's room, under `decode_memory`.

    Returns:
        The request table, labelled as synthetic.

    Example:
        >>> import servebench_lib as sb
        >>> sb.kv.diagnose(sb.kv.synthetic_dump("slow_worker")).worker
        'd1'
    """
    if cause not in KNOWN_CAUSES:
        raise InputError(f"cause={cause!r}: expected one of {', '.join(KNOWN_CAUSES)}")
    require_positive(
        transfers=transfers,
        s_per_1k=s_per_1k,
        utilisation=utilisation,
        link_speed=link_speed,
        workers=workers,
        block_tokens=block_tokens,
        capacity_tokens=capacity_tokens,
    )
    rng, n = np.random.default_rng(seed), transfers
    tokens = np.clip(rng.lognormal(np.log(44_000), 0.45, n), 20_000, 119_000).astype(int)
    cached = (tokens * rng.choice([0, 0, 0.2, 0.5], n)).astype(int)
    output = rng.integers(50, 500, n)
    worker = rng.integers(0, workers, n)
    pace = np.repeat(rng.lognormal(-0.18, 0.6, n // 10 + 1), 10)[:n]  # mean 1, held for a burst
    received = rng.exponential(pace * 48.5 * s_per_1k / utilisation).cumsum()
    queue_s, prefill_noise = rng.uniform(0.002, 0.012, n), rng.lognormal(0, 0.05, n)
    step_s = _STEP_OVER_COPY * (setup_s + 48.5 * s_per_1k) if cause == "decode_step" else s_per_1k
    decode_s, copy_noise = output * step_s * rng.lognormal(0, 0.05, n), rng.lognormal(0, noise, n)
    offloaded = pd.DataFrame(
        {
            "route_class": OFFLOAD_CLASS,
            "input_length": tokens,
            "cache_hit": cached,
            "output_length": output,
            "decode_worker": [f"d{w}" for w in worker],
            "t_proxy_recv": received,
        }
    )
    run = replace(Run.of(tidy(offloaded, Source())), received=received, step_s=decode_s / output)
    link = Link(delay_s=setup_s, cost=(0.0, s_per_1k / 1000 / link_speed))
    slow = tuple(code for code, name in enumerate(run.names[DECODE_WORKER]) if name == "d1")
    stages: dict[str, list[Stage | Array]] = {
        "size": [link],
        "shared_link": [replace(link, sharing="processor sharing")],
        "serial_link": [replace(link, sharing="fcfs")],
        "blocks": [replace(link, block=block_tokens)],
        "slow_worker": [replace(link, slow=SlowWorkers(DECODE_WORKER, slow, (slow_factor,) * len(slow)))],
        "decode_memory": [Memory(capacity_tokens), link],
        "decode_step": [link, Step()],
        "worker_stall": [link, Stall(600 * s_per_1k)],
        "unexplained": [replace(link, delay_s=0.0, cost=(setup_s, link.cost[1]))],
    }
    if cause == "unexplained":
        copy_noise *= rng.lognormal(0.5, 0.7, n)
    world = World(run, {"prefill": prefill_noise, "copy": copy_noise}, rng)
    route: Route = [queue_s, "sent", Prefill(cost=(0.1, 4e-5, 0.0)), "prefill_done", *stages[cause]]
    stamps = play(world, route, Timetable(received), decode_s)
    offloaded = offloaded.assign(
        t_prefill_sent=stamps["sent"],
        t_prefill_done=stamps["prefill_done"],
        t_first_token=stamps["first"],
        t_done=stamps["done"],
    )
    rows = pd.concat([offloaded, _in_place(n // 2, received[-1], workers, rng)])
    rows = rows.sort_values("t_proxy_recv", ignore_index=True)
    rows = rows.assign(request_id=[f"req-{i}" for i in range(len(rows))], synthetic=True)
    return tidy(rows, Source(f"{cause}, seed {seed}", "generated dump"))


def _in_place(n: int, span_s: float, workers: int, rng: np.random.Generator) -> pd.DataFrame:
    tokens = np.clip(rng.lognormal(np.log(9_000), 0.8, n), 200, 60_000).astype(int)
    cached = (tokens * rng.choice([0, 0.5, 0.9], n)).astype(int)
    output, received = rng.integers(50, 500, n), rng.uniform(0, span_s, n)
    first = received + (0.05 + (tokens - cached) * 1.2e-4) * rng.lognormal(0, 0.15, n)
    classes = np.array(["WARM", "MEDIUM", "HEAVY_COLO"])
    return pd.DataFrame(
        {
            "route_class": classes[np.digitize(tokens - cached, [2_000, 20_000])],
            "input_length": tokens,
            "cache_hit": cached,
            "output_length": output,
            "decode_worker": [f"d{w}" for w in rng.integers(0, workers, n)],
            "t_proxy_recv": received,
            "t_first_token": first,
            "t_done": first + output * 0.02,
        }
    )
