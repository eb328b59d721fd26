"""Moving a finished report into its folder without losing anything that a person put there."""

import hashlib
import itertools
import json
from pathlib import Path
from typing import Any

from ..core.manifest import MANIFEST, review_files


def sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def publish(draft: Path, target: Path, manifest: dict[str, Any]) -> list[Path]:
    """Replace the earlier report's own files. Others in the way are renamed, and returned."""
    files = {f.relative_to(draft).as_posix(): sha256(f) for f in sorted(draft.rglob("*")) if f.is_file()}
    (draft / MANIFEST).write_text(json.dumps(manifest | {"files": files}, indent=2), encoding="utf-8")
    for name in files:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
    ours, kept = _untouched(target), []
    for name in (*files, MANIFEST):
        old = target / name
        if old.exists() and old not in ours:
            names = (old.with_stem(f"{old.stem}.kept-{n}") for n in itertools.count(1))
            kept.append(old.rename(next(path for path in names if not path.exists())))
        (draft / name).replace(old)
        ours.discard(old)
    for stale in ours:
        stale.unlink()
    return kept


def _untouched(target: Path) -> set[Path]:
    """The earlier report's files that are still as it wrote them."""
    if (hashes := review_files(target)) is None:
        return set()
    present = (f for pattern in ("*", "figures/*", "notebooks/*") for f in target.glob(pattern) if f.is_file())
    listed = {f: hashes.get(f.relative_to(target).as_posix()) for f in present}
    return {f for f, digest in listed.items() if digest and digest == sha256(f)} | {target / MANIFEST}
