"""From what an annotation file says to the truth, in the pixels of the upright images."""

from collections.abc import Sequence

from ..detections import BACKGROUND, Detections, DetectionSet
from ..formats.annotations import AnnotatedImage, AnnotationFile
from ..formats.images import read_orientation
from ..formats.json_files import naming


def _truth_of(image: AnnotatedImage, label_of_class: Sequence[int]) -> Detections:
    path, stated = image.file, image.stated_size
    try:
        size, from_stored = read_orientation(path)
    except FileNotFoundError:
        raise FileNotFoundError(f"the annotations name {path}, which does not exist; check `image_folder`") from None
    except OSError as error:
        raise OSError(f"cannot read the image {path}: {error}") from error
    truth = Detections(image.boxes, None, [label_of_class[one] for one in image.classes], size, fields=image.fields)
    if stated == size or 0 in stated:
        return truth
    if from_stored is None or stated != size[::-1]:
        raise ValueError(
            f"the annotations say {path.name} is {stated[0]}×{stated[1]}, but it is {size[0]}×{size[1]}, so its boxes "
            "may not fit it. Rescale the boxes if the image was resized, and correct the size"
        )
    return Detections.wrap(truth.columns.mapped(from_stored), size)


def as_truth(annotations: AnnotationFile) -> DetectionSet:
    """The truth for every image, with or without boxes. The vocab is the background and then the file's names."""
    vocab = list(dict.fromkeys([BACKGROUND, *annotations.names]))
    label_of_name = {name: label for label, name in enumerate(vocab)}
    label_of_class, truths = [label_of_name[name] for name in annotations.names], []
    for image in annotations.images:
        with naming(image.place):
            truths.append(_truth_of(image, label_of_class))
    id_of_name = dict(zip(annotations.names, annotations.category_ids or ()))
    category_ids = None if annotations.category_ids is None else [id_of_name.get(name) for name in vocab]
    files = [image.file for image in annotations.images]
    return DetectionSet(truths, files, vocab, image_ids=annotations.image_ids, category_ids=category_ids)
