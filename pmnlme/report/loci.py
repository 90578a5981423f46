"""The evidence for each candidate, and a table of the signals."""

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pmnlme.bayes.counts import Counts
from pmnlme.bayes.posterior import visited_effects
from pmnlme.data.alleles import read_alleles
from pmnlme.data.columns import column_of, to_labels, to_numbers
from pmnlme.data.design import Design
from pmnlme.data.genotypes import Genotypes
from pmnlme.report.level_tables import random_variances
from pmnlme.report.results import is_posterior, origin, takes_draws
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing
from pmnlme.selection.result import Selection
from pmnlme.selection.scores import credible_set, duplicates

type Positions = Genotypes | pd.DataFrame | pd.Series

_LINKED = 0.5  # the least correlation with a signal's lead of a candidate that stands for it
_LIKELY = 0.5  # the least probability of a signal that is listed


def scores(selection: Selection) -> pd.DataFrame:
    """Each candidate's ``effect``, ``se`` and ``p_value``, indexed by (param, covariate).

    They are those of adding it to the chosen model, or of dropping it if it is chosen, by an F test
    in the fit's Gaussian approximation. The effect is per unit, on the working scale; a factor has
    none. The param ``"any"`` tests a candidate on all the searched parameters at once. A marker
    that is linked to a chosen one scores low, as that one already carries the signal.

    Parameters
    ----------
    selection
        The result of `select`, `scan` or `stepwise`.
    """
    if not isinstance(selection, Selection):
        raise ValueError(
            "scores takes the result of select, scan or stepwise. For a posterior, see "
            "inclusion_probabilities."
        )
    if selection.scores is None:
        raise ValueError("This selection was saved with no scores. Run it again to get them.")
    return selection.scores.copy()


class _Signal(NamedTuple):
    """`effects` has the estimate, lower and upper of each column of the lead."""

    param: str
    lead: str
    evidence: float
    members: list[str]
    effects: Array


@takes_draws
def loci(result: Any, genotypes: Positions | None = None) -> pd.DataFrame:
    """One row for each signal, under its parameter and its lead marker.

    Parameters
    ----------
    result
        A `Selection`, or a posterior with candidates.
    genotypes
        For the positions: `Genotypes`, or a table as for `plot_inclusion`.

    Returns
    -------
    pandas.DataFrame
        ``chromosome`` and ``position``; the ``counted`` and the ``other`` allele, and the first
        one's ``frequency``; the ``effect`` of one copy on the working scale, with a 95% interval;
        its ``share`` of the summed variances of the signals and the random effects; its
        ``p_value``, or from a posterior the ``probability`` that some marker carries it; and the
        95% ``credible_set`` of the markers that could, with its ``size``, ``start`` and ``end``.
    """
    source, drawn = origin(result), is_posterior(result)
    if not isinstance(result, Selection) and not (drawn and "inclusion" in result.children):
        raise ValueError("loci takes a selection, or a posterior of a model with candidates.")
    covariates = source.data.covariates
    signals = list(_of_posterior(result) if drawn else _of_selection(result))
    columns = [Design.build(covariates, [x.lead]).values.astype(float) for x in signals]
    parts = [each @ x.effects[:, 0] for each, x in zip(columns, signals, strict=True)]
    leads, rows = pd.Index([x.lead for x in signals], dtype="str"), []
    alleles = read_alleles(covariates.alleles).reindex(leads)
    variances = random_variances(result)
    tables = [genotypes.table] if isinstance(genotypes, Genotypes) else covariates.every_table
    for signal, values, part in zip(signals, columns, parts, strict=True):
        together = sum(
            x.var() for x, y in zip(parts, signals, strict=True) if y.param == signal.param
        )
        single = values.shape[1] == 1
        counts = (
            single and np.isin(values, (0, 1, 2)).mean() > 0.5 and np.ptp([*values.flat, 0]) <= 2
        )
        rows.append(
            [
                values.mean() / _copies(signal.lead, alleles, tables) if counts else np.nan,
                *(signal.effects[0] if single else [np.nan] * 3),
                part.var() / (together + variances.get(signal.param, 0)),
                signal.evidence,
            ]
        )
    names = [
        "frequency",
        "effect",
        "lower",
        "upper",
        "share",
        "probability" if drawn else "p_value",
    ]
    table = alleles.reset_index(drop=True).join(pd.DataFrame(rows, columns=names, dtype=float))
    table["size"] = np.array([len(x.members) for x in signals], dtype=int)
    table = _with_places(table, signals, genotypes)
    table["credible_set"] = pd.array([", ".join(x.members) for x in signals], dtype="str")
    params = pd.Index([x.param for x in signals], dtype="str")
    index = pd.MultiIndex.from_arrays([params, leads], names=["param", "marker"])
    order = np.lexsort(
        (table["position"], chromosome_ranks(table["chromosome"])[0], pd.factorize(params)[0])
    )
    return table.set_axis(index).iloc[order]


def _copies(marker: str, alleles: pd.DataFrame, tables: list[pd.DataFrame]) -> float:
    """The count of a homozygote: 2, unless the marker's whole table is coded 0 and 1."""
    for table in (each for each in tables if marker in each):
        values = (
            pd.DataFrame(table)
            .iloc[:, :: table.shape[1] // 1000 + 1]
            .assign(**{marker: table[marker]})
        )
        values = values.select_dtypes(["number", "bool"]).astype(float)
        twos = (values.isin([0, 1, 2]).mean() > 0.5) & (values.min() == 0) & (values.max() == 2)
        return 2 if twos.any() or alleles["counted"][[marker]].notna().any() else 1
    return np.nan  # a formula


def _with_places(
    table: pd.DataFrame, signals: list[_Signal], genotypes: Positions | None
) -> pd.DataFrame:
    """With each lead's place, and the ends of its credible set on its own chromosome."""
    rows = []
    for signal in signals:
        found = places(genotypes, pd.Index(signal.members))
        own = found["position"][found["chromosome"] == found["chromosome"].iloc[0]]
        rows.append([*found.iloc[0], own.min(), own.max()])
    columns = pd.DataFrame(rows, columns=["chromosome", "position", "start", "end"])
    columns = columns.astype({"chromosome": "str"} | dict.fromkeys(columns.columns[1:], float))
    if genotypes is not None and len(rows) and columns["position"].isna().all():
        warnings.warn(
            f"No position is given for {listing([x.lead for x in signals])}.", stacklevel=3
        )
    if (columns.iloc[:, 1:] % 1 == 0).all(axis=None):
        columns = columns.astype(dict.fromkeys(columns.columns[1:], int))
    return pd.concat([columns.iloc[:, :2], table, columns.iloc[:, 2:]], axis=1)


def places(positions: Positions | None, names: pd.Index) -> pd.DataFrame:
    """The chromosome and position of these markers: blank and NaN where there is none."""
    table = positions.markers if isinstance(positions, Genotypes) else positions
    table = pd.Series(np.nan, names.unique()) if table is None else table
    table = table.to_frame("position") if isinstance(table, pd.Series) else table
    if not isinstance(table, pd.DataFrame):
        raise ValueError(
            "Positions must be Genotypes, a table with the columns chromosome and position, or a "
            f"Series; not {type(table).__name__}."
        )
    table = table.set_index("marker") if "marker" in table else table
    table = table.set_axis(table.index.astype("str"))
    if table.index.has_duplicates:
        raise ValueError(
            f"positions lists {listing(table.index[table.index.duplicated()])} more than once."
        )
    table = table.reindex(names)
    chromosome = to_labels(table["chromosome"]).fillna("").array if "chromosome" in table else ""
    position = to_numbers(column_of(table, "position"))
    return pd.DataFrame({"chromosome": chromosome, "position": position}, names)


def chromosome_ranks(labels: pd.Series) -> tuple[Array, pd.Index]:
    """Each label's rank, with 2 before 10; and the distinct labels in that order."""
    order = pd.Index(labels.unique(), dtype="str").sort_values(
        key=lambda each: each.str.replace(r"\d+", lambda m: m[0].zfill(6), regex=True)
    )
    return order.get_indexer(pd.Index(labels)), order


def _of_selection(selection: Selection) -> Iterator[_Signal]:
    p_values, estimates = scores(selection)["p_value"], selection.best.estimates
    assert selection.stand_ins is not None
    for (param, lead), own in selection.stand_ins.groupby(["param", "marker"], sort=False):
        labels = Design.build(selection.best.origin.data.covariates, [lead]).labels
        effects = estimates.loc[f"beta[{param}, " + labels + "]", ["estimate", "lower", "upper"]]
        yield _Signal(param, lead, p_values[param, lead], list(own["member"]), effects.to_numpy())


def _of_posterior(idata: Any) -> Iterator[_Signal]:
    """Take the commonest candidate as a lead, and from each draw the one that is closest to it."""
    counts, effects, visited = Counts(idata), visited_effects(idata).tocsc(), idata["effects"]
    reasons = idata["set_aside"]["reason"].to_series() if "set_aside" in idata.children else {}
    copies, params = duplicates(dict(reasons)), counts.terms.get_level_values(0)
    for param in params.unique():
        terms = counts.terms.get_level_values(1)[params == param]
        design = Design.build(origin(idata).data.covariates, terms)
        z = design.values[:, design.bounds[:-1]] - design.values[:, design.bounds[:-1]].mean(axis=0)
        z /= np.linalg.norm(z, axis=0)
        left = counts.included[:, np.flatnonzero(params == param)].tocoo()
        draw, term, count = left.row, left.col, left.shape[0]
        while len(draw) >= _LIKELY * count:
            lead = int(np.bincount(term).argmax())
            closeness = np.abs(z[:, lead] @ z)[term] + (term == lead)
            order = np.lexsort((-closeness, draw))
            taken = order[(np.diff(draw[order], prepend=-1) > 0) & (closeness[order] >= _LINKED)]
            if len(taken) >= _LIKELY * count:
                chance = pd.Series(np.bincount(term[taken], minlength=len(terms)) / count, terms)
                own = (visited["param"] == param) & (visited["covariate"] == terms[lead])
                values = effects[:, np.flatnonzero(own)].toarray()[draw[term == lead]]
                found = np.vstack(
                    [values.mean(axis=0), np.quantile(values, [0.025, 0.975], axis=0)]
                )
                members = list(credible_set(chance, terms[lead], copies))
                yield _Signal(param, terms[lead], len(taken) / count, members, found.T)
            draw, term = np.delete(draw, taken), np.delete(term, taken)
