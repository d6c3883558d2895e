"""Reading a folder of Pascal VOC annotation files."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ..messages import naming
from .annotations import AnnotationFile, as_stated_size
from .boxes import around_turned, check_corners
from .folders import ImageFolder
from .paths import files_under

_EDGES = ("xmin", "ymin", "xmax", "ymax")
_DECLARED_ENCODING = re.compile(rb"<\?xml[^>]*encoding=[\"']([\w.-]+)")


def _text(element: ElementTree.Element, tag: str) -> str:
    text = (element.findtext(tag) or "").strip()
    if not text:
        raise ValueError(f"an <{element.tag}> has no <{tag}>")
    return text


def _parse(path: Path) -> ElementTree.Element:
    content = path.read_bytes()
    declared = _DECLARED_ENCODING.match(content)  # The parser itself knows no Asian encoding.
    try:
        root = ElementTree.fromstring(content.decode(declared[1].decode()) if declared else content)
    except (ElementTree.ParseError, LookupError) as error:
        raise ValueError(f"not valid XML: {error}") from None
    if root.tag.lower() != "annotation":
        raise ValueError(f"its root is <{root.tag}>, where a Pascal VOC file has <annotation>")
    return root


def _box_of(element: ElementTree.Element) -> list[float]:
    box = [float(_text(element, f"bndbox/{edge}")) for edge in _EDGES]
    return around_turned(box, element.findtext("attributes/attribute[name='rotation']/value"))


def read_voc(xml_folder: Path, image_folder: Path) -> AnnotationFile:
    """The image of every XML file in `xml_folder` and its subfolders, with or without boxes. The names are sorted."""
    paths, folder = [*map(Path, files_under(xml_folder, (".xml",)))], ImageFolder(image_folder)
    if not paths:
        raise ValueError(f"`xml_folder` is {xml_folder}, which holds no .xml file")

    xml_of_file: dict[Path, Path] = {}
    sizes, boxes, owners, labels = [], [], [], []
    for image, path in enumerate(paths):
        with naming(str(xml_folder / path)):
            root = _parse(xml_folder / path)
            # People rename an image and its XML together, and leave <filename> as it was.
            file = folder.twin_of(path) or folder.find(str(path.parent / _text(root, "filename")))
            if xml_of_file.setdefault(file, path) != path:
                raise ValueError(f"{xml_folder / xml_of_file[file]} describes {file.name} too; keep one file per image")
            sides = ((root.findtext(f"size/{side}") or "").strip() for side in ("width", "height"))
            sizes.append(as_stated_size(*sides))
            for one in root.findall("object") + root.findall("objects/object"):  # Not `iter`: parts have boxes too.
                boxes.append(_box_of(one))
                labels.append(_text(one, "name"))
                owners.append(image)
    names, classes = np.unique(np.array(labels, str), return_inverse=True)
    corners = np.array(boxes).reshape(-1, 4)
    check_corners(corners, lambda row: str(xml_folder / paths[owners[row]]))
    return AnnotationFile([*xml_of_file], sizes, corners, np.array(owners, int), classes, names.tolist())
