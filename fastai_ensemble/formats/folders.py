"""Finding the images that annotations name."""

import os
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from .ids import number_key
from .paths import FileIndex, as_posix, images_under, is_image, stem_of


class ImageFolder:
    """A folder, which is listed only when a name is not enough."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def _images(self) -> list[str]:
        return images_under(self.path)

    @cached_property
    def _by_name(self) -> FileIndex:
        return FileIndex(self._images)

    @cached_property
    def _by_stem(self) -> FileIndex:
        return FileIndex(file.rpartition(".")[0] for file in self._images)

    @cached_property
    def _by_number(self) -> FileIndex:
        return FileIndex(number_key(stem_of(file)) for file in self._images)

    def _look_up(self, name: str) -> list[int]:
        name_in_url = unquote(name).rpartition("?d=")[2]  # As Label Studio serves files.
        if is_image(name):
            return self._by_name.find(name) or self._by_name.find(name_in_url)
        return self._by_stem.find(name) or self._by_name.find(name_in_url) or self._by_number.find(number_key(name))

    def find(self, file_name: str) -> Path:
        """The image `file_name`, which may lack its suffix, and have the folders of another machine.

        If there is none, the path that it would have.
        """
        name = as_posix(file_name)
        if os.path.isfile(os.path.join(self.path, name)) or not (found := self._look_up(name)):
            return self.path / name
        if len(found) > 1:
            raise ValueError(
                f"{file_name!r} is not in {self.path}, and may be {self._images[found[0]]} or {self._images[found[1]]} "
                "there; pass the folder that holds the right one as `image_folder`"
            )
        return self.path / self._images[found[0]]

    def twin_of(self, annotation: Path) -> Path | None:
        """The one image whose stem is that of `annotation`, which is relative to its own folder."""
        found = self._by_stem.find(annotation.with_suffix(""))
        return self.path / self._images[found[0]] if len(found) == 1 else None
