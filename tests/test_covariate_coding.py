import gzip
import json
import unicodedata
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bed_reader import to_bed

import pmnlme as nl
from benchmarks.designs import as_data, line, long_table
from tests.fixtures import format_1_cells
from tests.helpers import QUIET, estimates, fit

LINE, CODES = line.replace(b=nl.Param(1, random=False)), np.arange(30) % 3


def table_for(intercepts):
    rng = np.random.default_rng(0)
    intercepts = intercepts + rng.normal(0, 0.2, len(intercepts))
    noise = rng.normal(0, 0.1, (len(intercepts), 3))
    return long_table(np.arange(3.0), intercepts[:, None] + np.arange(3) + noise)


def model_with(column, term="x", beside=False):
    table, x = table_for(10.0 * CODES), pd.DataFrame({"x": column})
    data = as_data(table.join(x, on="id")) if beside else as_data(table, x)
    return nl.Model(LINE, data, covariates={"a": [term]})


def at_zero(result, data):
    timed = {} if isinstance(data, nl.Data) else {"times": 0}
    return nl.predict(result, data, interval=None, **timed)["estimate"].to_numpy()


def new_data(covariates):
    labels = covariates.table.index if isinstance(covariates, nl.Genotypes) else covariates.index
    return as_data(pd.DataFrame({"id": labels, "time": 0, "y": 0}), covariates)


def reloaded(result, folder):
    nl.save(result, folder / "saved.nc")
    return nl.load(folder / "saved.nc", LINE)


@pytest.mark.parametrize("beside", [False, True])
@pytest.mark.parametrize("kind", ["str", "category"])
@pytest.mark.parametrize(
    ("values", "mark"), [("AB", "-"), ("AB", "*"), ("AB", "?"), (["AA", "AG"], "NN"), ("01", "-")]
)
def test_a_mark_for_no_call_is_missing(values, mark, kind, beside):
    column = pd.Series([values[at % 2] for at in range(30)]).mask(lambda x: x.index == 4, mark)
    with pytest.raises(ValueError, match=r"'x' is missing.*'4'"):
        model_with(column.astype(kind), beside=beside)


def test_minus_is_a_level_beside_plus():
    result = fit(model_with(np.array(["-", "+", "++"])[CODES]))
    assert at_zero(result, pd.DataFrame({"x": ["-"]})) == pytest.approx(0, abs=0.3)
    assert at_zero(result, pd.DataFrame({"id": [3]})) == pytest.approx(0, abs=0.3)


@pytest.mark.parametrize("beside", [False, True])
def test_numbers_as_text_are_ambiguous(beside):
    years = pd.Series(1988 + CODES).astype(str)
    with pytest.raises(ValueError, match=r"ambiguous.*C\(x\).*numbers"):
        model_with(years, beside=beside)
    assert len(model_with(years, "C(x)", beside).designs["a"].labels) == 2
    assert model_with(years, "I(x)", beside).designs["a"].values[1, 0] == 1989


def test_numbers_are_text_because_of_a_dot(tmp_path):
    table = table_for(10.0 * CODES)
    table["x"] = pd.Series(CODES[table["id"]]).astype(str).mask(table["time"] > 0, ".")
    result = reloaded(fit(nl.Model(LINE, as_data(table), covariates={"a": ["x"]})), tmp_path)
    assert estimates(result)["beta[a, x]"] == pytest.approx(10, abs=0.2)


def test_unicode_forms_are_one_label():
    def spell(text, at):
        return unicodedata.normalize(("NFC", "NFD")[at % 2], text)

    table = table_for(10.0 * CODES)
    table["site"] = [
        spell(("Orléans", "Zürich", "Åre")[x % 3], at) for at, x in table["id"].items()
    ]
    table["id"] = [spell(f"é{x}", at) for at, x in table["id"].items()]
    extra = pd.DataFrame(
        {spell("âge", 1): np.arange(30) % 4}, [spell(f"é{x}", x) for x in range(30)]
    )
    terms = [f"C(site, reference='{spell('Zürich', 1)}')", "log(âge + 1)"]
    result = fit(nl.Model(LINE, as_data(table, extra), covariates={"a": terms}))
    assert result.model.data.n_subjects == 30 and len(estimates(result).filter(like="beta")) == 3
    for at in (0, 1):
        new = pd.DataFrame({"site": [spell("Åre", at)], spell("âge", at): 1})
        assert at_zero(result, new) == pytest.approx(20, abs=0.3)
        assert at_zero(result, pd.DataFrame({"id": [spell("é1", at)]})) == pytest.approx(
            10, abs=0.3
        )


FITTED = {
    "category": (pd.Categorical(CODES + 1), "x"),
    "category of text": (pd.Categorical([f"0{code + 1}" for code in CODES]), "x"),
    "C": (CODES + 1.0, "C(x)"),
    "number": (CODES + 1, "x"),
}


@pytest.mark.parametrize("name", FITTED)
def test_the_fitted_coding_is_used_whatever_the_type(name, tmp_path):
    result = fit(model_with(*FITTED[name]))
    for each in (result, reloaded(result, tmp_path)):
        for kind in (int, "float32", str, "category") if each is result else ("Int64", object):
            new = pd.DataFrame({"x": [3, 2]}, ["p", "q"]).astype(kind)
            for data in (new, new_data(new)):
                np.testing.assert_allclose(at_zero(each, data), [20, 10], atol=0.3)


@pytest.mark.parametrize("kind", [bool, "category", "boolean", object])
def test_true_is_one(kind, tmp_path):
    table = table_for(10.0 * (CODES > 0))
    table["x"] = pd.Series(CODES[table["id"]] > 0).astype(kind)
    if kind in ("boolean", object):
        table["x"] = table["x"].mask(table["time"] > 0)
    result = reloaded(fit(nl.Model(LINE, as_data(table), covariates={"a": ["x"]})), tmp_path)
    for values in ([True, False], [1, 0], ["True", "False"]):
        new = pd.DataFrame({"x": values}, ["p", "q"])
        for data in (new, new_data(new)):
            np.testing.assert_allclose(at_zero(result, data), [10, 0], atol=0.3)


def test_a_comparison_refuses_a_level_that_it_has_not_seen():
    result = fit(model_with(np.array(["F", "M", "M"])[CODES], "x == 'F'"))
    with pytest.raises(ValueError, match="not 'Female'"):
        at_zero(result, pd.DataFrame({"x": ["Female"]}))


def test_a_selected_factor_keeps_its_coding(tmp_path):
    x = pd.DataFrame({"site": pd.Categorical(CODES + 1), "noise": np.arange(30) % 7})
    model = nl.Model(LINE, as_data(table_for(10.0 * CODES), x), candidates={"a": x.columns})
    selection, new = nl.stepwise(model, **QUIET), pd.DataFrame({"site": [3, 1]}, ["p", "q"])
    for each in (selection, reloaded(selection, tmp_path)):
        np.testing.assert_allclose(at_zero(each, new_data(new)), [20, 0], atol=0.3)


CALLS = np.column_stack([CODES, np.arange(30) // 3 % 3, np.arange(30) // 10])


def panel(folder, calls=CALLS, alleles=("AAA", "GGG"), labels=None, **properties):
    labels = labels or [f"new{at:02}" for at in range(30)]
    properties = {"iid": labels, "sid": ["m0", "m1", "m2"]} | properties
    properties |= {"allele_1": list(alleles[0]), "allele_2": list(alleles[1])}
    to_bed(folder / "panel.bed", calls.astype("int8"), properties)
    return nl.read_plink(folder / "panel")


@pytest.mark.parametrize("picked", [False, True])
def test_markers_count_the_fitted_allele(tmp_path, picked):
    first = panel(tmp_path, labels=list(map(str, range(30))))
    given = first.table.iloc[::-1][["m1", "m0"]].astype(float).reset_index(names="id")
    data = as_data(table_for(10.0 * CODES + CALLS[:, 1]), given if picked else first)
    result = fit(nl.Model(LINE, data, covariates={"a": ["m0", "C(m1)"]}))
    expected = nl.predict(result, times=0, interval=None)["estimate"]
    flipped = panel(tmp_path, np.where([1, 1, 0], 2 - CALLS, CALLS), ("GGA", "AAG"))
    assert flipped.alleles.loc["m0"].tolist() == ["G", "A"]
    for each in (result, reloaded(result, tmp_path)):
        for new in (
            flipped,
            flipped.table[["m0", "m1"]],
            new_data(flipped),
            new_data(flipped.table),
        ):
            np.testing.assert_allclose(at_zero(each, new), expected)
        drawn = nl.simulate(each, new_data(flipped), random_seed=0)
        np.testing.assert_allclose(drawn["y"], expected, atol=1.2)
        with pytest.raises(ValueError, match=r"'m0' have other alleles.*T/C.*A/G"):
            at_zero(each, panel(tmp_path, alleles=("TAT", "CGC")))
    joined = nl.principal_components(flipped, 1).join(flipped.table)
    two_files = as_data(
        new_data(flipped).table, [first.table[["m0"]].set_axis(joined.index), flipped.table[["m1"]]]
    )
    for new in (joined, two_files):
        np.testing.assert_allclose(at_zero(result, new), expected)
    # PLINK writes 0 for an allele that nobody in the file has.
    fixed = panel(tmp_path, np.where([1, 0, 0], 0, CALLS), ("0AA", "AGG"))
    assert at_zero(result, fixed)[0] == pytest.approx(expected[2])


def test_alleles_survive_joins_or_their_loss_is_told(tmp_path):
    first = panel(tmp_path, labels=list(map(str, range(30))))
    data = as_data(table_for(10.0 * CODES), first)
    result = fit(nl.Model(LINE, data, covariates={"a": ["m0"]}))
    expected = at_zero(result, first)
    flipped = panel(tmp_path, np.where([1, 0, 0], 2 - CALLS, CALLS), ("GAA", "AGG")).table
    unused = panel(tmp_path, np.where([0, 0, 1], 2 - CALLS, CALLS), ("AAG", "GGA")).table
    visits = pd.DataFrame({"id": flipped.index, "site": 1})
    with pytest.warns(UserWarning, match="'m2' count different alleles"):
        stacked = pd.concat([first.table[:9], unused[9:]])
    with warnings.catch_warnings(action="error"):
        for new in (
            flipped.join(visits.set_index("id")),
            flipped.merge(visits, left_index=True, right_on="id"),
            pd.concat([flipped[:9], flipped[9:]]),
            pd.concat([flipped[["m0"]], unused[["m2"]], unused["m1"]], axis=1),
            stacked,
        ):
            np.testing.assert_allclose(at_zero(result, new), expected)
        np.testing.assert_allclose(at_zero(result, pd.DataFrame({"id": range(30)})), expected)
    bare = visits.join(flipped, on="id")
    for new in (
        bare,
        visits.merge(flipped, left_on="id", right_index=True),
        new_data(bare.set_index("id")),
        pd.concat([flipped[:9], bare.set_index("id")[9:].rename_axis("subject")]),
    ):
        with pytest.warns(UserWarning, match="as in the fit: 'm0 counts A'[.]") as told:
            at_zero(result, new)
        assert len(told) == 1 and told[0].filename == __file__
    with pytest.warns(UserWarning, match="'m0' count different alleles") as told:
        mixed = pd.concat([first.table, flipped])
    assert told[0].filename == __file__
    with pytest.raises(ValueError, match="'m0' count different alleles"):
        at_zero(result, mixed)


def test_times_alone_give_what_a_table_of_the_subjects_does():
    result = fit(model_with(CODES, beside=True))
    asked = {"times": [2.5, -1, 0, 2.5], "level": "individual", "random_seed": 0, "draws": 50}
    listed = nl.predict(result, pd.DataFrame({"id": range(30)}), **asked)
    pd.testing.assert_frame_equal(nl.predict(result, **asked), listed)


def test_plink_files_as_people_have_them(tmp_path):
    panel(tmp_path, labels=["1", "2", "3"] * 10, fid=[f"f{at // 3}" for at in range(30)])
    fam, bim = tmp_path / "panel.fam", tmp_path / "panel.bim"
    fam.write_text(fam.read_text().replace("\n", " 1.5 NA\n"))
    for lines, names in (
        (["1 rs1 0 5 A G", "1 rs1 0 9 A G", "1 . 0 7 A G"], ["rs1:1:5", "rs1:1:9", "1:7"]),
        (["1 . 0 5 G A", "1 . 0 5 A T", "1 . 0 5 A T"], ["1:5:A:G", "1:5:A:T", "1:5:A:T:2"]),
    ):
        bim.write_text("\n".join(lines) + "\n")
        found = nl.read_plink(tmp_path / "panel")
        assert list(found.table.columns) == list(found.markers.index) == names
        assert list(found.table.index[2:4]) == ["f0_3", "f1_1"]
        np.testing.assert_array_equal(found.table, CALLS)


@cache
def saved_predictions():
    return json.loads((Path(format_1_cells.__file__).parent / "format_1_cells.json").read_text())


@pytest.mark.parametrize(("name", "curve"), [("records", "decay"), ("table", "flat")])
def test_cells_of_format_1_stand_as_they_were_fitted(tmp_path, name, curve):
    packed, path = Path(__file__).parent / f"fixtures/format_1_{name}.nc.gz", tmp_path / "old.nc"
    path.write_bytes(gzip.decompress(packed.read_bytes()))
    expected, curve = saved_predictions()[name], getattr(format_1_cells, curve)
    assert len(nl.residuals(nl.load(path))) == 16
    for _ in ("as it was saved", "saved again"):
        result = nl.load(path, curve)
        data = result.model.data
        assert data.left_out == expected["left_out"]
        for new in (None, data, data.table[["ID", "TIME"]]):
            found = nl.predict(result, new, level="individual", interval=None)
            assert found["subject"].tolist() == expected["subject"]
            np.testing.assert_allclose(found["estimate"], expected["estimate"])
        nl.save(result, path)
