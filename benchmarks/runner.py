"""Run a study's jobs in parallel, keep each row as it arrives, and resume after a kill."""

import argparse
import json
import multiprocessing
import resource
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import pandas as pd

RUNS = Path(__file__).parent / "runs"


def options(description: str, count: int, *parts: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--count", type=int, default=count, help="data sets in each cell")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--workers", type=int, default=2)
    if parts:
        parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    found = parser.parse_args()
    found.seeds = range(found.first, found.first + found.count)
    return found


def run(name: str, work: Callable[..., dict], jobs: Iterable[dict], workers: int) -> pd.DataFrame:
    """A row for each job: its arguments and its result. Delete runs/ to start afresh."""
    RUNS.mkdir(exist_ok=True)
    path, wanted = RUNS / f"{name}.jsonl", {json.dumps(job): job for job in jobs}
    lines = path.read_text().splitlines() if path.exists() else []
    done = dict(json.loads(line) for line in lines if line.endswith("}]"))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context) as pool, path.open("a") as file:
        futures = {pool.submit(work, **job): key for key, job in wanted.items() if key not in done}
        for future in as_completed(futures):
            if future.exception():
                pool.shutdown(cancel_futures=True)
            done[futures[future]] = future.result()
            print(
                "\n" + json.dumps([futures[future], future.result()], default=float),
                end="",
                file=file,
                flush=True,
            )
    return pd.DataFrame([job | done[key] for key, job in wanted.items()])


def _with_peak(work: Callable[..., dict], *args: object) -> dict:
    found, whose = work(*args), (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return found | {"peak GB": max(resource.getrusage(who).ru_maxrss for who in whose) / 1e6}


def alone(work: Callable[..., dict], *args: object) -> dict:
    """One job's result and peak memory, from a process of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, work, *args).result()


def percent(hits: pd.Series) -> str:
    """A share with its Monte Carlo standard error."""
    share = hits.astype(float).mean()
    return f"{100 * share:.0f} ± {100 * np.sqrt(share * (1 - share) / len(hits)):.0f}"


def with_error(values: pd.Series) -> str:
    return f"{values.mean():.2f} ± {values.sem():.2f}"


def show(title: str, table: pd.DataFrame) -> None:
    """Print a Markdown table."""
    table = table.reset_index() if any(table.index.names) else table
    rows = [table.columns, ["---"] * table.shape[1], *table.astype(object).to_numpy()]
    cells = [[f"{x:.3g}" if isinstance(x, float) else str(x) for x in row] for row in rows]
    print(f"\n{title}\n", *(f"| {' | '.join(row)} |" for row in cells), sep="\n", flush=True)
