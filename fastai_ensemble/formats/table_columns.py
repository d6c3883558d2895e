"""Telling what the columns of a table of boxes are from their names. No format is guessed from the values."""

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, get_args

from .boxes import BoxFormat
from .paths import is_image

Column = Hashable
"""A column's name, or its position."""

_FILE = "filename filepath imagepath imagefile imagename imgpath imgname fname path file item imageid imgid image img"
_FILE_AT_LAST = "patientid frame id name"
_CLASS = "classname categoryname labelname class category label name species"
_CLASS_ID = "classid categoryid labelid cls"
_SCORE = "score confidence conf"
_WHOLE_BOX = "bbox box boundingbox bboxes boxes"
_SPLIT = "isvalid isval istrain split set subset dataset phase fold"
_CORNERS = ["xmin ymin xmax ymax", "x0 y0 x1 y1", "x1 y1 x2 y2", "left top right bottom", "xtl ytl xbr ybr"]
_CORNERS += ["minx miny maxx maxy"]
_STARTS = {
    "xywh": ["xmin ymin", "left top", "x1 y1", "x0 y0", "minx miny", "x y"],
    "cxcywh": ["cx cy", "xc yc", "xcenter ycenter", "centerx centery", "xcentre ycentre", "centrex centrey"],
}
_BOXES: list[tuple[list[str], BoxFormat]] = [(names.split(), "xyxy") for names in _CORNERS]
_BOXES += [
    (f"{start} {extent}".split(), box_format)  # type: ignore[misc]
    for box_format, starts in _STARTS.items()
    for start in starts
    for extent in ("w h", "boxwidth boxheight", "width height")
]
_OPEN_IMAGES = ["XMin", "YMin", "XMax", "YMax"]
_FORMATS = "'xyxy' for two corners, 'xywh' for the top left one and the size, 'cxcywh' for the centre and the size"


class Stated(NamedTuple):
    """What the user says of a table. See `DetectionDataLoaders.from_df`."""

    fn_col: Column | None = None
    box_cols: Column | Sequence[Column] | None = None
    label_col: Column | Literal[False] | None = None
    box_format: BoxFormat | None = None
    normalized: bool | None = None
    valid_col: Column | Literal[False] | None = None


class Columns(NamedTuple):
    """The position of each."""

    file: int
    box: list[int]
    """Four in the order of `box_format`, or one that holds all."""
    box_format: BoxFormat
    are_shares: bool
    name: int | None
    class_id: int | None
    score: int | None
    crowd: int | None
    split: int | None
    size: list[int]
    """The image's width and height, or neither."""


def plain_name(name: Column) -> str:
    return re.sub(r"[\W_]", "", str(name)).lower()


class _Header:
    """A table's names. Each column is taken for one thing at most."""

    def __init__(self, names: Sequence[Column]) -> None:
        self.names, self.taken = list(names), set[int]()
        self.plain = [plain_name(name) for name in names]

    def stated(self, column: Column | None, argument: str) -> int | None:
        if column is None or column is False:
            return None
        is_position = type(column) is int and column not in self.names and 0 <= column < len(self.names)
        if not is_position and self.names.count(column) != 1:
            raise ValueError(f"`{argument}` is {column!r}, which is not one of the columns {self.names}")
        self.taken.add(position := column if is_position else self.names.index(column))  # type: ignore[arg-type]
        return position  # type: ignore[return-value]

    def usual(self, names: str) -> int | None:
        """The first of these that it has."""
        free = {name: position for position, name in reversed([*enumerate(self.plain)]) if position not in self.taken}
        position = next((free[name] for name in names.split() if name in free), None)
        self.taken |= {position} if position is not None else set()
        return position

    def box_among(self, positions: Iterable[int]) -> tuple[list[int], BoxFormat] | None:
        """Four of `positions` whose names make a box, in the order of its format."""
        by_name: dict[str, int] = {}
        for position in positions:
            name = re.sub("^b?box", "", self.plain[position])
            is_extent = name in ("width", "height") and name != self.plain[position]  # And not the image's.
            by_name.setdefault("box" + name if is_extent else name, position)
        found = (([by_name[name] for name in names], kind) for names, kind in _BOXES if by_name.keys() >= set(names))
        return next(found, None)


def _box_columns(header: _Header, stated: Stated) -> tuple[list[int], BoxFormat]:
    given, box_format = stated.box_cols, stated.box_format
    if box_format not in (None, *get_args(BoxFormat)):
        raise ValueError(f"`box_format` is {box_format!r}; pass {_FORMATS}, or 'yxyx'")
    listed = [] if given is None else [given] if isinstance(given, str | int) else list(given)  # type: ignore[call-overload]
    box = [position for column in listed if (position := header.stated(column, "box_cols")) is not None]
    if given is not None and len(box) not in (1, 4):
        raise ValueError(f"`box_cols` is {given!r}; pass four columns, or one that holds four numbers")
    named = header.box_among(box or sorted(set(range(len(header.names))) - header.taken))
    is_unclear = named is not None and header.plain[named[0][0]] in ("x", "bboxx", "boxx")
    if named and box_format and (is_unclear or box == []):
        if named[1] != box_format and not (is_unclear and box_format == "cxcywh"):
            names = [header.names[position] for position in named[0]]
            raise ValueError(f"`box_format` is {box_format!r}, but the columns {names} are {named[1]!r}; leave it out")
        box = named[0]
    elif named and not box_format and not (is_unclear and stated.normalized):  # In shares, `x` is often the centre.
        box, box_format = named
    elif not box:
        whole = None if named else header.usual(_WHOLE_BOX)
        box = named[0] if named else [] if whole is None else [whole]
    if not box:
        raise ValueError(f"none of the columns {header.names} is evidently a box; pass `box_cols=` and `box_format=`")
    if box_format is None:
        names = [header.names[position] for position in box]
        raise ValueError(f"the names {names} do not tell how the boxes are written; pass `box_format=`: {_FORMATS}")
    header.taken |= set(box)
    return box, box_format


def _without_header(n_columns: int, stated: Stated) -> Stated:
    """The usual order is the file, the box and the class."""
    if n_columns not in (5, 6) or stated.box_cols is not None:
        return stated
    fn_col = 0 if stated.fn_col is None else stated.fn_col
    label_col = 5 if stated.label_col is None and n_columns == 6 else stated.label_col
    others = [column for column in range(n_columns) if column != fn_col and (label_col is False or column != label_col)]
    return stated._replace(fn_col=fn_col, box_cols=others[:4], label_col=label_col)


def find_columns(names: Sequence[Column], first_row: Sequence[object], stated: Stated) -> Columns:
    """What is `stated`, and the rest by the usual names. `first_row` tells a column of names from one of ids."""
    header = _Header(names)
    stated = _without_header(len(names), stated) if list(names) == list(range(len(names))) else stated
    file, split = header.stated(stated.fn_col, "fn_col"), header.stated(stated.valid_col, "valid_col")
    name, cells = header.stated(stated.label_col, "label_col"), dict(zip(header.plain, map(str, first_row)))
    box, box_format = _box_columns(header, stated)
    of_files = sorted(f"{_FILE} {_FILE_AT_LAST}".split(), key=lambda own: not is_image(cells.get(own, "")))
    if (file := header.usual(" ".join(of_files)) if file is None else file) is None:
        raise ValueError(f"none of the columns {header.names} evidently names the images; pass `fn_col=`")
    class_id = None
    if stated.label_col is None:
        of_classes = sorted(_CLASS.split(), key=lambda own: cells.get(own, "").isdecimal())
        name, class_id = header.usual(" ".join(of_classes)), header.usual(_CLASS_ID)
    is_open_images = [names[position] for position in box] == _OPEN_IMAGES
    size = [header.usual(f"image{side} img{side} {side}") for side in ("width", "height")]
    return Columns(
        file,
        box,
        box_format,
        is_open_images if stated.normalized is None else stated.normalized,
        class_id if name is None else name,
        None if name is None else class_id,
        header.usual(_SCORE),
        header.usual("iscrowd isgroupof crowd"),
        header.usual(_SPLIT) if stated.valid_col is None else split,
        [] if None in size else size,  # type: ignore[arg-type]
    )
