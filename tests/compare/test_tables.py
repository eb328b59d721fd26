"""What a comparison displays."""

import pytest
from builders import record, table

import servebench_lib as sb
from servebench_lib.core.source import Source


def run(kv_s=0.5, tenants="ab", **fields):
    return table([record(i, kv_s, tenant=tenants[i % len(tenants)], **fields) for i in range(60)])


def test_a_phase_that_takes_no_time_is_not_shown():
    requests = run().assign(queue_s=2.38e-7)
    comparison = sb.compare.compare_runs(requests, requests)
    assert "queue" in set(comparison.changes["metric"])
    assert not comparison.details["All measures"]["measure"].str.startswith("queue").any()


def test_a_failure_rate_that_the_format_hides_is_unknown():
    requests = run()
    source = Source.of(requests)
    source.hides_failures = True
    comparison = sb.compare.compare_runs(run(), source.attach(requests))
    shown = comparison.tables[""].set_index("measure").loc["failure rate"]
    assert shown[["baseline", "candidate", "verdict"]].tolist() == ["0%", "unknown", "unknown"]
    assert "failures_unknown" in comparison.findings


def test_every_group_is_shown():
    candidate = run(1, tenants="ac")
    failing = run(tenants="abd")
    failing.loc[failing["tenant"] == "d", "outcome"] = "error"
    comparison = sb.compare.compare_runs(failing, candidate, by="tenant")
    verdicts = comparison.tables["By group"].set_index("group")["verdict"]
    assert verdicts.to_dict() == {"tenant=a": "worse", **dict.fromkeys(["tenant=b", "tenant=c", "tenant=d"], "unknown")}


@pytest.mark.parametrize(("step", "verdict"), [(10, "worse"), (1, "no_difference")])
def test_rare_failures_count_only_in_separate_episodes(step, verdict):
    """Eight failures fall into the first quarter of the run: spread out, or all in a row."""
    failed = range(0, 8 * step, step)
    good = [record(i) for i in range(400)]
    bad = [row | {"error": "timeout"} if i in failed else row for i, row in enumerate(good)]
    changes = sb.compare.compare_runs(table(good), table(bad)).changes
    assert changes.set_index("metric")["verdict"]["failed"] == verdict


def test_several_candidates_get_a_row_each(cli, write):
    paths = [write([record(i, kv_s) for i in range(60)], f"{name}.json") for name, kv_s in enumerate([1, 1, 2, 0.5])]
    assert len(cli("compare", *paths)[1].splitlines()) < 20
    status, out, _ = cli("compare", *paths, "--json", "--fail-if-worse")
    assert [each["verdict"] for each in out["comparisons"]] == ["no_difference", "worse", "better"]
    assert (status, out["verdict"], out["counts"]) == (1, "worse", {"candidates": 3, "worse": 1, "better": 1})
    assert {row["run"] for row in out["changes"]} == set(map(str, paths[1:]))
