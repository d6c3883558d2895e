"""Putting true boxes into the upright picture, whether they were drawn on that or on a photo's stored pixels."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..detections import DetectionSet
from ..detections.turns import STATE_THE_FRAME, Frame, check_frame, evident_frame, turn_columns
from ..formats.images import Header, read_header
from ..geometry import Size


def header_of(file: Path) -> Header:
    """The header of an annotated image, or an error that names it."""
    try:
        return read_header(file)
    except FileNotFoundError:
        raise FileNotFoundError(f"the annotations name {file}, which does not exist; check `image_folder`") from None
    except (OSError, SyntaxError) as error:
        raise OSError(f"cannot read the image {file}: {error}") from error


def _check_size(file: Path, stated: Size | None, header: Header) -> None:
    if stated is not None and stated not in (header.size, header.stored_size):
        raise ValueError(
            f"the annotations say {file.name} is {stated[0]}×{stated[1]}, but it is {header.size[0]}×{header.size[1]}, "
            "so its boxes may not fit it. Rescale the boxes if the image was resized, and correct the size"
        )


def _frames(files: Sequence[Path], truth: DetectionSet, turned: dict[int, Header]) -> dict[int, Frame]:
    """The frame of each turned photo: its own evident one, or else that of the others."""
    evident = {
        image: evident_frame(files[image].name, truth[image].columns.boxes, truth[image].size, header.size, header.turn)
        for image, header in turned.items()
    }
    example = {frame: files[image].name for image, frame in evident.items() if frame is not None}
    unsure = next((files[image].name for image, frame in evident.items() if frame is None and len(truth[image])), None)
    if len(example) > 1 and unsure is not None:
        raise ValueError(
            f"the boxes of {example['upright']} were drawn on the upright picture and those of {example['stored']} on "
            f"the stored pixels, so those of {unsure} may be either; {STATE_THE_FRAME}"
        )
    return {image: frame or next(iter(example), "upright") for image, frame in evident.items()}


def in_upright_frame(
    truth: DetectionSet, files: Sequence[Path], headers: Sequence[Header], frame: Frame | None
) -> DetectionSet:
    """`truth` in the pixels and with the sizes of its upright images. `frame` says what it was drawn on."""
    check_frame(frame)
    for file, stated, header in zip(files, truth.catalog.sizes, headers):
        _check_size(file, stated, header)
    turned = {image: header for image, header in enumerate(headers) if header.turn is not None}
    frames = _frames(files, truth, turned) if frame is None else dict.fromkeys(turned, frame)
    turns = [header.turn if frames.get(image) == "stored" else None for image, header in enumerate(headers)]
    catalog = replace(truth.catalog, sizes=[header.size for header in headers], turns=turns if any(turns) else None)
    columns = turn_columns(truth.columns, truth.offsets, catalog, to_upright=True)
    return DetectionSet.wrap(columns._replace(boxes=columns.boxes.astype(np.float32)), truth.offsets, catalog)
