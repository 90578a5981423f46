"""Read genotypes from HapMap files, and from tables of letters or counts."""

import re
from collections.abc import Collection, Iterator, Sequence
from io import StringIO
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pmnlme.data.columns import to_labels
from pmnlme.data.genotype_files import check_reader
from pmnlme.data.genotypes import PLACE, UNCALLED, Genotypes
from pmnlme.runtime.arrays import Array, chunks
from pmnlme.runtime.messages import listing

type Source = pd.DataFrame | str | PathLike[str]

_NO_CALL = re.compile(
    r"[-*?./|_ ]*|N[/|: ]?[ACGTN]?|[ACGT][/|: ]?N|#?N/?A|NAN|<NA>|NONE|NULL|U|-9|9|-99|-999"
)
_NUMBER = re.compile(r"[-+]?(\d(\.\d*)?|\.\d+)(E[-+]?\d+)?")
_IUPAC = {"R": "AG", "Y": "CT", "S": "CG", "W": "AT", "K": "GT", "M": "AC"}
_COLUMNS = {
    "marker": ("marker", "snp", "snp_id", "snpid", "rs", "rs#", "name", "id", "locus"),
    "chromosome": ("chromosome", "chrom", "chr"),
    "position": ("position", "pos", "bp", "cm"),
}
_INDELS = str.maketrans({"+": "I", "-": "D", "0": "ID"})
_PEDIGREE = ["FID", "IID", "PAT", "MAT", "SEX", "PHENOTYPE"]
_HAPMAP = 11  # columns before the first individual


def read_hapmap(path: str | PathLike[str], *, max_missing: float = 0.1) -> Genotypes:
    """Read a HapMap file, as TASSEL and GAPIT use, with two letters or one IUPAC code for a call.

    The count is that of the second allele in the column ``alleles``. Markers with more than two
    alleles are set aside. Missing calls and markers' names are treated as by `read_plink`.

    Parameters
    ----------
    path
        The file, which may be compressed.
    max_missing
        Markers that are missing in a larger share of the subjects are set aside.
    """
    check_reader(path, "read_hapmap")
    words, codes, heads = dict[Any, int](), [], []
    for block in _blocks(path):
        if not block.columns[_HAPMAP - 1 : _HAPMAP].str.lower().str.startswith("qc").any():
            raise ValueError(
                f"A HapMap file has {_HAPMAP} columns from rs# to QCcode before its individuals, "
                f"but {path} starts with {listing(block.columns[:_HAPMAP], _HAPMAP)}."
            )
        cells, indel = (
            block.iloc[:, _HAPMAP:].to_numpy(copy=True),
            block.iloc[:, 1].str.contains("[-+]").to_numpy(bool),
        )
        cells[indel] = np.vectorize(lambda x: x.translate(_INDELS), [object])(cells[indel])
        codes.append(_encode(cells, words))
        heads.append(block.iloc[:, :4].set_axis(["marker", "alleles", *PLACE[1:3]], axis=1).copy())
    places = pd.concat(heads, ignore_index=True).astype("str")
    counted = places.pop("alleles").str.upper().str.translate(_INDELS).str.split("/").str[1]
    calls = _Cells(np.vstack(codes).T, list(words), block.columns[_HAPMAP:])
    return _genotypes(calls, places, ["0", "00"], max_missing, counted.fillna("").tolist())


def read_genotypes(
    table_or_path: Source,
    *,
    positions: Source | None = None,
    markers_in_rows: bool = False,
    missing: Any = None,
    max_missing: float = 0.1,
) -> Genotypes:
    """Read a table of genotypes, with a row for each individual and a column for each marker.

    A call is a count or dosage from 0 to 2; two letters, such as ``AG`` or ``A/G``; one base or
    IUPAC code; or A, H and B as in a cross. Of two letters, the later in the alphabet is counted.
    Missing calls are replaced by the marker's mean.

    Parameters
    ----------
    table_or_path
        A table, or a UTF-8 text file separated by commas, semicolons, tabs or spaces. The labels
        are its first column, or a table's index if that is more than row numbers. PLINK's ``.raw``
        files and R/qtl's csv files, with their map, are read too.
    positions
        A table or file with the columns marker, chromosome and position.
    markers_in_rows
        Whether the rows are the markers. Columns called chromosome and position are then read too.
    missing
        Further codes for a missing call, beside blanks, ``NA``, ``N``, ``NN``, ``U``, ``-``, ``.``,
        9 and -9. If calls are -1, 0 and 1, give ``[-1]`` if that is missing, or ``[]`` if those
        stand for 0, 1 and 2.
    max_missing
        Markers that are missing in a larger share of the subjects are set aside.
    """
    if not isinstance(table_or_path, pd.DataFrame):
        check_reader(table_or_path, "read_genotypes")
    table = _read(table_or_path)
    numbered = table.index.name is None and table.index.equals(pd.RangeIndex(len(table)))
    if numbered or not isinstance(table_or_path, pd.DataFrame):
        table, own_map = _labelled(table)
        positions = own_map if positions is None else positions
    if own := _find(table.columns, ("chromosome", "position")):
        if not markers_in_rows:
            raise ValueError(
                f"The table has the columns {listing(own)}, so its rows look like markers. Pass "
                "markers_in_rows=True."
            )
        if positions is None:
            positions = table[list(own)].assign(marker=table.index)
        table = table.drop(columns=list(own))
    table = table.T if markers_in_rows else table
    places = pd.DataFrame({"marker": to_labels(table.columns), "chromosome": "", "position": ""})
    for blank in np.flatnonzero(places["marker"].isna())[:1]:
        raise ValueError(
            f"Marker number {blank + 1} has no name. The first line must be the header."
        )
    if positions is not None:
        places[PLACE[1:3]] = _places(_read(positions), places["marker"])
    codes = None if missing is None else list(map(_word, np.atleast_1d(missing).tolist()))
    words = dict[Any, int]()
    cells = _Cells(_encode(table.to_numpy(), words), list(words), table.index)
    return _genotypes(cells, places, codes, max_missing)


def _read(source: Source) -> pd.DataFrame:
    """A table as it is, or a file as text."""
    if isinstance(source, pd.DataFrame):
        return source
    table = pd.concat(_blocks(source))
    return table.loc[:, (table.columns != "") | (table.to_numpy() != "").any(axis=0)]


def _blocks(path: str | PathLike[str]) -> Iterator[pd.DataFrame]:
    """A file's lines as text, some thousands at a time, under a header that may repeat a name."""
    options: dict[str, Any] = {"header": None, "dtype": object, "encoding": "utf-8-sig"}
    options |= {"keep_default_na": False, "skipinitialspace": True}
    try:
        lines = pd.read_csv(path, sep="\x1f", nrows=2, quoting=3, **options)[0]
        options["sep"] = next((x for x in "\t,;" if x in lines[0]), r"\s+")
        first, *second = (
            pd.read_csv(StringIO(x), **options).iloc[0].str.strip().tolist() for x in lines
        )
        # R leaves the column of the labels out of its header.
        header = [""] * (list(map(len, second)) == [len(first) + 1]) + first
        for at, block in enumerate(
            pd.read_csv(path, names=range(len(header)), chunksize=5000, **options)
        ):
            rows = block[int(not at) :].set_axis(pd.Index(header, dtype="str"), axis=1)
            yield rows[(rows.to_numpy() != "").any(axis=1)]
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}).") from None
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"{path} is no table with one header line and as many cells in every line: {error}"
        ) from None


class _Cells(NamedTuple):
    """Calls (subject, marker) as the numbers of their `words`."""

    codes: Array
    words: Sequence[Any]
    subjects: pd.Index


def _encode(cells: Array, words: dict[Any, int]) -> Array:
    """The number of each cell among the `words`, which gain any new ones."""
    codes, distinct = pd.factorize(cells.ravel(), use_na_sentinel=False)
    numbers = np.array([words.setdefault(each, len(words)) for each in distinct], dtype=int)
    return numbers.astype(np.min_scalar_type(len(words)))[codes].reshape(cells.shape)


def _word(cell: Any) -> str:
    word = re.sub(r"(?<=\d)\.0*$", "", str(cell).strip().upper())
    return str(word.count("1")) if re.fullmatch("[01][/|][01]", word) else word


def _labelled(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame | None]:
    """The calls, indexed by their labels; and any map that lies under the header."""
    names, places = table.columns.astype("str"), None
    if names[:6].str.lstrip("#").tolist() == _PEDIGREE:
        family, own = (to_labels(table.iloc[:, at]) for at in (0, 1))
        return table.iloc[:, 6:].set_axis(own if own.is_unique else family + "_" + own), None
    if names[:2].tolist() == ["CHR", "SNP"] and "COUNTED" in names:  # the same, transposed
        return table.drop(columns=["(C)M", "COUNTED", "ALT"], errors="ignore").set_index(
            "SNP"
        ), None
    if len(table) > 2 and to_labels(table.iloc[:2, 0]).isna().all():
        # R/qtl has the chromosomes and positions there, which are blank for labels and phenotypes.
        typed = to_labels(table.iloc[0]).notna().to_numpy()
        places = table.iloc[:2, typed].T.set_axis(PLACE[1:3], axis=1)
        named = int((names.str.lower() == "id").argmax())
        table = table.iloc[2:, [named, *np.flatnonzero(typed)]]
    elif (
        table.shape[1] > 2
        and not names[0]
        and to_labels(table.iloc[:, 0]).equals(to_labels(pd.RangeIndex(1, len(table) + 1)))
    ):
        # R writes its row numbers in front of a column of labels.
        second = to_labels(table.iloc[:, 1])
        table = table.iloc[
            :, int(second.is_unique and not second.str.fullmatch(r"[012](\.\d+)?|\D{1,3}").all()) :
        ]
    return table.iloc[:, 1:].set_axis(_first_column(table)), places


def _first_column(table: pd.DataFrame) -> pd.Index:
    labels = pd.Index(to_labels(table.iloc[:, 0]))
    if len(labels) > 6 and labels.nunique() <= 4:
        raise ValueError(
            f"The first column must hold the labels, but {table.columns[0]!r} holds only "
            f"{listing(labels.unique())}."
        )
    return labels


def _find(columns: pd.Index, roles: Sequence[str]) -> dict[str, str]:
    """The first column that has each role, by its usual names."""
    lower = columns.astype("str").str.lower()
    return {x: role for role in roles for x in columns[lower.isin(_COLUMNS[role])][:1]}


def _places(table: pd.DataFrame, markers: pd.Series) -> Array:
    """Each marker's chromosome and position, as text."""
    found = _find(table.columns, list(_COLUMNS))
    table = table[list(found)].rename(columns=found)
    if "chromosome" not in table or "position" not in table:
        raise ValueError(
            f"positions needs the columns marker, chromosome and position, but has only "
            f"{listing(table.columns)} of them."
        )
    names = pd.Index(to_labels(table.get("marker", table.index)))
    if names.has_duplicates and not names.equals(pd.Index(markers)):
        raise ValueError(f"positions lists {listing(names[names.duplicated()])} more than once.")
    rows = np.arange(len(names)) if names.has_duplicates else names.get_indexer(pd.Index(markers))
    if (rows < 0).any():
        raise ValueError(f"positions lacks {listing(markers[rows < 0])}; it has {listing(names)}.")
    return np.column_stack([to_labels(table[x]).fillna("").iloc[rows] for x in PLACE[1:3]])


def _genotypes(
    cells: _Cells,
    places: pd.DataFrame,
    missing: Collection[str] | None,
    max_missing: float,
    counted: Sequence[str] | None = None,
) -> Genotypes:
    """Each distinct word is read once."""
    if not cells.codes.size:
        raise ValueError("The table holds no calls: it needs a header, labels and one more column.")
    codes, words, subjects = (
        cells.codes,
        list(map(_word, cells.words)),
        pd.Index(to_labels(cells.subjects)),
    )
    words = ["" if _NO_CALL.fullmatch(x) or x in (missing or ()) else x for x in words]

    def refuse(word: str, why: str) -> ValueError:
        row, column = np.argwhere(np.isin(codes, np.flatnonzero(np.equal(words, word))))[0]
        where = f"Marker {places['marker'][column]!r} of {subjects[row]!r} is {word!r}"
        return ValueError(
            f"{where}, {why}. Leave out any row or column that holds no calls, write decimals with "
            "a point, and list any code for a missing call in missing=."
        )

    seen = sum(np.bincount(row, minlength=len(words)) for row in codes) + np.zeros(len(words))
    numeric = np.array([bool(_NUMBER.fullmatch(word)) for word in words])
    if seen[numeric].sum() > seen[~numeric & np.not_equal(words, "")].sum():
        for word in (x for x, number in zip(words, numeric, strict=True) if x and not number):
            raise refuse(word, "but the other calls are counts")
        counts, places = _counts(words, missing is None, refuse), places.reindex(columns=PLACE)
        places[PLACE[3:]] = places[PLACE[3:]].astype("str")
        return Genotypes.of_calls(counts[codes], subjects, places, max_missing)
    if cross := not {"B", "H", "AB", "BA", "BB"}.isdisjoint(words) and not {"G", "T"} & set(
        "".join(words)
    ):
        words = [x * (x not in ("C", "D")) for x in words]  # R/qtl's calls that are half known
    pairs = [_letters(word, cross) for word in words]
    for word in (x for x, pair in zip(words, pairs, strict=True) if x and not pair):
        raise refuse(word, "which is no call")
    calls, alleles, unusable = _count_letters(codes, pairs, counted)
    return Genotypes.of_calls(calls, subjects, places.join(alleles), max_missing, unusable)


def _counts(words: Sequence[str], undecided: bool, refuse: Any) -> Array:
    """The count that each word stands for, in the smallest type that holds them."""
    values = np.array([float(word or "nan") for word in words], dtype=np.float32)
    if (values == -1).any() and not (values > 1).any():
        if undecided:
            raise ValueError(
                "The calls are -1, 0 and 1. Pass missing=[-1] if -1 is a missing call, or "
                "missing=[] if they stand for 0, 1 and 2."
            )
        values += 1
    values[values == -1] = np.nan
    for at in np.flatnonzero(np.abs(values - 1) > 1).tolist():
        raise refuse(words[at], "but a count lies between 0 and 2")
    values = np.nan_to_num(values, nan=UNCALLED)
    return values.astype(np.int8) if (values % 1 == 0).all() else values


def _letters(word: str, cross: bool) -> str:
    """A call's two alleles, or nothing if it is none."""
    word = re.sub(r"^(.)[/|: ](.)$", r"\1\2", word)
    if len(word) == 1:
        word = "AB" if cross and word == "H" else _IUPAC.get(word, word * 2)
    return word if re.fullmatch("[ABCGTDI]{2}", word) else ""


def _count_letters(
    codes: Array, pairs: Sequence[str], counted: Sequence[str] | None
) -> tuple[Array, pd.DataFrame, dict[int, str]]:
    """The counts, each marker's counted and other allele, and the markers with more than two."""
    letters = np.array([*sorted(set("".join(pairs))), "0"])  # the last stands for one not seen
    copies = np.array([[pair.count(x) for x in letters] for pair in pairs], dtype=np.int8)
    called = copies.any(axis=1)
    present = np.zeros((codes.shape[1], len(letters)), dtype=bool)
    for part in chunks(codes.shape[1], len(codes) * len(letters)):
        present[part] = copies[codes[:, part]].any(axis=0)
    many, markers = present.sum(axis=1) > 2, np.arange(len(present))
    own = len(letters) - 1 - present[:, ::-1].argmax(axis=1)
    if counted is not None:
        stated = pd.Index(letters).get_indexer(pd.Index(counted))
        own = np.where(present[markers, stated], stated, own)
    present[markers, own], present[:, -1] = False, True
    alleles = pd.DataFrame({"counted": letters[own], "other": letters[present.argmax(axis=1)]})
    calls = np.where(called[:, None], copies, np.int8(UNCALLED))[codes, own]
    return calls, alleles, dict.fromkeys(np.flatnonzero(many).tolist(), "more than two alleles")
