"""A streaming call to an OpenAI-compatible chat endpoint, fit for `measure`."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any

import orjson

from .calls import Usage

_TOKEN_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls", "refusal")


@asynccontextmanager
async def openai_chat(
    base_url: str, model: str, *, api_key: str | None = None, body: Mapping[str, Any] | None = None
) -> AsyncIterator[Callable[[str], AsyncIterator[Any]]]:
    """Yield a function from a prompt to its stream of deltas. `base_url` usually ends in /v1.

    A delta with only a role is no item, and a reasoning delta is one. Token counts come from the
    server's usage report, because a chunk can hold several tokens. `body` adds request fields.
    """
    import httpx

    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    tls, idle, clients = (httpx.create_ssl_context(), list[httpx.AsyncClient](), list[httpx.AsyncClient]())

    def borrow() -> httpx.AsyncClient:
        # A client for each call in flight: one pool would cap them, and searches all its
        # connections on every request.
        if not idle:
            clients.append(
                httpx.AsyncClient(base_url=base_url, headers=headers, timeout=None, verify=tls, trust_env=False)
            )
            return clients[-1]
        return idle.pop()

    async def chat(prompt: str) -> AsyncIterator[Any]:
        request = {"model": model, "messages": [{"role": "user", "content": prompt}], **(body or {})}
        request |= {"stream": True, "stream_options": {"include_usage": True}}
        client, finished = borrow(), False
        try:
            async with client.stream("POST", "/chat/completions", json=request) as response:
                response.raise_for_status()
                async for line in response.aiter_lines():
                    if not line.startswith("data:") or (data := line[5:].strip()) == "[DONE]":
                        continue
                    chunk = orjson.loads(data)
                    if chunk.get("error"):
                        raise RuntimeError(f"the server reported {chunk['error']}")
                    for choice in chunk.get("choices") or ():
                        delta = choice.get("delta") or {}
                        finished |= choice.get("finish_reason") not in (None, "abort", "error")
                        if any(delta.get(name) for name in _TOKEN_FIELDS):
                            yield delta
                    if usage := chunk.get("usage"):
                        yield Usage(usage["prompt_tokens"], usage["completion_tokens"])
        finally:
            idle.append(client)
        if not finished:
            raise EOFError("the stream broke off before a finish_reason")

    try:
        yield chat
    finally:
        for client in clients:
            await client.aclose()
