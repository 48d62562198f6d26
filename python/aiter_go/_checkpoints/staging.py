"""Writes a checkpoint so that a failure leaves the one that was there."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from aiter_go._checkpoints.files import CONFIG, GENERATION_CONFIG, INDEX, MODELOPT_CONFIG


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields an empty folder whose files replace the checkpoint in `folder` if all goes well. Other files stay."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file, expected a folder")
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))  # inside, as `folder` may be a mount point
    new, old = work / "new", work / "old"
    try:
        new.mkdir()
        old.mkdir()
        yield new
        _exchange(folder, new, old)
        shutil.rmtree(old)
    finally:
        if not (old.exists() and any(old.iterdir())):  # what could not be put back must not be deleted
            shutil.rmtree(work)
        if created and not any(folder.iterdir()):
            folder.rmdir()


def _exchange(folder: Path, new: Path, old: Path) -> None:
    """The config leaves first and arrives last, so that no reader can find a mix of two checkpoints."""
    arriving = sorted((file.name for file in new.iterdir()), key=lambda name: name == CONFIG)
    for name in arriving:
        if (new / name).is_file():
            (new / name).chmod(new.stat().st_mode & 0o666)  # safetensors ignores the umask
            with (new / name).open("rb") as file:
                os.fsync(file.fileno())
    stale = {*arriving, MODELOPT_CONFIG, GENERATION_CONFIG, INDEX}
    present = sorted((file.name for file in folder.iterdir()), key=lambda name: name != CONFIG)
    leaving = [name for name in present if name in stale or re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", name)]
    moves = [(folder / name, old / name) for name in leaving] + [(new / name, folder / name) for name in arriving]
    started = 0
    try:
        for started, (source, target) in enumerate(moves, 1):  # noqa: B007
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(moves[:started]):
            if not os.path.lexists(source):
                os.replace(target, source)
        raise
