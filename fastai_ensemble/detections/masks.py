"""The masks of objects, as one field of their boxes. Each stays in the compact form that it came in.

A model's mask is a small patch of scores, and a file's is polygons or run lengths. A map takes any of them to the
image, so flipping, scaling and turning a mask touches none of its values.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from ..formats.coco_masks import RunLengths, Segmentation
from ..geometry import Size, map_boxes
from . import checks

MASKS = "masks"
"""The name of the field."""
NONE, PATCH, RUN_LENGTHS, POLYGONS = range(4)
"""The kinds of mask. A patch is bytes in rows, from 0 for no to 255 for yes."""
MASK = np.dtype(
    [
        ("kind", np.uint8),
        ("data", object),
        ("logit_step", np.float32),  # What one level of a patch stands for, or 0 where it holds probabilities.
        ("size", np.int32, 2),  # The width and the height of a patch, or of the image that run lengths cover.
        ("matrix", np.float64, (2, 3)),  # From its own pixels to the image's.
        ("bounds", np.float32, 4),  # The box in the image outside which it is empty.
    ]
)
_IDENTITY = np.eye(2, 3)


def _new(kinds: object, data: Sequence[object], sizes: object, frames: np.ndarray) -> np.ndarray:
    """Masks of these `sizes` that are stretched over `[N, 4]` `frames`."""
    masks = np.zeros(len(data), MASK)
    masks["kind"], masks["data"] = kinds, np.fromiter(data, object, len(data))
    masks["size"], masks["bounds"] = np.reshape(sizes, (-1, 2)), frames  # type: ignore[call-overload]
    masks["matrix"][:, :, 2] = frames[:, :2]
    masks["matrix"][:, [0, 1], [0, 1]] = np.maximum(frames[:, 2:] - frames[:, :2], 1e-6) / np.maximum(masks["size"], 1)
    return masks


def from_patches(patches: Iterable[np.ndarray], frames: np.ndarray) -> np.ndarray:
    """`[h, w]` uint8 patches, each stretched over its box of `[N, 4]` `frames`."""
    listed = list(patches)
    return _new(PATCH, [one.tobytes() for one in listed], [one.shape[::-1] for one in listed], frames)


def from_flat(values: np.ndarray, starts: np.ndarray, sizes: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """`from_patches` for probabilities that lie end to end, between `starts`."""
    whole, edges = values.tobytes(), starts.tolist()
    return _new(PATCH, [whole[start:stop] for start, stop in pairwise(edges)], sizes, frames)


def from_planes(planes: Iterable[np.ndarray]) -> np.ndarray:
    """`[H, W]` flags or uint8 probabilities, each cropped to where it is not 0."""
    patches, windows = [], []
    for plane in planes:
        rows = np.flatnonzero(plane.any(1))
        top, bottom = (rows[0], rows[-1] + 1) if len(rows) else (0, 0)
        columns = np.flatnonzero(plane[top:bottom].any(0))
        left, right = (columns[0], columns[-1] + 1) if len(rows) else (0, 0)
        patch = plane[top:bottom, left:right]
        patches.append(patch * np.uint8(255) if patch.dtype == bool else patch.copy())
        windows.append((left, top, right, bottom))
    return from_patches(patches, np.array(windows, float).reshape(-1, 4))


def as_masks(value: object, n_boxes: int, size: Size | None) -> tuple[np.ndarray, Size | None]:
    """What a user passed as `masks`, and the size of their image. They are read one at a time."""
    if not isinstance(value, Iterable) or isinstance(value, str):
        raise TypeError(f"`masks` is a {type(value).__name__}; pass [N, H, W] booleans or probabilities")
    shape: Sequence[int] = getattr(value, "shape", ())
    sizes = [size] if size else [(shape[-1], shape[-2])] if len(shape) > 2 and min(shape[-2:]) else []

    def checked(mask: checks.Numbers) -> np.ndarray:
        plane = checks.as_array(mask, "masks")
        plane = plane[0] if plane.ndim == 3 and len(plane) == 1 else plane
        if plane.ndim != 2:
            raise ValueError(f"one of `masks` has the shape {plane.shape}; pass [N, H, W] booleans or probabilities")
        sizes.append((plane.shape[1], plane.shape[0]))
        if sizes[-1] != sizes[0]:
            raise ValueError(f"a mask is {sizes[-1][0]}×{sizes[-1][1]}, and its image {sizes[0][0]}×{sizes[0][1]}")
        if plane.dtype.kind != "f":
            return plane.astype(bool, copy=False)
        if not 0 <= plane.min() <= plane.max() <= 1:
            raise ValueError("`masks` holds floats that are no probabilities; put logits through a sigmoid")
        return (plane * 255 + 0.499).astype(np.uint8)

    masks = from_planes(map(checked, value))
    if len(masks) != n_boxes:
        raise ValueError(f"there are {len(masks)} `masks` for {n_boxes} boxes; pass one for each")
    return masks, next(iter(sizes), None)


def from_segmentations(segmentations: Sequence[Segmentation | None]) -> np.ndarray:
    """COCO's own forms. `None` is an empty mask."""
    kinds = [NONE if one is None else RUN_LENGTHS if isinstance(one, RunLengths) else POLYGONS for one in segmentations]
    sizes = np.array([one.size if isinstance(one, RunLengths) else (0, 0) for one in segmentations]).reshape(-1, 2)
    masks = _new(kinds, segmentations, sizes, np.hstack([np.zeros_like(sizes), sizes]))
    masks["matrix"] = _IDENTITY
    return masks


def map_masks(masks: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """In other pixels, through one `[3, 3]` map or one for each."""
    mapped = masks.copy()
    mapped["matrix"] = matrices[..., :2, :2] @ masks["matrix"]
    mapped["matrix"][..., 2] += matrices[..., :2, 2]
    mapped["bounds"] = map_boxes(masks["bounds"], matrices)
    return mapped


def clip_masks(masks: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Patches that are empty outside their boxes of `[N, 4]` `limits`."""
    clipped = masks.copy()
    clipped["bounds"] = masks["bounds"].clip(limits[:, [0, 1, 0, 1]], limits[:, [2, 3, 2, 3]])
    return clipped


def draw_polygons(mask: np.void, size: Size | None = None) -> RunLengths:
    """One mask of `POLYGONS` in an image of `size`, or in the least that holds it."""
    polygons = tuple(one @ mask["matrix"][:, :2].T + mask["matrix"][:, 2] for one in mask["data"])
    reach = np.concatenate([np.zeros((1, 2)), *polygons]).max(0).astype(int) + 2
    return RunLengths.of_polygons(polygons, size or (int(reach[0]), int(reach[1])))


def is_as_read(mask: np.void, size: Size) -> bool:
    """Whether a mask is run lengths of an image of `size` that have not been moved."""
    return mask["kind"] == RUN_LENGTHS and mask["data"].size == size and bool((mask["matrix"] == _IDENTITY).all())


def as_patches(masks: np.ndarray) -> np.ndarray:
    """The same masks, all as patches. One of `NONE` has no pixel."""
    rows = np.flatnonzero(masks["kind"] != PATCH)
    if not len(rows):
        return masks
    masks, others = masks.copy(), masks[rows]
    crops = [
        (0, 0, np.zeros((0, 0), bool))
        if one["kind"] == NONE
        else (draw_polygons(one) if one["kind"] == POLYGONS else one["data"]).crop()
        for one in others
    ]
    windows = np.array([(left, top, left + one.shape[1], top + len(one)) for left, top, one in crops], float)
    others["matrix"][others["kind"] != RUN_LENGTHS] = _IDENTITY
    masks[rows] = map_masks(from_patches((one * np.uint8(255) for *_, one in crops), windows), others["matrix"])
    return masks


def first_misfit(masks: np.ndarray, sizes: np.ndarray) -> int | None:
    """The first mask that is run lengths of an image of another size than its own of `[N, 2]` `sizes`."""
    is_misfit = (masks["kind"] == RUN_LENGTHS) & (masks["bounds"][:, 2:] != sizes).any(1)
    return int(is_misfit.argmax()) if is_misfit.any() else None
