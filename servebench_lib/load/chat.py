"""A streaming call to an OpenAI-compatible chat endpoint, fit for `measure`."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

import orjson

from ..core.errors import InputError
from .calls import NoItems, Usage
from .loops import stop

if TYPE_CHECKING:
    from httpx_sse import ServerSentEvent

_TOKEN_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls", "refusal")
_DRAIN_S = 2.0
_KEY_PIECE_CHARS = 6
_MAX_ERROR_CHARS = 2000


@asynccontextmanager
async def openai_chat(
    base_url: str, model: str, *, api_key: str | None = None, body: Mapping[str, Any] | None = None, name: str = ""
) -> AsyncIterator[Callable[[str], AsyncIterator[Any]]]:
    """Yield a function from a prompt to its stream of deltas. `base_url` usually ends in /v1.

    A delta with only a role is no item, and a reasoning delta is one. Token counts come from the
    server's usage report, because a chunk can hold several tokens. `body` adds request fields.
    The key is masked in any error that echoes it. Its calls are labelled `name`, or else with the model.
    """
    key = (api_key or "").strip()
    if not (key.isascii() and key.isprintable()):  # or the HTTP library's error would quote it
        raise InputError("api_key: holds a character that a header cannot")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    base_url, mark, query = base_url.partition("?")
    url = f"{base_url.rstrip('/')}/chat/completions{mark}{query}"
    fields: dict[str, Any] = {"model": model, **(body or {}), "stream": True}
    fields["stream_options"] = {"include_usage": True, **(fields.get("stream_options") or {})}
    import httpx
    from httpx_sse import EventSource

    tls = httpx.create_ssl_context()
    # Each call in flight has a client: one pool would cap them, and searches all its connections on every request.
    clients: list[httpx.AsyncClient] = []
    idle: list[httpx.AsyncClient] = []
    draining: set[asyncio.Task[None]] = set()

    async def drain(client: httpx.AsyncClient, response: httpx.Response, events: AsyncIterator[Any]) -> None:
        """Read what follows [DONE], which is no part of the call, so that the connection can be used again."""
        with suppress(TimeoutError, httpx.HTTPError):
            async with asyncio.timeout(_DRAIN_S):
                async for _ in events:
                    pass
        await response.aclose()
        idle.append(client)

    async def chat(prompt: str) -> AsyncIterator[Any]:
        if not idle:
            clients.append(httpx.AsyncClient(headers=headers, timeout=None, verify=tls, trust_env=False))
            idle.append(clients[-1])
        client = idle.pop()
        request = {"messages": [{"role": "user", "content": prompt}], **fields}
        response = None
        try:
            response = await client.send(client.build_request("POST", url, json=request), stream=True)
            if not response.is_success:
                reason = f"HTTP {response.status_code}: {(await response.aread()).decode(errors='replace')}"
                raise httpx.HTTPStatusError(reason, request=response.request, response=response)
            # An event stream is UTF-8 and may open with a byte-order mark, whatever its headers say.
            response.headers["content-type"] = "text/event-stream"
            response.encoding = "utf-8-sig"
            events = EventSource(response).aiter_sse()
            async for item in _items(events):
                yield item
        except BaseException as error:
            error.args = tuple(_masked(each, key) if isinstance(each, str) else each for each in error.args)
            if response:
                await response.aclose()
            idle.append(client)
            raise
        task = asyncio.create_task(drain(client, response, events))
        draining.add(task)
        task.add_done_callback(draining.discard)

    chat.__name__ = name or model
    try:
        yield chat
    finally:
        await stop(*draining)
        for client in clients:
            await client.aclose()


def _masked(text: str, key: str) -> str:
    """Return the text with stars for the key and for its pieces, since a server may cut it short or escape some."""
    letters = list(text[:_MAX_ERROR_CHARS])
    size = min(len(key), _KEY_PIECE_CHARS)
    for start in range(len(letters) - size + 1):
        if text[start : start + size] in key:
            letters[start : start + size] = "*" * size
    return "".join(letters)


async def _items(events: AsyncIterator["ServerSentEvent"]) -> AsyncIterator[Any]:
    """Yield the deltas that hold tokens, and the usage. Every choice must come to a proper end."""
    finished: dict[int, bool] = {}
    usage = {"prompt_tokens": math.nan, "completion_tokens": math.nan}
    any_token = False
    async for event in events:
        data = event.data.strip()
        if data == "[DONE]":
            break
        chunk = orjson.loads(data or "{}")
        if chunk.get("error") or event.event == "error":
            raise RuntimeError(f"the server reported {chunk.get('error') or chunk}")
        for choice in chunk.get("choices") or ():
            index = choice.get("index", 0)
            delta = choice.get("delta") or {}
            reason = choice.get("finish_reason")
            if reason in ("abort", "error"):
                raise EOFError(f"choice {index} ended with the finish_reason {reason!r}")
            finished[index] = bool(reason or finished.get(index))
            only_an_end_token = reason and not any_token and delta.get("content") == ""
            if any(map(delta.get, _TOKEN_FIELDS)) or only_an_end_token:
                any_token = True
                yield delta
        counts = chunk.get("usage")
        if counts:
            usage |= {field: counts[field] for field in usage if counts.get(field) is not None}
            yield Usage(*usage.values())
    if not finished or not all(finished.values()):
        raise EOFError("the stream broke off before a finish_reason")
    if not any_token:  # a proper reply, though with no token to time
        yield NoItems(*usage.values())
