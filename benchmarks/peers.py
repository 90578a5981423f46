"""Time pmnlme and the R packages that are installed, in one run. Rscript must be on the PATH."""

import os
import subprocess
from importlib.resources import files
from pathlib import Path

import pandas as pd

import pmnlme as nl
from benchmarks import reference
from benchmarks.runner import show
from benchmarks.speed import seconds

if __name__ == "__main__":
    command = [
        "Rscript",
        str(Path(__file__).with_suffix(".R")),
        str(files("pmnlme.data") / "datasets"),
    ]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    printed = subprocess.run(
        command, env=one_thread, capture_output=True, text=True, check=True
    ).stdout
    rows = [line.split("|")[:4] for line in printed.splitlines() if line.count("|") == 4]
    for job in ("theophylline", "phenobarbital"):
        times = [
            seconds(lambda job=job: nl.fit(getattr(reference, job)(), progressbar=False))
            for _ in range(2)
        ]
        rows.append(["pmnlme", job, *times])
    show(
        "Seconds to build and fit",
        pd.DataFrame(rows, columns=["tool", "data", "first call", "second call"]),
    )
