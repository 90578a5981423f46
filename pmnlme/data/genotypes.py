"""PLINK genotype files, and the principal components and kinship of their markers."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

from pmnlme.data.alleles import ALLELES, MarkerTable, read_alleles, write_alleles
from pmnlme.data.limits import check_candidates, check_size
from pmnlme.runtime.arrays import Array, chunks
from pmnlme.runtime.messages import listing

_MISSING = -127  # how bed-reader marks a missing call in int8


@dataclass(frozen=True, eq=False)
class Genotypes:
    """The result of `read_plink`.

    Attributes
    ----------
    table
        Counts of the first allele: a row for each individual ID and a column for each marker.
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


def read_plink(path: str | PathLike[str], *, max_missing: float = 0.1) -> Genotypes:
    """Read PLINK 1 bed, bim and fam files, with the ``genotypes`` extra.

    Missing calls are replaced by the marker's mean. A marker with no name is called
    ``chromosome:position``. Markers that share a name have their place added to it, and then
    their alleles and a number if need be. If individual IDs are unique only within families, every
    subject is called ``family_individual``.

    Parameters
    ----------
    path
        The bed file, or the prefix that the three files share.
    max_missing
        Markers that are missing in a larger share of the subjects are set aside.
    """
    try:
        from bed_reader import open_bed
    except ModuleNotFoundError as error:
        raise ImportError(
            "read_plink needs bed-reader: install pmnlme with its 'genotypes' extra."
        ) from error
    if not 0 <= max_missing < 1:
        raise ValueError(f"max_missing is a share, from 0 to under 1, not {max_missing!r}.")
    prefix = str(path)[:-4] if Path(path).suffix in (".bed", ".bim", ".fam") else str(path)
    bed, bim, fam = (Path(f"{prefix}.{kind}") for kind in ("bed", "bim", "fam"))
    people = _read_fields(fam, extra=True)
    places = _read_fields(bim, extra=False)
    check_candidates(len(people), len(places))
    if bed.stat().st_size != (expected := 3 + len(places) * -(-len(people) // 4)):
        raise ValueError(
            f"{bed} has {bed.stat().st_size} bytes, but {len(people)} subjects and {len(places)} "
            f"markers need {expected}. It is cut off, or belongs to other bim and fam files."
        )
    names = _marker_names(places)
    labels = people[1] if people[1].is_unique else people[0] + "_" + people[1]
    subjects = pd.Index(labels, name="subject")
    if subjects.has_duplicates:
        raise ValueError(
            f"{fam} lists {listing(people[1][subjects.duplicated()].unique())} more than once in "
            "a family. Give each its own name in the second field."
        )
    with open_bed(bed, iid_count=len(subjects), sid_count=len(names), num_threads=1) as reader:
        calls = reader.read(dtype="int8")

    missing = (calls == _MISSING).sum(axis=0)
    kept = missing <= max_missing * len(subjects)
    reasons = {
        name: f"missing in {count} of {len(subjects)} subjects"
        for name, count in zip(names[~kept], missing[~kept], strict=True)
    }
    values = calls if kept.all() else calls[:, kept]
    if missing[kept].any():
        values = values.astype(np.float32)
        for part in chunks(values.shape[1], len(values)):
            block = values[:, part]
            np.copyto(block, block.mean(axis=0, where=block != _MISSING), where=block == _MISSING)
    columns = {
        "chromosome": places[0].to_numpy(),
        "position": pd.to_numeric(places[3]).to_numpy(),
        "imputed": missing,
    }
    table = MarkerTable(values, subjects, names[kept], copy=False)
    table.attrs[ALLELES] = write_alleles(places[[4, 5]].set_axis(names)[kept])
    return Genotypes(table, pd.DataFrame(columns, names)[kept], reasons)


def _read_fields(path: Path, *, extra: bool) -> pd.DataFrame:
    """The six fields of each line; `extra` ones, such as further phenotypes, are passed over."""
    problem = ValueError(f"{path} must have {'at least ' * extra}six fields on every line.")
    try:
        fields = pd.read_csv(
            path,
            sep=r"\s+",
            header=None,
            usecols=range(6) if extra else None,
            dtype="str",
            keep_default_na=False,
            encoding="utf-8-sig",
        )
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}).") from None
    except ValueError:
        raise problem from None
    if fields.shape[1] != 6 or (fields[5].fillna("") == "").any():
        raise problem
    return fields


def _marker_names(places: pd.DataFrame) -> pd.Index:
    """A name of its own for each marker, which does not depend on the order of its alleles."""
    place, named = places[0] + ":" + places[3], places[1] != "."
    names = places[1].where(named, place)
    names = names.mask(names.duplicated(keep=False) & named, names + ":" + place)
    if not names.is_unique:
        one, other = places[4], places[5]
        alleles = (one + ":" + other).where(one < other, other + ":" + one)
        names = names.mask(names.duplicated(keep=False), names + ":" + alleles)
    while not names.is_unique:
        copy = names.groupby(names).cumcount() + 1
        names = names.mask(copy > 1, names + ":" + copy.astype("str"))
    return pd.Index(names, name="marker")


def principal_components(markers: Genotypes | pd.DataFrame, count: int = 5) -> pd.DataFrame:
    """The leading principal components of standardised markers, as columns pc1, pc2, ...

    Each has variance 1. List them as always-in covariates to allow for population structure.

    Parameters
    ----------
    markers
        `Genotypes`, or a numeric table indexed by subject.
    count
        How many components.
    """
    table = _marker_table(markers)
    subjects, width = table.shape
    if not 0 < count < min(subjects, width + 1):
        raise ValueError(f"count must be from 1 to {min(subjects - 1, width)}, not {count}.")
    if subjects <= width:
        axes = np.linalg.eigh(_gram(table)[0])[1][:, : -count - 1 : -1]
    else:
        axes = np.linalg.svd(_standardised(table), full_matrices=False)[0][:, :count]
    axes = axes * np.sign((axes**3).sum(axis=0) + 1e-300) * np.sqrt(subjects)
    return MarkerTable(axes, table.index, [f"pc{at + 1}" for at in range(count)])


def kinship(genotypes_or_table: Genotypes | pd.DataFrame) -> pd.DataFrame:
    """The genomic relationships ``Z Z' / q`` (VanRaden 2008), as a labelled table for a `Level`.

    Z holds the q markers that vary, centred and scaled to variance 1 with divisor N. So the
    diagonal averages 1.

    Parameters
    ----------
    genotypes_or_table
        `Genotypes`, or a numeric table with a labelled row for each individual.
    """
    table = _marker_table(genotypes_or_table)
    check_size("labels in a kinship", len(table))
    if table.index.has_duplicates:
        raise ValueError(
            f"The markers list {listing(table.index[table.index.duplicated()].unique())} more "
            "than once. Keep one row for each individual."
        )
    gram, count = _gram(table)
    if not count:
        raise ValueError("No marker varies, so there is no kinship to compute.")
    gram /= count
    return pd.DataFrame(gram, table.index, table.index, copy=False)


def _marker_table(markers: Genotypes | pd.DataFrame) -> pd.DataFrame:
    table = markers.table if isinstance(markers, Genotypes) else markers
    if not isinstance(table, pd.DataFrame) or table.empty:
        raise ValueError("The markers must be Genotypes, or a pandas DataFrame that is not empty.")
    if len(text := table.select_dtypes(exclude=["number", "bool"]).columns):
        raise ValueError(f"{listing(text)} is not numeric. Make the subject column the index.")
    first = table.iloc[:, 0]
    unlabelled = isinstance(table.index, pd.RangeIndex) and len(table) > 3
    if unlabelled and first.dtype.kind in "iu" and first.is_unique:
        raise ValueError(f"{first.name!r} looks like the subjects' labels. Make it the index.")
    return table


def _standardised(table: pd.DataFrame) -> Array:
    """The columns that vary, with mean 0 and variance 1."""
    block = table.to_numpy(float, na_value=np.nan)
    if not (finite := np.isfinite(block).all(axis=0)).all():
        raise ValueError(f"{listing(table.columns[~finite])} has missing values.")
    block = block[:, np.ptp(block, axis=0) > 0]
    block -= block.mean(axis=0)
    return block / block.std(axis=0)


def _gram(table: pd.DataFrame) -> tuple[Array, int]:
    """``Z Z'`` and the number of columns in Z."""
    gram, count, step = np.zeros((len(table),) * 2), 0, 2000
    plain = pd.DataFrame(table)
    for at in range(0, table.shape[1], step):
        block = _standardised(plain.iloc[:, at : at + step])
        gram += block @ block.T
        count += block.shape[1]
    return gram, count
