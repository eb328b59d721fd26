"""The command `kv`."""

from argparse import Namespace

import servebench_lib as sb

from .common import LINK, LOGS, given, print_findings, reading, write_figure


def kv(args: Namespace) -> None:
    """Print the analysis of a run's KV transfers, and a prediction if a what-if flag is given."""
    requests = sb.load_requests(args.dump, **reading(args))
    analysis = sb.kv.analyse(requests, **given(args, *LINK, *LOGS, "by", "split_s", "bin_edges"))
    results = [analysis.findings]
    changes = given(args, "link_speed", "traffic", "decode_memory", "skip_cached")
    if changes:
        results.append(sb.kv.what_if(analysis.diagnosis, **changes).findings)
    plot = sb.kv.plot_fit if args.by else sb.kv.plot_causes
    write_figure(args, lambda: plot(analysis))
    print_findings(args, *results)
