import gzip
import json

import numpy as np
import pandas as pd
import pytest
from builders import EPOCH, record
from hypothesis import given, strategies as st

import servebench_lib as sb
from servebench_lib.core.source import Source, count_records
from servebench_lib.core.table import STAMPS
from servebench_lib.readers import json_records

ROWS = [record(i, kv_s=0.5 + i, note=f"n{i}") for i in range(4)]
TEXT, CSV = json.dumps(ROWS), pd.DataFrame(ROWS).to_csv(index=False)
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
FORMS = {
    "list": TEXT,
    "indented, CRLF": json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "lines": LINES,
    "two lists": json.dumps(ROWS[:2]) + json.dumps(ROWS[2:]),
    "wrapped": {"count": 4, "requests": ROWS},
    "gzip": gzip.compress(TEXT.encode()),
    "BOM": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "lower case": TEXT.replace("HEAVY_OFFLOAD", " heavy_Offload"),
    "strings": [{k: str(v) for k, v in row.items()} for row in ROWS],
    "null and NaN": [row | {"cache_hit": float("nan"), "output_length": None} for row in ROWS],
    "csv": CSV,
    "csv with a title": "Last night's run,,\n\n" + CSV + ",,,\n",
    "csv with headings": CSV.replace("input_length", "Input Length").replace("21000", '"21,000"'),
    "decimal comma": pd.DataFrame(ROWS).to_csv(index=False, sep=";", decimal=","),
    "tabs, UTF-16": pd.DataFrame(ROWS).to_csv(index=False, sep="\t").encode("utf-16"),
    "ISO times": [row | {k: pd.Timestamp(row[k], unit="s").isoformat() for k in STAMPS} for row in ROWS],
    "parquet": pd.DataFrame(ROWS).to_parquet(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_table(write, form):
    requests = sb.load_requests(write(FORMS[form], "run/breakdown.json").parent)
    assert requests["kv_s"].tolist() == pytest.approx([0.5, 1.5, 2.5, 3.5])
    assert requests["input_length"].tolist() == [21_000, 21_001, 21_002, 21_003]
    assert requests["note"].tolist() == ["n0", "n1", "n2", "n3"]
    assert requests["offloaded"].all() and (requests["cache_hit"] == 0).all()
    assert requests.loc[0, ["queue_s", "prefill_s", "decode_s", "ttft_s"]].tolist() == pytest.approx([0.25, 1, 2, 1.75])


@pytest.mark.parametrize(("unit", "scale"), [("ms", 1e3), ("us", 1e6), ("ns", 1e9)])
def test_epoch_units_are_converted_with_a_warning(write, unit, scale):
    with pytest.warns(sb.DataWarning, match=f"in {unit} were converted"):
        requests = sb.load_requests(write([row | {k: int(row[k] * scale) for k in STAMPS} for row in ROWS]))
    assert requests["kv_s"][1] == pytest.approx(1.5, abs=1e-5)


def test_monotonic_nanoseconds_need_their_unit(write):
    path = write([row | {k: int((row[k] - EPOCH + 90_000) * 1e9) for k in STAMPS} for row in ROWS])
    with pytest.raises(sb.InputError, match="time_unit="):
        sb.load_requests(path)
    assert sb.load_requests(path, time_unit="ns")["kv_s"][1] == pytest.approx(1.5)


def test_every_record_is_accounted_for(write):
    odd = [ROWS[0], 7, record(5, kv_s=-1), record(6, t_done="soon"), record(7, request_id="r1"), record(8, t_done=0)]
    with pytest.warns(sb.DataWarning, match="record 6: t_first_token .* is before an earlier timestamp"):
        requests = sb.load_requests(write(ROWS + odd), skip_first_s=5)
    reasons = [
        "duplicate of another record",
        "not a JSON object",
        "stamps out of order",
        "unreadable t_done",
        "in the first 5 s",
    ]
    assert count_records(requests) == {"read": 10, "used": 5, "skipped": dict.fromkeys(reasons, 1)}
    assert sb.used(requests)["outcome"].tolist() == ["ok"] * 4 + ["unfinished"]


def test_a_row_of_text_under_the_table_is_no_request(write):
    assert count_records(sb.load_requests(write(CSV + "end of export\n")))["skipped"] == {"with no time or length": 1}


def test_of_two_snapshots_of_a_request_the_fuller_is_kept(write):
    assert sb.load_requests(write([record(0, t_done=None), record(0)]))["outcome"].tolist() == ["ok"]


@pytest.mark.parametrize("text", [TEXT, LINES, CSV])
def test_a_file_cut_anywhere_in_its_last_record_keeps_the_others(write, text):
    for end in range(text.index("r3") + 1, text.index("n3") - 1, 3):
        with pytest.warns(sb.DataWarning, match="cut off"):
            requests = sb.load_requests(write(text[:end]))
        assert count_records(requests) == {"read": 4, "used": 3, "skipped": {"cut off mid-write": 1}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no records"),
        ("[]", "no records"),
        (LINES.replace('"r1",', '"r1",,'), "line 2, column"),
        ('[{"a": ' + "[" * 100 + "]" * 100 + "}]", "nested deeper"),
        ("[" * 100_000, "nested deeper"),
        ([{"began": 1}], "'began'.*fields="),
        ("a,b\n1,2\n", "'a', 'b'"),
        (CSV.replace("n2", "n2,extra"), "line 4 has 10 cells"),
        (CSV.replace("n2", "né").encode("cp1252"), "line 4 is not UTF-8"),
        ([row | dict.fromkeys(STAMPS, "1.78E+09") for row in ROWS], "digits were lost"),
        ([row | {"input_length": "21.001"} for row in ROWS], "record 1: input_length = '21.001'"),
        (b"PK\x03\x04", "Excel"),
        (b"PAR1 and no more", "Parquet"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_names_the_file_and_the_cause(write, content, message):
    with pytest.raises(sb.InputError, match=f"dump.json: .*{message}"):
        sb.load_requests(write(content))


def test_the_size_limit_holds_after_unzipping(write):
    with pytest.raises(sb.InputError, match="limit of 10,000 bytes"):
        sb.load_requests(write(gzip.compress(b" " * 1_000_000)), max_bytes=10_000)


def test_own_field_names_and_class(write):
    path = write(TEXT.replace("input_length", "prompt").replace("HEAVY_OFFLOAD", "remote"))
    requests = sb.load_requests(path, fields={"input_length": "prompt"}, offload_class="Remote")
    assert requests["offloaded"].all() and requests["input_length"][0] == 21_000
    with pytest.raises(sb.InputError, match=r"'REMOTE'.*'prompt'"):
        sb.load_requests(path, offload_class="far")


def test_a_field_named_like_ours_is_not_lost(write):
    requests = sb.load_requests(write([record(0, outcome="fine") | {"kv_s": 9}]))
    assert requests.loc[0, ["kv_s", "kv_s_original", "outcome_original"]].tolist() == [0.5, 9, "fine"]


VALUES = st.none() | st.sampled_from([1, 2**62 + 1, 0.5, True, "x", '},{"a": 1}', "}, {", "é\n", [{"b": 1}, {"b": 2}]])


@given(
    st.lists(st.tuples(st.dictionaries(st.sampled_from("abc"), VALUES), st.integers(1, 9)), min_size=1, max_size=6),
    st.sampled_from(["list", "indented", "compact", "lines"]),
)
def test_chunked_reading_agrees_with_the_standard_library(runs, form):
    rows = [{"i": 0} | row for row, repeats in runs for _ in range(repeats)]
    text = {
        "list": json.dumps(rows),
        "indented": json.dumps(rows, indent=1),
        "compact": json.dumps(rows, separators=(",", ":")),
        "lines": "\n".join(map(json.dumps, rows)),
    }[form]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_CHUNK_BYTES", 60)
        patch.setattr(json_records, "_END_BYTES", 10)
        frame = json_records.read_json(text.encode(), Source())
    for row, read in zip(rows, frame.to_dict("records"), strict=True):
        for name, value in read.items():
            expected = row.get(name)
            assert pd.isna(value) if expected is None else value == expected or value == float(expected)


def test_a_table_in_format_version_1_opens(write):
    stored = pd.DataFrame(ROWS)
    source = {"path": "run.json", "format": "JSON records", "rows": 4, "dropped": {"warm-up": 2}, "warnings": []}
    source |= {"derived": [], "synthetic": True, "narrowed": False, "summary": {}}
    stored.attrs = {"servebench_format_version": 1, "servebench": source}
    path = write(stored.to_parquet())
    assert count_records(sb.load_table(path)) == {"read": 6, "used": 4, "skipped": {"warm-up": 2}}
    assert "(synthetic)" in sb.accounting(sb.load_requests(path)).headline


def test_a_saved_table_comes_back_with_its_accounting(write, tmp_path):
    requests = sb.load_requests(write([*ROWS, ROWS[0]]), skip_first_s=5)
    path = sb.save_table(requests, tmp_path / "saved.parquet")
    for back in (sb.load_table(path), sb.load_requests(path)):
        pd.testing.assert_frame_equal(back, requests)
        assert count_records(back) == count_records(requests)
    with pytest.raises(sb.InputError, match="is an input"):
        sb.save_table(requests, path)
    requests.attrs["servebench_format_version"] = 2
    with pytest.raises(sb.InputError, match="newer servebench"):
        sb.load_requests(write(requests.to_parquet()))
    assert np.allclose(sb.load_requests(write(requests.to_csv()))["kv_s"], requests["kv_s"])
