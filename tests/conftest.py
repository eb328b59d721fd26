import gc
import json
from pathlib import Path

import matplotlib as mpl
import matplotlib.pyplot as plt
import pytest
from hypothesis import settings

from servebench_lib.cli import main

gc.set_threshold(100_000)  # a tenth of the time would go to scanning modules and figures
mpl.use("agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared" in item.fixturenames:
            item.add_marker("long")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def write(tmp_path):
    """Write bytes, text, or anything else as JSON, and return the path."""

    def to_file(content, name="dump.json"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        content = content if isinstance(content, str | bytes) else json.dumps(content)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return to_file


@pytest.fixture
def cli(capsys):
    """Run a command; give its status, its stdout (parsed, with --json) and its stderr."""

    def run(*args):
        status = main(list(map(str, args)))
        out, err = capsys.readouterr()
        return status, json.loads(out, parse_constant=pytest.fail) if "--json" in args and out else out, err

    return run


@pytest.fixture
def shared():
    """The folder of reference files beside the checkout."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("no ../shared folder")
    return folder
