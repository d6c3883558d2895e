"""Finding the class names and each split's images in a YOLO data set, whose paths are often another machine's."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, get_args

import yaml

from ..messages import naming
from .annotations import Split, split_in, split_of_path, without_unions
from .folders import ImageFolder
from .paths import as_posix, files_under, images_under, is_image

NAMES_FILE = "classes.txt"
_NOTHING = ("", "~", "null", "None")
_OTHER_SPELLING = {"val": "valid", "valid": "val"}


class Layout(NamedTuple):
    images: dict[Split, list[str]]
    names: list[str] | None
    has_keypoints: bool
    strays: Sequence[str] = ()
    """The images that are in no split."""


def read_lines(path: Path) -> list[str]:
    with naming(str(path)):
        return [line.strip() for line in path.read_text("utf-8-sig").rstrip().splitlines()]


def read_names(path: Path) -> list[str]:
    """A class on each line."""
    names = read_lines(path)
    if "" in names:
        raise ValueError(f"{path}: line {names.index('') + 1} is empty, which may shift the classes after it")
    return names


def names_under(root: Path) -> list[str] | None:
    """What the files of class names in `root` and its subfolders agree on."""
    files = files_under(root, (NAMES_FILE, ".names", ".labels"))
    found = {file: read_names(root / file) for file in files if Path(file).name == NAMES_FILE or ".txt" not in file}
    for file, names in found.items():
        if names != (first := next(iter(found.items())))[1]:
            raise ValueError(f"{root / first[0]} and {root / file} name the classes differently; pass `classes=`")
    return next(iter(found.values()), None)


def _spellings(entry: str) -> Iterator[str]:
    """`entry` without its `..`, and then with ever fewer folders; but never `images` alone, which all splits share."""
    parts = [part for part in PurePosixPath(entry).parts if part not in ("..", "/")]
    for start in range(max(1, len(parts) - (parts[-1:] == ["images"]))):
        yield "/".join(parts[start:])
        yield "/".join(_OTHER_SPELLING.get(part, part) for part in parts[start:])


def _roots(folder: Path, stated: str) -> list[Path]:
    """Where a `path` may lead. Ultralytics counts it from its own folder, or from a `datasets` beside that."""
    root = as_posix(stated)
    nearby = [own / root for own in (folder / "datasets", folder.parent, folder.parent / "datasets", Path())]
    return [folder / root, *(folder / own for own in _spellings(root)), folder, *(nearby if root else ())]


def _first_found(paths: Iterable[Path]) -> Path | None:
    return next((Path(os.path.normpath(one)) for one in paths if one.exists()), None)


def _inside(entry: str, roots: list[Path]) -> Path | None:
    return _first_found(root / spelling for spelling in list(_spellings(as_posix(entry)))[:2] for root in roots)


def _resolve(entry: str, roots: list[Path], may_go_up: bool = True) -> Path | None:
    """Within the data set first: Roboflow writes `../train` for `train`, where another set may be."""
    entry = as_posix(entry)
    if os.path.isabs(entry) and os.path.exists(entry):
        return Path(entry)
    as_written = [root / entry for root in roots] if may_go_up else []
    return _inside(entry, roots) or _first_found(
        as_written + [root / own for own in _spellings(entry) for root in roots]
    )


def _images_at(path: Path, folder: ImageFolder) -> list[str]:
    """Those in a folder, or those that a text file lists. One that is missing has no stand-in from another split."""
    if path.is_dir():
        return [f"{as_posix(path)}/{file}" for file in images_under(path)]
    images = []
    for line in filter(None, map(as_posix, read_lines(path))):
        beside = as_posix(os.path.normpath(os.path.join(path.parent, line)))
        found = beside if os.path.isfile(beside) else as_posix(folder.find(line))
        images.append(beside if found != beside and are_apart(line, os.path.relpath(found, folder.path)) else found)
    return images


def are_apart(file: str, other: str) -> bool:
    """Whether the folders of two files tell different splits."""
    splits = {split_of_path(as_posix(one).rpartition("/")[0]) for one in (file, other)}
    return len(splits - {None}) > 1


def _as_names(config: Mapping[str, Any], folder: Path) -> list[str] | None:
    names, count = config.get("names", ""), config.get("nc", "")
    if isinstance(names, str):
        names = names_under(folder) if names in _NOTHING else read_names(_resolve(names, [folder]) or Path(names))
    if isinstance(names, dict):
        by_number = {int(number): name for number, name in names.items()}
        names = [by_number.get(number, str(number)) for number in range(max(by_number, default=-1) + 1)]
    if names is None:
        return None if count in _NOTHING else [str(number) for number in range(int(count))]
    if count not in _NOTHING and int(count) != len(names):
        raise ValueError(f"`nc` is {count}, but there are {len(names)} names")
    return [str(name).strip() for name in names]


def _read_config(path: Path) -> dict[str, Any]:
    """A YAML file, or Darknet's `key = value` lines. Every value stays text, so a class may be called `no` or `007`."""
    if path.suffix == ".data":
        return {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in read_lines(path))}
    try:
        config = yaml.load(path.read_bytes(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML: {error}") from None
    return config if isinstance(config, dict) else {}


def _entries(config: Mapping[str, Any]) -> list[tuple[str, Split, str]]:
    """Each folder or list that a config names, with its key and split."""
    return [
        (key, split, str(entry))
        for key, entries in config.items()
        if key.isalpha() and (split := split_in(key))
        for entry in (entries if isinstance(entries, list) else [] if entries in _NOTHING else [entries])
    ]


def _from_config(path: Path, config: Mapping[str, Any], needs_names: bool) -> Layout:
    images: dict[Split, list[str]] = {}
    entry_of_path: dict[Path, str] = {}
    roots = _roots(path.parent, "" if config.get("path") in _NOTHING else str(config.get("path", "")))
    entries = _entries(config)
    # Roboflow lists all three splits, whichever there are, and a `..` that leads to other data if to any.
    is_roboflows = any(entry.startswith("../") and _inside(entry, roots) for _, _, entry in entries)
    for key, split, entry in entries:
        found = _resolve(entry, roots, may_go_up=not is_roboflows)
        if found and PurePosixPath(entry_of_path.setdefault(found, entry)) == PurePosixPath(entry):
            images.setdefault(split, []).extend(_images_at(found, ImageFolder(path.parent)))
        elif split == "train" or (split == "valid" and not is_roboflows):
            raise FileNotFoundError(
                f"{path}: `{key}` is {entry!r}, which is not under {path.parent}, nor under its `path`; correct it or "
                "take it out" + ". Its `download` script is never run" * ("download" in config)
            )
    if not images:
        raise ValueError(f"{path} has neither `train` nor `val`; pass the YAML of a YOLO data set, or its folder")
    with naming(f"{path}: `names`"):
        return Layout(images, _as_names(config, path.parent) if needs_names else None, "kpt_shape" in config)


def _splits_in(root: Path, image_folder: Path) -> dict[Split | None, list[str]]:
    """By the lists in `root`, or else by the folders' names. `None` has the images whose folder tells no split."""
    images: dict[Split | None, list[str]] = {}
    for split in get_args(Split):
        listings = [file for file in sorted(root.glob("*.txt")) if split_in(file.stem) == split]
        # A label file may have such a name too.
        for listing in without_unions([one for one in listings if is_image("".join(read_lines(one)[:1]))]):
            images.setdefault(split, []).extend(_images_at(listing, ImageFolder(image_folder)))
    if images:
        return images
    split_of_folder = cache(split_of_path)
    for file in images_under(image_folder):
        images.setdefault(split_of_folder(file.rpartition("/")[0]), []).append(f"{as_posix(image_folder)}/{file}")
    if images.keys() <= {"train", None}:  # That may be a class.
        return {"train": sorted(file for own in images.values() for file in own)} if images else {}
    return images


def find_layout(path: Path, image_folder: Path | None, needs_names: bool) -> Layout:
    """That of a data set's YAML or `.data` file, or of its folder, which may hold one."""
    if not path.is_dir():
        return _from_config(path, _read_config(path), needs_names)
    files = [] if image_folder else [file for file in path.iterdir() if file.suffix in (".yaml", ".yml", ".data")]
    configs = {file: _read_config(file) for file in sorted(files) if not file.name.startswith(".")}
    whole = {file: config for file, config in configs.items() if _entries(config)}
    if len(whole) > 1:
        raise ValueError(f"{path} holds {' and '.join(file.name for file in whole)}; pass the one to read")
    if whole:
        return _from_config(*whole.popitem(), needs_names)
    config = next((one for one in configs.values() if "names" in one), {})
    splits = _splits_in(path, image_folder or path)
    images = {split: own for split, own in splits.items() if split}
    names = _as_names(config, path) if needs_names else None
    return Layout(images, names, "kpt_shape" in config, splits.get(None, ()))
