"""Every codec at 58,000 synthetic tokens; the frames for Kimi-K2; and how far ids compress."""

import argparse
import timeit
from pathlib import Path

import numpy as np
import pandas as pd
import zstandard

import servebench_lib as sb
from servebench_lib.core.render import Page

COMPARED = ("stdlib-json", "frame", "frame-buffer", "frame-packed")


def table_text(table: pd.DataFrame) -> str:
    return Page(tables={"": table}).text()


def beside_json(codecs: pd.DataFrame) -> str:
    today = codecs.set_index("name").loc["stdlib-json"]
    ratios = {"times_as_fast": today["total_s"] / codecs["total_s"], "times_smaller": today["bytes"] / codecs["bytes"]}
    return table_text(codecs.drop(columns="fails_on").assign(**ratios))


def memory_bound(model: str, tokens: int) -> pd.DataFrame:
    """Return the least that a round trip of the ids takes: into fresh `bytes`, and back into a fresh int32 array."""
    ids = sb.wire.build_sample(tokens, model).routing
    narrow = ids.astype(np.uint16)
    steps = {
        "read the int32 ids": ids.max,
        "fill fresh bytes of the frame's size": lambda: b"x" * narrow.nbytes,
        "widen into a fresh int32 array": lambda: narrow.astype(np.int32),
    }
    times_s = {name: float(np.median(timeit.repeat(step, number=1, repeat=7))) for name, step in steps.items()}
    return pd.Series(times_s | {"all three": sum(times_s.values())}, name="time_s").rename_axis("step").reset_index()


def compression(files: list[Path], model: str) -> pd.DataFrame:
    ids = {file.name: np.load(file) for file in files}
    rows = max(map(len, ids.values()))
    ids |= {kind: sb.wire.build_sample(rows + 1, model, routing=kind).routing for kind in ("uniform", "skewed")}
    table = []
    for name, routing in ids.items():
        frames = {"frame": sb.wire.pack({"ids": routing}), "packed": sb.wire.pack({"ids": routing}, bits=True)}
        frames |= {f"{kind} + zstd": zstandard.compress(frame, 1) for kind, frame in frames.items()}
        table.append({"ids": name} | {kind: 8 * len(frame) / routing.size for kind, frame in frames.items()})
    return pd.DataFrame(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", nargs="+", type=Path, help="real ids as .npy: report bits an id, and time nothing")
    parser.add_argument("--model", help="the config.json of the model that chose those ids")
    parser.add_argument("--large", action="store_true", help="time Kimi-K2 alone")
    args = parser.parse_args()
    if args.ids:
        print(table_text(compression(args.ids, args.model)))
    elif args.large:
        codecs = [codec for codec in sb.wire.default_codecs("kimi-k2", every=True) if codec.name in COMPARED]
        print(beside_json(sb.wire.summarise(sb.wire.time_codecs([58_000], "kimi-k2", codecs=codecs, repeats=7))))
        print(table_text(memory_bound("kimi-k2", 58_000)))
    else:
        paths = sb.wire.time_paths()
        sweep = sb.wire.time_codecs([58_000], codecs=sb.wire.default_codecs(every=True), repeats=7)
        http = sb.wire.time_http(repeats=5).drop(columns="run").groupby("name", as_index=False).median()
        print(table_text(paths), beside_json(sb.wire.summarise(sweep)), table_text(http), sep="\n\n")
