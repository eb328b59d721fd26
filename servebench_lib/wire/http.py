"""Request latency and event-loop stall over real HTTP on loopback."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from threading import Event
from typing import Any

import pandas as pd

from ..core.errors import require_positive
from ..core.loopback import serve
from ..core.models import DEFAULT_MODEL, ModelLike, ModelShape
from ..core.watch import LoopWatch, progress_bar
from .codecs import SHIPPED, TODAY, check_lossless, default_codecs
from .frame import pack
from .payload import Routing, Sample, build_sample, moe_shape
from .timing import USUAL_TOKENS, describe, require_memory

DEFAULT_JSON, IN_THREAD = "default JSON", "default JSON, parsed in a thread"
_VARIANTS = {  # route, the codec that reads it, and whether that runs in a thread
    DEFAULT_JSON: ("/dict", TODAY, False),
    IN_THREAD: ("/dict", TODAY, True),
    "returned model": ("/model", TODAY, False),
    "orjson": ("/codec/orjson", "orjson", False),
    SHIPPED: (f"/codec/{SHIPPED}", SHIPPED, False),
}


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
    """A row a request: its latency, arrays to arrays, and each side's longest event-loop stall.

    The client gets a loop and a thread of its own, so this works inside Jupyter and out.
    """
    shape = moe_shape(model)
    require_positive(repeats=repeats)
    require_memory(tokens, shape, bodies=14)
    sample = build_sample(tokens, shape, policy_fraction=policy_fraction, seed=seed, routing=routing)
    stop = Event()
    with serve(f"{__package__}.server:make_app") as url, ThreadPoolExecutor(1) as thread:
        try:
            rows, behaviour = thread.submit(
                asyncio.run, _fetch_all(url, sample, shape, repeats, progress, stop)
            ).result()
        finally:
            stop.set()
    return describe(rows, shape, routing, sample, tokens=tokens, repeats=repeats, seed=seed, **behaviour)


async def _fetch_all(
    url: str, sample: Sample, shape: ModelShape, repeats: int, progress: bool, stop: Event
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    import httpx

    codecs, rows = {codec.name: codec for codec in default_codecs(shape)}, []
    turns = [(run, name) for run in range(-1, repeats) for name in _VARIANTS]
    async with httpx.AsyncClient(base_url=url, timeout=300, trust_env=False) as client:
        settings = {"shape": asdict(shape), "sent_as": asdict(sample.sent_as)}
        (await client.post("/sample", content=pack(sample.arrays(), settings))).raise_for_status()
        with progress_bar(len(turns), "Over HTTP", progress) as bar:
            for run, name in turns:
                if stop.is_set():
                    break
                route, reader, threaded = _VARIANTS[name]
                decode = codecs[reader].decode
                await client.post("/watch")
                watch, start = LoopWatch(0.001), time.perf_counter()
                data = (await client.get(route)).raise_for_status().content
                await asyncio.to_thread(decode, data) if threaded else decode(data)
                latency_s, client_s = time.perf_counter() - start, max(watch.stop())
                server_s = (await client.delete("/watch")).json()
                if run < 0:  # the warm-up also shows that what arrives is the sample
                    check_lossless(replace(codecs[reader], encode=lambda _, sent=data: sent), sample)  # type: ignore[misc]
                else:
                    rows.append(
                        {
                            "name": name,
                            "run": run,
                            "bytes": len(data),
                            "latency_s": latency_s,
                            "server_stall_s": server_s,
                            "client_stall_s": client_s,
                        }
                    )
                bar.update()
        return rows, (await client.get("/behaviour")).json()
