"""What the measured function or endpoint says stays in the table of calls, and reaches no output."""

import asyncio
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle

import pytest
from virtual_clock import run

import servebench_lib as sb
from servebench_lib import load
from servebench_lib.review import write_review

QUIET = {"warmup_s": 0, "progress": False}


def leaks(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert files
    return [file.name for file in files if b"FAKESECRET" in file.read_bytes()]


@pytest.mark.parametrize("fates", [["raise"], ["ok", "raise", "wrong"]])
def test_error_text_and_wrong_answers_reach_no_finding_or_figure(fates, tmp_path):
    fate = cycle(fates)

    async def call(_):
        await asyncio.sleep(0.1)
        if (now := next(fate)) == "raise":
            raise ConnectionError("https://me:FAKESECRET@host/v1?key=FAKESECRET")
        return "FAKESECRET" if now == "wrong" else 1

    calls = run(load.measure(call, rate=20, expected=1, **QUIET))
    table = run(load.sweep(call, clients=[1, 2], slo_s=1, expected=1, **QUIET))
    recorded = sb.load_requests(sb.save_table(calls, tmp_path / "calls.parquet")).assign(error_type="FAKESECRET")
    found = [load.findings(calls, slo_s=1), load.sweep_findings(table), load.findings(recorded)]
    for number, ax in enumerate([load.plot_calls(calls), load.plot_latency(calls), load.plot_sweep(table)]):
        sb.save_figure(ax, tmp_path / "out" / str(number))
    (tmp_path / "out/said.txt").write_text(
        "\n".join(f"{each.page(details=True).bundle()}\n{each.numbers}" for each in found) + table.to_csv()
    )
    assert leaks(tmp_path / "out") == []
    assert "ConnectionError" in found[0].numbers.error_types and "ConnectionError" in str(found[0])
    assert calls["error"].str.contains("FAKESECRET").any()


@pytest.fixture
def endpoint():
    """Every other reply is an error that echoes the request's path and headers."""
    fails, paths = cycle([False, True]), []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            paths.append(self.path)
            failing = next(fails)
            self.send_response(503 if failing else 200)
            self.end_headers()
            chunk = json.dumps({"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]})
            self.wfile.write((f"{self.path} {self.headers}" if failing else f"data: {chunk}\n\n").encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", paths
        server.shutdown()


@pytest.mark.long
def test_no_credential_reaches_a_review(endpoint, tmp_path, monkeypatch):
    address, paths = endpoint
    monkeypatch.setenv("TEST_KEY", "sk-0123456789")
    parameters = {"url": f"http://me:FAKESECRET@{address}/v1?key=FAKESECRET", "api_key_variable": "TEST_KEY"}
    parameters |= {"rates": [30], "client_counts": [1, 2], "duration_s": 0.3}
    write_review([], tmp_path / "out", include=["load"], parameters=parameters)
    assert set(paths) == {"/v1/chat/completions?key=FAKESECRET"}
    assert leaks(tmp_path / "out") == [] and "HTTP 503" in (tmp_path / "out/findings.md").read_text()
