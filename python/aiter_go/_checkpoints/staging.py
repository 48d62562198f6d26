"""Replaces files of a folder all together, so that an error, Ctrl-C or a kill leaves the old ones or the new.

The work is done in a hidden folder inside, as the folder may be a mount point. That holds the `new` files, the `old`
ones that have left, a `lock` that shows whether its process lives, and, once `new` is complete, the names `leaving`.
"""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

_PREFIX = ".saving-"
_PARTS = {"new", "old", "lock", "leaving", "leaving.part"}


@contextlib.contextmanager
def staged(folder: Path, key: str, leaving: Callable[[Path], set[str]]) -> Iterator[Path]:
    """Yields an empty folder, whose files then replace their namesakes and the names `leaving(that folder)`.

    The file `key` leaves first and arrives last, so that no reader can find a mix. Without it, nothing is replaced.
    """
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))
    new, old = work / "new", work / "old"
    try:
        with (work / "lock").open("a") as lock:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            new.mkdir()
            old.mkdir()
            yield new
            if (new / key).exists():
                _commit(work, (leaving(new) | set(os.listdir(new))) & set(os.listdir(folder)))
                _exchange(folder, work, key)
            shutil.rmtree(old)
    finally:
        if not (old.exists() and any(old.iterdir())):  # what could not be put back must not be deleted
            _discard(work)
        if created and not any(folder.iterdir()):
            folder.rmdir()


def recover(folder: Path, key: str) -> None:
    """Finishes what a killed process had begun to exchange, and deletes what it had only begun to write."""
    for work in folder.glob(f"{_PREFIX}*"):
        if work.is_symlink() or not work.is_dir() or not set(os.listdir(work)) <= _PARTS:
            continue
        with (work / "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            if not (folder / key).exists():
                if (work / "leaving").exists():
                    _exchange(folder, work, key)
                elif any(work.glob("old/*")):  # 0.1.0 kept no list
                    raise OSError(f"a save was killed: move the files of {work / 'old'} back to {folder}")
        _discard(work)


def _discard(work: Path) -> None:
    (work / "leaving").unlink(missing_ok=True)  # first, or half of `new` would pass for the whole
    shutil.rmtree(work)


def _commit(work: Path, leaving: set[str]) -> None:
    part = work / "leaving.part"
    part.write_text(json.dumps(sorted(leaving)))
    for file in [part, *(work / "new").rglob("*")]:
        if file.is_file():
            file.chmod((work / "new").stat().st_mode & 0o666)  # safetensors ignores the umask
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
    part.rename(work / "leaving")


def _exchange(folder: Path, work: Path, key: str) -> None:
    """Goes on from wherever an earlier call was killed."""
    new, old = work / "new", work / "old"
    arriving = sorted(os.listdir(new), key=lambda name: name == key)
    listed = set(json.loads((work / "leaving").read_text()))
    present = sorted(listed & set(os.listdir(folder)) - set(os.listdir(old)), key=lambda name: name != key)
    moves = [(folder / name, old / name) for name in present] + [(new / name, folder / name) for name in arriving]
    started = 0
    try:
        for started, (source, target) in enumerate(moves, 1):  # noqa: B007
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(moves[:started]):
            if not os.path.lexists(source):
                os.replace(target, source)
        raise
