"""The notebooks and sample data that ship with the package."""

import shutil
from pathlib import Path

from .errors import InputError

_PACKAGE = Path(__file__).parents[1]
ROOT = _PACKAGE / "_bundled" if (_PACKAGE / "_bundled").is_dir() else _PACKAGE.parent


def sample(name: str = "breakdown.json") -> Path:
    """Return the path of a bundled synthetic sample.

    Args:
        name: Its file name; `data/README.md` lists them.

    Returns:
        The path.

    Example:
        >>> import servebench_lib as sb
        >>> sb.sample().name
        'breakdown.json'
    """
    path = ROOT / "data" / name
    if not path.exists():
        names = ", ".join(sorted(file.name for file in path.parent.iterdir()))
        raise InputError(f"name={name!r}: no such sample; there are {names}")
    return path


def copy_out(folder: Path) -> tuple[list[Path], list[Path]]:
    """Copy the notebooks and samples. Returns the files written and those left as they were."""
    written = []
    kept = []
    for file in sorted([*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("data/*.*")]):
        target = folder / file.relative_to(ROOT)
        if target.exists() or target.is_symlink():
            kept.append(target)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            written.append(Path(shutil.copyfile(file, target)))
    return written, kept
