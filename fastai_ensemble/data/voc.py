"""Reading a folder of Pascal VOC annotation files."""

from pathlib import Path
from xml.etree import ElementTree

from fastai.data.transforms import get_files, get_image_files

from ..detections import BACKGROUND, DetectionSet
from ..json_files import naming
from .annotations import find_image, make_truth


def _text(element: ElementTree.Element, tag: str) -> str:
    text = (element.findtext(tag) or "").strip()
    if not text:
        raise ValueError(f"an <{element.tag}> has no <{tag}>")
    return text


def _parse(path: Path) -> ElementTree.Element:
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise ValueError(f"not valid XML: {error}") from None
    if root.tag.lower() != "annotation":
        raise ValueError(f"its root is <{root.tag}>, where a Pascal VOC file has <annotation>")
    return root


def read_voc(xml_folder: Path, image_folder: Path) -> DetectionSet:
    """The truth for every XML file in `xml_folder`, with or without boxes. The vocab is sorted."""
    paths = sorted(get_files(xml_folder, [".xml"], recurse=False))
    if not paths:
        raise ValueError(f"`xml_folder` is {xml_folder}, which holds no .xml file")
    images_of_stem: dict[str, list[Path]] = {}
    for image in get_image_files(image_folder, recurse=False):
        images_of_stem.setdefault(image.stem, []).append(image)

    records: dict[Path, tuple[Path, tuple[str, str], list[list[float]], list[str]]] = {}
    for path in paths:
        with naming(str(path)):
            root = _parse(path)
            # People rename an image and its XML together, and leave <filename> as it was.
            twins = images_of_stem.get(path.stem, [])
            file = twins[0] if len(twins) == 1 else find_image(image_folder, _text(root, "filename"))
            if file in records:
                raise ValueError(f"{records[file][0].name} describes {file.name} too; keep one file per image")
            objects = root.findall("object")  # Not `iter`: an object's parts have boxes of their own.
            boxes = [[float(_text(one, f"bndbox/{e}")) for e in ("xmin", "ymin", "xmax", "ymax")] for one in objects]
            size = (root.findtext("size/width") or "").strip(), (root.findtext("size/height") or "").strip()
            records[file] = path, size, boxes, [_text(one, "name") for one in objects]

    vocab = [BACKGROUND, *sorted({name for *_, names in records.values() for name in names})]
    label_of_name = {name: label for label, name in enumerate(vocab)}
    truths = []
    for file, (path, size, boxes, names) in records.items():
        with naming(str(path)):
            truths.append(make_truth(file, size, boxes, [label_of_name[name] for name in names]))
    return DetectionSet(truths, records, vocab)
