"""Finding the class names and each split's images in a YOLO data set, whose paths are often another machine's."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from .annotations import Split, split_in
from .folders import ImageFolder
from .json_files import naming
from .paths import as_posix, files_under, images_under

NAMES_FILE = "classes.txt"
_NOTHING = ("", "~", "null", "None")
_OTHER_SPELLING = {"val": "valid", "valid": "val"}


class Layout(NamedTuple):
    images: dict[Split, list[str]]
    names: list[str] | None
    has_keypoints: bool = False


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


def _resolve(entry: str, folder: Path, stated_root: str) -> Path | None:
    """Within the data set's own `folder` first: Roboflow writes `../train` for `train`, where another set may be."""
    entry, root = as_posix(entry), as_posix(stated_root)
    if os.path.isabs(entry) and os.path.exists(entry):
        return Path(entry)
    roots = [folder / root, *(folder / own for own in _spellings(root)), folder]
    inside = [own / spelling for spelling in list(_spellings(entry))[:2] for own in roots]
    as_written = [folder / root / entry, folder / entry, Path(root) / entry]
    shortened = [own / spelling for spelling in _spellings(entry) for own in roots]
    return next((Path(os.path.normpath(one)) for one in inside + as_written + shortened if one.exists()), None)


def _images_at(path: Path, folder: ImageFolder) -> list[str]:
    """Those in a folder, or those that a text file lists."""
    if path.is_dir():
        return [f"{as_posix(path)}/{file}" for file in images_under(path)]
    images = []
    for line in filter(None, map(as_posix, read_lines(path))):
        beside = os.path.normpath(os.path.join(path.parent, line))
        images.append(as_posix(beside if os.path.isfile(beside) else folder.find(line)))
    return images


def _as_names(config: Mapping[str, Any], folder: Path) -> list[str] | None:
    names, count = config.get("names", ""), config.get("nc", "")
    if isinstance(names, str):
        names = names_under(folder) if names in _NOTHING else read_names(_resolve(names, folder, "") or Path(names))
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


def _from_config(path: Path, config: Mapping[str, Any], needs_names: bool) -> Layout:
    images: dict[Split, list[str]] = {}
    root, folder = "" if config.get("path") in _NOTHING else str(config.get("path", "")), ImageFolder(path.parent)
    for key, entries in config.items():
        if not key.isalpha() or (split := split_in(key)) is None:
            continue
        for entry in entries if isinstance(entries, list) else [] if entries in _NOTHING else [entries]:
            if found := _resolve(str(entry), path.parent, root):
                images.setdefault(split, []).extend(_images_at(found, folder))
            elif split != "test":  # Exports list one whether or not there is one.
                raise FileNotFoundError(
                    f"{path}: `{key}` is {entry!r}, which is not under {path.parent}, nor under its `path`"
                    + "; its `download` script is never run" * ("download" in config)
                )
    if not images:
        raise ValueError(f"{path} has neither `train` nor `val`; pass the YAML of a YOLO data set, or its folder")
    with naming(f"{path}: `names`"):
        return Layout(images, _as_names(config, path.parent) if needs_names else None, "kpt_shape" in config)


def _from_folder(root: Path, image_folder: Path, needs_names: bool) -> Layout:
    images: dict[Split, list[str]] = {}
    for listing in sorted(root.glob("*.txt")):
        if listing.stem.isalpha() and (split := split_in(listing.stem)):
            images.setdefault(split, []).extend(_images_at(listing, ImageFolder(image_folder)))
    if not images:
        files = images_under(image_folder)
        splits = {folder: split_in(folder) for folder in {file.rpartition("/")[0] for file in files}}
        for file in files:
            split = splits[file.rpartition("/")[0]] if any(splits.values()) else "train"
            if split is not None:
                images.setdefault(split, []).append(f"{as_posix(image_folder)}/{file}")
    return Layout(images, names_under(root) if needs_names else None)


def find_layout(path: Path, image_folder: Path | None, needs_names: bool) -> Layout:
    """That of a data set's YAML or `.data` file, or of its folder, which may hold one."""
    if not path.is_dir():
        return _from_config(path, _read_config(path), needs_names)
    files = [] if image_folder else [file for file in path.iterdir() if file.suffix in (".yaml", ".yml", ".data")]
    configs = {file: _read_config(file) for file in sorted(files) if not file.name.startswith(".")}
    configs = {file: config for file, config in configs.items() if config.keys() & {"train", "val", "valid"}}
    if len(configs) > 1:
        raise ValueError(f"{path} holds {' and '.join(file.name for file in configs)}; pass the one to read")
    if configs:
        return _from_config(*configs.popitem(), needs_names)
    return _from_folder(path, image_folder or path, needs_names)
