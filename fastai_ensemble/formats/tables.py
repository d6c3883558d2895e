"""Reading a table with a row for each box."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..geometry import Size
from ..messages import naming, warn
from .annotations import AnnotationFile, Split, as_class_name, as_stated_size, split_in
from .boxes import Place, check_corners, check_scores, check_shares, to_corners
from .csv_files import CsvFile, from_cell
from .folders import ImageFolder
from .ids import Id, id_key
from .table_columns import Columns, Stated, find_columns, plain_name

ONLY_CLASS = "object"
_MOST_UNNAMED_CLASSES = 100
_MISSING = ["", "nan", "na", "n/a", "none", "null", "-"]
_BRACKETS = str.maketrans("[](),;", " " * 6)
_WHOLE_NUMBER = re.compile(r"^(\d+)\.0$")
_FLAGS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


class Table(NamedTuple):
    """A table, with what its columns are."""

    rows: pd.DataFrame
    columns: Columns
    where: str
    """What stands before a row's index in an error."""
    has_decimal_commas: bool = False

    def column(self, position: int) -> pd.Series:
        return self.rows.iloc[:, position]

    def place(self, row: int) -> str:
        return f"{self.where} {self.rows.index[row]}"

    def take(self, rows: np.ndarray) -> Table:
        return self if rows.all() else self._replace(rows=self.rows[rows])

    def numbers(self, position: int) -> np.ndarray:
        """NaN for an empty cell."""
        column = self.column(position)
        if pd.api.types.is_numeric_dtype(column):
            return column.to_numpy(float, na_value=np.nan)
        text = column.astype(str).fillna("").str.strip()
        dotted = text[text.str.contains(".", regex=False)]
        if 0 < len(dotted) < text.str.len().gt(0).sum() and dotted.str.fullmatch(r"[1-9]\d{0,2}\.\d{3}").all():
            raise ValueError(
                f"{self.where} {dotted.index[0]}: the point in {dotted.iloc[0]!r} may group thousands; take it out"
            )
        if dotted.empty and (self.has_decimal_commas or text.str.contains(r",(?!\d{3}$)").any()):
            text = text.str.replace(",", ".")
        numbers = pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)
        if (is_odd := np.isnan(numbers) & ~text.str.lower().isin(_MISSING).to_numpy()).any():
            row = int(is_odd.argmax())
            raise ValueError(
                f"{self.place(row)}: {str(column.name)!r} is {column.iloc[row]!r}, which is no plain number"
            )
        return numbers

    def texts(self, position: int, what: str) -> tuple[np.ndarray, list[str]]:
        """The distinct texts in a column that has no gap, and each row's index among them."""
        codes, values = pd.factorize(self.column(position))
        plain = (one.item() if isinstance(one, np.generic) else one for one in values)
        texts = [from_cell((id_key(one) if isinstance(one, float) else str(one)).strip()) for one in plain]
        joined, distinct = pd.factorize(np.array([*texts, ""], object))
        if (is_empty := (codes := joined[codes]) == joined[-1]).any():
            raise ValueError(f"{self.place(int(is_empty.argmax()))} has no {what} in {self.column(position).name!r}")
        return codes, distinct.tolist()[:-1]


def as_table(rows: pd.DataFrame, stated: Stated) -> Table:
    if not isinstance(rows, pd.DataFrame):
        raise TypeError(f"`df` is a {type(rows).__name__}; pass a pandas `DataFrame`, or a file to `from_csv`")
    rows = rows.reset_index() if any(name and name not in rows for name in rows.index.names) else rows
    columns = find_columns(list(rows.columns), rows.iloc[0].tolist() if len(rows) else [], stated)
    return Table(rows, columns, "the row").take(rows.notna().any(axis=1).to_numpy())


def read_table(file: CsvFile, stated: Stated) -> Table:
    with naming(str(file.path)):
        columns = find_columns(file.names, file.first_row, stated)
    # Where semicolons part the cells, points and commas may mean the opposite.
    texts = range(len(file.names)) if file.delimiter == ";" else (columns.file, columns.name)
    rows = file.read(one for one in texts if one is not None)
    return Table(rows, columns, f"{file.path}: row", file.delimiter == ";").take(rows.notna().any(axis=1).to_numpy())


def _whole_boxes(table: Table) -> np.ndarray:
    """`[N, 4]` from a column of lists, or of text such as `[1, 2, 3, 4]`."""
    boxes: list[object] = []
    with naming(lambda: f"{table.place(len(boxes) // 4)}: the box {cell!r}"):
        for cell in table.column(table.columns.box[0]).tolist():
            words = cell.translate(_BRACKETS).split() if isinstance(cell, str) else cell if np.ndim(cell) else []
            words = [cell] if isinstance(cell, dict) else words
            if len(words) not in (0, 4) and str(cell).strip().lower() not in _MISSING:
                raise ValueError("it must be four numbers, and each box a row of its own")
            boxes += [*map(float, words)] if len(words) == 4 else [np.nan] * 4
    return np.array(boxes, float).reshape(-1, 4)


def read_boxes(table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Whether each row has a box, and the `[N, 4]` corners of those. A row without stands for an empty image."""
    columns = table.columns
    values = _whole_boxes(table) if len(columns.box) == 1 else np.column_stack([*map(table.numbers, columns.box)])
    is_gap = np.isnan(values)
    if (is_partial := is_gap.any(1) & ~is_gap.all(1)).any():
        raise ValueError(f"{table.place(int(is_partial.argmax()))} has only a part of a box")
    stand_ins = [[0] * 4, [-1] * 4] + [[0, 0, 1, 1]] * (not columns.are_shares)
    has_box = ~is_gap[:, 0] & ~np.any([(values == one).all(1) for one in stand_ins], 0)
    corners, place = to_corners(values[has_box], columns.box_format), table.take(has_box).place
    check_corners(corners, place)
    if columns.are_shares:
        check_shares(corners, place, "for pixels, pass `normalized=False`")
    return has_box, corners


def _one_per_image(values: np.ndarray, owners: np.ndarray, what: str, place: Place) -> np.ndarray:
    """Each image's value, on which its rows must agree."""
    first = values[np.unique(owners, return_index=True)[1]]
    if (differs := (first[owners] != values).reshape(len(values), -1).any(1)).any():
        raise ValueError(f"{place(int(differs.argmax()))} gives its image another {what} than an earlier row does")
    return first


def read_sizes(table: Table, owners: np.ndarray) -> list[Size | None]:
    """Each image's stated size."""
    if not table.columns.size or not len(owners):
        return [None] * (owners.max(initial=-1) + 1)
    sides = pd.DataFrame({side: table.numbers(side) for side in table.columns.size})
    sides = sides.fillna(sides.groupby(owners).transform("first")).fillna(0).to_numpy()
    sides = _one_per_image(sides, owners, "width or height", table.place)
    with naming(f"{table.where}s of a width or a height"):
        return [as_stated_size(*own) for own in sides.tolist()]


def read_scores(table: Table) -> np.ndarray | None:
    if table.columns.score is None:
        return None
    check_scores(scores := table.numbers(table.columns.score), table.place)
    return scores


def _natural(name: str) -> tuple[bool, float, str]:
    is_number = bool(re.fullmatch(r"-?\d+", name))
    return not is_number, float(name) if is_number else 0, name


def _check_no_class_is_left(table: Table, owners: np.ndarray) -> None:
    """A column of another name may hold the classes, which must not silently become one."""
    columns = table.columns
    used = {columns.file, columns.score, columns.crowd, columns.split, *columns.box, *columns.size}
    for position in set(range(table.rows.shape[1])) - used:
        column = table.column(position)
        codes, values = pd.factorize(column.astype(str))
        numbers = pd.to_numeric(pd.Series(values), errors="coerce")
        is_number, is_an_id = numbers.notna().all(), len(values) == len(codes) and len(codes) > 2
        if len(values) < 2 or is_an_id or (is_number and ((numbers % 1).any() or len(values) > _MOST_UNNAMED_CLASSES)):
            continue
        advice = f"if {column.name!r} holds the classes, pass `label_col={column.name!r}`, or else `label_col=False`"
        if pd.Series(codes).groupby(owners).nunique().max() > 1 and not is_number:
            raise ValueError(f"no column is evidently the class; {advice}")
        warn(f"no column is evidently the class, so every box is an {ONLY_CLASS!r}; {advice}")


def read_classes(table: Table) -> tuple[np.ndarray, list[str], list[Id] | None]:
    """Each box's class, the sorted names, and their ids if the table has both."""
    if table.columns.name is None:
        return np.zeros(len(table.rows), np.int64), [ONLY_CLASS], None
    codes, found = table.texts(table.columns.name, "class")
    names = sorted(set(found := [_WHOLE_NUMBER.sub(r"\1", as_class_name(one)) for one in found]), key=_natural)
    class_of_name = {name: index for index, name in enumerate(names)}
    classes = np.array([class_of_name[name] for name in found], np.int64)[codes]
    if table.columns.class_id is None:
        return classes, names, [int(name) for name in names] if all(map(str.isdecimal, names)) else None
    id_codes, ids = table.texts(table.columns.class_id, "class")
    pairs = np.unique(classes * len(ids) + id_codes)
    if not len(pairs) == len(names) == len(ids):
        raise ValueError(
            f"{table.where}s: the classes' names and ids do not agree; pass the column to go by as `label_col=`"
        )
    return classes, names, [int(one) if one.isdecimal() else one for one in np.array(ids)[pairs % len(ids)].tolist()]


def _splits(table: Table, owners: np.ndarray, is_stated: bool) -> dict[Split, list[int]]:
    if table.columns.split is None:
        return {}
    codes, texts = table.texts(table.columns.split, "split")
    name = str(table.column(table.columns.split).name)
    is_flag, splits = is_stated or plain_name(name).startswith("is"), [split_in(text) for text in texts]
    if not is_flag and not any(splits):  # Such as the number of a fold.
        return {}
    if is_flag and all(text.lower() in _FLAGS for text in texts):
        splits = ["valid" if _FLAGS[text.lower()] != (plain_name(name) == "istrain") else "train" for text in texts]
    if None in splits:
        raise ValueError(
            f"the column {name!r} holds {texts[splits.index(None)]!r}; it must be true or false, or say train, val or "
            "test. To leave it aside, pass `valid_col=False`"
        )
    of_image = _one_per_image(np.array(splits)[codes], owners, "split", table.place)
    return {
        split: np.flatnonzero(of_image == split).tolist() for split in ("train", "valid", "test") if split in splits
    }


def _find_files(names: list[str], place_of_name: Callable[[int], str], folder: ImageFolder) -> list[Path]:
    files: list[Path] = []
    with naming(lambda: place_of_name(len(files))):
        for name in names:
            files.append(folder.find(name))
    return files


def as_annotations(table: Table, image_folder: Path, stated: Stated) -> AnnotationFile:
    """The images that `table` names, in the order of their first rows."""
    codes, spellings = table.texts(table.columns.file, "image")
    found = _find_files(spellings, lambda name: table.place(int((codes == name).argmax())), ImageFolder(image_folder))
    position_of_file: dict[Path, int] = {}
    owners = np.array([position_of_file.setdefault(file, len(position_of_file)) for file in found], np.int64)[codes]
    has_box, corners = read_boxes(table)
    boxed = table.take(has_box)
    if table.columns.name is None and stated.label_col is None:
        _check_no_class_is_left(boxed, owners[has_box])
    classes, names, category_ids = read_classes(boxed)
    crowd = None if table.columns.crowd is None else boxed.numbers(table.columns.crowd) > 0
    return AnnotationFile(
        list(position_of_file),
        read_sizes(table, owners),
        corners,
        owners[has_box],
        classes,
        names,
        {name: one for name, one in (("score", read_scores(boxed)), ("crowd", crowd)) if one is not None},
        category_ids=category_ids,
        splits=_splits(table, owners, stated.valid_col is not None),
        are_shares=table.columns.are_shares,
    )
