"""Samples of one prompt, durations in place of timestamps, hidden failures and truncated files."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
from builders import EPOCH, record

import servebench_lib as sb


def spans(prompts, n, e2e_s, *, span_ids=False):
    def span(prompt, sample):
        values = {"latency.time_to_first_token": 0.1, "latency.e2e": e2e_s(prompt, sample), "request.id": f"c{prompt}"}
        attributes = [{"key": f"gen_ai.{key}", "value": {"any": value}} for key, value in values.items()]
        found = {"name": "llm_request", "startTimeUnixNano": str((EPOCH + prompt) * 10**9), "attributes": attributes}
        return found | ({"spanId": f"s{prompt}-{sample}"} if span_ids else {})

    listed = [span(prompt, sample) for prompt in range(prompts) for sample in range(n)]
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": listed}]}]}) + "\n"


@pytest.mark.parametrize("n", [2, 8])
def test_samples_of_one_prompt_are_requests_even_if_some_end_alike(write, n):
    requests = sb.load_requests(write(spans(30, n, lambda prompt, sample: 1 + min(sample, prompt % 5))))
    assert len(requests) == 30 * n


def test_span_ids_tell_identical_samples_from_a_batch_that_was_sent_twice(write):
    requests = sb.load_requests(write(spans(30, 4, lambda *_: 1, span_ids=True) * 2))
    assert len(requests) == 120
    assert requests.attrs["servebench"]["dropped"] == {"duplicate of another record": 120}


def test_a_format_that_hides_aborts_has_no_failure_rate(write, cli):
    path = write(spans(30, 1, lambda *_: 1))
    assert cli("explain", path, "--json")[1]["failed_share"] is None
    changes = cli("compare", path, path, "--json")[1]["changes"]
    assert [(row["candidate"], row["verdict"]) for row in changes if row["metric"] == "failed"] == [(None, "too_few")]
    assert cli("explain", write([record(i) for i in range(30)], "proxy.json"), "--json")[1]["failed_share"] == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"t_proxy_recv": "sent", "ttft_s": "first", "t_done": "ended"},
        {"t_proxy_recv": "sent", "ttft_s": "first", "e2e_s": "whole"},
        {"t_done": "ended", "e2e_s": "whole", "decode_s": "rest"},
    ],
)
def test_a_mapped_duration_gives_its_timestamp(write, fields):
    sent = EPOCH + np.arange(5) + 0.5
    path = write(pd.DataFrame({"sent": sent, "ended": sent + 2, "first": 0.25, "whole": 2, "rest": 1.75}).to_csv())
    requests = sb.load_requests(path, fields=fields)
    assert (
        pytest.approx(np.array([sent, sent + 0.25, sent + 2]), abs=1e-6, rel=0)
        == requests[["t_proxy_recv", "t_first_token", "t_done"]].to_numpy().T
    )


def test_a_duration_in_milliseconds_is_refused(write):
    path = write([{"t_proxy_recv": i + 0.5, "ttft": 250, "t_done": i + 2.5} for i in range(5)])
    with pytest.raises(sb.InputError, match=r"record 1: ttft_s .* must be in seconds"):
        sb.load_requests(path, fields={"ttft_s": "ttft"})


def test_a_prefill_duration_does_not_make_a_request_offloaded(write):
    rows = [{"t_proxy_recv": i + 0.5, "queue_s": 0.1, "prefill_s": 0.2, "ttft_s": 0.3, "e2e_s": 1} for i in range(5)]
    assert not sb.load_requests(write(rows))["offloaded"].any()


def test_labels_that_differ_by_spaces_are_one(write):
    requests = sb.load_requests(write([record(i, tenant=["a", "a ", " a", "b"][i % 4]) for i in range(40)]))
    assert len(sb.used(sb.narrow(requests, where={"tenant": "a"}))) == 30
    assert list(sb.explain(requests, by="tenant").groups) == ["a", "b"]


def test_a_truncated_gzip_file_says_so_and_gives_no_partial_record(write):
    def cut(count):
        data = gzip.compress(pd.DataFrame(map(record, range(count))).to_csv(index=False).encode())
        return write(data[: len(data) * 3 // 4], "dump.csv.gz")

    with pytest.raises(sb.InputError, match="truncated"):
        sb.load_requests(cut(1))
    with pytest.warns(sb.DataWarning, match="truncated"):
        requests = sb.load_requests(cut(20_000))
    assert len(requests) > 5000 and (requests["decode_s"] == 2).all()
