"""The commands `review` and `init`."""

import json
import sys
from argparse import Namespace
from pathlib import Path

from ..core.bundled import copy_out
from ..core.errors import InputError
from ..core.inputs import require_new, write_files
from .common import LINK, SEVERAL, SLOS, given, how_it_ran, reading, theme_of
from .flags import DEFAULT_DUMP

# jsonschema would import these, which takes over a second, for formats that notebooks do not use.
_UNUSED_VALIDATORS = ("rfc3987_syntax", "rfc3986_validator", "isoduration")


def review(args: Namespace) -> None:
    for name in _UNUSED_VALIDATORS:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    from ..review import write_review

    dumps = args.dumps or ([DEFAULT_DUMP] if Path(DEFAULT_DUMP).exists() else [])
    parameters = reading(args) | given(args, *LINK, *SEVERAL, *SLOS) | how_it_ran(args)
    parameters |= {"theme": theme_of(args)} if args.theme else {}
    for name, text in args.parameter:
        try:
            parameters[name] = json.loads(text)
        except ValueError:
            parameters[name] = text
    options = {"include": args.include, "parameters": parameters, "notebooks": args.notebooks}
    report = write_review(dumps, args.output, **options, fork=sys.platform == "linux")
    if args.figure:
        _copy_the_slide(report.parent / "figures", args)
    samples = "" if args.notebooks or args.parameter else " for the bundled synthetic samples"
    print(f"Wrote {report}" + (f" for {', '.join(dumps)}" if dumps else samples))


def _copy_the_slide(figures: Path, args: Namespace) -> None:
    copies = {file: Path(f"{args.figure}{file.suffix}") for file in sorted(figures.glob("summary.*"))}
    if not copies:
        raise InputError(f"--figure: this review has no slide; its figures are in {figures}")
    require_new(*copies.values(), overwrite=args.overwrite)
    write_files({copy: file.read_bytes() for file, copy in copies.items()})


def init(args: Namespace) -> None:
    written, kept = copy_out(Path(args.folder))
    for path in kept:
        print(f"Left as it was: {path}")
    print(f"Wrote {len(written)} files into {args.folder}. Open them with jupyter lab.")
