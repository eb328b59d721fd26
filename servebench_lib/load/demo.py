"""A small OpenAI-compatible server to measure. It runs no model: its delays are sleeps."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from ..core.loopback import serve

SLOTS, PREFILL_S, CHUNK_S, CHUNKS, TOKENS_PER_CHUNK = 8, 0.02, 0.015, 4, 3


@contextmanager
def demo_server() -> Iterator[str]:
    """Yield the base URL, ending in /v1, of a synthetic server on loopback.

    It serves eight requests at a time, each in about 80 ms, and queues the rest.
    """
    with serve(f"{__name__}:make_app") as url:
        yield f"{url}/v1"


def make_app() -> Any:
    from fastapi import FastAPI
    from fastapi.responses import StreamingResponse

    app, slots = FastAPI(), asyncio.Semaphore(SLOTS)

    def event(delta: dict[str, str], finish: str | None = None) -> str:
        return f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': finish}]})}\n\n"

    async def reply() -> AsyncIterator[str]:
        yield event({"role": "assistant", "content": ""})
        async with slots:
            await asyncio.sleep(PREFILL_S)
            for chunk in range(CHUNKS):
                await asyncio.sleep(CHUNK_S)
                yield event({"content": "word " * TOKENS_PER_CHUNK} if chunk else {"reasoning_content": "word "})
        usage = {"prompt_tokens": 8, "completion_tokens": 1 + (CHUNKS - 1) * TOKENS_PER_CHUNK}
        yield (event({}, "stop") + f"data: {json.dumps({'choices': [], 'usage': usage})}\n\ndata: [DONE]\n\n")

    @app.post("/v1/chat/completions")
    async def completions() -> Any:
        return StreamingResponse(reply(), media_type="text/event-stream")

    return app
