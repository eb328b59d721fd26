"""The commands `explain`, `plan` and `cache`."""

import sys
from argparse import Namespace

import pandas as pd

import servebench_lib as sb

from ..capacity.levers import Levers
from ..core.errors import InputError
from ..pipeline.budget import shown_parts
from ..pipeline.causes import TPOT_PARTS
from ..readers.server_logs import kv_value_bytes_of
from .common import (
    KV_SIZE,
    LINK,
    LOGS,
    SLOS,
    given,
    how_it_ran,
    in_flags,
    reading,
    write,
    write_figure,
)


def explain(args: Namespace) -> None:
    budget = sb.explain(sb.load_requests(args.dump, **reading(args)), by=args.by, **how_it_ran(args))
    if args.request is not None:
        request = sb.explain_request(budget, None if args.request == "slowest" else args.request)
        write_figure(args, lambda: sb.pipeline.plot_request(request))
        return write(args.json, {}, request.findings, {"It waited for": request.shown()[1]})
    write_figure(args, lambda: sb.pipeline.plot_budget(budget))
    tables = {
        "The parts": budget.shown()[1],
        "In the slowest tenth": shown_parts(budget.slowest_parts, budget.part_names),
    }
    tables["Time per token"] = shown_parts(budget.tpot_parts, TPOT_PARTS) if budget.pipeline.engine else pd.DataFrame()
    what_if = sb.capacity.what_if(budget, **given(args, *Levers._fields, "closed_loop"))
    summary, found = sb.summarise(budget, what_if), budget.findings | what_if.findings
    if not args.json:
        print(in_flags(str(summary)), end="\n\nIn more detail:\n")
    result = budget.to_dict() | what_if.to_dict() | {"summary": summary.to_dict()}
    write(args.json, result, found if args.json else summary.details, tables if budget.largest else {})


def plan(args: Namespace) -> None:
    if not given(args, "slo_ttft_s", "slo_tpot_s"):
        raise InputError("a plan needs --slo-ttft, --slo-tpot or both")
    if (link := given(args, *LINK, "replicas")) and "link_gbps" not in link:
        raise InputError(
            f"{next(iter(link))}={next(iter(link.values()))} is for comparing layouts, which needs --link-gbps"
        )
    budgets = [sb.explain(sb.load_requests(dump, **reading(args)), **how_it_ran(args)) for dump in args.dumps]
    options = given(args, *SLOS, "traffic", "gpus", "gpu_hour_price", "closed_loop")
    result = sb.capacity.plan(budgets, **options, progress=sys.stderr.isatty())
    write_figure(args, lambda: sb.capacity.plot_plan(result))
    found, tables = result.findings, {"Options": result.shown()[1]}
    if link:
        value_bytes = kv_value_bytes_of(
            budgets[0].pipeline.requests, args.kv_value_bytes, args.logs or (), args.utc_offset_h or 0
        )
        link["kv_value_bytes"] = value_bytes
        layouts = sb.capacity.layouts(result, **link, progress=sys.stderr.isatty())
        found, tables["Layouts"] = found | layouts.findings, layouts.shown()[1]
    write(args.json, result.to_dict(), found | sb.accounting(budgets[0].pipeline.requests), tables)


def cache(args: Namespace) -> None:
    options = given(args, "capacities", "block_tokens", *KV_SIZE, *LOGS)
    result = sb.capacity.cache_curve(sb.load_requests(args.trace, **reading(args)), **options)
    write_figure(args, lambda: sb.capacity.plot_cache(result))
    write(args.json, result.to_dict(), result.findings, {"Hit rate": result.shown()[1]})
