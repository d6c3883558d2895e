"""Archives laid out like those that the lessons download, for a fastai cache that needs no network."""

import io
import tarfile
import zipfile
from pathlib import Path

import numpy as np
from fastai.data.external import URLs
from fastdownload import FastDownload
from PIL import Image

from fastai_ensemble import Detections

CAMVID = URLs.CAMVID
BCCD = "https://github.com/Shenggan/BCCD_Dataset/archive/d272fb14cdff6e473fafeeeba32aba5f560e9e43.zip"
NUCLEI = "https://data.broadinstitute.org/bbbc/BBBC038/stage1_train.zip"


def encoded(pixels: np.ndarray, kind: str = "PNG", mode: str | None = None) -> bytes:
    Image.fromarray(pixels).convert(mode).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def _archive_of(home: Path, url: str) -> Path:
    (home / "archive").mkdir(parents=True, exist_ok=True)
    return home / "archive" / url.rpartition("/")[2]


def _write_zip(file: Path, members: dict[str, bytes]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def seed_camvid(home: Path, members: dict[str, bytes]) -> None:
    """fastai would fetch an archive whose checksum it does not know anew, so this one is unpacked here."""
    with tarfile.open(_archive_of(home, CAMVID), "w:gz", compresslevel=1) as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(f"camvid/{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    FastDownload(base=home, archive="archive", data="data").extract(CAMVID)


def seed_bccd(home: Path, members: dict[str, bytes]) -> None:
    """`members` are those of the folder `BCCD`. GitHub puts a repository in a folder named after the commit."""
    top = f"BCCD_Dataset-{Path(BCCD).stem}"
    _write_zip(_archive_of(home, BCCD), {f"{top}/BCCD/{name}": content for name, content in members.items()})


def seed_nuclei(home: Path, members: dict[str, bytes]) -> None:
    """This archive has no top folder."""
    _write_zip(_archive_of(home, NUCLEI), members)


def nuclei_members(name: str, pixels: np.ndarray, masks: np.ndarray) -> dict[str, bytes]:
    """One image in RGBA, and a file of 0 and 255 for each of its nuclei."""
    files = {f"{name}/masks/{n:04}.png": encoded(mask.astype(np.uint8) * 255) for n, mask in enumerate(masks)}
    return {f"{name}/images/{name}.png": encoded(pixels, mode="RGBA"), **files}


def voc_members(name: str, pixels: np.ndarray, truth: Detections) -> dict[str, bytes]:
    edges = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = "".join(
        f"<object><name>{label}</name><bndbox>{edges.format(*box)}</bndbox></object>"
        for label, box in zip(truth.names, truth.boxes.int().tolist())
    )
    size = f"<size><width>{pixels.shape[1]}</width><height>{pixels.shape[0]}</height></size>"
    return {
        f"JPEGImages/{name}.jpg": encoded(pixels, "JPEG"),
        f"Annotations/{name}.xml": f"<annotation>{size}{objects}</annotation>".encode(),
    }
