"""Writing a file so that its path holds the whole old or the whole new contents, whatever happens."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nbkit.errors import FileError
from nbkit.files._stamp import explain_os_errors


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path beside `path`, which durably takes its place if the block ends without an error."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise FileError(f"cannot write '{path}': it is a folder. Give the name of a file.")
    scratch = target.with_name(f".{target.name[:48]}.{secrets.token_hex(4)}.partial")
    with explain_os_errors("write", path):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            sync_file(scratch)
            with suppress(FileNotFoundError):
                shutil.copymode(target, scratch)
            os.replace(scratch, target)
            sync_folder(target.parent)
        finally:
            scratch.unlink(missing_ok=True)


def sync_file(path: Path) -> None:
    with open(path, "rb+") as file:
        os.fsync(file.fileno())


def sync_folder(path: Path) -> None:
    """Make a rename durable. Windows and some network disks cannot, and there is nothing else to try."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
