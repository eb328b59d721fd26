"""vLLM's log and spans, GuideLLM and LLMPerf: small files written by hand, and the real ones."""

import gzip
import json

import numpy as np
import pytest
from plain_engine import Server, serve, traffic

import servebench_lib as sb

NOON = 1_798_718_400  # 2026-12-31 12:00 UTC
SECRET = "sk-hush1234567"


def start(time, arguments, *, fails=False, kv="50,000"):
    ending = "Traceback (most recent call last):" if fails else "Starting vLLM API server 0 on http://0.0.0.0:8000"
    lines = [f"non-default args: {arguments}", f"GPU KV cache size: {kv} tokens", ending]
    return "".join(f"\x1b[1;36m(APIServer pid=7)\x1b[0;0m INFO 12-31 {time} [utils.py:1] {line}\r\n" for line in lines)


def periodic(run, hours=0):
    lines = []
    for second in range(3, 60, 10):
        running = ((run["t_proxy_recv"] <= NOON + second + 0.5) & (run["t_done"] > NOON + second + 0.5)).sum()
        lines.append(
            f"INFO 12-31 {12 + hours:02}:00:{second:02} [loggers.py:1] Engine 000: "
            "Avg prompt throughput: 1.0 tokens/s, Avg generation throughput: 2.0 tokens/s, "
            f"Running: {running} reqs, Waiting: 0 reqs, GPU KV cache usage: 7.5%\n"
        )
    return "".join(lines)


@pytest.fixture(scope="module")
def run():
    dump = serve(Server(), traffic(200, 3))
    return dump.assign(**{name: dump[name] + NOON for name in ("t_proxy_recv", "t_first_token", "t_done")})


@pytest.mark.parametrize("hours", [0, -8])
def test_the_log_gives_the_limits_of_the_start_that_served(run, write, hours):
    hour = 11 + hours
    log = start(f"{hour:02}:00:00", {"max_num_seqs": 16}) + start(f"{hour:02}:10:00", {"max_num_seqs": 48}, kv="60,000")
    log += start(f"{hour:02}:20:00", {"max_num_seqs": 999}, fails=True) + periodic(run, hours)
    with pytest.warns(sb.DataWarning, match="1 of its 3 starts failed"):
        budget = sb.explain(sb.load_requests(write(run.to_csv(index=False), "run.csv")), logs=write(log, "vllm.log"))
    assert (budget.engine["max_num_seqs"], budget.engine["kv_cache_tokens"]) == (48, 60_000)
    assert budget.logged["kv_usage"].tolist() == [0.075] * 6
    assert "running, logged" in sb.pipeline.plot_engine(budget).get_legend_handles_labels()[1]


def test_settings_differ_from_their_defaults_and_no_secret_shows(run, write, cli, tmp_path):
    hidden = {"api_key": [SECRET], "hf_token": SECRET, "model": f"s3://me:{SECRET}@bucket", "middleware": SECRET}
    hidden["kv_transfer_config"] = {"kv_connector_extra_config": {"password": SECRET}}
    for name, arguments in (("before", {}), ("after", hidden | {"max_num_seqs": 64})):
        write(run.to_csv(index=False), f"{name}/run.csv")
        write(start("11:00:00", arguments) + periodic(run), f"{name}/vllm.log")
    _, out, err = cli("compare", tmp_path / "before", tmp_path / "after", "--json")
    assert {"server": "unified", "name": "max_num_seqs", "baseline": "default", "candidate": 64} in out["settings"]
    assert out["changed"] == ["system"] and SECRET not in json.dumps(out) + err


def span(number, name="llm_request", **changes):
    times = {"time_in_queue": 0.5, "time_in_model_prefill": 0.2, "time_to_first_token": 0.71, "e2e": 1.71} | changes
    attributes = [{"key": f"gen_ai.latency.{key}", "value": {"doubleValue": s}} for key, s in times.items() if s]
    attributes += [
        {"key": f"gen_ai.usage.{key}_tokens", "value": {"intValue": "51"}} for key in ("prompt", "completion")
    ]
    return {"name": name, "startTimeUnixNano": str((NOON + 10 * number) * 10**9), "attributes": attributes}


def batch(*spans):
    return json.dumps({"resourceSpans": [{"resource": {}, "scopeSpans": [{"spans": list(spans)}]}]}) + "\n"


@pytest.mark.parametrize("lines", [1, 2])
def test_spans_make_the_engines_own_parts_measured(write, lines):
    spans = [*map(span, range(30, 0, -1)), span(0, "GET /health")]
    requests = sb.load_requests(write("".join(batch(*spans[at::lines]) for at in range(lines))))
    parts = sb.explain(requests).parts.loc[["queue", "prefill_wait", "prefill"]]
    assert parts["mean_s"].tolist() == pytest.approx([0.01, 0.5, 0.2], abs=1e-4) and set(parts["basis"]) == {"measured"}
    assert sb.accounting(requests).numbers.records["read"] == 31 and len(requests) == 30


def benchmark(rate, ok=30, errored=2, incomplete=1, listed=99):
    def row(number, answered):
        at = NOON + number / rate
        timings = {"request_start": at, "first_token_iteration": at + 0.1 * rate, "request_end": at + rate}
        info = {"timings": timings if answered else {"request_start": at}, "error": f"400 for http://me:{SECRET}@host"}
        return {"prompt_tokens": 100, "output_tokens": 10, "info": info | ({"error": None} if answered else {})}

    totals = {"successful": ok, "errored": errored, "incomplete": incomplete}
    requests = {
        name: [row(n, name == "successful") for n in range(min(count, listed))] for name, count in totals.items()
    }
    stated = {"successful": {"mean": 1, "percentiles": {"p50": 1, "p90": 1}}}
    names = "time_to_first_token_ms inter_token_latency_ms request_latency requests_per_second output_tokens_per_second"
    metrics = dict.fromkeys(names.split(), stated) | {"request_totals": totals | {"total": sum(totals.values())}}
    return {"config": {"strategy": {"type_": "constant", "rate": rate}}, "metrics": metrics, "requests": requests}


def report(*benchmarks, **metadata):
    return {"metadata": {"version": 1, "guidellm_version": "0.6.0"} | metadata, "benchmarks": benchmarks}


@pytest.mark.parametrize("version", [1, 2])
def test_each_guidellm_benchmark_is_a_run_of_one_sweep(write, cli, version):
    path = write(report(*map(benchmark, (1, 4, 2)), version=version))
    _, out, _ = cli("runs", path, "--json")
    assert [(point["load"], point["failed_share"]) for point in out["sweep"]["points"]] == [
        (rate, pytest.approx(3 / 33)) for rate in (1, 2, 4)
    ]
    second = sb.load_requests(path, run=2)
    assert second["ttft_s"].median() == pytest.approx(0.4) and SECRET not in second.to_csv()


def test_a_sampled_list_is_said_to_be_one_and_still_counts_all(write):
    with pytest.warns(sb.DataWarning, match="a sample of 20 of its 1,000 requests"):
        budget = sb.explain(sb.load_requests(write(report(benchmark(1, 980, 20, 0, listed=10)))))
    assert budget.failed_share == pytest.approx(0.02) and budget.pipeline.engine is None


@pytest.mark.parametrize("listed", [0, 5])
def test_too_small_a_sample_is_neither_an_outage_nor_no_difference(cli, write, listed):
    runs = [write(report(benchmark(1, 60, 0, 0, listed=count)), f"{count}.json") for count in (60, listed)]
    assert cli("compare", *runs, "--json")[1]["verdict"] == "too_few"


def llmperf(ttft_s, failures=0):
    lengths = {"number_input_tokens": 550, "number_output_tokens": 151}
    times = np.random.default_rng(0).lognormal(0, 0.1, 60) * ttft_s
    ok = [{"error_code": None, "ttft_s": s, "end_to_end_latency_s": s + 3} | lengths for s in times]
    return ok + [{"error_code": 429, "error_msg": "", "ttft_s": 0, "end_to_end_latency_s": 0} | lengths] * failures


def test_llmperf_is_summarised_and_gated_and_says_what_it_lacks(write, cli):
    fast, slow = write(llmperf(0.2, failures=20), "fast.json"), write(llmperf(0.6, failures=20), "slow.json")
    out = cli("explain", fast, "--json")[1]
    assert (
        out["failed_share"] == 0.25 and out["tpot"]["p50_s"] == pytest.approx(0.02) and "arrival" in out["findings"][0]
    )
    assert [cli("compare", fast, other, "--fail-if-worse")[0] for other in (fast, slow)] == [0, 1]
    assert "does not give all arrival times" in cli("plan", fast, "--slo-ttft", 1)[1]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (json.dumps(report(benchmark(1)))[:-500], "cut off"),
        (report(benchmark(1), version=3, guidellm_version="1.2"), "version 1.2"),
        (report(benchmark(1) | {"metrics": {}}), "lacks request_totals"),
        (report(), "holds no run"),
        (batch(span(0, time_to_first_token=None)), "lack gen_ai.latency.time_to_first_token"),
        (batch(span(0, "GET /health")), "no span is vLLM's"),
        ([{"end_to_end_latency_s": 1, "number_output_tokens": 5}], "another version"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_cut_or_foreign_file_names_its_cause(write, content, says):
    with pytest.raises(sb.InputError, match=f"dump.json: .*{says}"):
        sb.load_requests(write(content))


@pytest.mark.parametrize("name", ["budget64", "with_errors"])
def test_real_guidellm_files_agree_with_their_own_summaries(shared, name):
    path = shared / f"data/otlp_guidellm/{name}.guidellm.json.gz"
    runs = sb.compare.summarise_runs(path).to_dict("records")
    benchmarks = json.loads(gzip.decompress(path.read_bytes()))["benchmarks"]
    for number, (row, each) in enumerate(zip(runs, benchmarks, strict=True), 1):
        totals, ttft = each["metrics"]["request_totals"], each["metrics"]["time_to_first_token_ms"]["successful"]
        assert (row["requests"], round(row["failed_share"] * row["requests"])) == (totals["total"], totals["errored"])
        ours_s = sb.load_requests(path, run=number).query("outcome == 'ok'")["ttft_s"]
        assert ours_s.quantile(0.5, "lower") == pytest.approx(ttft["median"] / 1e3, rel=0.02)  # GuideLLM's median


def test_a_real_small_token_budget_is_not_taken_for_prefill_workers_without_a_doubt(shared):
    requests = sb.load_requests(shared / "data/otlp_guidellm/budget64.guidellm.json.gz", run=5)
    assert "If prefill is disaggregated, try 2 prefill workers" in sb.summarise(sb.explain(requests)).headline
    told = sb.explain(requests, ran_with={"max_num_batched_tokens": 64})
    assert "Try --max-num-batched-tokens" in sb.summarise(told).headline


@pytest.mark.parametrize(("name", "largest"), [("budget64", "prefill_wait"), ("kv_full", "memory_wait")])
def test_a_clients_three_timestamps_name_the_part_that_the_spans_do(shared, name, largest):
    spans = sb.load_requests(shared / f"data/otlp_guidellm/{name}.traces.json.gz")
    client = spans.drop(columns="t_prefill_start").assign(t_prefill_sent=np.nan)
    assert sb.explain(spans).largest == sb.explain(client).largest == largest
