"""A streaming call to an OpenAI-compatible chat endpoint, fit for `measure`."""

from __future__ import annotations

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

import orjson

from ..core.errors import InputError
from .calls import NoItems, Usage, stop

if TYPE_CHECKING:
    import httpx
    from httpx_sse import ServerSentEvent

_TOKEN_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls", "refusal")
_DRAIN_S = 2.0
_TELLING_PART, _LONGEST_ERROR = 6, 2000  # characters of a key, and of an error's text


@asynccontextmanager
async def openai_chat(
    base_url: str, model: str, *, api_key: str | None = None, body: Mapping[str, Any] | None = None, name: str = ""
) -> AsyncIterator[Callable[[str], AsyncIterator[Any]]]:
    """Yield a function from a prompt to its stream of deltas. `base_url` usually ends in /v1.

    A delta with only a role is no item, and a reasoning delta is one. Token counts come from the
    server's usage report, because a chunk can hold several tokens. `body` adds request fields.
    The key is masked in any error that echoes it. Its calls are labelled `name`, or else with the model.
    """
    import httpx
    from httpx_sse import EventSource

    api_key = (api_key or "").strip()
    if not (api_key.isascii() and api_key.isprintable()):  # or the HTTP library's error would quote it
        raise InputError("api_key: holds a character that a header cannot")
    base_url, _, query = base_url.partition("?")  # httpx would append the path to the query
    path = f"/chat/completions?{query}" if query else "/chat/completions"
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    tls, idle, clients = (httpx.create_ssl_context(), list[httpx.AsyncClient](), list[httpx.AsyncClient]())
    draining: set[asyncio.Task[None]] = set()

    def borrow() -> httpx.AsyncClient:
        # A client for each call in flight: one pool would cap them, and searches all its
        # connections on every request.
        if not idle:
            clients.append(
                httpx.AsyncClient(base_url=base_url, headers=headers, timeout=None, verify=tls, trust_env=False)
            )
            return clients[-1]
        return idle.pop()

    async def give_back(client: httpx.AsyncClient, response: httpx.Response, events: AsyncIterator[Any]) -> None:
        """What follows [DONE] is no part of the call, but is read so that the connection can be used again."""
        with suppress(TimeoutError, httpx.HTTPError):
            async with asyncio.timeout(_DRAIN_S):
                async for _ in events:
                    pass
        await response.aclose()
        idle.append(client)

    async def chat(prompt: str) -> AsyncIterator[Any]:
        request: dict[str, Any] = {"model": model, "messages": [{"role": "user", "content": prompt}], **(body or {})}
        request |= {"stream": True, "stream_options": {"include_usage": True, **(request.get("stream_options") or {})}}
        client, response = borrow(), None
        try:
            response = await client.send(client.build_request("POST", path, json=request), stream=True)
            if not response.is_success:
                reason = f"HTTP {response.status_code}: {(await response.aread()).decode(errors='replace')}"
                raise httpx.HTTPStatusError(reason, request=response.request, response=response)
            # An event stream is UTF-8 and may open with a byte-order mark, whatever its headers say.
            response.headers["content-type"], response.encoding = "text/event-stream", "utf-8-sig"
            events = EventSource(response).aiter_sse()
            async for item in _items(events):
                yield item
        except BaseException as error:
            error.args = tuple(_masked(each, api_key) if isinstance(each, str) else each for each in error.args)
            if response:
                await response.aclose()
            idle.append(client)
            raise
        draining.add(task := asyncio.create_task(give_back(client, response, events)))
        task.add_done_callback(draining.discard)

    chat.__name__ = name or model
    try:
        yield chat
    finally:
        await stop(list(draining))
        for client in clients:
            await client.aclose()


def _masked(text: str, key: str) -> str:
    """Pieces of the key count too, since a server may cut it short or escape some of it."""
    text, size = text[:_LONGEST_ERROR], min(len(key), _TELLING_PART)
    pieces = (start for start in range(len(text) - size + 1) if text[start : start + size] in key)
    hidden = {at for start in pieces for at in range(start, start + size)}
    return "".join("*" if at in hidden else letter for at, letter in enumerate(text))


async def _items(events: AsyncIterator[ServerSentEvent]) -> AsyncIterator[Any]:
    """The deltas that hold tokens, and the usage. Every choice must come to a proper end."""
    reasons: dict[int, str | None] = {}
    usage, spoke = Usage(math.nan, math.nan), False
    async for event in events:
        if event.data.strip() == "[DONE]":
            break
        chunk = orjson.loads(event.data) if event.data.strip() else {}
        if chunk.get("error") or event.event == "error":
            raise RuntimeError(f"the server reported {chunk.get('error') or chunk}")
        for choice in chunk.get("choices") or ():
            delta, index, reason = choice.get("delta") or {}, choice.get("index", 0), choice.get("finish_reason")
            if reason in ("abort", "error"):
                raise EOFError(f"choice {index} ended with the finish_reason {reason!r}")
            reasons[index] = reason or reasons.get(index)
            only_an_end_token = reason and not spoke and delta.get("content") == ""
            if any(delta.get(name) for name in _TOKEN_FIELDS) or only_an_end_token:
                spoke = True
                yield delta
        if counts := chunk.get("usage"):
            given = (counts.get("prompt_tokens"), counts.get("completion_tokens"))
            yield (usage := Usage(*(old if new is None else new for old, new in zip(usage, given, strict=True))))
    if not reasons or not all(reasons.values()):
        raise EOFError("the stream broke off before a finish_reason")
    if not spoke:  # a proper reply, though with no token to time
        yield NoItems(*usage)
