import errno
import subprocess
import sys
from pathlib import Path

import pytest

import servebench_lib as sb


@pytest.mark.parametrize(
    "args",
    [
        ["kv", "missing.json"],
        ["kv", sb.sample(), "--map", "nonsense"],
        ["kv", sb.sample(), "--link-speed", "0"],
        ["wire", "--tokens", "1"],
        ["compare", sb.sample()],
        ["balance", sb.sample(), "--ranks", "2", "--max-total-tokens", "9"],
        ["balance", sb.sample(), "--ranks", "2", "--max-total-tokens", "999999", "--router", "psychic"],
        ["review", "--with", "everything"],
        ["review", "-p", "no_such=1"],
    ],
    ids=lambda args: " ".join(map(str, args))[-30:],
)
def test_errors_are_one_line(cli, args):
    status, out, err = cli(*args)
    assert (status, out, err.count("\n")) == (2, "", 1) and err.startswith("servebench: error: ")


def test_a_message_names_the_flag(cli, write):
    assert "with --map ours=theirs" in cli("explain", write([{"began": 1}]))[2]


def test_kv_as_text_and_with_a_what_if(cli):
    assert "synthetic)" in cli("kv", sb.sample())[1].splitlines()[0]
    what_if = cli("kv", sb.sample(), "--link-speed", 2, "--json")[1]["what_if"]
    assert what_if["kv_p50_s"] < what_if["ttft_p50_s"] < what_if["ttft_p99_s"] > what_if["kv_p99_s"]


def test_balance_measures_a_log(cli):
    assert (
        0.5
        < cli("balance", sb.sample("decode_dp8.log"), "--json")[1]["summary"][
            "attention_compute_balancedness_work_weighted"
        ]
        < 1
    )


def test_init_overwrites_nothing(cli, write, tmp_path):
    mine = write("mine", "notebooks/00_overview.ipynb")
    assert "Left as it was" in cli("init", tmp_path)[1]
    assert mine.read_text() == "mine" and (tmp_path / "data/breakdown.json").read_bytes() == sb.sample().read_bytes()


def test_importing_loads_no_framework():
    packages = ("", ".wire", ".load", ".kv", ".balance", ".compare", ".capacity")
    code = "".join(f"from servebench_lib{name} import *; " for name in packages) + "import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "servebench_lib.wire" in loaded
    assert not {"IPython", "ipywidgets", "nbformat", "fastapi", "uvicorn", "httpx", "matplotlib"} & set(loaded)


def test_a_simulation_past_the_size_limit_is_refused(cli):
    status, _, err = cli("explain", sb.sample("one_server.csv"), "--closed-loop", 32, "--traffic", 1e4)
    assert status == 2 and "320,000 clients" in err
    assert cli("plan", sb.sample("one_server.csv"), "--slo-ttft", 1, "--traffic", 1e6)[0] == 2


def test_a_full_disk_leaves_the_old_figure(cli, tmp_path, monkeypatch):
    command = ("kv", sb.sample(), "--figure", tmp_path / "figure", "--overwrite")
    old = {tmp_path / f"figure.{ending}": ending for ending in ("png", "svg", "pdf", "csv")}
    for path, text in old.items():
        path.write_text(text)
    write_bytes = Path.write_bytes

    def until_full(path, content):
        write_bytes(path, content[:10])
        if ".pdf" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", until_full)
    status, _, err = cli(*command)
    assert status == 2 and "No space left" in err and "figure.pdf" in err
    assert {path: path.read_text() for path in tmp_path.iterdir()} == old


def test_ctrl_c_during_start_up_gives_one_line():
    program = """
import signal, sys
sys.addaudithook(lambda event, args: event == "import" and args[0] == "pandas" and signal.raise_signal(signal.SIGINT))
from servebench_lib.cli import main
sys.exit(main(["explain", "run.json"]))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (130, "servebench: interrupted\n")
