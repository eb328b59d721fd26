import asyncio
import json

import pytest

from servebench_lib import load


async def against(chunks, calls=1):
    """A loopback server that answers only once all `calls` are connected."""
    everyone = asyncio.Barrier(calls)

    async def answer(reader, writer):
        await reader.readuntil(b"true}}")
        await everyone.wait()
        events = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)
        writer.write(f"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{events}".encode())
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0, backlog=512) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        async with load.openai_chat(url, "m") as chat:
            return await load.measure(chat, "hi", times=[0] * calls, timeout_s=60, warmup_s=0, progress=False)


def delta(finish=None, **fields):
    return {"choices": [{"delta": fields, "finish_reason": finish}]}


STREAM = [delta(role="assistant", content=""), delta(reasoning_content="a b"), delta(content="c d e"), delta("stop")]


def test_items_tokens_and_no_pool_limit():
    calls = asyncio.run(against([*STREAM, {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 5}}], 130))
    assert calls[["outcome", "items", "output_length"]].value_counts().to_dict() == {("ok", 2, 5): 130}


@pytest.mark.parametrize("chunks", [STREAM[:-1], [*STREAM[:2], {"error": {"message": "no"}}, STREAM[-1]]])
def test_a_stream_that_breaks_off_is_a_failure(chunks):
    assert asyncio.run(against(chunks))["outcome"].tolist() == ["error"]
