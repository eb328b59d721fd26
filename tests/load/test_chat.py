import asyncio
import json
import time

import pytest

from servebench_lib import load


async def against(chunks, calls=1, status="200 OK", linger_s=0, **options):
    """A loopback server that answers only once all `calls` are connected."""
    everyone = asyncio.Barrier(calls)

    async def answer(reader, writer):
        await reader.readuntil(b"true}}")
        await everyone.wait()
        events = "".join(c if isinstance(c, str) else f"data: {json.dumps(c, ensure_ascii=False)}\n\n" for c in chunks)
        writer.write(f"HTTP/1.1 {status}\r\nConnection: close\r\n\r\n{events}".encode())
        asyncio.get_running_loop().call_later(linger_s, writer.close)

    async with await asyncio.start_server(answer, "127.0.0.1", 0, backlog=512) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        async with load.openai_chat(url, "m", **options) as chat:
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


END = [delta("stop"), "data: [DONE]\n\n"]


@pytest.mark.parametrize(
    ("chunks", "items"),
    [
        ([delta(content="\u2028\u2029\x85"), *END], 1),
        (['data: {"choices":\ndata: [{"delta": {"content": "a"}}]}\n\n', *END], 1),
        (["data:\n\n: ping\r\n\r\n", delta(content="a"), *END], 1),
        (["\ufeff", delta(content="a"), delta(content="b"), *END], 2),
        ([delta(content="a") | {"usage": {"prompt_tokens": 5}}, *END], 1),
        ([delta(role="assistant", content=""), delta("stop", content=""), END[1]], 1),
        ([delta(role="assistant"), *END], 0),
    ],
    ids=["line separators", "multi-line", "empty", "byte-order mark", "partial usage", "only an end token", "no token"],
)
def test_good_streams(chunks, items):
    assert asyncio.run(against(chunks)).loc[0, ["outcome", "items"]].tolist() == ["ok", items]


def test_time_after_done_is_not_latency():
    assert asyncio.run(against([delta(content="a"), *END], linger_s=30))["e2e_s"][0] < 20


def test_an_aborted_second_choice_fails_and_a_refusal_keeps_its_reason():
    second = {"choices": [{"index": 1, "delta": {}, "finish_reason": "abort"}]}
    assert "abort" in asyncio.run(against([delta(content="a"), END[0], second, END[1]]))["error"][0]
    assert "too large" in asyncio.run(against(["max_tokens is too large"], status="400 Bad Request"))["error"][0]


def test_a_call_that_blocks_times_out_and_stalls_the_client():
    async def blocks_once(made):
        made.append(0)
        await asyncio.sleep(0.02)
        time.sleep(0.5 * (len(made) == 3))

    calls = asyncio.run(load.measure(blocks_once, [], calls_per_client=8, timeout_s=0.4, warmup_s=0, progress=False))
    assert calls["outcome"][2] == "timeout" and calls.attrs["load"]["client_bound"]


@pytest.mark.parametrize("status", ["200 OK", "401 Unauthorized"])
def test_an_error_that_echoes_the_key_is_masked(status):
    echoed = [{"error": {"message": "bad key sk-topsecret123, or sk-topsecr..."}}]
    [error] = asyncio.run(against(echoed, status=status, api_key="sk-topsecret123"))["error"]
    assert "bad key" in error and "topsec" not in error
