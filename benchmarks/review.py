"""The time of an ordinary review, beside that of the released commit."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from baseline import released_checkout

import servebench_lib as sb


def review_s(checkout: Path, dump: Path) -> float:
    with tempfile.TemporaryDirectory() as out:
        command, started = [sys.executable, "-m", "servebench_lib", "review", dump, "-o", out], time.perf_counter()
        subprocess.run(
            command, cwd=checkout, env=os.environ | {"PYTHONPATH": str(checkout)}, check=True, capture_output=True
        )
        return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dump", nargs="?", type=Path, default=sb.sample())
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    with released_checkout() as released:
        checkouts = released, Path(__file__).parents[1]
        runs = [[review_s(checkout, args.dump.absolute()) for checkout in checkouts] for _ in range(args.repeats)]
    before_s, now_s = map(statistics.median, zip(*runs, strict=True))
    ratios = ", ".join(f"{now / before:.2f}" for before, now in runs)
    print(f"released {before_s:.1f} s, now {now_s:.1f} s: {now_s / before_s:.2f} (each pair: {ratios})")
