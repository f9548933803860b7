"""Named data sets: the bundled digits, and those that torchvision can download."""

import logging
import socket
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import safetensors.numpy

from fedmq_shared.config.specs import DATASET_NAMES
from fedmq_shared.data.named.cifar import Part, find_cifar
from fedmq_shared.data.named.idx import read_idx
from fedmq_shared.dataset import ArrayDataset
from fedmq_shared.errors import InputError
from fedmq_shared.schema import Schema

log = logging.getLogger("fedmq")

NAMES = DATASET_NAMES
CLASSES = 10
_DIGITS = tuple("0123456789")
_CLOTHES = "T-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot"
_THINGS = "airplane automobile bird cat deer dog frog horse ship truck"
_DOWNLOAD_TIMEOUT = 30
_PACKED = "{}.fedmq.safetensors"


@dataclass(frozen=True)
class NamedData:
    """A named data set, with its own test part if it has one."""

    train: ArrayDataset
    test: ArrayDataset | None
    classes: tuple[str, ...] = _DIGITS

    @property
    def schema(self) -> Schema:
        train = self.train
        return Schema(
            kind="images",
            shape=train.values.shape[1:],
            classes=self.classes,
            mean=(float(train.mean),),
            spread=(float(train.spread),),
        )


@dataclass(frozen=True)
class _Download:
    """How to fetch a data set, find it on disk and scale its pixels."""

    torchvision_name: str
    find: Callable[[Path], tuple[Part, Part] | None]
    mean: float
    std: float
    classes: tuple[str, ...] = _DIGITS


def _find_idx(folder: Path) -> tuple[Part, Part] | None:
    parts = []
    for part in ("train", "t10k"):
        files = [
            min(folder.glob(f"{part}-{kind}?idx?-ubyte*"), default=None)
            for kind in ("images", "labels")
        ]
        if not (files[0] and files[1]):
            return None
        images, labels = read_idx(files[0]), read_idx(files[1])
        if images.ndim != 3 or labels.shape != images.shape[:1] or labels.max(initial=0) >= CLASSES:
            raise InputError(f"{files[0]} and {files[1]} do not belong together. Fetch both again.")
        parts.append((images[:, None], labels))
    return parts[0], parts[1]


_DOWNLOADS = {
    "mnist": _Download("MNIST", _find_idx, 33.3, 78.6),
    "fashion-mnist": _Download("FashionMNIST", _find_idx, 72.9, 90.0, tuple(_CLOTHES.split())),
    "cifar10": _Download("CIFAR10", find_cifar, 120.7, 64.2, tuple(_THINGS.split())),
}


def load_named(name: str, folder: Path | None) -> NamedData:
    """Loads a data set from `folder`, downloading it first if it is not there."""
    if name == "digits":
        return NamedData(_digits(), None)
    folder = (folder or Path("~/.cache/fedmq")).expanduser()
    if not (found := _find(name, folder)):
        _download(name, folder)
        found = _find(name, folder)
    if not found:
        raise InputError(
            f"{name} was downloaded, but its files are not in {folder}. "
            "Name the folder that holds them with --data-dir."
        )
    download = _DOWNLOADS[name]
    train, test = (ArrayDataset(*part, download.mean, download.std) for part in found)
    return NamedData(train, test, download.classes)


def packed_named(name: str, folder: Path | None) -> dict[str, bytes]:
    """Files from which `load_named` reads the same data in another folder."""
    data = load_named(name, folder)
    if data.test is None:  # it comes with fedmq
        return {}
    arrays = (data.train.values, data.train.labels, data.test.values, data.test.labels)
    numbered = {str(number): np.ascontiguousarray(array) for number, array in enumerate(arrays)}
    return {_PACKED.format(name): safetensors.numpy.save(numbered)}


def _find(name: str, folder: Path) -> tuple[Part, Part] | None:
    if (packed := folder / _PACKED.format(name)).is_file():
        arrays = safetensors.numpy.load_file(packed)
        return (arrays["0"], arrays["1"]), (arrays["2"], arrays["3"])
    download = _DOWNLOADS[name]
    places = (folder / download.torchvision_name / "raw", folder / name, folder)
    return next(filter(None, map(download.find, places)), None)


def _digits() -> ArrayDataset:
    rows = np.loadtxt(Path(__file__).parent / "digits" / "digits.csv.gz", np.uint8, delimiter=",")
    return ArrayDataset(rows[:, :-1].reshape(-1, 1, 8, 8), rows[:, -1], 4.9, 6.0)


def _download(name: str, folder: Path) -> None:
    if not find_spec("torchvision"):
        raise InputError(
            f"{name} is not in {folder}, and downloading it needs torchvision. Copy the files from "
            "a machine that has them, and name their folder with --data-dir."
        )
    from torchvision import datasets

    log.info("Downloading %s to %s.", name, folder)
    source = getattr(datasets, _DOWNLOADS[name].torchvision_name)
    usual_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT)
    try:
        if name == "cifar10":  # its class would go on to unpickle the files
            datasets.utils.download_and_extract_archive(source.url, folder, md5=source.tgz_md5)
        else:
            source(folder, download=True)
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{name} is not in {folder}, and downloading it failed "
            f"({str(error).strip().splitlines()[-1]}). If this machine is offline, copy the "
            "files here and name their folder with --data-dir, or use --dataset digits."
        ) from None
    finally:
        socket.setdefaulttimeout(usual_timeout)
