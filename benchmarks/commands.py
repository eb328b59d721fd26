"""Time every command on small and large synthetic inputs, by turns with the checkout of another version."""

import argparse
import compileall
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from agent_system import Fleet, serve_sessions, session_traffic
from loading import write_dump
from plain_engine import Server, serve, traffic

HERE = Path(__file__).resolve().parents[1]
SIZES = {"small": 500, "large": 20_000}
COMMANDS = [
    "explain staged.json",
    "explain server.csv",
    "explain sessions.csv",
    "kv staged.json",
    "compare server.csv other.csv",
    "runs server.csv other.csv third.csv",
    "plan server.csv --slo-ttft 1",
    "cache trace.jsonl",
    "balance server.csv --ranks 4 --max-total-tokens 1000000",
    "wire --tokens {size}",
    "review staged.json -o review",
]


def write_inputs(folder: Path, size: int) -> None:
    folder.mkdir(parents=True)
    write_dump(folder / "staged.json", size)
    for seed, name in enumerate(["server", "other", "third"], 900):
        serve(Server(), traffic(size, per_s=4, seed=seed)).to_csv(folder / f"{name}.csv", index=False)
    turns = session_traffic(size // 7, per_s=0.2, seed=900)
    serve_sessions(Fleet(), turns).to_csv(folder / "sessions.csv", index=False)
    hashes = [[row // 5 * 100 + block for block in range(4 * (row % 5 + 1))] for row in range(size)]
    trace = pd.DataFrame({"timestamp": range(0, 200 * size, 200), "output_length": 100, "hash_ids": hashes})
    trace["input_length"] = 512 * trace["hash_ids"].map(len)
    trace.to_json(folder / "trace.jsonl", orient="records", lines=True)


def seconds(checkout: Path, folder: Path, command: str) -> float:
    arguments = [sys.executable, "-m", "servebench_lib", *command.split()]
    started = time.perf_counter()
    subprocess.run(["env", f"PYTHONPATH={checkout}", *arguments], cwd=folder, capture_output=True, check=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="time only the commands that contain this text")
    parser.add_argument("--keep", type=Path, help="a folder to keep the inputs in")
    args = parser.parse_args()
    for checkout in (HERE, args.checkout):  # as pip does when it installs them
        compileall.compile_dir(checkout / "servebench_lib", quiet=1)
    with tempfile.TemporaryDirectory() as scratch:
        for label, size in SIZES.items():
            folder = Path(args.keep or scratch, label)
            if not folder.exists():
                write_inputs(folder, size)
            for command in (each.format(size=size) for each in COMMANDS if args.only in each):
                checkouts = [HERE, args.checkout.resolve()]
                rounds = [[seconds(each, folder, command) for each in checkouts] for _ in range(args.repeats)]
                this_s, other_s = map(statistics.median, zip(*rounds, strict=True))
                print(f"{label}: {command:58} {this_s:6.2f} s, the other {other_s:6.2f} s, {this_s / other_s:.2f}×")
