import io

import numpy as np
import pandas as pd
import pytest

import pmnlme as nl
from benchmarks import reference
from pmnlme.data import limits
from tests.helpers import estimates, fit, theophylline, theophylline_fit, theophylline_table

ON_V = {"covariates": {"V": ["Wt"]}}


def weights():
    return theophylline_table().groupby("Subject", as_index=False)["Wt"].first()


def same_fit(one, other):
    np.testing.assert_allclose(estimates(fit(one)), estimates(fit(other)), rtol=1e-5)


def test_blank_covariate_names_the_column_and_subjects():
    table = theophylline_table()
    with pytest.raises(ValueError, match=r"'Wt'.*'2', '5', '11'"):
        theophylline(table.assign(Wt=table["Wt"].mask(table["Subject"].isin([2, 5, 11]))), **ON_V)


def test_covariate_on_the_first_row_only():
    table = theophylline_table()
    same_fit(
        theophylline(table.assign(Wt=table["Wt"].mask(table["Subject"].duplicated())), **ON_V),
        theophylline(**ON_V),
    )


def test_covariate_that_changes_is_refused():
    table = theophylline_table()
    with pytest.raises(ValueError, match=r"'Wt' changes within subjects '3'.*occasions"):
        theophylline(table.assign(Wt=table["Wt"] + (table["Subject"] == 3) * table["Time"]), **ON_V)


@pytest.mark.parametrize(
    "spell", [int, float, lambda label: f"{label} ", lambda label: f"{label}.0"]
)
@pytest.mark.parametrize("indexed", [False, True])
def test_covariate_table_is_matched_by_label(spell, indexed):
    extra = pd.concat([weights(), pd.DataFrame({"Subject": [99], "Wt": [1.0]})]).iloc[::-1]
    extra["Subject"] = extra["Subject"].map(spell)
    model = theophylline(
        theophylline_table().drop(columns="Wt"),
        extra.set_index("Subject") if indexed else extra,
        **ON_V,
    )
    same_fit(model, theophylline(**ON_V))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.drop(6), "lacks subjects '7'"),
        (lambda x: pd.concat([x, x.iloc[[3]]]), "'4' more than once"),
        (lambda x: x.assign(Subject=x["Subject"].map("{:03}".format)), "lacks subjects '1'.*'001'"),
        (lambda x: x.assign(Wt=x["Wt"] + 1), "more than one table"),
    ],
)
def test_bad_covariate_table(change, message):
    with pytest.raises(ValueError, match=message):
        theophylline(tables=change(weights()), **ON_V)


def test_term_equals_its_ready_column():
    table = theophylline_table().assign(
        **{"ready": lambda x: np.log(x["Wt"] / 70), "poids (kg)": lambda x: x["Wt"]}
    )
    for term in ("log(Wt/70)", "np.log(`poids (kg)` / 70)"):
        same_fit(
            theophylline(table, covariates={"V": [term]}),
            theophylline(table, covariates={"V": ["ready"]}),
        )


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("wt", "Did you mean 'Wt'"),
        ("__import__('os').getcwd()", "cannot use"),
        ("Wt + Dose", "ambiguous"),
        ("log(Wt - 60)", "not finite for subjects"),
        ("C(Dose, reference='none')", "no such level"),
    ],
)
def test_bad_term(term, message):
    with pytest.raises(ValueError, match=message):
        theophylline(covariates={"V": [term]})


def test_held_effect_is_exact_and_not_counted():
    held = fit(theophylline(covariates={"CL": {"log(Wt/70)": 0.75}}))
    row = nl.summary(held).loc["beta[CL, log(Wt/70)]"]
    assert row["estimate"] == 0.75 and np.isnan(row["se"])
    assert held.criteria["aic"] == pytest.approx(-2 * held.loglik + 14)
    assert held.loglik < theophylline_fit().loglik - 0.5


def test_factor_has_a_stated_reference_and_labels_do_not_matter():
    table = theophylline_table()
    site = table["Subject"].map(lambda label: 101 if label == 1 else (205, 309)[label % 2])
    one = fit(theophylline(table.assign(site=site), covariates={"CL": ["C(site)"]}))
    other = fit(
        theophylline(
            table.assign(site=site.map({101: "z", 205: "b", 309: "a"})), covariates={"CL": ["site"]}
        )
    )
    assert list(estimates(one).filter(like="beta").index) == [
        "beta[CL, C(site)[205 vs 101]]",
        "beta[CL, C(site)[309 vs 101]]",
    ]
    assert one.loglik == pytest.approx(other.loglik, abs=0.02)


def test_collinear_covariates_are_named():
    table = theophylline_table().assign(pounds=lambda x: 2.2 * x["Wt"] + 1)
    with pytest.raises(ValueError, match=r"'Wt', 'pounds' on V are collinear"):
        theophylline(table, covariates={"V": ["Wt", "Dose", "pounds"]})


def test_rows_without_a_response_are_counted_and_left_out():
    table = theophylline_table()
    extra = pd.DataFrame(
        {"Subject": [1, 13, np.nan], "Time": [30, 1, np.nan], "conc": [".", "", None]}
    )
    model = theophylline(
        pd.concat([table.astype({"conc": str}), extra]).sample(frac=1, random_state=0)
    )
    assert model.data.left_out == {"rows": 3, "subjects": 1}
    assert fit(model).loglik == theophylline_fit().loglik


def test_a_subject_with_one_observation_is_fitted():
    table = theophylline_table()
    result = fit(theophylline(table[(table["Subject"] != 4) | ~table["Subject"].duplicated()]))
    assert (
        result.converged
        and result.individuals.loc[("4", "CL"), "sd"]
        > 2 * result.individuals.loc[("5", "CL"), "sd"]
    )


@pytest.mark.parametrize(
    ("cell", "mend"),
    [("1,5", "decimal=','"), ("<0.1", "censored="), ("high", "Correct it"), ("inf", "finite")],
)
def test_text_in_a_numeric_column_is_quoted(cell, mend):
    table = theophylline_table().astype({"conc": object})
    table.loc[5, "conc"] = cell
    with pytest.raises(ValueError, match=f"'{cell}' in row 5.*{mend}"):
        theophylline(table)


def test_semicolon_file_read_as_one_column():
    with pytest.raises(ValueError, match=r"Subject;Wt;Dose.*sep=';'"):
        theophylline(pd.read_csv(io.StringIO(theophylline_table().to_csv(sep=";", index=False))))


@pytest.mark.parametrize("start", [pd.Timestamp("2020-01-01"), pd.Timedelta(0)])
def test_dates_and_durations_are_refused(start):
    with pytest.raises(ValueError, match="Timedelta"):
        theophylline(
            theophylline_table().assign(Time=lambda x: start + pd.to_timedelta(x["Time"], "h"))
        )


@pytest.mark.parametrize(
    ("residual", "message"),
    [
        ("proportional", "Rows 0, 11, .*combined"),
        ("lognormal", "Rows 11, 22, .*positive response"),
    ],
)
def test_zeros_name_the_rows(residual, message):
    with pytest.raises(ValueError, match=message):
        theophylline(nl.load_data("theophylline"), residual=residual)


def test_later_changes_to_the_table_do_not_reach_the_data():
    table = theophylline_table()
    data = theophylline(table).data
    table.loc[:, ["Wt", "conc"]] = 1.0
    same_fit(theophylline().replace(data=data, **ON_V), theophylline(**ON_V))


@pytest.mark.parametrize("what", ["subjects", "observations", "candidates", "random effects"])
def test_limits_are_refused(monkeypatch, what):
    monkeypatch.setitem(limits.LIMITS, what, 1)
    with pytest.raises(ValueError, match=f"{what} is past the limit"):
        reference.soybean_search()


def test_bundled_data_carry_their_credit():
    assert "Grasela" in nl.load_data("phenobarbital").attrs["credit"]
    with pytest.raises(ValueError, match="'soybean'"):
        nl.load_data("wheat")


def test_row_numbers_are_not_mistaken_for_labels():
    ages = pd.DataFrame({"patient": range(1, 101), "age": np.arange(1, 101) * 10})
    with pytest.raises(ValueError, match="'patient' looks like"):
        theophylline(tables=ages)
    assert (
        theophylline(tables=ages.rename(columns={"patient": "subject"})).data.covariates.by_subject(
            "age"
        )["1"]
        == 10
    )


@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_other_column_types_and_names(backend, tmp_path):
    table = theophylline_table().assign(
        sex=lambda x: np.where(x["Subject"] % 2, "F", "M"), old=lambda x: x["Subject"] > 8
    )
    terms = ["sex", "C(old, reference=True)"]
    other = (
        table.assign(Subject=table["Subject"] + 10**17)
        .convert_dtypes(dtype_backend=backend)
        .rename(columns={"Wt": 5})
    )
    model = theophylline(other, covariates={"V": [5, *terms]})
    same_fit(model, theophylline(table, covariates={"V": ["Wt", *terms]}))
    nl.save(fit(model), tmp_path / "saved.nc")
    assert (
        len(nl.predict(nl.load(tmp_path / "saved.nc", model.template), other, interval=None)) == 120
    )


def test_levels_are_tidied_and_checked():
    table = theophylline_table()
    sex = table["Subject"].map(lambda label: ("F", "M", "M ")[label % 3])
    assert (
        len(
            theophylline(table.assign(sex=sex.astype("category")), covariates={"V": ["sex"]})
            .designs["V"]
            .labels
        )
        == 1
    )
    with pytest.raises(ValueError, match="'sex' is missing"):
        theophylline(
            table.assign(sex=sex.replace("F", ".").astype("category")), covariates={"V": ["sex"]}
        )
    with pytest.raises(ValueError, match="levels are 'M', 'F'"):
        theophylline(table.assign(sex=sex), covariates={"V": ["I(Wt * (sex != 'm'))"]})


@pytest.mark.parametrize(
    ("times", "advice"),
    [
        (["h", "1", "2"], "holds the units"),
        (["hh:mm", "1", "2"], "holds the units"),
        (["0", "soon", "2"], r"blank if missing\.$"),
        ([f"2024-03-01T0{hour}:00:00+01:00" for hour in range(3)], "UTC offset"),
        ([f"2024-03-01 0{hour}:00 -0500" for hour in range(3)], "UTC offset"),
    ],
)
def test_unreadable_times_are_explained(times, advice):
    table = pd.DataFrame({"ID": 1, "TIME": times, "DV": [3, 2, 1]})
    with pytest.raises(ValueError, match=advice):
        nl.Data.from_nonmem(table)
    with pytest.raises(ValueError, match=advice):
        nl.Data(table, subject="ID", time="TIME", response="DV")
