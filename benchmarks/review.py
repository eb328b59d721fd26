"""The time of an ordinary review, beside that of only importing the libraries that it runs on."""

import statistics
import subprocess
import sys
import tempfile
import time

import servebench_lib as sb


def timed_s(*arguments: object) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out:
        review = statistics.median(timed_s("-m", "servebench_lib", "review", sb.sample(), "-o", out) for _ in range(3))
    imports = statistics.median(
        timed_s("-c", "import papermill, pandas, scipy.stats, matplotlib.pyplot") for _ in range(3)
    )
    print(
        f"A review of the synthetic sample: {review:.1f} s. Importing the libraries that it runs on: {imports:.1f} s."
    )
