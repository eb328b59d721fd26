"""Loading and analysing a large synthetic dump, beside pandas.read_json. Each run is a fresh process."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

import servebench_lib as sb
from servebench_lib.core.table import STAMPS

TASKS = {
    "pandas.read_json": "pd.read_json(path)",
    "load_requests": "sb.load_requests(path)",
    "load and analyse": "r = sb.load_requests(path); sb.kv.what_if(sb.kv.analyse(r).diagnosis, link_speed=2)",
    "load and explain": "sb.explain(sb.load_requests(path))",
}
CHILD = """
import sys, time, pandas as pd, servebench_lib as sb, servebench_lib.kv
path, start = sys.argv[1], time.perf_counter()
{task}
print(time.perf_counter() - start, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def write_dump(path: Path, records: int) -> None:
    dump = sb.kv.synthetic_dump("shared_link", transfers=records * 2 // 3 + 1)[:records]
    counts = ["input_length", "output_length", "cache_hit"]
    dump = dump[["request_id", "route_class", *counts, "decode_worker", *STAMPS, "synthetic"]]
    dump[list(STAMPS)] = (dump[list(STAMPS)] + 1.78e9).round(6)
    rows = dump.astype(dict.fromkeys(counts, int)).to_dict("records")
    path.write_text("[\n" + ",\n".join(json.dumps({k: v for k, v in r.items() if v == v}) for r in rows) + "\n]")


def confined(records: int) -> str:
    """What the budget says of a run in which transfers share a link for only a twentieth of it."""
    pieces, elapsed_s = [], 0.0
    for seed, (cause, share) in enumerate([("size", 0.6), ("shared_link", 0.05), ("size", 0.35)]):
        piece = sb.kv.synthetic_dump(cause, transfers=int(records * share * 2 / 3), seed=seed, noise=0.1)
        piece[list(STAMPS)] += elapsed_s
        elapsed_s = piece["t_proxy_recv"].max()
        pieces.append(piece)
    requests = pd.concat(pieces, ignore_index=True)
    started = time.perf_counter()
    found = sb.explain(requests).findings.page(details=True).text()
    return f"{found}\nExplained in {time.perf_counter() - started:.1f} s"


def run(name: str, path: Path) -> dict[str, object]:
    seconds, peak_kib = subprocess.check_output([sys.executable, "-c", CHILD.format(task=TASKS[name]), path]).split()
    return {"task": name, "seconds": float(seconds), "peak_mb": int(peak_kib) * 1024 / 1e6}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder to leave the dumps in")
    args, tables = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for records in (args.records // 10, args.records):
            path = Path(args.keep or scratch, f"synthetic-{records}.json")
            if not path.exists():
                write_dump(path, records)
            table = pd.DataFrame([run(name, path) for _ in range(args.repeats) for name in TASKS])
            tables.append(table := table.groupby("task", sort=False).median())
            print(f"\n{records:,} synthetic records, {path.stat().st_size / 1e6:.0f} MB, median of {args.repeats}")
            print(table.join(table.div(table.iloc[0]).add_suffix("_ratio")).round(2))
    print("\nTime for ten times the records:", (tables[1] / tables[0])["seconds"].round(1).to_dict())
    print(f"\nA synthetic run of as many records, with a shared link for a twentieth of it:\n{confined(args.records)}")
