import re
from types import SimpleNamespace

import pandas as pd
import pytest
from builders import records_of

import servebench_lib as sb


def controls_of(box):
    """The controls by their descriptions, with `text()` for all that the panel says."""
    widgets = [widget for row in box.children for widget in getattr(row, "children", [row])]
    named = {w.description.lower().replace(" ", "_"): w for w in widgets if getattr(w, "description", "")}
    return SimpleNamespace(**named, text=lambda: " ".join(w.value for w in widgets if type(w).__name__ == "HTML"))


@pytest.fixture
def explorer(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write(records_of(sb.kv.synthetic_dump("slow_worker", transfers=120)), "runs/monday/breakdown.json")
    write(records_of(sb.kv.synthetic_dump("size", transfers=40)), "runs/tuesday/breakdown.json")
    write({"model_type": "llama"}, "runs/config.json")
    return controls_of(sb.explore.kv_explorer(sb.load_requests(path)))


def test_the_notebooks_where_is_shown_and_select_all_clears_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reading = sb.reading_options(where={"decode_worker": ["d1"], "input_length": "1000..90000"})
    explorer = controls_of(sb.explore.kv_explorer(sb.load_requests(sb.sample(), **reading), reading=reading))
    assert explorer.where.value == "decode_worker=d1, input_length=1000..90000"
    assert "a selection: decode_worker=d1" in explorer.text() and "for a range" in explorer.text()
    explorer.select_all.click()
    assert explorer.where.value == "" and "a selection" not in explorer.text()
    explorer.where.value = "decode_worker=d0"
    assert "a selection: decode_worker=d0" in explorer.text()


def test_it_offers_the_users_dumps_and_says_what_a_choice_changes(explorer):
    assert list(explorer.dumps_nearby.options) == ["runs/monday/breakdown.json", "runs/tuesday/breakdown.json"]
    assert explorer.dumps_nearby.label == "runs/monday/breakdown.json"
    explorer.dump.value = "runs/tuesday/breakdown.json"
    assert explorer.dumps_nearby.label == "runs/tuesday/breakdown.json"
    assert (
        "Showing tuesday" in explorer.text()
        and "only this panel" in explorer.text()
        and "set dump =" in explorer.text()
    )


def test_after_an_error_or_an_empty_selection_nothing_older_is_exported(explorer, tmp_path):
    explorer.input_length.value = (1, 2)
    assert "No request is in this selection" in explorer.text() and explorer.export_figure.disabled
    explorer.select_all.click()
    assert not explorer.export_figure.disabled
    explorer.dump.value = "<missing>"
    assert f"&lt;missing&gt;: cannot be read: no such file in {tmp_path}" in explorer.text()
    explorer.export_figure.click()
    assert "slower" not in explorer.text() and not (tmp_path / "figures").exists()


def test_the_slow_worker_alone_does_not_reverse_the_advice_and_an_export_records_it(explorer, tmp_path):
    explorer.worker.value = ("d1",)
    assert "worker is slower than the others" in explorer.text()
    explorer.export_figure.click()
    assert set(pd.read_csv(tmp_path / "figures/explored.csv")["selection"]) == {"d1"}
    explorer.export_figure.click()
    assert "tick Overwrite" in explorer.text()
    explorer.overwrite.value = True
    explorer.export_figure.click()
    assert "Wrote explored.png" in explorer.text()


def test_it_shows_a_chosen_request(explorer):
    explorer.request.value = chosen = explorer.request.options[1]
    assert f"Request {chosen} had a TTFT" in explorer.text() and explorer.figure.value == "one request"


def test_any_column_selects_and_each_point_names_its_request(explorer):
    explorer.figure.value, explorer.where.value = "fit", "decode_worker=d1"
    tooltips = re.findall(r"<title>(.*?)</title>", explorer.text())
    assert len(tooltips) > 20 and all(re.match(r"req-\d+, .*d1, [\d.]+ s in", text) for text in tooltips)
    explorer.where.value = "tenant=a"
    assert "no column" in explorer.text() and explorer.export_figure.disabled
