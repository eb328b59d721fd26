"""A small OpenAI-compatible server to measure. It runs no model: its delays are sleeps."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

from ..core.loopback import serve

_SLOTS = 8
_PREFILL_S = 0.02
_CHUNK_S = 0.015
_DELTAS = [{"reasoning_content": "word "}, *[{"content": "word word word "}] * 3]
_USAGE = {"prompt_tokens": 8, "completion_tokens": 10}


@contextmanager
def demo_server() -> Iterator[str]:
    """Yield the base URL, ending in /v1, of a synthetic server on loopback.

    It serves eight requests at a time, each in about 80 ms, and queues the rest.
    """
    with serve(f"{__name__}:make_app") as url:
        yield f"{url}/v1"


def make_app() -> Any:
    """Return the server's ASGI app."""
    from fastapi import FastAPI
    from fastapi.responses import StreamingResponse

    app = FastAPI()
    slots = asyncio.Semaphore(_SLOTS)

    def event(delta: dict[str, str], finish: str | None = None) -> str:
        return f"data: {json.dumps({'choices': [{'delta': delta, 'finish_reason': finish}]})}\n\n"

    async def reply() -> AsyncIterator[str]:
        yield event({"role": "assistant", "content": ""})
        async with slots:
            await asyncio.sleep(_PREFILL_S)
            for delta in _DELTAS:
                await asyncio.sleep(_CHUNK_S)
                yield event(delta)
        yield event({}, "stop") + f"data: {json.dumps({'choices': [], 'usage': _USAGE})}\n\ndata: [DONE]\n\n"

    @app.post("/v1/chat/completions")
    async def completions() -> Any:
        return StreamingResponse(reply(), media_type="text/event-stream")

    return app
