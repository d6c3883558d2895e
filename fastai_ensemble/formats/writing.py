"""Writing files so that a failure loses nothing."""

import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path


def write_whole(path: Path, pieces: Iterable[bytes]) -> None:
    """Write beside the file and rename, so that it is either the old one or the new."""
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            file.writelines(pieces)
            if path.exists():  # A new file has nothing to lose, and waiting for the disk is slow.
                file.flush()
                os.fsync(file.fileno())
                shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
