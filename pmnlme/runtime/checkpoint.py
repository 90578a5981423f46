"""Keep the results of finished jobs in a folder, so that killed work can resume."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from pmnlme.runtime.jobs import run_jobs
from pmnlme.runtime.running import Progress, Seed


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A scratch path that replaces `path` once it is whole, and is removed if it is not.

    As when a file is written in place, a link is followed and the permissions stay.
    """
    path = path.resolve()
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".pmnlme-") as folder:
        scratch = Path(folder, "part")
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        if path.exists():
            _copy_access(path, scratch)
        scratch.replace(path)


def _copy_access(old: Path, new: Path) -> None:
    """The group, the owner, the mode and any access list, as far as this user may set them."""
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)) if hasattr(os, "chown") else ():
        with suppress(OSError):
            os.chown(new, owner, group)
    with suppress(PermissionError):  # some network file systems have no modes
        shutil.copystat(old, new)
        os.utime(new)


class Checkpoint:
    """Numbered jobs with their own seeds, whose JSON results are kept in `folder`, if any."""

    def __init__(
        self, folder: str | PathLike[str] | None, identity: Callable[[], str], seed: Seed
    ) -> None:
        self.folder = None if folder is None else Path(folder)
        self._entropy = int(np.random.default_rng(seed).integers(2**62))
        if self.folder is None:
            return
        manifest, wanted = self.folder / "checkpoint.json", identity()
        if not manifest.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            if any(self.folder.glob("job-*.json")):
                raise ValueError(
                    f"{folder} holds results but no checkpoint.json. Use a new folder."
                )
            self._write(manifest, {"format": 1, "identity": wanted, "entropy": self._entropy})
        kept = self._read(manifest)
        if kept.get("identity") != wanted or (
            seed is not None and kept["entropy"] != self._entropy
        ):
            raise ValueError(
                f"The checkpoint in {folder} is from a different model, data, settings or seed. "
                "Use a new folder."
            )
        self._entropy = kept["entropy"]

    def rng(self, *key: int) -> np.random.Generator:
        """The generator of one job or stage, whichever process runs it and when."""
        return np.random.default_rng(np.random.SeedSequence(self._entropy, spawn_key=key))

    def run[Job](
        self,
        work: Callable[[Job], Any],
        jobs: Sequence[Job],
        executor: Executor | None,
        progress: Progress,
        text: str,
    ) -> list[Any]:
        """Each job's result or error. Errors are not kept, so a resumed run tries them again."""
        paths = [self.folder and self.folder / f"job-{at:06}.json" for at in range(len(jobs))]
        results = {at: self._read(path) for at, path in enumerate(paths) if path and path.exists()}
        todo = [at for at in range(len(jobs)) if at not in results]
        for position, result in run_jobs(work, [jobs[at] for at in todo], executor):
            results[todo[position]] = result
            if (path := paths[todo[position]]) and not isinstance(result, Exception):
                self._write(path, result)
            progress.show(text, len(results), len(jobs))
        return [results[at] for at in range(len(jobs))]

    @staticmethod
    def _write(path: Path, content: Any) -> None:
        with atomically(path) as scratch:
            scratch.write_text(json.dumps(content), encoding="utf-8")

    @staticmethod
    def _read(path: Path) -> Any:
        try:
            return json.loads(path.read_text(encoding="utf-8"))
        except ValueError as error:
            raise ValueError(f"{path} is damaged ({error}). Delete it and run again.") from None
