"""A `DataBlock` block for masks as people store them. Exported learners refer to these classes by name."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral

import numpy as np
import torch
from fastai.data.block import TransformBlock
from fastai.data.transforms import IntToFloatTensor
from fastai.torch_core import TensorMask
from fastai.vision.augment import PadMode
from fastai.vision.core import AddMaskCodes, PILMask
from fasttransform import Transform
from PIL import Image, ImageColor

from ..data.transforms import MaskBookkeeping
from ..formats.masks import Color, MaskFormat, MaskSource
from .codes import Classes, Codes, as_class_spec, as_codes, indices_of, resolve_void
from .loss import SegmentationLoss

Class = str | int | None
"""A class's name or index, or `None` for void."""
Colors = Sequence[Sequence[int] | str] | Mapping[str | int, Sequence[int] | str] | Mapping[Color | str, Class]


class TensorClassMask(TensorMask):
    """A mask that fastai's batch transforms pad with -1, where they would pad with class 0."""

    def affine_coord(self, *args: object, **kwargs: object) -> TensorMask:
        return TensorMask.affine_coord(self.long() + 1, *args, **kwargs) - 1


class PILClassMask(PILMask):
    """A mask that fastai's item transforms pad with -1, which is 255 in 8 bits, even where they mirror the image."""

    _tensor_cls = TensorClassMask

    def crop_pad(
        self, sz: object, tl: object = None, orig_sz: object = None, pad_mode: object = None, **kwargs: object
    ) -> Image.Image:
        raised = PILMask(Image.fromarray(np.asarray(self) + 1))
        return Image.fromarray(np.asarray(raised.crop_pad(sz, tl, orig_sz, PadMode.Zeros, **kwargs)) - 1)


class OpenClassMask(Transform):
    """From a file, an image or an array to a mask of class indices."""

    def __init__(self, mask_format: MaskFormat, n_codes: int, loss_func: SegmentationLoss) -> None:
        super().__init__()
        self.mask_format, self.loss_func = mask_format, loss_func
        self.mask_dtype = np.uint8 if n_codes <= 255 else np.int32

    def encodes(self, source: object) -> PILClassMask:
        readable: MaskSource = source.numpy() if isinstance(source, torch.Tensor) else source  # type: ignore[assignment]
        return PILClassMask(Image.fromarray(self.mask_format.read(readable).astype(self.mask_dtype)))


class KeepClassMask(MaskBookkeeping):
    """Gives a mask its class back, after a transform of the user's own has made a plain `PILMask` of it."""

    order = 0.5  # Before `Resize`.

    def encodes(self, mask: PILMask) -> PILClassMask:
        return mask


class KeepClassMaskAgain(KeepClassMask):
    order = 4.5  # Before `ToTensor`. A `DataBlock` keeps only one transform of a class.


class PadWithVoid(MaskBookkeeping):
    """Gives padding the void value, once the other transforms have run."""

    order = 98  # Before `Normalize`, the last.

    def __init__(self, void_values: tuple[int, ...]) -> None:
        super().__init__()
        self.void_values = void_values
        """All that the masks use for void. Padding gets the first."""

    def encodes(self, mask: TensorClassMask) -> TensorClassMask:
        return mask.masked_fill(mask == (255 if mask.dtype == torch.uint8 else -1), self.void_values[0])


def _as_color(color: object) -> Color:
    values = ImageColor.getrgb(color)[:3] if isinstance(color, str) else np.asarray(color).tolist()
    if np.shape(values) != (3,) or not all(isinstance(value, int) and 0 <= value <= 255 for value in values):
        raise ValueError(f"`colors` holds {color!r}; pass (red, green, blue) from 0 to 255, or text such as '#ff0000'")
    return values[0], values[1], values[2]


def _color_pairs(colors: Colors, codes: list[str]) -> list[tuple[Color, Class]]:
    if not isinstance(colors, Mapping):
        if len(colors) != len(codes):
            raise ValueError(f"`colors` has {len(colors)} entries for {len(codes)} codes; pass one for each")
        return [(_as_color(color), index) for index, color in enumerate(colors)]
    is_by_class = all(isinstance(key, Integral) or key in codes for key in colors)
    entries: Iterable[tuple] = colors.items()
    return [(_as_color(value), key) if is_by_class else (_as_color(key), value) for key, value in entries]


def _class_of(meaning: Class, codes: list[str], void: int, argument: str) -> int:
    if meaning is None:
        return void
    index = indices_of(as_class_spec(meaning, argument) or (), codes, argument)[0]
    if not 0 <= index < len(codes) and index not in (255, -1, -100):
        raise ValueError(f"`{argument}` maps to {index}, but there are {len(codes)} codes; pass None for void")
    return index if 0 <= index < len(codes) else void


def ClassMaskBlock(
    codes: Codes, colors: Colors | None = None, ids: Mapping[int, Class] | None = None, void: Classes = None
) -> TransformBlock:
    """A `MaskBlock` for index, palette, black and white, and RGB masks, whose padding is void.

    A value or colour that means no class is an error that names the file. The block's loss is `SegmentationLoss`.

    Args:
        codes: The class names. With two, masks of 0 and 255 hold the first and the second.
        colors: For masks that are read by colour: one for each code, or a dict between classes and colours.
        ids: A dict from each stored value to its class's name or index, or to `None` for void.
        void: The classes, or the stored values such as 255, that mark unlabelled pixels. By default, classes named
            like "void", "unlabelled" or "ignore". Padding and such values become the first void class, or else 255.
    """
    names = as_codes(codes)
    if not names or len(names) < 2:
        raise ValueError(f"`codes` is {names}; name every class, such as ['background', 'lesion']")
    if colors is not None and ids is not None:
        raise ValueError("`colors` and `ids` both say what the files hold; pass one of them")
    stated = resolve_void(as_class_spec(void, "void"), names)
    if not isinstance(void, str) and not any(0 <= value < len(names) for value in stated) and stated:
        stated += resolve_void(None, names)  # Stored values add to a class named Void.
    void_classes = [index for index in stated if 0 <= index < len(names)]
    void_values = tuple(void_classes) or (255 if len(names) <= 255 else 65535,)
    classes = {value: void_values[0] for value in stated if value not in void_classes}
    if colors is not None:
        table: dict[Color, int] = {}
        for color, meaning in _color_pairs(colors, names):
            index = _class_of(meaning, names, void_values[0], "colors")
            if table.setdefault(color, index) != index:
                raise ValueError(f"`colors` gives {color} to two classes")
        mask_format = MaskFormat({}, table)
    elif ids is not None:
        classes |= {int(value): _class_of(meaning, names, void_values[0], "ids") for value, meaning in ids.items()}
        mask_format = MaskFormat(classes, is_stated=True)
    else:
        classes |= {index: index for index in range(len(names))}
        is_binary = len(names) == 2 or set(range(len(names))) - set(void_classes) == {0, 1}
        mask_format = MaskFormat(classes, white=1 if is_binary else None, void=void_values)
    return TransformBlock(
        type_tfms=OpenClassMask(mask_format, len(names), SegmentationLoss(void=void_values)),
        item_tfms=[AddMaskCodes(names), KeepClassMask, KeepClassMaskAgain, PadWithVoid(void_values)],
        batch_tfms=[IntToFloatTensor, PadWithVoid(void_values)],
    )
