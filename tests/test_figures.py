import matplotlib as mpl
import pytest
from builders import record, table

import servebench_lib as sb
from servebench_lib.explore import kv_explorer
from servebench_lib.kv.synthetic import CAUSES


@pytest.mark.parametrize("cause", CAUSES)
def test_titles_and_footnotes_fit_and_nothing_is_restyled(cause):
    before, diagnosis = dict(mpl.rcParams), sb.kv.diagnose(sb.kv.synthetic_dump(cause, transfers=150))
    for plot in (sb.kv.plot_causes, sb.kv.plot_evidence):
        ax = plot(diagnosis)
        ax.figure.draw_without_rendering()
        drawn, page = ax.figure.get_tightbbox(), ax.figure.bbox_inches.padded(0.01)
        assert page.contains(drawn.x0, drawn.y0) and page.contains(drawn.x1, drawn.y1)
        assert "(synthetic)" in ax.texts[-1].get_text()
    assert dict(mpl.rcParams) == before


def test_the_overview_worked_by_hand():
    requests = table([record(i, kv_s=0.75) for i in range(10)])
    assert "prefill is 50% (50% to 50%), KV time is 38%" in sb.overview.findings(requests)["phases"]
    assert sb.overview.phases(requests).set_index("phase")["p50_s"]["ttft"] == 2


def test_the_explorer_narrows_loads_and_exports(tmp_path):
    dump, (classes, workers), _, _, (_, stem), (_, export, status), image, text = (
        getattr(row, "children", row) for row in kv_explorer(sb.load_requests(sb.sample())).children
    )
    picture = image.value
    workers.value = ("d0",)
    assert "outside the selection" in text.value and "shared_link" in text.value and image.value != picture
    stem.value = str(tmp_path / "mine")
    export.click()
    assert {file.suffix for file in tmp_path.iterdir()} == {".png", ".svg", ".pdf", ".csv"}
    export.click()
    assert "exists already" in status.value
    classes.value = ("WARM",)
    assert "no transfer to analyse" in text.value
    dump.value = "<missing>"
    assert "&lt;missing&gt;" in status.value
    dump.value = str(sb.sample("breakdown_faster_link.json"))
    assert "faster_link" in text.value and workers.value == ()
