"""Reading a folder of Pascal VOC annotation files."""

import mimetypes
from pathlib import Path
from xml.etree import ElementTree

from .annotations import AnnotatedImage, AnnotationFile, as_stated_size, find_image
from .json_files import naming

_EDGES = ("xmin", "ymin", "xmax", "ymax")


def _files_in(folder: Path) -> list[Path]:
    return sorted(file for file in folder.iterdir() if not file.name.startswith(".") and file.is_file())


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


def read_voc(xml_folder: Path, image_folder: Path) -> AnnotationFile:
    """The image of every XML file in `xml_folder`, with or without boxes. The names are sorted."""
    paths = [file for file in _files_in(xml_folder) if file.suffix.lower() == ".xml"]
    if not paths:
        raise ValueError(f"`xml_folder` is {xml_folder}, which holds no .xml file")
    images_of_stem: dict[str, list[Path]] = {}
    for image in _files_in(image_folder):
        if (mimetypes.guess_type(image)[0] or "").startswith("image/"):
            images_of_stem.setdefault(image.stem, []).append(image)

    images: dict[Path, tuple[AnnotatedImage, list[str]]] = {}
    for path in paths:
        with naming(str(path)):
            root = _parse(path)
            # People rename an image and its XML together, and leave <filename> as it was.
            twins = images_of_stem.get(path.stem, [])
            file = twins[0] if len(twins) == 1 else find_image(image_folder, _text(root, "filename"))
            if file in images:
                raise ValueError(
                    f"{Path(images[file][0].place).name} describes {file.name} too; keep one file per image"
                )
            objects = root.findall("object")  # Not `iter`: an object's parts have boxes of their own.
            boxes = [[float(_text(one, f"bndbox/{edge}")) for edge in _EDGES] for one in objects]
            size = as_stated_size(*((root.findtext(f"size/{side}") or "").strip() for side in ("width", "height")))
            images[file] = AnnotatedImage(file, size, boxes, [], {}, str(path)), [_text(one, "name") for one in objects]

    names = sorted({name for _, own in images.values() for name in own})
    class_of_name = {name: index for index, name in enumerate(names)}
    annotated = [image._replace(classes=[class_of_name[name] for name in own]) for image, own in images.values()]
    return AnnotationFile(annotated, names)
