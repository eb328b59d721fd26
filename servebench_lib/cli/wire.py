"""The command `wire`."""

import sys
from argparse import Namespace
from typing import Any

import servebench_lib as sb

from ..core.display import Column, display_table
from ..core.errors import InputError, require_positive
from ..core.models import DEFAULT_MODEL, model_shape
from ..core.results import Findings
from ..core.words import number, percent
from .common import given, print_findings, write_figure


def wire(args: Namespace) -> None:
    """Print the body's sizes, the codecs' times or a rollout's bill."""
    models = args.model or [DEFAULT_MODEL]
    options = given(args, "policy_fraction", "routing", "seed", "repeats") | {"progress": sys.stderr.isatty()}
    if args.turns is not None or len(models) > 1:
        findings = _bill(args, models, options)
    elif args.sizes_only:
        findings = _sizes(args, models[0])
    else:
        findings = _codecs(args, models[0], options)
    print_findings(args, findings)


def _sizes(args: Namespace, model: str) -> Findings:
    if args.sizes_only and args.figure:
        raise InputError("--sizes-only times nothing, so there is no figure")
    fields = sb.wire.field_sizes(args.tokens, model, **given(args, "policy_fraction", "routing"))
    body_bytes = int(fields["bytes"].sum())
    columns = Column("field", "field"), Column("bytes", "bytes"), Column("share", "share", percent)
    return Findings.of(
        f"Today's body would be about {number(body_bytes / 1e6)} MB.",
        context=f"{model_shape(model).name}, {args.tokens:,} tokens in a synthetic body",
        tables={"Fields": display_table(fields, *columns, Column("exact", "exact"))},
        numbers={"body_bytes": body_bytes, "fields": fields},
    )


def _codecs(args: Namespace, model: str, options: dict[str, Any]) -> Findings:
    sizes = _sizes(args, model)
    paths = sb.wire.time_paths(args.tokens, model, **options)
    codecs = sb.wire.default_codecs(model, every=args.all_codecs)
    sweep = sb.wire.time_codecs([args.tokens], model, codecs=codecs, **options)
    write_figure(args, lambda: sb.wire.plot_codecs(sweep))
    findings = sb.wire.findings(sweep, paths=paths)
    findings.details |= sizes.tables
    findings.numbers.fields = sizes.numbers.fields
    return findings


def _bill(args: Namespace, models: list[str], options: dict[str, Any]) -> Findings:
    from ..wire.costs import FIXES
    from ..wire.payload import moe_shape
    from ..wire.results import bill_findings

    turns = 30 if args.turns is None else args.turns
    shapes = [moe_shape(model) for model in models]
    require_positive(turns=turns)
    if args.sizes_only:
        raise InputError("--sizes-only takes one model and no --turns, since a bill needs timings")
    sweeps = []
    for shape in shapes:
        codecs = [codec for codec in sb.wire.default_codecs(shape, every=True) if codec.name in set(FIXES["name"])]
        sweeps.append(sb.wire.time_codecs([args.tokens], shape, codecs=codecs, **options))
    write_figure(args, lambda: sb.wire.plot_trajectory(sweeps[0], tokens=args.tokens, turns=turns))
    return bill_findings(sweeps, args.tokens, turns)
