"""Server settings from generated logs, through the command line. The runs come from the plain step loop."""

import json
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from plain_engine import Server, serve, traffic

import servebench_lib as sb
from servebench_lib.engine.simulation import simulate
from servebench_lib.engine.system import Engine, Pool, StepCost, System, Workload
from servebench_lib.pipeline.settings import RanWith

NOON = 1_798_718_400  # 2026-12-31 12:00 UTC
STAMPS = ("t_proxy_recv", "t_first_token", "t_done")
CAP, BUDGET, KV_CACHE = "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"
CAPPED = Server(max_num_seqs=12)
THREE = Server(max_num_seqs=8, replicas=3)


@cache
def run_of(server=CAPPED, per_s=6, count=150, **lengths):
    run = serve(server, traffic(count, per_s, **lengths))
    return run.assign(**{name: run[name] + NOON for name in STAMPS})


def vllm_messages(arguments, budgets=(2048,), device="GPU", config=""):
    return [
        f"non-default args: {arguments}",
        *(f"Chunked prefill is enabled with max_num_batched_tokens={budget}." for budget in budgets),
        f"Initializing a V1 LLM engine (v0.36.0) with config: speculative_config=None, {config}",
        f"{device} KV cache size: 900,000 tokens, Maximum concurrency for 8,192 tokens per request: 9.00x",
        "Starting vLLM server on http://0.0.0.0:8000",
    ]


def vllm_log(arguments, hour=11, **logged):
    lines = [f"INFO 12-31 {hour}:50:00 [a.py:1] {text}\n" for text in vllm_messages(arguments, **logged)]
    return "".join(lines) + f"INFO 12-31 {hour + 1}:30:00 [a.py:1] Shutting down\n"


def sglang_log(arguments, cap, chunk=2048, tokens=900_000):
    return (
        f"[2026-12-31 11:50:00] server_args={arguments | {'chunked_prefill_size': chunk}}\n"
        f"[2026-12-31 11:51:00] max_total_num_tokens={tokens}, chunked_prefill_size={chunk}, "
        f"max_prefill_tokens=16384, max_running_requests={cap}, context_len=8192\n"
        "[2026-12-31 23:30:00] Shutting down\n"
    )


@pytest.fixture
def command(cli, write):
    """Run a command on a run and its logs, and return the JSON."""

    def run_command(name, run, logs, *flags):
        paths = [write(log, f"{number}.log") for number, log in enumerate(logs)]
        options = [word for path in paths for word in ("--log", path)]
        return cli(name, write(run.to_csv(index=False), "run.csv"), *options, *flags, "--json")[1]

    return run_command


@pytest.fixture
def settings(write):
    """Return what these logs say of a run, without fitting it."""

    def read(*logs, named=1):
        requests = sb.load_requests(write(run_of().to_csv(index=False), "run.csv"))
        [servers] = sb.load_logs([requests], [write(log, f"{number}.log") for number, log in enumerate(logs)])
        return RanWith.from_logs(servers.limits, named)

    return read


def flags_in(text):
    return {flag: int(value) for flag, value in re.findall(r"(--[\w-]+) (\d+)", text)}


def bench_result(**fields):
    run = run_of()
    return fields | {
        "completed": len(run),
        "request_throughput": 1.0,
        "start_times": (run["t_proxy_recv"] - NOON + 5000).tolist(),
        "ttfts": (run["t_first_token"] - run["t_proxy_recv"]).tolist(),
        "latencies": (run["t_done"] - run["t_proxy_recv"]).tolist(),
        "input_lens": run["input_length"].tolist(),
        "output_lens": run["output_length"].tolist(),
    }


RESTARTED = vllm_log({CAP: 12}) + vllm_log({CAP: 200}, hour=14)


@pytest.mark.parametrize(("date", "cap"), [("20261231-120100", 12), ("20261231-150100", 200)])
@pytest.mark.parametrize("files", [1, 2])
def test_a_benchmark_gets_the_start_before_its_date(cli, write, tmp_path, date, cap, files):
    for number, log in enumerate([RESTARTED] if files == 1 else [vllm_log({CAP: 12}), vllm_log({CAP: 200}, hour=14)]):
        write(log, f"{number}.log")
    found = cli("explain", write(bench_result(date=date)), "--log", tmp_path / "*.log", "--json")[1]
    assert (found["engine"][CAP], found["engine"]["engines"]) == (12, 1)
    assert found["conflicts"] == ({} if cap == 12 else {CAP: {"given": cap, "seen": 12}})  # the run is at 12
    assert found["engine"]["basis"][CAP] == ("given" if cap == 12 else "inferred")


@pytest.mark.parametrize("fields", [{}, {"date": "20261230-120100"}])
def test_a_run_that_cannot_be_placed_gets_only_what_all_starts_share(cli, write, fields):
    _, out, err = cli("explain", write(bench_result(**fields)), "--log", write(RESTARTED, "a.log"), "--json")
    assert out["engine"]["basis"] == {CAP: "inferred", BUDGET: "given", KV_CACHE: "given"}
    assert "cannot be matched to one of the server's starts" in err


@pytest.mark.parametrize(
    ("log", "cap", "budget"),
    [
        (vllm_log({CAP: 200, "max_num_active_seqs": 24}), 24, 2048),
        (vllm_log({BUDGET: 4096, "max_num_scheduled_tokens": 3000}), None, 3000),
        (vllm_log({BUDGET: 12_000}, budgets=(12_000, 2048)), None, 12_000),
        (vllm_log({}, budgets=(2048, 8192, 2048)), 1024, 8192),
        (vllm_log({}), 256, 2048),
        (vllm_log({}, budgets=(16_384,)), 1024, 16_384),
        (vllm_log({BUDGET: 8192}, budgets=(8192,)), None, 8192),
        (vllm_log({"performance_mode": "throughput"}, budgets=(4096,)), 512, 4096),
        (vllm_log({}, budgets=(), config="compilation_config={'compile_ranges_endpoints': [64, 8192]}"), 1024, 8192),
        (vllm_log({}, budgets=(8192,), device="CPU"), 512, 8192),
        (vllm_log({}, budgets=(512,), device="TPU"), None, 512),
        (vllm_log({CAP: 9}, device="GPU + host"), 9, 2048),
        (vllm_log({"enable_chunked_prefill": False}, config="max_seq_len=40960"), None, 40_960),
        (sglang_log({"max_running_requests_cap": 24}, 2048), 24, 2048),
        (sglang_log({"max_running_requests_cap": 24, "attn_dp_size": 4}, 512), 6, 2048),
        (sglang_log({"max_running_requests_cap": 24, "dp_size": 4}, 512), 24, 2048),
        (sglang_log({"max_running_requests_cap": 999}, 48, chunk=-1), 48, 16_384),
    ],
    ids=range(17),
)
def test_the_limits_of_one_engine(settings, log, cap, budget):
    found = settings(log).per_engine
    assert (found.get(CAP), found.get(BUDGET), found[KV_CACHE]) == (cap, budget, 900_000)


def test_the_statistics_of_another_device_are_read(write):
    line = "INFO 12-31 12:00:09 Avg prompt throughput: 1.0, Running: 7 reqs, Waiting: 2 reqs, XPU KV cache usage: 5.0%"
    requests = sb.load_requests(write(run_of().to_csv(index=False), "run.csv"))
    [servers] = sb.load_logs([requests], write(vllm_log({}, device="XPU") + line, "a.log"))
    assert servers.occupancy[["running", "waiting", "kv_usage"]].to_numpy().tolist() == [[7, 2, 0.05]]


@pytest.mark.parametrize(
    "line",
    [
        lambda time, text: json.dumps({"asctime": f"2026-12-31 {time},000", "message": text, "process": 7}),
        lambda time, text: "(EngineCore pid=8) " + json.dumps({"message": text, "asctime": f"2026-12-31 {time}"}),
        lambda time, text: json.dumps({"log": f"INFO 12-30 01:00:00 {text}\n", "time": f"2026-12-31T{time}+00:00"}),
    ],
)
def test_json_lines_are_read_as_plain_ones(settings, line):
    lines = [line("11:50:00", text) for text in vllm_messages({"model": 'it\'s "é"', CAP: 24})]
    assert settings("\n".join([*lines, line("12:30:00", "Shutting down")])) == settings(vllm_log({CAP: 24}))


@pytest.mark.parametrize(
    ("logs", "replicas", "flags"),
    [
        ([vllm_log({CAP: 8, "data_parallel_size": 3})], 1, "--max-num-seqs 16"),
        ([vllm_log({CAP: 8})] * 3, 3, "--max-num-seqs 16"),
        ([vllm_log({CAP: 10, "max_num_active_seqs": 8})] * 3, 3, "--max-num-seqs 16 --max-num-active-seqs 16"),
        ([sglang_log({"attn_dp_size": 3}, 8)], 1, "--max-running-requests 48"),
        ([sglang_log({"dp_size": 3, "enable_dp_attention": True}, 8)], 1, "--max-running-requests 48"),
        ([sglang_log({"dp_size": 3}, 8)], 1, "--max-running-requests 16"),
        ([sglang_log({"attn_dp_size": 3, "max_running_requests_cap": 24}, 99)], 1, "--max-running-requests-cap 48"),
    ],
    ids=range(7),
)
def test_slots_add_up_and_advice_is_in_the_flags_own_units(command, logs, replicas, flags):
    out = command("explain", run_of(THREE, 13, 200), logs)
    assert (out["engine"][CAP], out["engine"]["per_engine"][CAP], out["replay"]["replicas"]) == (24, 8, replicas)
    assert {row["lever"]: row["flags"] for row in out["levers"]}["max_num_seqs=16"] == flags


@pytest.mark.parametrize("sglang", [False, True])
@pytest.mark.parametrize(("setting", "value"), [("replicas", 2), ("replicas", 6), (CAP, 6)])
def test_unnamed_replicas_predict_what_a_changed_fleet_does(command, sglang, setting, value):
    server = replace(THREE, prefill_first=sglang)
    logs = [sglang_log({}, 8) if sglang else vllm_log({CAP: 8})] * 3
    predicted = command("explain", run_of(server, 13, 300), logs, f"--{setting.replace('_', '-')}", value)["what_if"]
    truth = run_of(replace(server, **{setting: value}), 13, 300)
    tpot_s = (truth["t_done"] - truth["t_first_token"]) / (truth["output_length"] - 1)
    assert predicted["ttft_p50_s"] == pytest.approx((truth["t_first_token"] - truth["t_proxy_recv"]).median(), rel=0.3)
    assert predicted["tpot_p50_s"] == pytest.approx(tpot_s.median(), rel=0.1)


def test_nodes_and_named_workers_are_not_counted_twice(settings):
    nodes = [sglang_log({"attn_dp_size": 4, "nnodes": 2, "node_rank": rank}, 8) for rank in range(2)]
    assert [settings(*nodes, named=named).summed[CAP] for named in (1, 4)] == [32, 8]
    unlike = [vllm_log({CAP: cap}) for cap in (8, 8, 20)]
    assert [settings(*unlike, named=named).summed.get(CAP) for named in (1, 3)] == [36, None]


def test_one_replicas_log_is_not_taken_for_the_fleets(command):
    out = command("explain", run_of(THREE, 13, 200), [vllm_log({CAP: 8})])
    assert out["engine"]["basis"][CAP] != "given"
    assert any("log of every replica" in text for text in out["findings"])


def vllm_starts(arguments):
    """Return whether these arguments pass the checks of vLLM's `SchedulerConfig`."""
    whole_prompt = 0 if arguments.get("enable_chunked_prefill", True) else arguments["max_model_len"]
    return arguments[BUDGET] >= max(arguments[CAP], whole_prompt) and (
        arguments.get("max_num_active_seqs", 0) <= arguments[CAP]
    )


STRICT = [
    {CAP: 12, BUDGET: 20_000, "enable_chunked_prefill": False, "max_model_len": 20_000},
    {CAP: 900, BUDGET: 2048},
    {CAP: 900, BUDGET: 2048, "max_num_active_seqs": 12},
    {CAP: 12, BUDGET: 16},
]


@pytest.mark.parametrize("arguments", STRICT)
@pytest.mark.parametrize("name", ["explain", pytest.param("plan", marks=pytest.mark.long)])
def test_vllm_starts_with_every_setting_that_is_proposed(command, name, arguments):
    server = Server(
        max_num_seqs=arguments.get("max_num_active_seqs", arguments[CAP]), max_num_batched_tokens=arguments[BUDGET]
    )
    run = run_of(server, prompt=20) if arguments[BUDGET] < 100 else run_of(server)
    out = command(name, run, [vllm_log(arguments)], *(("--slo-ttft", 1, "--traffic", 3) if name == "plan" else ()))
    proposed = [flags_in(row["flags"]) for row in out.get("options") or out["levers"]]
    assert any(proposed)
    for flags in proposed:
        assert vllm_starts(arguments | {flag[2:].replace("-", "_"): value for flag, value in flags.items()})


def test_a_change_that_vllm_would_refuse_is_declined(command):
    out = command("explain", run_of(), [vllm_log(STRICT[0])], "--max-num-batched-tokens", 4096)
    assert out["what_if"] is None
    assert "20,000" in out["declined"][0]["reason"]


def test_sglangs_chunks_stay_whole_pages(command):
    run = run_of(replace(CAPPED, prefill_first=True, max_num_batched_tokens=1280))
    out = command("explain", run, [sglang_log({"page_size": 256}, 12, chunk=1280)])
    chunks = {flags_in(row["flags"]).get("--chunked-prefill-size") for row in out["levers"]}
    assert chunks == {None, 512, 5120}


@pytest.mark.parametrize(("connector", "differing"), [("Nixl", []), ("LMCache", ["kv_transfer_config"])])
def test_a_random_id_is_no_changed_setting(cli, write, tmp_path, connector, differing):
    for side, name in enumerate(["Nixl", connector]):
        config = f"KVTransferConfig(kv_connector='{name}', engine_id='{side}f3', kv_role='kv_both')"
        write(run_of().to_csv(index=False), f"{side}/run.csv")
        write(vllm_log(f"{{'kv_transfer_config': {config}}}"), f"{side}/server.log")
    out = cli("compare", tmp_path / "0", tmp_path / "1", "--json")[1]
    assert [row["name"] for row in out["settings"]] == differing


def test_sglang_keeps_room_for_at_most_4096_output_tokens():
    """Each request needs 300 + 4,096 tokens, so 36 fit into 160,000. With whole outputs it would be 9."""
    engine = Engine(StepCost(1), kv_cache_tokens=160_000, prefill_first=True, output_reserve=4096)
    stamps = simulate(System(Pool(engine)), Workload.of(np.zeros(50), 300, 16_000))
    assert (stamps.first < 100).sum() == 36


@pytest.mark.parametrize(("output", "tokens", "per_s"), [(400, 9000, 3), (6000, 60_000, 0.2)])
def test_a_wait_for_sglangs_reserve_is_a_wait_for_memory(command, output, tokens, per_s):
    server = Server(prefill_first=True, kv_cache_tokens=tokens)
    out = command("explain", run_of(server, per_s, 60, prompt=100, output=output), [sglang_log({}, 256, tokens=tokens)])
    assert (out["limit"], out["largest"]) == ("kv_cache", "memory_wait")
    assert out["replay"]["replay_p50_s"] == pytest.approx(out["replay"]["run_p50_s"], rel=0.2)
