"""Record what a release offers and writes. With that release installed: python record.py FOLDER."""

import argparse
import contextlib
import io
import json
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
import numpy as np

import servebench_lib as sb
from servebench_lib.cli import main
from servebench_lib.cli.arguments import parser
from servebench_lib.review import write_review
from servebench_lib.review.chapters import defaults

ARRAYS = {"ids": np.arange(24, dtype=np.int32).reshape(2, 3, 4), "logprobs": np.array([-0.5, -np.inf], np.float32)}
REQUESTS = [
    {"input_length": 900 + i, "t_proxy_recv": i + 0.5, "t_first_token": i + 0.75, "t_done": i + 1.25, "synthetic": True}
    for i in range(3)
]


def flags():
    commands = next(action for action in parser()._actions if isinstance(action, argparse._SubParsersAction))
    return {
        f"{command} {flag} {choice}".strip()
        for command, options in commands.choices.items()
        for action in options._actions
        for flag in action.option_strings or [action.metavar]
        for choice in ["", *(action.choices or ())]
    }


def notebook_parameters():
    paths = sb.sample().parent.parent.glob("notebooks/*.ipynb")
    return {f"{path.stem} {name}" for path in paths for name in defaults(nbformat.read(path, as_version=4))}


def json_keys():
    dump, faster = sb.sample(), sb.sample("breakdown_faster_link.json")
    commands = {
        "kv": ["kv", dump, "--link-speed", 2, "--model", "deepseek-v3"],
        "compare": ["compare", dump, faster],
        "runs": ["runs", dump, faster],
        "wire": ["wire", "--tokens", 50, "--repeats", 2],
        "wire sizes": ["wire", "--sizes-only"],
        "balance log": ["balance", sb.sample("decode_dp8.log")],
        "balance simulated": ["balance", dump, "--ranks", 2, "--max-total-tokens", 999_999],
        "balance experts": ["balance", sb.sample("expert_counts.json"), "--ep-size", 8],
    }
    keys = set()
    for name, args in commands.items():
        with contextlib.redirect_stdout(io.StringIO()) as out:
            main([*map(str, args), "--json"])
        keys |= set(_paths(json.loads(out.getvalue()), name))
    return keys


def _paths(value, path):
    yield path
    if isinstance(value, dict) and not path.endswith(".skipped"):  # those keys are wording
        for key, item in value.items():
            yield from _paths(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _paths(item, f"{path}[]")


SURFACES = {"flags": flags, "notebook_parameters": notebook_parameters, "json_keys": json_keys}

if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir(exist_ok=True)
    for name, surface in SURFACES.items():
        (folder / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(surface())))
    (folder / "frame.bin").write_bytes(sb.wire.pack(ARRAYS, {"turn": 1}, checksum=True))
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        Path("dump.json").write_text(json.dumps([*REQUESTS, "not a record"]))
        sb.save_table(sb.load_requests("dump.json"), folder / "table.parquet")
        write_review(["dump.json"], "review")
        shutil.make_archive(str(folder / "review"), "xztar", "review")
