"""Reading a folder of Pascal VOC annotation files."""

import re
from pathlib import Path
from xml.etree import ElementTree

from .annotations import AnnotatedImage, AnnotationFile, ImageFolder, around_turned, as_stated_size
from .json_files import naming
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
    paths, folder = (
        [file for file in files_under(xml_folder) if file.suffix.lower() == ".xml"],
        ImageFolder(image_folder),
    )
    if not paths:
        raise ValueError(f"`xml_folder` is {xml_folder}, which holds no .xml file")

    images: dict[Path, tuple[AnnotatedImage, list[str]]] = {}
    for path in paths:
        with naming(place := str(xml_folder / path)):
            root = _parse(xml_folder / path)
            # People rename an image and its XML together, and leave <filename> as it was.
            file = folder.twin_of(path) or folder.find(str(path.parent / _text(root, "filename")))
            if file in images:
                raise ValueError(f"{images[file][0].place} describes {file.name} too; keep one file per image")
            objects = root.findall("object") + root.findall("objects/object")  # Not `iter`: parts have boxes too.
            size = as_stated_size(*((root.findtext(f"size/{side}") or "").strip() for side in ("width", "height")))
            image = AnnotatedImage(file, size, [_box_of(one) for one in objects], [], {}, place)
            images[file] = image, [_text(one, "name") for one in objects]

    names = sorted({name for _, own in images.values() for name in own})
    class_of_name = {name: index for index, name in enumerate(names)}
    annotated = [image._replace(classes=[class_of_name[name] for name in own]) for image, own in images.values()]
    return AnnotationFile(annotated, names)
