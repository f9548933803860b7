"""Reads CIFAR-10 from binary batches, Python batches or images, without unpickling."""

from pathlib import Path

import numpy as np

from fedmq_shared.data.records import Coded
from fedmq_shared.errors import InputError
from fedmq_shared.tensors.packing import Array

Part = tuple[Array, Array]
_SHAPE = (3, 32, 32)
_PIXELS = 3072


def find_cifar(folder: Path) -> tuple[Part, Part] | None:
    """The training and test parts, if `folder` or a folder in it holds them."""
    for place in (folder, *sorted(path for path in folder.glob("cifar*") if path.is_dir())):
        try:
            for suffix, read in ((".bin", _read_binary), ("", _read_python)):
                if (test := place / f"test_batch{suffix}").is_file():
                    batches = [read(place / f"data_batch_{n}{suffix}") for n in range(1, 6)]
                    images, labels = map(np.concatenate, zip(*batches, strict=True))
                    return (images, labels), read(test)
            if (place / "train").is_dir() and (place / "test").is_dir():
                return _read_images(place)
            for archive in place.glob("cifar10*.tar.gz"):
                return _read_images(archive)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(f"Cannot read CIFAR-10 in {place}: {error}. Fetch it again.") from None
    return None


def _read_binary(path: Path) -> Part:
    rows = np.fromfile(path, np.uint8).reshape(-1, 1 + _PIXELS)
    return rows[:, 1:].reshape(-1, *_SHAPE), rows[:, 0]


def _read_python(path: Path) -> Part:
    """Picks the pixels and the labels out of a pickle's opcodes, without running them."""
    import pickletools  # a small device seldom needs it

    pixels, labels, in_labels = b"", [], False
    for opcode, argument, _ in pickletools.genops(path.read_bytes()):
        if isinstance(argument, str | bytes):
            text = argument.encode("latin-1") if isinstance(argument, str) else argument
            in_labels = text == b"labels"
            pixels = max(pixels, text, key=len)
        elif in_labels and opcode.name == "BININT1":
            labels.append(argument)
    return np.frombuffer(pixels, np.uint8).reshape(len(labels), *_SHAPE), np.array(labels)


def _read_images(source: Path) -> tuple[Part, Part]:
    from fedmq_shared.data.images import image_files, read_images

    records = read_images(source, image_files(source), _SHAPE[1:])
    labels, tested = records.labels, records.for_testing
    if tested is None or not isinstance(labels, Coded):
        raise ValueError("it lacks train/ or test/")
    train, test = ((records.values[rows], labels.codes[rows]) for rows in (~tested, tested))
    return train, test
