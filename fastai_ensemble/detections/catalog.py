"""What a set knows of its images and classes, apart from the boxes."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Catalog:
    """Every list of images is in the set's order."""

    sizes: list[tuple[int, int] | None]
    items: list[Any] | None = None
    image_ids: list[Any] | None = None
    vocab: list[str] | None = None
    category_ids: list[Any] | None = None
    """The data set's own id for each label."""
    known_labels: list[int] | None = None
    """The labels that the source could predict, if not all."""
    has_raw_ids: bool = False
    """Whether the labels are a file's category ids, read with no vocab to look them up in."""
    pictures: Any = None
    """`pictures[i]` opens image `i` as the loader did. It holds the loader's transforms, so it is never pickled."""

    def take(self, rows: list[int]) -> "Catalog":
        def pick(values: Any) -> Any:
            return None if values is None else [values[row] for row in rows]

        pictures = None if self.pictures is None else Picked(self.pictures, rows)
        picked = {name: pick(getattr(self, name)) for name in ("sizes", "items", "image_ids")}
        return replace(self, pictures=pictures, **picked)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "pictures": None}


@dataclass(frozen=True)
class Picked:
    """Some `rows` of a sequence, fetched when asked for."""

    whole: Any
    rows: list[int]

    def __getitem__(self, index: int) -> Any:
        return self.whole[self.rows[index]]
