"""Writing a file so that a kill or a full disk leaves no half of it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which then replaces `path` whole or not at all.

    The draft lies beside it, as a rename cannot cross file systems.
    """
    draft = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        draft.replace(path)
    except OSError as error:
        kept = " The previous one is whole." if path.exists() else ""
        raise OSError(f"Could not write {path}: {error.strerror or error}.{kept}") from error
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def writing_atomically(path: Path) -> Iterator[BinaryIO]:
    """As `replacing`, and on the disk when the block ends."""
    with replacing(path) as draft, draft.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_atomically(path: Path, content: bytes) -> None:
    with writing_atomically(path) as file:
        file.write(content)
