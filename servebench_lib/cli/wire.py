"""The command `wire`."""

import sys
from argparse import Namespace

import servebench_lib as sb

from ..core.errors import InputError, require_positive
from ..core.findings import Findings
from ..core.models import DEFAULT_MODEL
from .common import given, write, write_figure


def wire(args: Namespace) -> None:
    from ..wire.timing import Measurement

    models = args.model or [DEFAULT_MODEL]
    if args.turns is not None or len(models) > 1:
        return _bill(args, models)
    sizes = sb.wire.field_sizes(args.tokens, models[0], **given(args, "policy_fraction", "routing"))
    if args.sizes_only and args.figure:
        raise InputError("--sizes-only times nothing, so there is no figure")
    if args.sizes_only:
        total = int(sizes["bytes"].sum())
        found = Findings(size=f"The body would be about {total / 1e6:,.1f} MB.")
        return write(args.json, {"body_bytes": total, "fields": sizes}, found, {"Fields": sizes})
    options = given(args, "policy_fraction", "routing", "seed", "repeats")
    options["progress"] = sys.stderr.isatty()
    paths = sb.wire.time_paths(args.tokens, models[0], **options)
    chosen = sb.wire.default_codecs(models[0], every=args.all_codecs)
    sweep = sb.wire.time_codecs([args.tokens], models[0], codecs=chosen, **options)
    write_figure(args, lambda: sb.wire.plot_codecs(sweep))
    codecs = sb.wire.summarise(sweep)
    found = sb.wire.findings(sweep, paths=paths).on("codecs", "setup", "size", "hazards", "compression")
    result = Measurement.of(paths).to_dict() | {
        "paths": paths,
        "codecs": codecs,
        "fields": sizes,
    }
    write(args.json, result, found, {"Today's paths": paths, "Codecs, arrays to arrays": codecs})


def _bill(args: Namespace, models: list[str]) -> None:
    from ..wire.costs import FIXES
    from ..wire.payload import moe_shape
    from ..wire.wording import bill_findings

    turns, shapes = 30 if args.turns is None else args.turns, list(map(moe_shape, models))
    require_positive(turns=turns)
    if args.sizes_only:
        raise InputError("--sizes-only takes one model and no --turns, since a bill needs timings")
    options = given(args, "policy_fraction", "routing", "seed", "repeats")
    options["progress"] = sys.stderr.isatty()
    needed, sweeps = {codec for codec, _ in FIXES.values()}, []
    for shape in shapes:
        codecs = [codec for codec in sb.wire.default_codecs(shape, every=True) if codec.name in needed]
        sweeps.append(sb.wire.time_codecs([args.tokens], shape, codecs=codecs, **options))
    write_figure(args, lambda: sb.wire.plot_trajectory(sweeps[0], tokens=args.tokens, turns=turns))
    bill = sb.wire.rollout_bill(sweeps, tokens=args.tokens, turns=turns)
    write(args.json, {"bill": bill}, bill_findings(bill, sweeps[0], args.tokens, turns), {"Per rollout": bill})
