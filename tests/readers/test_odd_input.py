"""One odd record, a warm-up, and files whose units or wrapping would mislead."""

import json

import numpy as np
import pytest
from builders import EPOCH, record, records_of

import servebench_lib as sb

ROWS = [record(i, 0.3 + i % 7 / 50, output_length=100) for i in range(100)]


def shifted(row, **by):
    return row | {name: row[name] + change for name, change in by.items()}


@pytest.mark.parametrize(
    "fault",
    [{"t_first_token": 9e3, "t_done": 9e3}, {"t_done": 9e3}, {"t_proxy_recv": -9e3}, {"input_length": 1_000_000}],
)
def test_one_odd_record_is_named_and_changes_nothing_else(write, fault):
    with pytest.warns(sb.DataWarning, match="request r50 "):
        odd = sb.load_requests(write([*ROWS[:50], shifted(ROWS[50], **fault), *ROWS[51:]]))
    clean = sb.load_requests(write(ROWS[:50] + ROWS[51:], "clean.json"))
    assert len(sb.used(odd)) == 100 and sb.kv.regress(odd).equals(sb.kv.regress(clean))
    assert sb.load.throughput(odd) == pytest.approx(sb.load.throughput(clean))
    assert sb.explain(odd).parts["share"].tolist() == pytest.approx(sb.explain(clean).parts["share"].tolist())


def test_a_long_prompt_that_takes_long_is_no_outlier(write):
    rows = [*ROWS[:99], shifted(ROWS[99], input_length=1_000_000, t_first_token=50, t_done=50)]
    assert "outlier" not in sb.load_requests(write(rows))


def test_a_warm_up_is_named_but_a_burst_is_none(write):
    cold = [shifted(row, t_first_token=60 * (i < 8), t_done=60 * (i < 8)) for i, row in enumerate(ROWS)]
    with pytest.warns(sb.DataWarning, match="first 8 requests are a warm-up"):
        assert sb.explain(sb.load_requests(write(cold))).time["p90_s"] < 2
    burst = [shifted(row, t_first_token=9 * i * (i < 8), t_done=9 * i * (i < 8)) for i, row in enumerate(ROWS)]
    assert "outlier" not in sb.load_requests(write(burst))


def test_milliseconds_since_boot_get_a_question(write):
    path = write([row | {k: (v - EPOCH + 86_400) * 1e3 for k, v in row.items() if k[:2] == "t_"} for row in ROWS])
    with pytest.raises(sb.InputError, match="time_unit"):
        sb.load_requests(path)
    assert sb.load_requests(path, time_unit="ms")["prefill_s"].median() == pytest.approx(1)


def test_two_proxies_files_appended_are_no_restart(write):
    rows = records_of(sb.load_requests(sb.sample()))
    origin = min(row["t_proxy_recv"] for row in rows)
    rows = [row | {k: v - origin + 500 for k, v in row.items() if k[:2] == "t_"} for row in rows]
    requests = sb.load_requests(write(rows[::2] + rows[1::2]))
    assert sorted(requests["t_proxy_recv"]) == sorted(row["t_proxy_recv"] for row in rows)


@pytest.mark.parametrize(("step", "unit", "span_s"), [(0.585, None, 116.4), (585, None, 116.4), (585, "s", 116_415)])
def test_a_trace_with_mooncakes_names(write, step, unit, span_s):
    rows = [{"timestamp": step * i, "input_length": 9, "output_length": 1} for i in range(200)]
    assert np.ptp(sb.load_requests(write(rows), time_unit=unit)["t_proxy_recv"]) == pytest.approx(span_s, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [("```json\n{}\n```", "'```json'"), ("# my run\n{}", "'# my run'"), ("{}\n```", "found '```'")],
)
def test_what_is_not_json_is_quoted(write, text, cause):
    with pytest.raises(sb.InputError, match=cause):
        sb.load_requests(write(text.replace("{}", json.dumps(ROWS[:2]))))


@pytest.mark.long
def test_too_many_rows_are_refused_before_they_are_split(write):
    with pytest.raises(sb.InputError, match="limit of 20,000,000"):
        sb.load_requests(write(b"t_done\n" + b"1\n" * 21_000_000, "big.csv"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--capacity", "1,000,000"), "thousands separators"),
        (("--block-tokens", "16"), "--block-tokens 16"),
        (("--skip-first", "600"), "--skip-first 600 removes every request"),
    ],
)
def test_a_trace_as_pandas_saves_it_and_flags_that_do_not_fit_it(cli, write, flags, cause):
    path = write('timestamp,input_length,output_length,hash_ids\n0,900,5,"[0, 1]"\n999,1100,5,"[0, 2, 3]"\n', "t.csv")
    assert cli("cache", path, "--json")[1]["ceiling"] == 512 / 2000
    assert cause in cli("cache", path, *flags)[2]


def test_nothing_is_written_onto_an_input(cli, tmp_path, write):
    dump = tmp_path / "run.csv"
    sb.load_requests(write(ROWS)).to_csv(dump)
    content, ax = dump.read_bytes(), sb.overview.plot_ttft(sb.load_requests(dump))
    (tmp_path / "link.csv").symlink_to(dump)
    for stem in ("run", "link"):
        with pytest.raises(sb.InputError, match="is an input"):
            sb.save_figure(ax, tmp_path / stem, overwrite=True)
    status, _, error = cli("review", trace := write(ROWS, "trace.json"), "-o", tmp_path)
    assert status == 2 and "is an input" in error
    assert dump.read_bytes() == content and json.loads(trace.read_text()) == ROWS
