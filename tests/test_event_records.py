import io

import numpy as np
import pandas as pd
import pytest

import pmnlme as nl
from benchmarks.designs import line
from tests.helpers import estimates, fit

PLAIN = "ID,TIME,AMT,DV\n1,0,100,.\n1,1,0,8\n1,4,0,5\n2,0,50,.\n2,1,0,4\n2,3,0,3\n"


@pytest.fixture(params=["file", "table"])
def read(request, tmp_path):
    def reader(text, **options):
        (path := tmp_path / "records.csv").write_text(text, encoding="utf-8")
        source = path if request.param == "file" else pd.read_csv(path)
        return nl.Data.from_nonmem(source, **options)

    return reader


def assert_plain(data):
    assert list(data.subjects) == ["1", "2"]
    assert data.rows.time.tolist() == [1, 4, 1, 3] and data.rows.response.tolist() == [8, 5, 4, 3]
    assert data.rows.schedule.doses[:, :2].tolist() == [[0, 100], [0, 50]]


@pytest.mark.parametrize(
    ("rows", "before"),
    [
        ("C1,2,0,999\n", "1,4"),
        ("C1,2,0,999\nC1,3,0,999\n", "1,4"),
        ("C1,0,999,.\n", "1,0"),
        ("c1,9,0,999\n", "2,0"),
        ("C 1,2,0,999\n", "1,4"),
        ("Checked by the site,,,\n", "1,4"),
        ("C1,2,0,999\n", None),
    ],
)
def test_rows_commented_out_in_the_id(read, rows, before):
    data = read(PLAIN.replace(f"\n{before}", f"\n{rows}{before}") if before else PLAIN + rows)
    assert_plain(data)
    assert data.left_out == {"rows": rows.count("\n"), "subjects": 0}
    assert f"commented out: {rows.count('\n')}" in repr(data)


@pytest.mark.parametrize("name", ["C", "FLAG", ""])
@pytest.mark.parametrize("flag", ["C", "C1", "CC", "c"])
def test_rows_commented_out_in_a_column_of_flags(read, name, flag):
    header, *rows = PLAIN.splitlines()
    lines = [f"{name},{header}", *(f".,{row}" for row in rows), f"{flag},2,9,0,999"]
    data = read("\n".join(lines))
    assert_plain(data)
    assert data.left_out["rows"] == 1


@pytest.mark.parametrize("labels", [("C101", "C102"), ("A101", "C101"), ("1", "C101"), ("B", "C")])
def test_labels_that_begin_with_c_are_subjects(read, labels):
    text = PLAIN.replace("\n1,", f"\n{labels[0]},").replace("\n2,", f"\n{labels[1]},")
    assert tuple(read(text).subjects) == labels
    if labels[0] == "C101":
        assert read(text.replace("\nC101,4", "\nCC101,2,0,999\nC101,4")).n_obs == 4


def test_a_block_that_may_be_a_subject_or_a_comment(read):
    text = PLAIN + "C2,0,50,.\nC2,1,0,999\n"
    with pytest.raises(ValueError, match=r"may be a subject.*ignore='C'"):
        read(text)
    assert_plain(read(text, ignore="C"))


def test_an_id_that_comes_back(read):
    text, weights = PLAIN + "1,24,100,.\n1,25,0,9\n", pd.DataFrame({"ID": [1, 2], "WT": [60, 70]})
    with pytest.raises(ValueError, match=r"'1' come back.*returning_ids='new'.*='same'"):
        read(text)
    assert read(text, returning_ids="same").rows.counts.tolist() == [3, 2]
    data = read(text, returning_ids="new", covariates=weights)
    assert list(data.subjects) == ["1", "1 (2)", "2"] and data.rows.counts.tolist() == [2, 1, 2]
    assert data.covariates.by_subject("WT").tolist() == [60, 60, 70]


def test_leading_zeros_make_no_new_id_in_event_records():
    table = pd.read_csv(io.StringIO(PLAIN.replace("\n1,4", "\n01,4")), dtype={"ID": str})
    data = nl.Data.from_nonmem(table, covariates=pd.DataFrame({"ID": ["001", "2"], "WT": [6, 7]}))
    assert_plain(data)
    assert data.covariates.by_subject("WT").tolist() == [6, 7]
    assert nl.Data(table, subject="ID", time="TIME", response="DV").n_subjects == 3


def weighed(seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"ID": range(1, 21), "WT": rng.integers(50, 100, 20)})
    table = table.merge(pd.DataFrame({"TIME": [0, 1, 2]}), how="cross")
    return table.assign(DV=0.014 * table["WT"] + table["TIME"] + rng.normal(0, 0.01, 60))


@pytest.mark.parametrize("term", ["WT", "center(WT)", "WT > 70", "C(WT)"])
def test_minus_99_is_a_missing_covariate(read, term):
    table = weighed()
    coded = table.assign(WT=table["WT"].mask(table["ID"].isin([3, 8]), -99))
    apart = {"covariates": coded.groupby("ID")[["WT"]].first()}
    for data in (
        read(coded.to_csv(index=False)),
        read(table.drop(columns="WT").to_csv(index=False), **apart),
    ):
        with pytest.raises(ValueError, match=r"'WT' is missing.*'3', '8'"):
            nl.Model(line, data, covariates={"a": [term]})


def test_minus_99_is_like_a_blank(read):
    table = weighed()
    table = table.assign(WT=table["WT"].mask(table["TIME"] > 0, -99))
    table.loc[4, "DV"] = -99
    data = read(text := table.to_csv(index=False))
    assert data.left_out == {"rows": 1, "subjects": 0}
    result = fit(
        nl.Model(line.replace(b=nl.Param(1, random=False)), data, covariates={"a": ["WT"]})
    )
    assert estimates(result)["beta[a, WT]"] == pytest.approx(0.014, abs=3e-4)
    with pytest.raises(ValueError, match=r"'WT' is missing|need the columns 'WT'"):
        nl.predict(result, pd.DataFrame({"WT": [-99]}), times=1)
    assert read(text, missing=None).n_obs == 60


def test_a_censored_row_needs_its_limit(read):
    table = pd.read_csv(io.StringIO(PLAIN + "2,9,0,.\n")).assign(CENS=[0] * 6 + [1])
    with pytest.raises(ValueError, match=r"subjects '2'.*CENS is set, but DV is missing"):
        read(table.to_csv(index=False))
    assert_plain(read(table.assign(MDV=table["CENS"]).to_csv(index=False)))
    with pytest.raises(ValueError, match="Rows 6 are censored"):
        nl.Data(table, subject="ID", time="TIME", response="DV", censored="CENS")


def test_a_response_on_a_dose_record_is_counted(read):
    data = read(PLAIN.replace("100,.", "100,0.4").replace("50,.", "50,0"))
    assert_plain(data)
    assert data.left_out == {"rows": 0, "subjects": 0, "DV on a dose record": 1}
    assert "DV on a dose record: 1" in repr(data)


@pytest.mark.parametrize(
    "columns",
    [
        {"subj": "ID", "CONC": "DV", "AMOUNT": "AMT"},
        {"ID": "SUBJ", "DV": "CONC", "AMT": "AMOUNT"},
    ],
)
def test_columns_are_renamed_in_either_direction(read, columns):
    assert_plain(read(PLAIN.replace("ID,TIME,AMT,DV", "SUBJ,TIME,AMOUNT,CONC"), columns=columns))


def test_a_renamed_column_takes_the_place_of_another(read):
    text = PLAIN.replace("\n", ",7\n").replace("DV,7", "LNDV,DV")
    assert_plain(read(text, columns={"LNDV": "DV"}))
    assert_plain(read(text, columns={"DV": "LNDV"}))


@pytest.mark.parametrize(
    ("header", "mend"),
    [
        ("ID,TIME,AMT,CONC", "columns={'CONC': 'DV'}"),
        ("ID,TIME,AMOUNT,OBS", "columns={'OBS': 'DV', 'AMOUNT': 'AMT'}"),
        ("ID,TIME,AMOUNT,DV", "columns={'AMOUNT': 'AMT'}"),
    ],
)
def test_errors_say_which_columns_to_rename(read, header, mend):
    with pytest.raises(ValueError, match=mend):
        read(PLAIN.replace("ID,TIME,AMT,DV", header))


FLAGGED = PLAIN.replace("\n", ",0,ok\n").replace("DV,0,ok", "DV,BLQ,NOTE") + "2,9,0,0.1,1,low\n"


@pytest.mark.parametrize(
    "ignore",
    [
        "BLQ == 1",
        "blq.EQ.1",
        "IGNORE=(BLQ.GT.0, TIME.GE.100)",
        "NOTE.EQ.low",
        "NOTE != 'ok'",
        "BLQ",
        ["ID == 7", "ID in [2, 3] and not TIME < 9"],
        "(ID == 2) & (log(DV) < 0)",
    ],
)
def test_rows_are_ignored(read, ignore):
    data = read(FLAGGED, ignore=ignore)
    assert_plain(data)
    assert data.left_out["rows"] == 1 and "ignored by" in repr(data)


def test_a_flag_for_the_limit(read):
    with pytest.raises(ValueError, match=r"columns={'BLQ': 'CENS'}.*ignore=\"BLQ == 1\""):
        read(FLAGGED)
    assert read(FLAGGED, columns={"BLQ": "CENS"}).rows.censored.tolist() == [0, 0, 0, 0, 1]
    with pytest.raises(ValueError, match="must hold the limit"):
        read(FLAGGED.replace("0.1,1", "0,1"), columns={"BLQ": "CENS"})
    assert_plain(read(FLAGGED.replace("0.1,1", "<0.1,1"), ignore="BLQ == 1"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ignore": "BQL == 1"}, "no column 'BQL'"),
        ({"ignore": "print(1)"}, "not a condition"),
        ({"ignore": "NOTE == 1"}, "holds text"),
        ({"ignore": "ID > 0"}, "No record is left"),
        ({"columns": {"CONC": "Y"}}, "no column 'CONC'"),
        ({"returning_ids": True}, "'same' or 'new'"),
    ],
)
def test_bad_options(read, options, message):
    with pytest.raises(ValueError, match=message):
        read(FLAGGED, **options)


def dated(name, first, second, times=("9:15", "14:45", "8:30")):
    rows = zip((first, first, second), times, ("100,.", "0,8", "0,5"), strict=True)
    return f"ID,{name},TIME,AMT,DV\n" + "".join(f"1,{','.join(row)}\n" for row in rows)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("DATE", "10-1-86", "10-2-86"),
        ("DATE", "12/31/99", "1/1/00"),
        ("DATE", "2024-02-29", "2024-03-01"),
        ("DATE", "31/01/2024", "01/02/2024"),
        ("DATE", "31JAN2024", "01FEB2024"),
        ("DATE", "20240131", "20240201"),
        ("DATE", "10/31", "11/1"),
        ("DATE", "-1", "0"),
        ("DAT1", "1.10.86", "2.10.86"),
        ("DAT2", "86-10-1", "86-10-2"),
        ("DAT3", "1986-1-10", "1986-2-10"),
    ],
)
def test_dates_and_clock_times(read, name, first, second):
    assert read(dated(name, first, second)).rows.time.tolist() == [5.5, 23.25]


def test_other_forms_of_time(read):
    for times in (("9:15 AM", "2:45 PM", "8:30:00 am"), ("9.25", "14:45", "8.5")):
        assert read(dated("DATE", "1", "2", times)).rows.time.tolist() == [5.5, 23.25]
    data = read("ID,TIME,AMT,II,ADDL,DV\n1,8:20,100,0:40,1,.\n1,9:00,0,0,0,5\n1,33:20,0,0,0,2\n")
    np.testing.assert_allclose(data.rows.time, [2 / 3, 25])
    assert data.rows.last.tolist() == [1, 2]
    table = pd.read_csv(io.StringIO(PLAIN))
    stamps = pd.Timestamp("2024-03-30 22:00") + pd.to_timedelta(table["TIME"], "h")
    for times in (stamps, stamps.astype(str), stamps.dt.tz_localize("UTC").dt.tz_convert("CET")):
        assert_plain(nl.Data.from_nonmem(table.assign(TIME=times)))
    assert_plain(nl.Data.from_nonmem(table.assign(DATE=stamps.dt.normalize(), TIME=stamps.dt.time)))


def test_dates_that_are_ambiguous_or_wrong(read):
    text = dated("DATE", "01/03/2024", "02/03/2024")
    with pytest.raises(ValueError, match=r"ambiguous.*date_order='dmy'"):
        read(text)
    assert read(text, date_order="dmy").rows.time[1] == 23.25
    assert read(text, date_order="mdy").rows.time[1] == 23.25 + 30 * 24
    for text, message in (
        (dated("DATE", "2/28", "3/1"), "Add the years"),
        (dated("DATE", "2/28/23", "2/29/23"), "'2/29/23'.*no date"),
        (dated("DATE", "2/28/23", "."), "DATE is blank"),
        (dated("DATE", "1/13/23", "1/15/23", ("0", "2", "48")), "time elapsed"),
    ):
        with pytest.raises(ValueError, match=message):
            read(text)


def test_a_table_to_predict_is_read_like_the_fitted_one(tmp_path):
    table = weighed().rename(columns={"DV": "CONC"})
    table = table.assign(
        DAT1=(table["TIME"] + table["ID"]).map("{}/1/2024".format),
        BAD=table.index == 7,
        ID=table["ID"].replace(20, 1),
        TIME="8:00",
    )
    options = {"columns": {"CONC": "DV"}, "ignore": "BAD == 1", "returning_ids": "new"}
    curve = line.replace(b=nl.Param(1, random=False))
    result = fit(nl.Model(curve, nl.Data.from_nonmem(table, **options), covariates={"a": ["WT"]}))
    nl.save(result, tmp_path / "fit.nc")
    loaded = nl.load(tmp_path / "fit.nc", curve)
    assert loaded.model.data.reader == result.model.data.reader
    assert repr(loaded.model.data) == repr(result.model.data)
    expected = nl.predict(result, level="individual", interval=None).sort_index()
    for each in (result, loaded):
        found = nl.predict(each, table, level="individual", interval=None)
        pd.testing.assert_frame_equal(found, expected, check_index_type=False)
        later = pd.DataFrame({"ID": [2], "DAT1": "1/2/2024", "TIME": "20:30"})
        assert nl.predict(each, later, interval=None)["time"].item() == 30 * 24 + 12.5


def relabelled(labels):
    rows = "".join(f"{x},0,100,.\n{x},1,0,8\n{x},4,0,5\n" for x in labels)
    return "ID,TIME,AMT,DV\n" + rows


@pytest.mark.parametrize("labels", ["99 100 C101 102", "1 2 3 C4 C5 C6", "1.1 1.10 100 1E2 A"])
def test_a_label_on_every_row_is_a_subject(read, labels):
    data = read(relabelled(labels.split()))
    assert set(data.subjects) == set(labels.split()) and data.left_out["rows"] == 0


def test_whole_subjects_are_commented_out_on_request(read):
    data = read(PLAIN + "C3,0,10,.\nC3,1,0,999\nC4,0,10,.\nC4,1,0,999\n", ignore="C")
    assert_plain(data)
    assert data.left_out == {"rows": 4, "subjects": 0} and "commented out: 4" in repr(data)
    with pytest.raises(ValueError, match="may be a subject"):
        read(PLAIN + "C9,1,0,999\n")


def test_a_first_column_of_labels_is_no_column_of_flags(read):
    def with_first(cells):
        return "\n".join(map(",".join, zip(cells.split(), PLAIN.splitlines(), strict=True)))

    for cells in ("CENTER C1 . . C2 . .", "CYCLE . C1 C2 . C1 ."):
        assert_plain(read(with_first(cells)))
    with pytest.raises(ValueError, match=r"may be labels, or flags.*ignore='C'"):
        read(with_first("CENTER C1 . . . . ."))


def test_a_missing_code_is_blank_in_a_condition(read):
    text = PLAIN.replace("\n", ",70\n").replace("DV,70", "DV,WT") + "2,9,0,1,-99\n"
    assert read(text, ignore="WT < 50").n_obs == 5
    for ignore in ("WT == -99", "WT.EQ.-99", "WT in [-99, 0]", "WT == '.'"):
        assert_plain(read(text, ignore=ignore))


def predicted(result, table, **options):
    return nl.predict(result, pd.DataFrame(table), interval=None, **options)


def dosed_fit(table, **options):
    curve = nl.template(a=nl.Param(1, random=False))(
        lambda time, doses, a: a * doses.remaining(1e-12)
    )
    return fit(nl.Model(curve, nl.Data.from_nonmem(table, **options)))


def test_ignore_applies_to_the_fitted_records_alone():
    table = pd.read_csv(io.StringIO(relabelled([1, 2, 5]).replace("1,4,0,5", "1,4,0,5\n1,12,0,9")))
    result = dosed_fit(table, ignore=["TIME > 10", "ID == 5"])
    regimen = {"TIME": [0, 12, 24, 30], "AMT": [10, 10, 10, 0]}
    for more in ({}, {"ID": "new"}, {"ID": 5}, {"ID": 1, "DV": [0, 0, 0, 2]}):
        found = predicted(result, regimen | more)["estimate"].item()
        assert found == pytest.approx(30 * estimates(result)["a"])
    pd.testing.assert_frame_equal(predicted(result, table), nl.predict(result, interval=None))
    assert len(predicted(result, table[table["ID"] == 5])) == 2
    with pytest.warns(UserWarning, match="ignored by 'TIME > 10'"):
        assert len(predicted(result, table[table["ID"] == 1])) == 2


def test_a_list_of_times_names_its_subjects():
    table = pd.read_csv(io.StringIO(relabelled([7, "C8", 7, "1.1"])))
    result = dosed_fit(table, returning_ids="new")
    ids = ["7", "C8", "7"]
    assert predicted(result, {"ID": ids, "TIME": [1, 2, 3]})["subject"].tolist() == ids
    ids = ["8", "C9", "1.10"]
    assert set(predicted(result, {"ID": ids, "AMT": 1}, times=1)["subject"]) == set(ids)


def test_clock_times_count_from_the_start_of_the_fitted_records():
    table = pd.read_csv(io.StringIO(dated("DATE", "1/30/2024", "1/31/2024")))
    result = dosed_fit(table)
    later = pd.DataFrame({"ID": [1], "DATE": "2/1/2024", "TIME": "10:15", "DV": 3})
    for new in (later, nl.Data.from_nonmem(later)):
        assert nl.predict(result, new, interval=None)["time"].item() == 49
    for other in (later.drop(columns="DATE"), later.assign(DATE=2), later.assign(DATE="2/1")):
        for new in (other, nl.Data.from_nonmem(other)):
            with pytest.raises(ValueError, match=r"fitted with dates and times.*ambiguous"):
                nl.predict(result, new)
