"""Each folder here is named for a released commit, and holds what `record.py` wrote with it."""

import hashlib
import json
import shutil
import subprocess
from pathlib import Path

import griffe
import pytest
from released.record import ARRAYS, REQUESTS, SURFACES

import servebench_lib as sb
from servebench_lib.review import write_review

ROOT = Path(__file__).parents[2]
PACKAGE = "servebench_lib"


@pytest.fixture(params=sorted(path.parent for path in Path(__file__).parent.glob("*/flags.txt")), ids=lambda p: p.name)
def release(request):
    return request.param


def public_objects(module):
    """Everything that some module lists in `__all__`, by the path that a user would import."""
    for name in module.exports or ():
        if name in module.members and not module[name].is_module:
            yield f"{module.path}.{name}", module[name]
    for member in module.members.values():
        if not member.is_alias and member.is_module:
            yield from public_objects(member)


def needed_private_arguments(found, old):
    """A result whose constructor did could not be built by users, so it may require new ones."""
    if found.kind is not griffe.BreakageKind.PARAMETER_ADDED_REQUIRED:
        return False
    classes = (member for member in old.members.values() if member.is_class and member.name == found.obj.parent.name)
    return any(p.name.startswith("_") and p.required for member in classes for p in member.parameters)


def breaks(old_root, new_root):
    """griffe's findings, but for the modules and fields that were never public."""
    sides = []
    for root in (old_root, new_root):
        side = griffe.Module("public")
        package = griffe.load(PACKAGE, search_paths=[root], try_relative_path=False, allow_inspection=False)
        for path, member in public_objects(package):
            side.members[path] = member.final_target if member.is_alias else member
            side.members[path].public = True
        sides.append(side)
    return [
        found.explain()
        for found in griffe.find_breaking_changes(*sides)
        if not getattr(found.old_value or found.new_value, "name", "").startswith("_")
        and not needed_private_arguments(found, sides[0])
        and found.kind is not griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE
    ]


@pytest.fixture
def source(release, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("needs the git history")
    subprocess.run(["git", "archive", "-o", tmp_path / "old.zip", release.name, PACKAGE], cwd=ROOT, check=True)
    shutil.unpack_archive(tmp_path / "old.zip", tmp_path / "old")
    return tmp_path / "old"


def test_no_python_name_argument_or_attribute_is_gone(source):
    assert breaks(source, ROOT) == []


@pytest.mark.parametrize(
    ("file", "before", "after"),
    [
        ("kv/__init__.py", '"plot_bins",', ""),
        ("kv/whatif.py", "    separately: bool = False,\n", ""),
        ("kv/causes.py", "    block: int | None = None\n", ""),
    ],
    ids=["name", "argument", "attribute"],
)
def test_the_guard_sees_a_removal(source, tmp_path, file, before, after):
    path = shutil.copytree(source, tmp_path / "new") / PACKAGE / file
    path.write_text(path.read_text().replace(before, after))
    assert breaks(source, tmp_path / "new")


@pytest.mark.parametrize("surface", SURFACES)
def test_no_flag_key_or_parameter_is_gone(release, surface):
    assert set((release / f"{surface}.txt").read_text().splitlines()) - SURFACES[surface]() == set()


@pytest.mark.parametrize("load", [sb.load_table, sb.load_requests])
def test_a_saved_table_opens(release, load):
    table = load(release / "table.parquet")
    assert table[list(REQUESTS[0])].to_dict("records") == REQUESTS
    assert "(synthetic)" in sb.accounting(table)["records"] and "1 not a JSON object" in sb.accounting(table)["records"]
    assert sb.explain(table).ttft["mean_s"] == 0.25


def test_a_frame_opens(release):
    arrays, metadata = sb.wire.unpack((release / "frame.bin").read_bytes(), widen=True)
    assert metadata == {"turn": 1}
    assert {k: (v.dtype, v.tolist()) for k, v in arrays.items()} == {
        k: (v.dtype, v.tolist()) for k, v in ARRAYS.items()
    }


def test_a_review_folder_is_taken_up_again(release, tmp_path, write):
    out = tmp_path / "review"
    shutil.unpack_archive(release / "review.tar.xz", out)
    old = json.loads((out / "manifest.json").read_text())
    write("my notes", "review/findings.md")
    write_review([write(REQUESTS)], out)
    new = json.loads((out / "manifest.json").read_text())
    assert set(old) <= set(new) and (out / "findings.kept-1.md").read_text() == "my notes"
    present = {path.relative_to(out).as_posix() for path in out.rglob("*.*")}
    assert present == {*new["files"], "manifest.json", "findings.kept-1.md"}
    assert all(hashlib.sha256((out / name).read_bytes()).hexdigest() == sha for name, sha in new["files"].items())
