"""Run independent jobs in this process or on any executor, with the same results."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, as_completed
from functools import lru_cache
from typing import Any

import cloudpickle

from pmnlme.runtime.running import running


def run_jobs[Job, Result](
    work: Callable[[Job], Result], jobs: Sequence[Job], executor: Executor | None
) -> Iterator[tuple[int, Result | Exception]]:
    """Yield each job's position and its result or error, as they finish.

    Jobs that have not started are cancelled when the caller stops, as on an interrupt.
    """
    if executor is None:
        for index, job in enumerate(jobs):
            yield index, _attempt(work, job)
        return
    if not isinstance(executor, Executor):
        raise ValueError(
            "executor must be a concurrent.futures.Executor, such as ProcessPoolExecutor() or "
            f"Client().get_executor(), not {type(executor).__name__}."
        )
    shared, futures = cloudpickle.dumps(work), {}
    try:
        for index, job in enumerate(jobs):
            futures[executor.submit(_in_worker, shared, cloudpickle.dumps(job))] = index
        for future in as_completed(futures):
            error = future.exception()
            yield (
                futures[future],
                error if isinstance(error, Exception) else cloudpickle.loads(future.result()),
            )
    finally:
        for future in futures:
            future.cancel()


def _attempt[Job, Result](work: Callable[[Job], Result], job: Job) -> Result | Exception:
    try:
        return work(job)
    except Exception as error:
        return error


@lru_cache(maxsize=1)
def _load(shared: bytes) -> Any:
    return cloudpickle.loads(shared)


def _in_worker(shared: bytes, job: bytes) -> bytes:
    with running():
        return cloudpickle.dumps(_attempt(_load(shared), cloudpickle.loads(job)))


def describe(error: BaseException) -> str:
    """An error as one line of a table."""
    return f"{type(error).__name__}: {error}"
