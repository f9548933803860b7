"""Reads images in a folder or a tar archive, laid out as CLASS/NAME, or under train/ and test/."""

import io
import logging
import tarfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

import numpy as np

from fedmq_shared.data.records import Coded, Records, check_size
from fedmq_shared.errors import InputError
from fedmq_shared.schema import class_key
from fedmq_shared.tensors.packing import Array

if TYPE_CHECKING:
    from PIL import Image

log = logging.getLogger("fedmq")

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
MAX_KEPT_SIDE, DEFAULT_SIDE = 128, 64
_TRAINING_FOLDERS = ("train", "training")
_TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")

Files = dict[PurePosixPath, Path | bytes]


def _is_image(path: PurePosixPath) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) and part != "." for part in path.parts)
    return path.suffix.lower() in SUFFIXES and not hidden


def image_files(source: Path) -> Files:
    """The images in `source`, sorted by their paths within it."""
    files: Files = {}
    if source.is_dir():
        for file in files_under(source, set()):
            if _is_image(name := PurePosixPath(file.relative_to(source).as_posix())):
                files[name] = file
    elif source.suffix.lower() in SUFFIXES:
        files[PurePosixPath(source.name)] = source
    else:
        try:
            with tarfile.open(source, "r|*") as archive:
                for entry in archive:
                    check_size(source, entry.offset + entry.size, "Use fewer images.")
                    if entry.isfile() and _is_image(name := PurePosixPath(entry.name)):
                        files[name] = archive.extractfile(entry).read()  # type: ignore[union-attr]
        except (tarfile.TarError, OSError, EOFError) as error:
            raise InputError(f"Cannot read {source}: {error}. Fetch it again.") from None
    return dict(sorted(files.items(), key=lambda item: item[0].parts))


def files_under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Every file under `folder`, following links but entering no folder twice."""
    seen.add(folder.resolve())
    for path in sorted(folder.glob("*")):
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from files_under(path, seen)


def read_images(source: Path, files: Files, size: tuple[int, int] | None) -> Records:
    found = _parts_and_classes(list(files))
    if loose := [name for name, (_, label) in found.items() if not label]:
        if len(loose) == len(files):
            raise InputError(f"{loose[0]} in {source} has no class. Put it in a class's folder.")
        log.warning("Left out %d images in no class's folder, such as %s.", len(loose), loose[0])
    kept = {name: file for name, file in files.items() if found[name][1]}
    values = pixels(source, kept, size)
    tested, labels = map(np.array, zip(*(found[name] for name in kept), strict=True))
    for part in (labels[tested], labels[~tested]):
        if len(set(map(class_key, set(part)))) < len(set(part)):
            raise InputError(f"Two classes in {source} differ only in case or spaces. Rename one.")
    own_test = tested if 0 < tested.sum() < len(tested) else None
    return Records(str(source), "images", values, Coded.of_values(labels), for_testing=own_test)


def _parts_and_classes(names: list[PurePosixPath]) -> dict[PurePosixPath, tuple[bool, str]]:
    """For each image, whether it is test data, and its class: the first folder that varies."""
    folders = [name.parent.parts for name in names]
    while len({parts[:1] for parts in folders}) == 1 and max(map(len, folders)) > 1:
        folders = [parts[1:] for parts in folders]
    is_split = any(parts[0].lower() in _TRAINING_FOLDERS for parts in folders if parts[1:])
    return {
        name: (
            is_split and "".join(parts[:1]).lower() in _TEST_FOLDERS,
            "".join(parts[is_split:][:1]),
        )
        for name, parts in zip(names, folders, strict=True)
    }


def pixels(source: Path, files: Files, size: tuple[int, int] | None) -> Array:
    """Images as one RGB array of `size` (width, height), or of their own if small and alike."""
    if not files:
        raise InputError(f"{source} holds no images and no tables. Check the path.")
    if not find_spec("PIL"):
        raise InputError(
            f"{source} holds images, and reading them needs Pillow. Install fedmq-edge with its "
            "`images` extra, or save them as .npz."
        )
    if size is None:
        sizes = {_open(source, name, files[name], None).size for name in files}
        alike = len(sizes) == 1 and max(min(sizes)) <= MAX_KEPT_SIDE
        size = min(sizes) if alike else (DEFAULT_SIDE, DEFAULT_SIDE)
    check_size(source, 3 * len(files) * size[0] * size[1], "Lower --image-size.")
    values = np.empty((len(files), 3, size[1], size[0]), np.uint8)
    for row, name in enumerate(files):
        image = np.asarray(_open(source, name, files[name], size))
        values = values.astype(np.promote_types(values.dtype, image.dtype), copy=False)
        values[row] = image.transpose(2, 0, 1) if image.ndim == 3 else image
    return values


def _open(
    source: Path, name: PurePosixPath, file: Path | bytes, size: tuple[int, int] | None
) -> "Image.Image":
    """An upright image of this size: RGB, or grey with fractions if it has 16 bits.

    Without a size, only the header is read.
    """
    from PIL import Image, ImageOps

    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            if size is None:
                return image
            upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I"):  # 16 bits, which a conversion would clip to white
            grey = Image.fromarray(np.asarray(upright, np.float32) / 256)
            return grey.resize(size, Image.Resampling.LANCZOS)
        return upright.convert("RGB").resize(size, Image.Resampling.LANCZOS)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read {name} in {source}: {error}. Remove or fix it.") from None
