"""Selecting and grouping by the user's own columns."""

from functools import cache

import numpy as np
import pytest
from builders import records_of

import servebench_lib as sb
from servebench_lib.present.figures import chart_of


@cache
def run():
    """Tenant b waits three seconds longer in the proxy."""
    requests = sb.kv.synthetic_dump("shared_link", transfers=120)
    tenant = np.random.default_rng(0).choice(["a", "b"], len(requests))
    late = 3.0 * (tenant == "b")
    times = {"t_proxy_recv": requests["t_proxy_recv"] - late} | {k: requests[k] + late for k in ("queue_s", "ttft_s")}
    return requests.assign(tenant=tenant, shard=np.arange(len(requests)) % 3, api_key="hush", **times)


@pytest.mark.parametrize(
    ("where", "query"),
    [
        ({"tenant": "a"}, "tenant == 'a'"),
        ({"shard": ["0", 2]}, "shard != 1"),
        ("tenant=b, shard=1,2", "tenant == 'b' and shard > 0"),
        ({"input_length": "30000.."}, "input_length >= 30000"),
    ],
)
def test_where_keeps_what_pandas_keeps(where, query):
    assert sb.used(sb.narrow(run(), where=where)).index.equals(run().query(query).index)


@pytest.mark.parametrize(
    ("where", "says"), [({"tenent": "a"}, "no column 'tenent'.*'tenant'"), ({"tenant": "z"}, "'a'")]
)
def test_a_slip_names_what_there_is(where, says):
    with pytest.raises(sb.InputError, match=says):
        sb.narrow(run(), where=where)


def test_a_selection_is_a_view_of_the_whole_runs_fit():
    whole = sb.explain(run())
    slowest = sb.explain_request(whole)
    few = sb.explain(sb.narrow(run(), window_s=(slowest.start_s - 2, slowest.start_s + 2)))
    assert len(few.requests) < 20 and few.requests.equals(whole.requests.loc[few.requests.index])
    assert sb.explain_request(few).waited_for.equals(slowest.waited_for) and len(slowest.waited_for)


def test_a_column_that_explains_the_slowness_reaches_the_summary_and_the_tables():
    budget = sb.explain(run())
    assert (budget.slow_group["column"], budget.slow_group["value"], budget.slow_group["part"]) == (
        "tenant",
        "b",
        "queue",
    )
    assert "some values of tenant" in sb.summarise(budget).headline
    analysis = sb.kv.analyse(budget)
    assert {"tenant", "api_key"} <= set(budget.requests) & set(analysis.transfers)
    assert {"tenant", "api_key"} & set(sb.kv.analyse(budget, by="tenant").slowest) == {"tenant"}


def test_the_flags_select_and_group_and_the_figure_says_so(cli, write, tmp_path):
    rows = [row | {"tenant": name} for row, name in zip(records_of(run()), run()["tenant"], strict=True)]
    path, medians = write(rows), run().query("offloaded").groupby("tenant")["ttft_s"].median()
    out = cli("explain", path, "--where", "tenant=a", "--figure", tmp_path / "a", "--json")[1]
    assert out["ttft"]["p50_s"] == pytest.approx(medians["a"]) and "tenant=a" in (tmp_path / "a.svg").read_text()
    groups = cli("explain", path, "--by", "tenant", "--json")[1]["groups"]
    assert {name: group["ttft"]["p50_s"] for name, group in groups.items()} == pytest.approx(medians.to_dict())
    assert [row["group"] for row in cli("compare", path, path, "--by", "tenant", "--json")[1]["groups"]] == [
        "tenant=a",
        "tenant=b",
    ]


def test_the_kv_tables_group_and_their_plots_take_them():
    lines, own = sb.kv.regress(run(), by="tenant"), run().query("offloaded and tenant == 'a'")
    assert lines.query("group == 'a'")["value"]["s_per_1k"] == pytest.approx(
        1e3 * np.polyfit(own["input_length"], own["kv_s"], 1)[0]
    )
    assert set(chart_of(sb.kv.plot_fit(lines)).data["group"]) == {"tenant=a", "tenant=b"}
    bins = sb.kv.cv_bins(own[["input_length", "kv_s"]])
    assert len(chart_of(sb.kv.plot_bins(bins)).data) == bins["n"].sum()
