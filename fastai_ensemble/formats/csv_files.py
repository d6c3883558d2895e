"""CSV files whose text stays text: in pandas, and in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import pandas as pd

from ..messages import naming
from .paths import is_image
from .writing import write_whole

_FORMULA = re.compile(r"'*\s*[=+@-]|'*[\t\r]")
_HARMLESS = re.compile(r"-[\w. -]*")
"""An id may start with a dash, and a submission must keep it as it is."""
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?\s*")


def as_cell(text: str) -> str:
    """`text` with an apostrophe before it, if a spreadsheet would run it."""
    return f"'{text}" if _FORMULA.match(text) and not _HARMLESS.fullmatch(text) else text


def from_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and as_cell(cell[1:]) == cell else cell


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Its text must have gone through `as_cell`."""
    write_whole(path, [table.to_csv(index=False, lineterminator="\r\n").encode()])


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    with naming(str(path)):
        try:
            yield
        except UnicodeDecodeError:
            raise ValueError("it is not in UTF-8; save it as that, or read it with pandas and call `from_df`") from None


class CsvFile:
    """A file whose first lines are read at once. Commas, semicolons or tabs part its cells."""

    def __init__(self, path: Path, has_header: bool | None = None) -> None:
        with _reading(path), path.open(encoding="utf-8-sig", newline="") as file:
            lines = [*islice((line for line in file if line.strip(",;\t \r\n")), 3), "", "", ""]
        self.n_skipped = int(lines[0].startswith("sep="))  # A line for Excel.
        self.path, self.delimiter, lines = path, max(",;\t", key=lines[0].count), lines[self.n_skipped :]
        cells, second = (next(csv.reader([one], delimiter=self.delimiter, skipinitialspace=True)) for one in lines[:2])
        if has_header is None:  # No column is named by a number or an image.
            is_data = sum(map(bool, map(_NUMBER.fullmatch, cells))) >= 4 or any(map(is_image, cells))
            has_header = not is_data or cells == [str(position) for position in range(len(cells))]
        self.first_row = second if has_header else cells
        self.has_header = has_header
        self.names: list[str] | list[int] = [cell.strip() for cell in cells] if has_header else [*range(len(cells))]

    def read(self, text_columns: Iterable[int]) -> pd.DataFrame:
        """The rows, indexed by their line. Only an empty cell is missing, so a class may be called `NA`."""
        with _reading(self.path):
            table = pd.read_csv(
                self.path,
                sep=self.delimiter,
                header=0 if self.has_header else None,
                skiprows=self.n_skipped,
                index_col=False,
                dtype=dict.fromkeys(text_columns, object),
                keep_default_na=False,
                na_values=[""],
                skipinitialspace=True,
                low_memory=False,
            )
        table.index += 1 + self.has_header + self.n_skipped
        return table
