"""Read PLINK and VCF files, and tell which reader a file needs."""

import zlib
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pmnlme.data.genotypes import PLACE, UNCALLED, Genotypes
from pmnlme.data.limits import check_candidates
from pmnlme.runtime.messages import listing

_MISSING = -127  # how bed-reader marks a missing call in int8
# How each kind of file starts. Any other is taken for a table.
_KINDS = {
    (b"l\x1b",): ("a PLINK bed file", "read_plink"),
    (b"##fileformat=vcf", b"#chrom\tpos", b"bcf\x02"): ("a VCF file", "read_vcf"),
    (b"rs#", b"rs\talleles", b"rs.\talleles"): ("a HapMap file", "read_hapmap"),
}
_COUNTS = {"0": 0, "1": 2} | {
    f"{a}{mark}{b}": a + b for a in (0, 1) for b in (0, 1) for mark in "/|"
}


def check_reader(path: str | PathLike[str], reader: str) -> None:
    """Refuse a file that is for another reader, and name that."""
    with Path(path).open("rb") as file:
        start = file.read(4096)
    if start.startswith(b"\x1f\x8b"):
        try:
            start = zlib.decompressobj(31).decompress(start, 40)
        except zlib.error as error:
            raise ValueError(f"{path} is a damaged gzip file ({error}).") from None
    start = start[:40].removeprefix(b"\xef\xbb\xbf").replace(b'"', b"").lower()
    other = (
        ("a table", "read_genotypes")
        if Path(path).suffix not in (".bed", ".bim", ".fam")
        else _KINDS[b"l\x1b",]
    )
    kind, right = next((found for marks, found in _KINDS.items() if start.startswith(marks)), other)
    if right != reader:
        raise ValueError(f"{path} looks like {kind}, so read it with {right}, not {reader}.")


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
    if Path(path).suffix not in (".bim", ".fam") and Path(path).is_file():
        check_reader(path, "read_plink")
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
    places = places[[1, 0, 3, 4, 5]].set_axis(PLACE, axis=1)
    labels = people[1] if people[1].is_unique else people[0] + "_" + people[1]
    subjects = pd.Index(labels, name="subject")
    if subjects.has_duplicates:
        raise ValueError(
            f"{fam} lists {listing(people[1][subjects.duplicated()].unique())} more than once in "
            "a family. Give each its own name in the second field."
        )
    with open_bed(bed, iid_count=len(subjects), sid_count=len(places), num_threads=1) as reader:
        calls = reader.read(dtype="int8")

    calls[calls == _MISSING] = UNCALLED
    return Genotypes.of_calls(calls, subjects, places, max_missing)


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


def read_vcf(path: str | PathLike[str], *, max_missing: float = 0.1) -> Genotypes:
    """Read the calls of a VCF, .vcf.gz or BCF file, with the ``genotypes`` extra.

    The count is that of the ALT allele, and a haploid call counts as a homozygous one. Sites that
    failed a filter or have more than two alleles are set aside. Missing calls and markers' names
    are treated as by `read_plink`.

    Parameters
    ----------
    path
        The file.
    max_missing
        Markers that are missing in a larger share of the subjects are set aside.
    """
    try:
        import pysam
    except ModuleNotFoundError as error:
        raise ImportError(
            "read_vcf needs pysam: install pmnlme with its 'genotypes' extra. On Windows, where "
            "there is none, turn the file into PLINK files."
        ) from error
    check_reader(path, "read_vcf")
    rows, places, reasons, verbosity = [], list[tuple[Any, ...]](), {}, pysam.set_verbosity(0)
    try:
        # An open file is read as a stream, which plain gzip needs.
        with Path(path).open("rb") as file, pysam.VariantFile(file) as sites:  # type: ignore[arg-type]
            subjects = pd.Index(list(sites.header.samples), dtype="str")
            for site in sites:
                alleles = site.alts or (".",)
                places.append((site.id or ".", site.chrom, str(site.pos), alleles[0], site.ref))
                calls = [x.partition(":")[0] for x in str(site).rstrip("\n").split("\t")[9:]]
                rows.append(np.array([_COUNTS.get(x, UNCALLED) for x in calls], np.int8))
                if why := _unusable(site, set(calls)):
                    reasons[len(rows) - 1] = why
                if len(rows) % 10_000 == 0:
                    check_candidates(len(subjects), len(rows))
    except (OSError, TypeError, ValueError) as error:
        if "past the limit" in str(error):
            raise
        where = (
            f"after {places[-1][1]}:{places[-1][2]}" if places else "in its header or first site"
        )
        raise ValueError(
            f"{path} cannot be read {where}. It is cut off, or breaks the VCF format, which allows "
            "no blank line, no byte order mark, no sample named twice and only tabs between fields."
        ) from error
    finally:
        pysam.set_verbosity(verbosity)
    calls_table = np.array(rows, np.int8).reshape(len(rows), len(subjects)).T
    return Genotypes.of_calls(
        calls_table, subjects, pd.DataFrame(places, columns=PLACE), max_missing, reasons
    )


def _unusable(site: Any, calls: set[str]) -> str:
    """Why a site of a VCF file is set aside, if it is."""
    if failed := set(site.filter) - {"PASS"}:
        return f"failed the filter {', '.join(sorted(failed))}"
    if len(site.alts or ()) > 1:
        return "more than two alleles"
    if next(iter(site.format), "") != "GT":
        return "no calls (GT)"
    return "more than two copies" * any("." not in each for each in calls - _COUNTS.keys())
