import matplotlib as mpl
import matplotlib.pyplot as plt
import pytest
from builders import record, table

import servebench_lib as sb
from servebench_lib.core.words import heading
from servebench_lib.kv.synthetic import KNOWN_CAUSES
from servebench_lib.present.figures import chart_of
from servebench_lib.present.layout import Layout


@pytest.mark.parametrize("cause", KNOWN_CAUSES)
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
    shares = sb.overview.findings(requests).numbers.phase_shares
    assert (shares["prefill"], shares["kv"]) == ((0.5, 0.5, 0.5), (0.375, 0.375, 0.375))
    assert sb.overview.phases(requests).set_index("phase")["p50_s"]["ttft"] == 2


def test_the_slow_worker_is_coloured_and_named():
    analysis = sb.kv.analyse(sb.kv.synthetic_dump("slow_worker", transfers=150))
    for ax in (sb.kv.plot_evidence(analysis.diagnosis), sb.kv.plot_fit(analysis)):
        [points] = [points for points in ax.collections if points.get_label().strip() == "d1"]
        assert len(points.get_offsets()) == (analysis.transfers["decode_worker"] == "d1").sum()
        assert ax.get_yscale() == "linear"


def test_every_point_leads_to_its_request():
    requests = sb.load_requests(sb.sample())
    analysis, by_id = sb.kv.analyse(requests), requests.set_index("request_id")
    figures = [(sb.kv.plot_fit(analysis), "kv_s"), (sb.kv.plot_cost(analysis.diagnosis), "observed_s")]
    for ax, column in [*figures, (sb.kv.plot_tail(analysis), "time_s")]:
        data = chart_of(ax).data
        theirs = by_id.loc[data["request_id"]]
        assert data[column].tolist() == pytest.approx(theirs["kv_s"].tolist(), abs=1e-6)
        assert data["decode_worker"].tolist() == theirs["decode_worker"].tolist() and data["start_s"].min() >= 0
    assert analysis.slowest["request_id"].iloc[0] == by_id["kv_s"].idxmax()
    assert len(chart_of(sb.kv.plot_bins(analysis)).data) == analysis.bins["n"].sum()


def test_the_load_figures_name_their_calls():
    requests = sb.load_requests(sb.sample())
    for ax, column in ((sb.load.plot_latency({"run": requests}), "time_s"), (sb.load.plot_calls(requests), "e2e_s")):
        data = chart_of(ax).data
        theirs = requests.set_index("request_id").loc[data["request_id"]]
        assert len(data) == len(requests) and data[column].tolist() == theirs["e2e_s"].tolist()
        assert data["start_s"].tolist() == (theirs["t_proxy_recv"] - requests["t_proxy_recv"].min()).tolist()


def test_a_narrowed_timeline_keeps_the_runs_clock_and_no_class_is_no_bar():
    requests = table([record(i, route_class=None, t_prefill_sent=None, t_prefill_done=None) for i in range(30)])
    ax = sb.overview.plot_timeline(sb.narrow(requests, window_s=(100, 200)))
    assert chart_of(ax).data["t_proxy_recv"].min() == 100 and "100 to 200 s" in ax.texts[-1].get_text()
    assert chart_of(sb.overview.plot_phases(requests)).data is None


def test_where_a_figure_is_saved(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ax = sb.overview.plot_phases(table([record(0)]))
    assert sb.save_figure(ax, "~/slides/")[0] == tmp_path / "slides/overview-phases.png"
    with pytest.raises(sb.InputError, match="needs a name"):
        sb.save_figure(ax, " ")


@pytest.fixture
def theme():
    yield sb.set_theme
    sb.set_theme()


@pytest.mark.parametrize("how", ["theme", "own axes", "resized"])
def test_a_layout_survives_six_by_three_and_a_half_inches(how, theme):
    theme(size=(6, 3.4) if how == "theme" else None)
    budget = sb.explain(table([record(i) for i in range(30)]))
    ax = sb.pipeline.plot_budget(budget, ax=plt.subplots(figsize=(6, 3.4))[1] if how == "own axes" else None)
    if how == "resized":
        ax.figure.set_size_inches(6, 3.4)
    ax.figure.draw_without_rendering()
    drawn, page = ax.figure.get_tightbbox(), ax.figure.bbox_inches.padded(0.01)
    assert ax.figure.get_size_inches().tolist() == [6, 3.4] and ax.get_position().width > 0.45
    assert page.contains(drawn.x0, drawn.y0) and page.contains(drawn.x1, drawn.y1)


def test_a_theme_and_a_title_reach_the_files_as_text(theme, tmp_path):
    theme(colours={"prefill": "#123456"}, font="DejaVu Serif")
    ax = sb.overview.plot_phases(table([record(0)]), title="Costs $5 & more")
    svg = sb.save_figure(ax, tmp_path)[1].read_text()
    assert "#123456" in svg and "#0072b2" not in svg and "DejaVu Serif" in svg and ">Costs $5 &amp; more<" in svg
    ax.set_title("Mine")
    assert [ax.get_title(place) for place in ("left", "center", "right")] == ["", "Mine", ""]
    for wrong in ({"colours": ["tael"]}, {"colours": {"link": "red"}}, {"font": "No Such"}, {"size": 6}):
        with pytest.raises(sb.InputError):
            theme(**wrong)


def test_a_part_that_the_file_cannot_show_is_unknown_and_headings_are_words():
    budget = sb.explain(
        table([record(i, route_class=None, t_prefill_sent=None, t_prefill_done=None) for i in range(30)])
    )
    shown = budget.details["All parts of TTFT"].set_index("part").loc["KV transfer"]
    assert (shown["share (95% CI)"], shown["note"]) == ("", "not in this file") and not budget.parts["known"]["copy"]
    assert [heading(name) for name in ("ttft_p50_s", "output_tokens_per_s")] == ["TTFT p50 (s)", "output tokens/s"]


def test_large_type_stays_inside_its_bars_and_all_text_takes_the_themes_colour(theme):
    theme(font_size=18, colours={"text": "#004400"})
    ax = sb.summary.plot_slide(sb.summarise(sb.explain(sb.load_requests(sb.sample()))))
    ax.get_figure(root=True).draw_without_rendering()
    shown = [(text, bar) for text, bar in Layout.of(ax).inside if text.get_visible()]
    assert shown and all(text.get_window_extent().width < bar.get_window_extent().width for text, bar in shown)
    texts = [ax.xaxis.label, *ax.get_xticklabels(), *ax.get_legend().get_texts(), Layout.of(ax).footnote]
    assert {mpl.colors.to_hex(text.get_color()) for text in texts} == {"#004400"}
