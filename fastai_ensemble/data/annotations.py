"""What the readers of annotation files share: the step from a file's boxes to the truth for an image."""

from pathlib import Path
from typing import Any

from ..detections import Detections
from ..geometry import map_boxes
from ..images import read_frame


def find_image(folder: Path, file_name: str) -> Path:
    """The path of an image that an annotation names, on Windows or not."""
    return folder / file_name.replace("\\", "/")


def make_truth(path: Path, stated_size: tuple[Any, Any], boxes: Any, labels: Any, **extras: Any) -> Detections:
    """The truth for the image in `path`, in the pixels of the upright picture.

    `stated_size` is the width and height in the annotation, which tell the frame that its boxes were drawn in.
    """
    try:
        size, from_stored = read_frame(path)
    except FileNotFoundError:
        raise FileNotFoundError(f"the annotations name {path}, which does not exist; check `image_folder`") from None
    except OSError as error:
        raise OSError(f"cannot read the image {path}: {error}") from error
    truth = Detections(boxes, None, labels, size, **extras)
    stated = tuple(round(float(side or 0)) for side in stated_size)
    if stated == size or 0 in stated:
        return truth
    if from_stored is None or stated != size[::-1]:
        raise ValueError(
            f"the annotations say {path.name} is {stated[0]}×{stated[1]}, but it is {size[0]}×{size[1]}, so its boxes "
            "may not fit it. Rescale the boxes if the image was resized, and correct the size"
        )
    return Detections(map_boxes(truth.columns.boxes, from_stored), None, labels, size, **extras)
