"""Write the synthetic samples in this folder. They are seeded, so a rerun gives the same files."""

import itertools
import json
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd

import servebench_lib as sb
from servebench_lib.core.table import STAMPS
from servebench_lib.engine.simulation import simulate
from servebench_lib.engine.system import Engine, Link, Pool, StepCost, System, Workload

HERE = Path(__file__).parent
FIELDS = ["request_id", "route_class", "input_length", "cache_hit", "output_length", "decode_worker"]


def write_dump(name: str, seed: int, link_speed: float) -> None:
    dump = sb.kv.synthetic_dump("shared_link", transfers=320, utilisation=0.6, seed=seed, link_speed=link_speed)
    dump = dump.astype(dict.fromkeys(FIELDS[2:5], int))[[*FIELDS, *STAMPS, "synthetic"]].round(4)
    lines = [json.dumps(row.dropna().to_dict()) for _, row in dump.iterrows()]
    (HERE / name).write_text("[\n" + ",\n".join(lines) + "\n]\n")


def workload(count: int = 8000) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "t_proxy_recv": rng.exponential(0.04, count).cumsum().round(3),
            "input_length": rng.lognormal(8.9, 1.0, count).clip(50, 120_000).astype(int),
            "output_length": rng.lognormal(5.6, 0.7, count).clip(1, 4000).astype(int),
            "synthetic": 1,
        }
    )


def write_one_server(count: int = 1200) -> None:
    """Traffic that doubles for the middle third of its requests, on an engine with a cap of 64 sequences."""
    rng = np.random.default_rng(0)
    per_s = np.repeat([3.5, 7.5, 3.5], count // 3)
    prompt = rng.lognormal(6.4, 0.8, count).clip(20, 8000).astype(int)
    output = rng.lognormal(5.4, 0.6, count).clip(8, 1500).astype(int)
    cost = StepCost(step_s=0.018, per_sequence_s=8e-5, per_context_token_s=1.2e-7, per_prefill_token_s=5e-5)
    engine = Engine(cost, max_num_seqs=64, max_num_batched_tokens=2048, async_scheduling=True)
    stamps = simulate(
        System(Pool(engine), overhead_s=0.008), Workload.of(rng.exponential(1 / per_s).cumsum(), prompt, output)
    )
    times = {"t_proxy_recv": stamps.arrived, "t_first_token": stamps.first, "t_done": stamps.done}
    table = pd.DataFrame({name: (at + rng.exponential(0.001, count)).round(4) for name, at in times.items()})
    table.assign(input_length=prompt, output_length=output, synthetic=1).to_csv(HERE / "one_server.csv", index=False)


def write_offload_pair(count: int = 600) -> None:
    """The same requests on six colocated instances, and on four with two prefill workers above 20,000 tokens."""
    rng = np.random.default_rng(0)
    prompt = rng.lognormal(np.log(32_000), 0.6, count).clip(2000, 119_000).astype(int)
    cached_share = np.where(rng.random(count) < 0.7, rng.uniform(0.85, 0.99, count), rng.uniform(0, 0.3, count))
    uncached = prompt - (prompt * cached_share).astype(int)
    output = rng.lognormal(5.6, 0.5, count).astype(int) + 2
    arrival_s = rng.exponential(0.5, count).cumsum()
    cost = StepCost(0.012, 1.5e-4, 2e-8, per_prefill_token_s=5e-5, per_prefill_pair_s=8e-10)
    engine = Engine(cost, max_num_batched_tokens=8192)
    link = Link(0.06, per_token_s=2.5e-5, sharing="processor sharing", per="decode worker")
    systems = {"before": System(Pool(engine, 6)), "after": System(Pool(engine, 4), Pool(engine, 2), link)}
    for name, system in systems.items():
        offloaded = (uncached > 20_000) & (system.prefill is not None)
        workers = {"decode_worker": np.arange(count) % system.decode.count, "prefill_worker": offloaded.cumsum() % 2}
        noise = {factor: rng.lognormal(0, 0.04, count) for factor in ("prefill_factor", "copy_factor")}
        workload = Workload.of(arrival_s, prompt, output, uncached=uncached, offloaded=offloaded, **workers, **noise)
        stamps = simulate(system, workload)
        classes = np.take(["WARM", "MEDIUM", "HEAVY_COLO"], np.digitize(uncached, [2000, 20_000], right=True))
        table = {
            "request_id": [f"r{number}" for number in range(count)],
            "route_class": np.where(offloaded, "HEAVY_OFFLOAD", classes),
            "input_length": prompt,
            "cache_hit": prompt - uncached,
            "output_length": output,
            "prefill_worker": np.where(offloaded, np.char.add("p", workers["prefill_worker"].astype(str)), None),
            "decode_worker": np.char.add("d", workers["decode_worker"].astype(str)),
            "t_proxy_recv": arrival_s,
            "t_prefill_sent": np.where(offloaded, arrival_s, np.nan),
            "t_prefill_done": stamps.prefill_done,
            "t_first_token": stamps.first,
            "t_done": stamps.done,
            "synthetic": 1,
        }
        pd.DataFrame(table).round(4).to_csv(HERE / f"offload_{name}.csv", index=False)


def write_sessions(name: str, count: int, per_s: float, router: str, reply_per_token_s: float) -> None:
    """Agent sessions on three engines. Each prompt is the one before, its reply and a tool's output."""
    rng = np.random.default_rng(0)
    session = np.arange(count).repeat(rng.integers(3, 13, count))
    follows = np.diff(session, prepend=-1) == 0
    output = rng.lognormal(4.8, 0.6, len(session)).astype(int) + 2
    added = np.where(
        follows, np.roll(output, 1) + rng.lognormal(7, 0.6, len(session)), rng.uniform(3000, 6000, len(session))
    )
    prompt = pd.Series(added.astype(int)).groupby(session).cumsum().to_numpy()
    tool_s = rng.lognormal(0.8, 0.8, len(session))
    start_s = rng.exponential(1 / per_s, count).cumsum()[session]
    workload = Workload.of(
        np.where(follows, np.roll(tool_s, 1), start_s),
        prompt,
        output,
        uncached=prompt - 2048,
        session=session,
        follows=follows,
        reusable=np.roll(prompt, 1) * follows,
        reply_s=reply_per_token_s * (prompt + output),
        shared_tokens=2048,
    )
    cost = StepCost(0.012, 1.5e-4, 2e-8, per_prefill_token_s=5e-5, per_prefill_pair_s=8e-10)
    engine = Engine(cost, max_num_batched_tokens=8192, kv_cache_tokens=600_000 if reply_per_token_s else 120_000)
    stamps = simulate(System(Pool(engine, 3, router)), workload)
    table = pd.DataFrame(
        {
            "session_id": np.char.add("s", session.astype(str)),
            "input_length": prompt,
            "cache_hit": (prompt - stamps.uncached).astype(int),
            "output_length": output,
            "decode_worker": np.char.add("w", stamps.decode_worker.astype(str)),
            "t_proxy_recv": stamps.arrived,
            "t_first_token": stamps.first,
            "t_done": stamps.done,
            "tool_s": tool_s,
            "synthetic": 1,
        }
    )
    table.sort_values("t_proxy_recv").round(4).to_csv(HERE / name, index=False)


def write_log(requests: pd.DataFrame) -> None:
    """Every 40th step of a simulation, in the form of SGLang's lines. Idle ranks log nothing."""
    run = sb.balance.simulate(requests, ranks=8, max_total_tokens=1_000_000, arrivals="trace")
    lines = ["# synthetic: written by make_samples.py", "[2026-01-01 00:00:00] ServerArgs(tp_size=8, dp_size=8)"]
    for (seconds, batch), tokens in zip(
        run.loads.batch[::40].iterrows(), run.loads.tokens[::40].to_numpy(), strict=True
    ):
        moment = datetime(2026, 1, 1) + timedelta(seconds=int(seconds))
        lines += [
            f"[{moment} DP{rank} TP{rank}] Decode batch, #running-req: {batch[rank]}, #token: {tokens[rank]}, "
            "#queue-req: 0"
            for rank in np.flatnonzero(batch)
        ]
    (HERE / "decode_dp8.log").write_text("\n".join(lines) + "\n")


def write_expert_counts() -> None:
    ids = sb.wire.build_sample(4000, "Qwen3-30B-A3B", routing="skewed").routing[:, :12]
    counts = [np.bincount(layer.ravel(), minlength=128).tolist() for layer in ids.swapaxes(0, 1)]
    (HERE / "expert_counts.json").write_text(json.dumps({"synthetic": True, "logical_count": counts}) + "\n")


def write_conversations(count: int = 150, block: int = 512) -> None:
    """Each turn extends its conversation's prompt, which opens with one of a few system prompts."""
    rng, fresh, turns = np.random.default_rng(0), itertools.count(100), []
    for began_ms in rng.uniform(0, 1_200_000, count):
        system = int(rng.integers(4))
        blocks = [2 * system, 2 * system + 1]
        for at_ms in began_ms + rng.exponential(60_000, rng.geometric(0.3)).cumsum():
            blocks = [*blocks, *itertools.islice(fresh, int(rng.integers(1, 8)))]
            lengths = {"input_length": len(blocks) * block, "output_length": int(rng.integers(20, 600))}
            turns.append({"timestamp": round(at_ms), **lengths, "hash_ids": blocks, "synthetic": True})
    lines = [json.dumps(turn) for turn in sorted(turns, key=lambda turn: turn["timestamp"])]
    (HERE / "conversations.jsonl").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    write_dump("breakdown.json", seed=622, link_speed=1)
    write_dump("breakdown_faster_link.json", seed=623, link_speed=2)
    workload().to_csv(HERE / "workload.csv", index=False)
    write_log(sb.load_requests(HERE / "workload.csv")[:2500])
    write_one_server()
    write_offload_pair()
    write_sessions("sessions.csv", 90, 0.4, "round robin", 0)
    write_sessions("rl_step.csv", 96, 1000, "affinity", 2.5e-5)
    write_expert_counts()
    write_conversations()
