"""Images in a folder or a tar archive, laid out as CLASS/NAME, or under train/ and test/."""

import io
import tarfile
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image, ImageOps

from fedmq.data.records import Coded, Records, check_size
from fedmq_shared.errors import InputError

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
LARGEST_KEPT, USUAL_SIDE = 128, 64
_TEST_FOLDERS = ("test", "val", "valid", "validation")

Files = dict[PurePosixPath, Path | bytes]


def _is_image(path: PurePosixPath) -> bool:
    hidden = any(part.startswith((".", "__MACOSX")) and part != "." for part in path.parts)
    return path.suffix.lower() in SUFFIXES and not hidden


def image_files(source: Path) -> Files:
    """By their paths within `source`, in order."""
    files: Files = {}
    if source.is_dir():
        for file in source.rglob("*"):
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


def read_images(source: Path, files: Files, size: tuple[int, int] | None) -> Records:
    """`size` is (width, height). Without it, images of one small size keep theirs."""
    if not files:
        raise InputError(f"{source} holds no images and no tables. Check --dataset.")
    if size is None:
        sizes = {_opened(source, name, files[name], None).size for name in files}
        alike = len(sizes) == 1 and max(min(sizes)) <= LARGEST_KEPT
        size = min(sizes) if alike else (USUAL_SIDE, USUAL_SIDE)
    check_size(source, 3 * len(files) * size[0] * size[1], "Lower --image-size.")
    values = np.empty((len(files), 3, size[1], size[0]), np.uint8)
    for row, name in enumerate(files):
        values[row] = np.asarray(_opened(source, name, files[name], size)).transpose(2, 0, 1)
    tested = np.array([name.parent.parent.name.lower() in _TEST_FOLDERS for name in files])
    return Records(
        str(source),
        "images",
        values,
        Coded.of_values(np.array([name.parent.name for name in files])),
        for_testing=tested if 0 < tested.sum() < len(tested) else None,
    )


def _opened(
    source: Path, name: PurePosixPath, file: Path | bytes, size: tuple[int, int] | None
) -> Image.Image:
    """Upright, in colour and at this size; without one, only its header is read."""
    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            if size is None:
                return image
            upright = ImageOps.exif_transpose(image)
        if upright.mode.startswith("I"):  # 16 bits, which a conversion would clip to white
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        return upright.convert("RGB").resize(size, Image.Resampling.LANCZOS)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read {name} in {source}: {error}. Remove or mend it.") from None
