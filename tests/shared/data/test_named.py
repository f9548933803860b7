import gzip
import hashlib
import pickle
import struct
import sys
import tarfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedmq import InputError
from fedmq.models.built_in import cnn, mlp
from fedmq.models.registry import find_model
from fedmq_broker.local.broker import free_port
from fedmq_shared.config.loading import resolve
from fedmq_shared.config.specs import Partition
from fedmq_shared.data.named import load_named
from fedmq_shared.data.partition import partition
from fedmq_shared.data.split import Split

LABELS = np.arange(1000) % 10
IMAGES = np.random.default_rng(0).integers(0, 256, (10, 3, 32, 32), np.uint8)


def write_idx(folder, pack=bytes, suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        for name, values in (("images-idx3", IMAGES[:, 0]), ("labels-idx1", np.uint8(range(10)))):
            header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
            (folder / f"{part}-{name}-ubyte{suffix}").write_bytes(pack(header + values.tobytes()))


def test_the_digits_are_bundled_and_are_those_of_the_release(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    digits = load_named("digits", None).train
    assert digits.values.shape == (1797, 1, 8, 8)
    content = digits.values.tobytes() + digits.labels.astype("u1").tobytes()
    assert hashlib.sha256(content).hexdigest().startswith("87ff0c9e40dc7e2c")


def test_a_download_that_leaves_no_files_is_tried_once(tmp_path, monkeypatch):
    downloads = []
    monkeypatch.setattr("torchvision.datasets.MNIST", lambda *_, **__: downloads.append(1))
    with pytest.raises(InputError, match="was downloaded, but"):
        load_named("mnist", tmp_path)
    assert downloads == [1]


@pytest.mark.parametrize(
    ("place", "pack", "suffix"),
    [("", gzip.compress, ".gz"), ("MNIST/raw", bytes, ""), ("", bytes, ".gz")],
)
def test_idx_files_are_found_packed_or_not(tmp_path, place, pack, suffix):
    write_idx(tmp_path / place, pack, suffix)
    assert np.array_equal(load_named("mnist", tmp_path).test.values, IMAGES[:, :1])


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-9], lambda b: gzip.compress(b)[:-20], lambda b: b"<html>" + b]
)
def test_a_damaged_idx_file_is_named(tmp_path, damage):
    write_idx(tmp_path, damage)
    with pytest.raises(InputError, match="train-images-idx3-ubyte"):
        load_named("fashion-mnist", tmp_path)


@pytest.mark.parametrize("form", ["binary", "python", "folder", "archive"])
def test_cifar_in_each_form(tmp_path, form):
    home = tmp_path / "cifar-10"
    home.mkdir()
    rows = IMAGES.reshape(10, -1)
    for name in ("test_batch", *(f"data_batch_{n}" for n in range(1, 6))):
        if form == "binary":
            np.column_stack([np.uint8(range(10)), rows]).tofile(home / f"{name}.bin")
        elif form == "python":
            batch = {b"labels": list(range(10)), b"data": rows, b"filenames": [b"a"]}
            (home / name).write_bytes(pickle.dumps(batch, 4))
    for part in ("train", "test") if form in ("folder", "archive") else ():
        for label, image in enumerate(IMAGES):
            (home / part / str(label)).mkdir(parents=True)
            Image.fromarray(image.transpose(1, 2, 0)).save(home / part / f"{label}/0.png")
    if form == "archive":
        with tarfile.open(tmp_path / "cifar10.tar.gz", "w:gz") as archive:
            archive.add(home, ".")
    test = load_named("cifar10", tmp_path).test
    assert np.array_equal(test.values, IMAGES) and test.labels.tolist() == list(range(10))


def test_offline_the_message_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setattr("torchvision.datasets.MNIST.mirrors", [f"http://127.0.0.1:{free_port()}/"])
    monkeypatch.setenv("no_proxy", "*")
    with pytest.raises(InputError, match=r"offline.*--data-dir"):
        load_named("mnist", tmp_path)


@given(st.sampled_from(["iid", "dirichlet:0.01", "dirichlet:5", "shards:2"]), st.integers(1, 200))
def test_every_example_goes_to_exactly_one_client(spec, clients):
    hands = partition(LABELS, clients, Partition.parse(spec), np.random.default_rng(clients))
    assert len(hands) == clients and min(map(len, hands)) >= 2
    assert sorted(np.concatenate(hands)) == list(range(1000))


def test_partitions_differ_in_skew():
    def classes_held(spec):
        hands = partition(LABELS, 10, Partition.parse(spec), np.random.default_rng(0))
        return np.mean([len(set(LABELS[hand])) for hand in hands])

    assert classes_held("shards:2") <= 2 < classes_held("dirichlet:0.1") < 7 < classes_held("iid")


def test_training_validation_and_test_data_do_not_overlap():
    split = Split(resolve({"samples": 500}))
    parts = [*split.shards(3), split.validation(), split.test()]
    assert sum(map(len, parts[:3])) == 500
    assert len({image.tobytes() for part in parts for image in part.values}) == sum(map(len, parts))
    assert np.array_equal(Split(resolve({"samples": 500})).shard(1, 3).values, parts[1].values)


def test_built_in_model_sizes():
    sizes = [sum(p.numel() for p in m((1, 28, 28), 10).parameters()) for m in (mlp, cnn)]
    assert sizes == [38_170, 80_202]


def test_a_users_model_from_a_file_or_a_module(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("from torch import nn\ndef make(): return nn.Linear(2, 5)")
    assert find_model(f"{file}:make", (), 0)().out_features == 5
    assert str(find_model("torch.nn:Identity", (), 0)()) == "Identity()"
    for name, cause in (
        (f"{file}:other", "no function"),
        ("absent.py:f", "Cannot load"),
        ("x", "mlp"),
    ):
        with pytest.raises(InputError, match=cause):
            find_model(name, (), 0)
