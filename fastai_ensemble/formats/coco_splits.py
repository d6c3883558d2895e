"""Reading a folder with a COCO file for each split, as Roboflow and COCO itself lay them out."""

from pathlib import Path

import numpy as np

from ..messages import warn
from .annotations import AnnotationFile, Split, split_in, split_of_path, without_unions
from .coco import read_coco
from .ids import Id
from .paths import files_under, images_under


def _is_a_list(file: Path) -> bool:
    """As results are."""
    with file.open("rb") as opened:
        return opened.read(1) == b"["


def _annotation_files(root: Path) -> dict[Split, Path]:
    found: dict[Split, list[Path]] = {"train": [], "valid": [], "test": []}
    files = [Path(file) for file in files_under(root, (".json",)) if not _is_a_list(root / file)]
    for file in files:
        if split := split_in(file.stem, may_say_more=True) or split_of_path(file.parent.as_posix()):
            found[split].append(file)
    if len(files) == 1 and not any(found.values()):
        found["train"] = files
    chosen: dict[Split, Path] = {}
    for split, own in found.items():
        # Captions and keypoints lie beside COCO's own boxes, and its test set has none.
        own = [file for file in own if not file.name.startswith(("captions_", "person_keypoints_", "image_info_"))]
        if len(own := without_unions(own)) > 1:
            raise ValueError(f"{root} has both {own[0]} and {own[1]} for the {split} split; pass the file to read")
        if own:
            chosen[split] = own[0]
    if not chosen:
        raise ValueError(
            f"{root} holds no JSON file in a folder, or with a name, such as train or valid; pass the file"
        )
    folders, known = {file.parent for file in chosen.values()}, {file for own in found.values() for file in own}
    names = {file.name for file in chosen.values()}
    if others := [file for file in files if file not in known and (file.parent in folders or file.name in names)]:
        warn(f"{root / others[0]} is named for no split, and is not read")
    return chosen


def _image_folder(root: Path, file: Path, split: Split, given: Path | None) -> Path:
    """The folder that is named for the split, where there is one: two splits may use the same names."""
    for own in file.parents[:-1] if given is None else ():
        if split_in(own.name) and images_under(root / own):
            return root / own
    parents = [given] if given else [root, root / "images"]
    folders = [
        one for parent in parents if parent.is_dir() for one in parent.iterdir() if split_in(one.name, True) == split
    ]
    folders = [one for one in folders if one.is_dir()]
    named = [one for one in folders if file.stem.endswith(one.name)] or folders
    return named[0] if len(named) == 1 else given or root


def _join(parts: dict[Split, AnnotationFile]) -> AnnotationFile:
    names = list(dict.fromkeys(name for part in parts.values() for name in part.names))
    class_of_name = {name: index for index, name in enumerate(names)}
    # Results are scored against the validation file, so its ids go first where the files differ.
    id_of_name: dict[str, Id] = {}
    for split in sorted(parts, key=lambda split: split != "valid"):
        for name, own in zip(parts[split].names, parts[split].category_ids or ()):
            id_of_name.setdefault(name, name if own in id_of_name.values() else own)
    listed = list(parts.values())
    starts = np.cumsum([0, *(len(part.files) for part in listed)]).tolist()
    return AnnotationFile(
        [file for part in listed for file in part.files],
        [size for part in listed for size in part.stated_sizes],
        np.concatenate([part.boxes for part in listed]),
        np.concatenate([part.owners + start for part, start in zip(listed, starts)]),
        np.concatenate([np.array([class_of_name[name] for name in part.names], int)[part.classes] for part in listed]),
        names,
        {name: np.concatenate([part.fields[name] for part in listed]) for name in listed[0].fields},
        [own for part in listed for own in part.image_ids or ()],
        [id_of_name[name] for name in names],
        {split: list(range(start, stop)) for split, start, stop in zip(parts, starts, starts[1:])},
        masks=None if listed[0].masks is None else [mask for part in listed for mask in part.masks or ()],
    )


def read_coco_splits(root: Path, image_folder: Path | None, with_masks: bool = False) -> AnnotationFile:
    """All the splits under `root`, with their classes matched by name. A test split without boxes is left out."""
    parts = {
        split: read_coco(root / file, _image_folder(root, file, split, image_folder), with_masks, keeps_parents=False)
        for split, file in _annotation_files(root).items()
    }
    return _join({split: part for split, part in parts.items() if split != "test" or len(part.boxes)} or parts)
