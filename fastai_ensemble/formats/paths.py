"""Telling which file a name means, when it was written on another machine or from another folder."""

import os
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

File = str | os.PathLike[str]
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".jp2", ".tga", ".avif", ".heic", ".heif"),
)


def as_posix(file: File) -> str:
    """The path with forward slashes, whatever system wrote it."""
    return os.fspath(file).replace("\\", "/")


def is_image(name: str) -> bool:
    return name.strip().lower().endswith(IMAGE_SUFFIXES)


def name_of(file: File) -> str:
    """The path without its folders."""
    return as_posix(file).rpartition("/")[2]


def stem_of(file: File) -> str:
    """The name without its suffix."""
    return os.path.splitext(name_of(file))[0]


def _count_common_folders(paths: Iterable[str]) -> int:
    levels = zip(*(path.split("/")[:-1] for path in paths))
    return sum(1 for _ in takewhile(lambda folders: len(set(folders)) == 1, levels))


def short_names(files: Sequence[File | None]) -> list[str]:
    """Each file's name, or `''` for `None`. Files that share one keep their folders, as far as those differ."""
    paths = ["" if file is None else as_posix(file) for file in files]
    namesakes: dict[str, set[str]] = {}
    for path in paths:
        namesakes.setdefault(name_of(path), set()).add(path)
    n_common = {name: _count_common_folders(group) for name, group in namesakes.items()}
    return [path.split("/", n_common[name_of(path)])[-1] for path in paths]


def _tails(path: str) -> list[tuple[str, ...]]:
    """The path with ever fewer folders. Windows and macOS tell neither case nor the spelling of accents apart."""
    parts = [part for part in unicodedata.normalize("NFC", path).casefold().split("/") if part not in ("", ".")]
    return [tuple(parts[start:]) for start in range(len(parts))]


class FileIndex:
    """Looks paths up among `files`, which may hold `None`, by their name and as many of their folders as agree."""

    def __init__(self, files: Iterable[File | None]) -> None:
        self._of_path: dict[str, list[int]] = {}
        self._of_tail: dict[tuple[str, ...], list[int]] = {}
        self._paths = [None if file is None else as_posix(file) for file in files]
        for position, path in enumerate(self._paths):
            if path is not None:
                self._of_path.setdefault(path, []).append(position)

    def find(self, file: File) -> list[int]:
        """The positions of the files that fit best: none, one, or several that cannot be told apart."""
        path = as_posix(file)
        for spelling in (path, as_posix(os.path.abspath(path))):
            if spelling in self._of_path:
                return self._of_path[spelling]
        if not self._of_tail:
            for known, positions in self._of_path.items():
                for tail in _tails(known):
                    self._of_tail.setdefault(tail, []).extend(positions)
        found = next((self._of_tail[tail] for tail in _tails(path) if tail in self._of_tail), [])
        if len(found) > 1:
            real = os.path.realpath(path)
            return [position for position in found if os.path.realpath(self._paths[position] or "") == real] or found
        return found


def files_under(folder: Path, suffixes: tuple[str, ...]) -> list[str]:
    """The files with these suffixes in `folder` and its subfolders, relative to it and sorted, less the hidden ones."""
    if not folder.is_dir():
        raise FileNotFoundError(f"the folder {folder} does not exist")
    files, seen = [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        seen.add(os.path.realpath(parent))
        unseen = (name for name in folders if os.path.realpath(os.path.join(parent, name)) not in seen)
        folders[:] = [name for name in unseen if not name.startswith((".", "__MACOSX"))]
        inner = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        files += [inner + name for name in names if name.lower().endswith(suffixes) and not name.startswith(".")]
    return sorted(files, key=lambda file: file.split("/"))


def images_under(folder: Path) -> list[str]:
    """`files_under` for images."""
    return files_under(folder, IMAGE_SUFFIXES)
