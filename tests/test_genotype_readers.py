"""One panel, in every form that genotypes come in."""

import gzip

import numpy as np
import pandas as pd
import pytest
from bed_reader import to_bed

import pmnlme as nl

CALLS = np.random.default_rng(0).integers(0, 3, (12, 4)).astype(float)
CALLS[3, 1] = np.nan
LINES, NAMES = [f"line {at}" for at in range(12)], ["s1", "s 2", "s3", "s4"]
MAP = pd.DataFrame({"SNP": NAMES, "Chr": ["1", "1", "2", "X"], "Pos": [10, 20, 5, 7]})
HEADER = "##fileformat=VCFv4.2\n#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\t"


def spelt(*words):
    return np.array(words)[np.nan_to_num(CALLS, nan=3).astype(int)]


def vcf(*more):
    calls = np.char.add(spelt("0/0", "1|0", "1/1", "./."), ":9").T
    sites = [
        "\t".join([chromosome, str(position), name, "A", "G", ".", "PASS", ".", "GT:DP", *own])
        for (name, chromosome, position), own in zip(MAP.to_numpy(), calls, strict=True)
    ]
    return HEADER + "\n".join(["\t".join(LINES), *sites, *more, ""])


def hapmap(*words):
    head = "rs# alleles chrom pos strand assembly# center protLSID assayLSID panelLSID QCcode"
    rows = [[x, "A/G", y, z, "+", *["NA"] * 6] for x, y, z in MAP.to_numpy()]
    return pd.DataFrame(np.hstack([rows, spelt(*words).T]), columns=[*head.split(), *LINES])


def assert_is_the_panel(found, alleles=("G", "A")):
    np.testing.assert_allclose(
        found.table, np.where(np.isnan(CALLS), np.nanmean(CALLS, 0), CALLS), 1e-6
    )
    assert list(found.table.index) == LINES and list(found.table.columns) == NAMES
    assert (
        found.markers.to_numpy().tolist()
        == MAP.iloc[:, 1:].assign(n=[0, 1, 0, 0]).to_numpy().tolist()
    )
    assert found.alleles.dropna().to_numpy().tolist() == [list(alleles)] * 4 * bool(alleles)


@pytest.mark.parametrize("name", ["panel.vcf", "panel.vcf.gz"])
def test_vcf(name, tmp_path):
    unusable = {
        "three": "X\t8\tthree\tA\tG,T\t.\t.\t.\tGT" + "\t0/2" * 12,
        "poor": "X\t9\tpoor\tA\tG\t.\tq10\t.\tGT" + "\t0/1" * 12,
        "four": "X\t10\tfour\tA\tG\t.\t.\t.\tGT" + "\t0/1/1/1" * 12,
        "X:11": "X\t11\t.\tA\tG\t.\t.\t.\tGT" + "\t./1" * 12,
    }
    text = vcf(*unusable.values()).encode()
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    found = nl.read_vcf(tmp_path / name)
    assert_is_the_panel(found)
    assert {key: why.split()[-1] for key, why in found.set_aside.items()} == dict(
        zip(unusable, ["alleles", "q10", "copies", "subjects"], strict=True)
    )
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-14])
    with pytest.raises(ValueError, match="cut off"):
        nl.read_vcf(tmp_path / name)


@pytest.mark.parametrize("words", [("AA", "AG", "GG", "NN"), ("A", "R", "G", "AN")])
def test_hapmap(words, tmp_path):
    hapmap(*words).to_csv(tmp_path / "panel.hmp.txt.gz", sep="\t", index=False)
    assert_is_the_panel(nl.read_hapmap(tmp_path / "panel.hmp.txt.gz"))


@pytest.mark.parametrize(
    ("words", "alleles", "missing"),
    [
        (("0", "1", "2", "NA"), (), None),
        (("0.0", "1.0", "2.0", ""), (), None),
        (("0", "1", "2", "-1"), (), None),
        (("0/0", "1|0", "1/1", "./."), (), None),
        (("0", "1", "2", "5"), (), [5]),
        (("-1", "0", "1", "-9"), (), []),
        (("A", "H", "B", "-"), ("B", "A"), None),
        (("aa", "ga", "gg", "--"), ("G", "A"), None),
        (("A/A", "A|G", "G/G", "./."), ("G", "A"), None),
    ],
)
def test_tables(words, alleles, missing, tmp_path):
    table, path = pd.DataFrame(spelt(*words), LINES, NAMES), tmp_path / "panel.csv"
    assert_is_the_panel(nl.read_genotypes(table, positions=MAP[::-1], missing=missing), alleles)
    table.to_csv(path, sep=";", encoding="utf-8-sig")
    assert_is_the_panel(nl.read_genotypes(path, positions=MAP, missing=missing), alleles)
    MAP.join(table.T, on="SNP").to_csv(path, index=False)
    assert_is_the_panel(nl.read_genotypes(path, markers_in_rows=True, missing=missing), alleles)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pd.DataFrame(spelt("-1", "0", "1", "0"), LINES), r"missing=\[-1\]"),
        (pd.DataFrame(spelt("0", "1", "2", "3"), LINES, NAMES), "'s 2' of 'line 3' is '3'"),
        (pd.DataFrame(spelt("0", "1", "2", "AA"), LINES), "other calls are counts"),
        (pd.DataFrame(spelt("AA", "AG", "GG", "fail"), LINES), "'FAIL', which is no call"),
        (pd.DataFrame(CALLS), "first column must hold the labels"),
        (pd.DataFrame(CALLS, ["a"] * 12), "label of its own"),
        (MAP.assign(one="AA"), "markers_in_rows=True"),
    ],
)
def test_an_unclear_table_is_refused(table, message):
    with pytest.raises(ValueError, match=message):
        nl.read_genotypes(table)


def test_a_file_of_another_kind_names_its_reader(tmp_path):
    files = {"vcf": "a.vcf", "hapmap": "b.txt", "genotypes": "c.csv", "plink": "d.bed"}
    (tmp_path / "a.vcf").write_text(vcf())
    hapmap("AA", "AG", "GG", "NN").to_csv(tmp_path / "b.txt", sep="\t", index=False)
    pd.DataFrame(CALLS, LINES).to_csv(tmp_path / "c.csv")
    to_bed(tmp_path / "d.bed", CALLS)
    for right, name in files.items():
        for wrong in files.keys() - {right}:
            with pytest.raises(ValueError, match=f"read it with read_{right}, not read_{wrong}"):
                getattr(nl, f"read_{wrong}")(tmp_path / name)


def test_bcf_indels_and_tables_as_r_writes_them(tmp_path):
    import pysam

    declared = "".join(f"##contig=<ID={x}>\n" for x in "12X")
    declared += "".join(
        f'##FORMAT=<ID={x},Number=1,Type=String,Description="">\n' for x in ("GT", "DP")
    )
    (tmp_path / "a.vcf").write_text(vcf().replace("#CHROM", declared + "#CHROM"))
    with (
        pysam.VariantFile(tmp_path / "a.vcf") as text,
        pysam.VariantFile(tmp_path / "a.bcf", "wb", header=text.header) as binary,
    ):
        for site in text:
            binary.write(site)
    assert_is_the_panel(nl.read_vcf(tmp_path / "a.bcf"))
    for words in (("--", "+-", "++", "NN"), ("-", "0", "+", "N")):
        hapmap(*words).assign(alleles="-/+").to_csv(tmp_path / "b.txt", sep="\t", index=False)
        assert_is_the_panel(nl.read_hapmap(tmp_path / "b.txt"), ("I", "D"))
    pd.DataFrame(CALLS, LINES, NAMES).to_csv(
        tmp_path / "c.txt", sep=" ", index_label=False, na_rep="NA"
    )
    assert_is_the_panel(nl.read_genotypes(tmp_path / "c.txt", positions=MAP), ())


def test_numbered_labels_repeated_names_and_codes_of_any_type():
    calls = pd.DataFrame({"id": [1, 2, 3, 4], "m": [0, 1, -1, 1], "n": [0.5, 0, 0, 1]}).set_index(
        "id"
    )
    found = nl.read_genotypes(
        calls.set_axis(["m", "m"], axis=1), missing=[-1, np.nan], max_missing=0.5
    )
    assert list(found.table.index) == list("1234") and list(found.table.columns) == ["m", "m:2"]
    np.testing.assert_allclose(found.table["m"], [0, 1, 2 / 3, 1])


def test_tables_of_plink_r_and_r_qtl(tmp_path):
    path, table = tmp_path / "panel.txt", pd.DataFrame(CALLS, columns=NAMES)
    pedigree = pd.DataFrame({"FID": 1, "IID": LINES, "PAT": 0, "MAT": 0, "SEX": 1, "PHENOTYPE": 2})
    pedigree.join(table).to_csv(path, sep="\t", index=False, na_rep="NA")
    assert_is_the_panel(nl.read_genotypes(path, positions=MAP), ())
    pd.DataFrame({"line": LINES}).join(table).set_axis(range(1, 13)).to_csv(path)
    assert_is_the_panel(nl.read_genotypes(path, positions=MAP), ())
    rows = np.vstack([MAP[["Chr", "Pos"]].T, spelt("A", "H", "B", "C")])
    others = pd.DataFrame({"height": ["", "", *range(12)], "id": ["", "", *LINES]})
    others.join(pd.DataFrame(rows, columns=NAMES)).to_csv(path, index=False)
    assert_is_the_panel(nl.read_genotypes(path), ("B", "A"))
