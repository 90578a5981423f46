import multiprocessing
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from bed_reader import to_bed

import pmnlme as nl
from benchmarks.scale import chromosomes
from examples.select_markers import simulate_trial, trial_model
from pmnlme.selection import scan as scanning
from tests.helpers import QUIET, fit, linear, linear_model


@cache
def trial():
    scores, markers, true = simulate_trial(3, varieties=100, count=630, effects=(2.5, -2))
    return trial_model(scores[scores["day"] % 4 == 0], markers), chromosomes(markers), true


@cache
def serial():
    return nl.scan(*trial()[:2], **QUIET)


def assert_same(selection):
    for name in ("table", "groups"):
        pd.testing.assert_frame_equal(
            getattr(selection, name), getattr(serial(), name), check_exact=True
        )
    pd.testing.assert_series_equal(selection.inclusion, serial().inclusion, check_exact=True)


@pytest.fixture
def plink(tmp_path):
    calls = np.random.default_rng(0).integers(0, 3, (21, 6)).astype(np.float32)
    calls[:2, 1], calls[:9, 4] = np.nan, np.nan
    properties = {
        "iid": [f"v{at}" for at in range(21)],
        "sid": ["a", "b", ".", "AX/89", "e", "NA"],
        "chromosome": list("11122X"),
        "bp_position": range(10, 70, 10),
    }
    to_bed(tmp_path / "panel.v2.bed", calls, properties)
    return tmp_path / "panel.v2", calls


def test_plink_files_are_read_and_imputed(plink):
    prefix, calls = plink
    found = nl.read_plink(prefix)
    assert list(found.table.columns) == ["a", "b", "1:30", "AX/89", "NA"] and list(
        found.set_aside
    ) == ["e"]
    np.testing.assert_allclose(
        found.table,
        np.delete(np.where(np.isnan(calls), np.nanmean(calls, axis=0), calls), 4, axis=1),
        rtol=1e-6,
    )
    assert (
        found.markers.loc["b"].tolist() == ["1", 20, 2]
        and found.markers.loc["NA", "chromosome"] == "X"
    )
    assert nl.read_plink(f"{prefix}.bed", max_missing=0).table.dtypes.eq(np.int8).all()


def test_a_cut_off_bed_file_is_refused(plink):
    bed = Path(f"{plink[0]}.bed")
    bed.write_bytes(bed.read_bytes()[:-3])
    with pytest.raises(ValueError, match="cut off"):
        nl.read_plink(bed)


@pytest.mark.parametrize("shape", [(20, 50), (50, 8)])
def test_principal_components_match_the_svd(shape):
    values = np.random.default_rng(0).integers(0, 3, shape)
    axes = np.linalg.svd((values - values.mean(axis=0)) / values.std(axis=0))[0][:, :3]
    np.testing.assert_allclose(
        np.abs(nl.principal_components(pd.DataFrame(values), 3)),
        np.abs(axes) * np.sqrt(shape[0]),
        atol=1e-6,
    )


def test_scan_finds_the_markers_and_counts_the_whole_search():
    model, _, true = trial()
    assert serial().selected == {"midpoint": true} and len(serial().groups) == 21
    assert serial().criterion == pytest.approx(nl.select(model, **QUIET).criterion, abs=0.1)
    single = serial().table.query("size == 1")
    np.testing.assert_allclose(single["ebic"] + 2 * single["loglik"], np.log(100) + 2 * np.log(630))


def test_a_failed_group_is_reported_and_the_rest_kept(monkeypatch):
    select_group = scanning._select_group

    def failing(model, settings, base, group):
        if "snp0000" in group.designs[0].terms:
            raise MemoryError("too large")
        return select_group(model, settings, base, group)

    monkeypatch.setattr(scanning, "_select_group", failing)
    with pytest.warns(UserWarning, match="Groups '1' failed"):
        selection = nl.scan(*trial()[:2], **QUIET)
    assert selection.groups.loc["1", "error"] == "MemoryError: too large"
    pd.testing.assert_frame_equal(selection.groups[1:], serial().groups[1:])


def test_every_candidate_needs_a_group():
    with pytest.raises(ValueError, match="no group for 'snp0000'"):
        nl.scan(trial()[0], trial()[1][1:])


def test_a_killed_scan_resumes(tmp_path):
    program = (
        "import sys, pmnlme as nl, tests.test_genome as t; "
        "nl.scan(*t.trial()[:2], checkpoint=sys.argv[1], random_seed=1)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program, tmp_path], cwd=Path(__file__).parents[1]
    ) as process:
        while len(list(tmp_path.glob("job-*"))) < 8 and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("job-*")}
    assert 8 <= len(kept) < 21
    model, by, _ = trial()
    assert_same(nl.scan(model, by, checkpoint=tmp_path, **QUIET))
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    for other, groups in (
        (model.replace(template=model.template.replace(asymptote=101)), by),
        (model, by // 2),
    ):
        with pytest.raises(ValueError, match="different model"):
            nl.scan(other, groups, checkpoint=tmp_path, **QUIET)


def test_a_bootstrap_resumes_even_without_a_seed(tmp_path):
    result = fit(linear_model(*linear(0)))
    whole = nl.bootstrap(result, replicates=6, checkpoint=tmp_path, progressbar=False)
    (tmp_path / "job-000004.json").unlink()
    assert nl.bootstrap(
        result, replicates=6, checkpoint=tmp_path, progressbar=False
    ).replicates.equals(whole.replicates)
    with pytest.raises(ValueError, match="different model"):
        nl.bootstrap(fit(linear_model(*linear(1))), replicates=6, checkpoint=tmp_path)


def assert_same_with_a_local_template(executor):
    local = nl.template(a=nl.Param(1), b=nl.Param(1))(lambda time, a, b: a + b * time)
    model = linear_model(*linear(0), local, candidates={"a": ["x0", "x1"]})
    here, there = (nl.stepwise(model, executor=each, **QUIET) for each in (None, executor))
    pd.testing.assert_frame_equal(here.table, there.table, check_exact=True)
    here, there = (
        nl.bootstrap(here.best, replicates=4, executor=each, **QUIET) for each in (None, executor)
    )
    assert here.replicates.equals(there.replicates) and not there.failures


def test_process_pool():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert_same_with_a_local_template(pool)
        assert_same(nl.scan(*trial()[:2], executor=pool, **QUIET))


def test_dask_scan_survives_a_killed_worker(tmp_path):
    import psutil
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        assert_same_with_a_local_template(client.get_executor())
        victim, done_at_kill = psutil.Process(cluster.workers[0].pid), []

        def kill_midway():
            deadline = time.monotonic() + 120
            while len(list(tmp_path.glob("job-*"))) < 3 and time.monotonic() < deadline:
                time.sleep(0.01)
            victim.kill()
            done_at_kill.append(len(list(tmp_path.glob("job-*"))))

        threading.Thread(target=kill_midway, daemon=True).start()
        assert_same(
            nl.scan(*trial()[:2], executor=client.get_executor(), checkpoint=tmp_path, **QUIET)
        )
    assert done_at_kill[0] < 21
