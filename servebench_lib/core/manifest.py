"""Telling a review's own files from those that people put beside them."""

import json
from pathlib import Path

MANIFEST = "manifest.json"


def review_files(folder: Path) -> dict[str, str] | None:
    """The hash of each file that an earlier review wrote here. None if there is no manifest of ours."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        ours = "servebench" in manifest["versions"] and {"format_version", "inputs"} <= set(manifest)
        return dict(manifest["files"]) if ours else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
