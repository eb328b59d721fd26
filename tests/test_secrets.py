"""A secret is planted in every free-text input, and every output is searched for it."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from builders import EPOCH, record, records_of
from in_process import run_chapters
from plain_engine import Server, serve, traffic
from pypdf import PdfReader

import servebench_lib as sb

SECRET = "HUSH"
LOG = (
    "INFO 05-28 20:00:00 [utils.py:1] non-default args: {0}\n"
    "INFO 05-28 20:00:01 [utils.py:1] GPU KV cache size: 900,000 tokens\n"
    "INFO 05-28 20:00:02 [utils.py:1] Starting vLLM API server 0 on http://0.0.0.0:8000\n"
    "INFO 05-28 23:00:00 [utils.py:1] Authorization: Bearer {1}\n"
)


def planted(dump, side):
    """Return the dump with secrets in its worker names, its own columns and its error fields."""
    dump = dump.reset_index(drop=True)
    for name in dump.filter(regex="^t_"):
        dump[name] += EPOCH
    slow = np.arange(len(dump)) % 4 == 0
    dump["t_proxy_recv"] -= 9 * slow  # so that `user` goes with slowness
    workers = dump.get("decode_worker", pd.Series("d0", dump.index)).fillna("d0")
    dump = dump.assign(
        decode_worker=f"http://ops:{SECRET}/1@" + workers + f":8000/v1?key={SECRET}2",
        url=f"https://gateway.test/v1?key={SECRET}3",
        headers=f"Bearer {SECRET}4",
        user=np.where(slow, f"{SECRET}5{side}@example.com", f"{SECRET}6@example.com"),
        outcome="ok",
        error=None,
    ).astype({"output_length": object})
    dump.loc[3, "outcome"] = f"bad key {SECRET}7"
    dump.loc[5, "error"] = f"401 for {SECRET}8"
    dump.loc[7, "output_length"] = f"denied {SECRET}9"
    return dump


def write_run(write, kind, side):
    if kind == "disaggregated":
        dump = pd.DataFrame(records_of(sb.kv.synthetic_dump("slow_worker", transfers=80, seed=len(side))))
    else:
        dump = serve(Server(), traffic(150, 3))
    settings = {"model": f"s3://me:{SECRET}{side}@bucket", "api_key": [f"{SECRET}{side}"], "middleware": SECRET + side}
    write(LOG.format(settings, SECRET), f"runs/{side}/server.log")
    return write(planted(dump, side).to_csv(index=False), f"runs/{side}/breakdown.csv").parent


def leaks_in(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert files
    texts = {file.name: file.read_bytes().decode(errors="replace") for file in files}
    texts |= {file.name: PdfReader(file).pages[0].extract_text() for file in files if file.suffix == ".pdf"}
    texts = {name: re.sub(r"[A-Za-z0-9+/]{200,}", "", text) for name, text in texts.items()}  # base64 may spell a mark
    marks = [SECRET + each for each in (*"123456789", "before", "after")]
    return {
        name: mark for name, text in texts.items() for mark in marks if mark in text.upper() or mark.upper() in text
    }


@pytest.mark.parametrize("kind", ["disaggregated", "one server"])
@pytest.mark.long
def test_no_secret_reaches_a_review(kind, write, tmp_path, monkeypatch):
    monkeypatch.setattr("servebench_lib.review.execute.run_all", run_chapters)
    runs = [write_run(write, kind, side) for side in ("before", "after")]
    sb.review.write_review(runs, tmp_path / "out", include=["details", "capacity"], parameters={"slo_ttft_s": 30})
    assert (tmp_path / "out/trace.json").exists()
    assert leaks_in(tmp_path / "out") == {}


@pytest.mark.parametrize("kind", ["disaggregated", pytest.param("one server", marks=pytest.mark.long)])
def test_no_secret_reaches_a_commands_output(kind, write, cli, tmp_path):
    before, after = (write_run(write, kind, side) for side in ("before", "after"))
    write(f"token={SECRET}1\n[{{}}]", "runs/broken/breakdown.json")
    commands = [
        ("explain", before),
        ("explain", before, "--request", "slowest"),
        ("kv", before),
        ("compare", before, after),
        ("runs", tmp_path / "runs"),
        ("balance", before),
    ]
    for number, command in enumerate(commands):
        figure = ("--figure", tmp_path / f"out/{number}")
        status, out, err = cli(*command, "--json", *figure)
        assert status == 0, err
        assert SECRET not in json.dumps(out) + err
    assert leaks_in(tmp_path / "out") == {}


def test_a_column_is_shown_once_it_is_named_and_python_keeps_everything(write, cli):
    run = write_run(write, "disaggregated", "before")
    assert cli("explain", run, "--json")[1]["slow_group"]["column"] == "user"
    named = json.dumps(cli("kv", run, "--by", "user", "--json")[1])
    assert f"{SECRET}6" in named and f"{SECRET}4" not in named
    requests = sb.load_requests(run)
    assert requests["decode_worker_original"].str.contains(SECRET).all()
    assert sb.explain(requests).requests["headers"].str.contains(SECRET).all()


@pytest.mark.parametrize(
    ("logged", "shown"),
    [
        (["http://a:p@h0:80", "http://b:q@h0:80"], ["http://h0:80", "http://h0:80"]),
        (["http://a:p@ss?w/rd@h0/v1", "http://h1/v1?user=a@b.c"], ["http://h0/v1", "http://h1/v1"]),
        (["a:p@10.0.0.1", "token@10.0.0.2:80"], ["10.0.0.1", "10.0.0.2:80"]),
        (["http://gw/?rank=0", "http://gw/?rank=1"], ["http://gw/ (1)", "http://gw/ (2)"]),
        (["decode0@node1", "worker#1"], ["decode0@node1", "worker#1"]),
        (["http://[::1]:80/#key=k", "tcp://h:1;key=k"], ["http://[::1]:80/", "tcp://h:1"]),
    ],
)
def test_worker_names_lose_their_credentials_and_keep_their_identity(write, logged, shown):
    requests = sb.load_requests(write([record(i, decode_worker=logged[i % 2]) for i in range(20)]))
    assert requests["decode_worker"].tolist() == shown * 10


def test_a_signature_on_each_request_does_not_make_a_worker_of_it(write):
    requests = sb.load_requests(write([record(i, decode_worker=f"http://h{i % 2}?sig={i}") for i in range(20)]))
    assert set(requests["decode_worker"]) == {"http://h0", "http://h1"}
