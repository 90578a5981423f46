"""Counts of alleles, whichever kind of file they came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.data.alleles import ALLELES, MarkerTable, read_alleles, write_alleles
from pmnlme.data.columns import to_numbers
from pmnlme.data.limits import check_candidates
from pmnlme.runtime.arrays import Array, chunks
from pmnlme.runtime.messages import listing

UNCALLED = -1
PLACE = ["marker", "chromosome", "position", "counted", "other"]


@dataclass(frozen=True, eq=False)
class Genotypes:
    """The result of `read_plink`, `read_vcf`, `read_hapmap` or `read_genotypes`.

    Attributes
    ----------
    table
        Counts of one allele: a row for each individual and a column for each marker.
        Pass it to ``Data(covariates=)``. It carries the alleles in its ``attrs``, so that a
        prediction counts the allele that was fitted.
    markers
        Each kept marker's chromosome, position and number of imputed calls.
    set_aside
        The markers that were left out, each with its reason.
    """

    table: pd.DataFrame
    markers: pd.DataFrame
    set_aside: Mapping[str, str]

    @classmethod
    def of_calls(
        cls,
        calls: Array,
        subjects: pd.Index,
        places: pd.DataFrame,
        max_missing: float,
        unusable: Mapping[int, str] | None = None,
    ) -> Self:
        """From counts (subject, marker), some `UNCALLED`, and each marker's `PLACE` as text.

        `unusable` has the reason for each marker, by its number, that the reader sets aside.
        """
        if not 0 <= max_missing < 1:
            raise ValueError(f"max_missing is a share, from 0 to under 1, not {max_missing!r}.")
        if not calls.size:
            raise ValueError(f"There are {len(subjects)} individuals and {len(places)} markers.")
        if subjects.hasnans or subjects.has_duplicates:
            wrong = listing(subjects[subjects.duplicated() | subjects.isna()].unique())
            raise ValueError(f"Each individual needs a label of its own, unlike {wrong}.")
        check_candidates(len(subjects), len(places))
        names, missing = _marker_names(places), (calls == UNCALLED).sum(axis=0)
        reasons = {
            int(at): f"missing in {missing[at]} of {len(subjects)} subjects"
            for at in np.flatnonzero(missing > max_missing * len(subjects))
        } | dict(unusable or {})
        kept = ~np.isin(np.arange(len(names)), list(reasons))
        if not kept.any():
            raise ValueError(f"Every marker is set aside, such as {names[0]!r}: {reasons[0]}.")
        values = calls if kept.all() else calls[:, kept]
        if missing[kept].any():
            values = values.astype(np.float32)
            for part in chunks(values.shape[1], len(values)):
                block = values[:, part]
                np.copyto(
                    block, block.mean(axis=0, where=block != UNCALLED), where=block == UNCALLED
                )
        position = to_numbers(places["position"])
        columns = {
            "chromosome": places["chromosome"].to_numpy(),
            "position": position.astype(np.int64) if (position % 1 == 0).all() else position,
            "imputed": missing,
        }
        table = MarkerTable(values, subjects.rename("subject"), names[kept], copy=False)
        table.attrs[ALLELES] = write_alleles(places[PLACE[3:]].set_axis(names)[kept].dropna())
        set_aside = dict(zip(names[list(reasons)], reasons.values(), strict=True))
        return cls(table, pd.DataFrame(columns, names)[kept], set_aside)

    @property
    def alleles(self) -> pd.DataFrame:
        """Each marker's ``counted`` and ``other`` allele."""
        return read_alleles(self.table.attrs.get(ALLELES, "")).reindex(self.table.columns)

    def __repr__(self) -> str:
        return (
            f"Genotypes: {len(self.table)} subjects, {len(self.markers)} markers; "
            f"{self.markers['imputed'].sum()} calls imputed, {len(self.set_aside)} "
            "markers set aside"
        )


def _marker_names(places: pd.DataFrame) -> pd.Index:
    """A name of its own for each marker, which does not depend on the order of its alleles."""
    place, named = places["chromosome"] + ":" + places["position"], places["marker"] != "."
    names = places["marker"].where(named, place)
    names = names.mask(names.duplicated(keep=False) & named & (place != ":"), names + ":" + place)
    if not names.is_unique:
        one, other = places["counted"], places["other"]
        alleles = (one + ":" + other).where(one < other, other + ":" + one)
        names = names.mask(names.duplicated(keep=False) & alleles.notna(), names + ":" + alleles)
    while not names.is_unique:
        copy = names.groupby(names).cumcount() + 1
        names = names.mask(copy > 1, names + ":" + copy.astype("str"))
    return pd.Index(names, name="marker")
