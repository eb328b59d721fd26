"""Request latency and event-loop stall over real HTTP on loopback."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from itertools import product
from threading import Event
from typing import Any

import pandas as pd

from ..core.errors import require_positive
from ..core.loopback import serve
from ..core.models import DEFAULT_MODEL, ModelLike
from ..core.watch import LoopWatch, progress_bar
from .codecs import ORJSON, SHIPPED, TODAY, Codec, default_codecs
from .frame import pack
from .measurement import USUAL_TOKENS, describe, require_memory
from .payload import Payload, Routing, Sample
from .trips import check_lossless

DEFAULT_JSON = "default JSON"
IN_THREAD = "default JSON, parsed in a thread"
_VARIANTS = {  # Each has a route and the codec that reads its reply.
    DEFAULT_JSON: ("/dict", TODAY),
    IN_THREAD: ("/dict", TODAY),
    "returned model": ("/model", TODAY),
    ORJSON: (f"/codec/{ORJSON}", ORJSON),
    SHIPPED: (f"/codec/{SHIPPED}", SHIPPED),
}
_BODIES_IN_MEMORY = 14  # The server holds its own copies.
_WARM_UP = -1  # This is the number of the run before the first.


def time_http(
    tokens: int = USUAL_TOKENS,
    model: ModelLike = DEFAULT_MODEL,
    *,
    policy_fraction: float = 0.5,
    seed: int = 0,
    routing: Routing = "uniform",
    repeats: int = 3,
    progress: bool = True,
) -> pd.DataFrame:
    """Return a row for each request: its latency from arrays to arrays, and each side's longest event-loop stall.

    The client gets a loop and a thread of its own, so this also works inside Jupyter.
    """
    payload = Payload(model, policy_fraction, seed, routing)
    require_positive(repeats=repeats)
    require_memory(tokens, payload, _BODIES_IN_MEMORY)
    sample = payload.sample(tokens)
    interrupted = Event()
    with serve(f"{__package__}.server:make_app") as url, ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(asyncio.run, _fetch_all(url, payload, sample, repeats, progress, interrupted)).result()
        finally:
            interrupted.set()


async def _fetch_all(
    url: str, payload: Payload, sample: Sample, repeats: int, progress: bool, interrupted: Event
) -> pd.DataFrame:
    """Give the server the sample, and time each variant in turn. The warm-up checks that the sample comes back."""
    import httpx

    codecs = {codec.name: codec for codec in default_codecs(payload.shape)}
    rows = []
    async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as client:
        settings = {"shape": asdict(payload.shape), "sent_as": asdict(sample.sent_as)}
        (await client.post("/sample", content=pack(sample.arrays(), settings))).raise_for_status()
        with progress_bar((repeats + 1) * len(_VARIANTS), "Over HTTP", progress) as bar:
            for run, name in product(range(_WARM_UP, repeats), _VARIANTS):
                if interrupted.is_set():
                    break
                route, reader = _VARIANTS[name]
                data, times = await _fetch(client, route, codecs[reader], in_thread=name == IN_THREAD)
                if run == _WARM_UP:
                    check_lossless(replace(codecs[reader], encode=lambda _, sent=data: sent), sample)  # type: ignore[misc]
                else:
                    rows.append({"name": name, "run": run, "bytes": len(data), **times})
                bar.update()
        behaviour = (await client.get("/behaviour")).json()
    return describe(pd.DataFrame(rows), payload, tokens=len(sample.tokens), repeats=repeats, **behaviour)


async def _fetch(client: Any, route: str, codec: Codec, in_thread: bool) -> tuple[bytes, dict[str, float]]:
    """Fetch and decode one reply. Return its bytes, and its latency and stalls."""
    await client.post("/watch")
    watch = LoopWatch(0.001)
    start = time.perf_counter()
    data = (await client.get(route)).raise_for_status().content
    if in_thread:
        await asyncio.to_thread(codec.decode, data)
    else:
        codec.decode(data)
    latency_s = time.perf_counter() - start
    client_stall_s = max(watch.stop())
    server_stall_s = (await client.delete("/watch")).json()
    return data, {"latency_s": latency_s, "server_stall_s": server_stall_s, "client_stall_s": client_stall_s}


def thread_effect(http: pd.DataFrame) -> str:
    """Return what parsing in a thread does to the client's stall. It takes three runs that do not overlap to tell."""
    stalls_s = http.set_index("name")["client_stall_s"]
    threaded = stalls_s.loc[[IN_THREAD]]
    on_loop = stalls_s.loc[[DEFAULT_JSON]]
    if len(threaded) < 3 or threaded.max() >= on_loop.min():
        return "no clear difference"
    return "helps" if threaded.median() < on_loop.median() / 2 else "helps only a little"
