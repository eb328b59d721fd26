"""The command `kv`."""

from argparse import Namespace

import servebench_lib as sb

from .common import LINK, LOGS, given, reading, write, write_figure


def kv(args: Namespace) -> None:
    analysis = sb.kv.analyse(
        sb.load_requests(args.dump, **reading(args)), **given(args, *LINK, *LOGS, "by", "split_s", "bin_edges")
    )
    write_figure(args, lambda: (sb.kv.plot_fit if args.by else sb.kv.plot_causes)(analysis))
    result, found = analysis.to_dict(), analysis.summary | analysis.findings
    tables = {
        "Candidate causes": analysis.diagnosis.scores,
        "Split": analysis.split,
        "Bins": analysis.bins,
        "Slowest": analysis.slowest,
        "Fastest": analysis.fastest,
    }
    if changes := given(args, "link_speed", "traffic", "decode_memory", "skip_cached"):
        what_if = sb.kv.what_if(analysis.diagnosis, **changes)
        found |= what_if.findings
        result["what_if"] = what_if.prediction()
    write(args.json, result, found, tables if len(analysis.transfers) else {})
