"""Arrays, images and agreement on a schema."""

import numpy as np
import pytest
from PIL import Image

from fedmq import InputError
from fedmq.local.federation import Federation
from fedmq_client.own_model.learner import hold_out
from fedmq_shared.config.loading import resolve
from fedmq_shared.data.paths import read_records
from fedmq_shared.data.records import Coded, Records
from fedmq_shared.data.split import Split
from fedmq_shared.dataset import ArrayDataset
from fedmq_shared.schema import agreed

RNG = np.random.default_rng(0)


def domains(tmp_path, **settings):
    """Each image's first pixel tells its domain, and the next two its row."""
    group = np.repeat(["dslr", "amazon", "webcam"], [60, 300, 100])
    x = np.zeros((460, 8, 8, 3), np.uint8)
    x[:, 0, 0] = np.column_stack([[len(g) + ord(g[0]) for g in group], *divmod(np.arange(460), 99)])
    np.savez(tmp_path / "d.npz", x=x, y=np.arange(460) % 2, group=group, classes=["mug", "bike"])
    return Split(resolve({"dataset": str(tmp_path / "d.npz"), "partition": "group"} | settings))


def rows_of(*parts):
    return [tuple(pixel) for part in parts for pixel in part.values[:, 1:, 0, 0]]


def test_a_cap_is_shared_evenly_among_groups_and_the_rest_is_held_out(tmp_path):
    split = domains(tmp_path, samples=90)
    shares = split.shards(3)
    assert split.schema.shape == (3, 8, 8) and split.schema.classes == ("bike", "mug")
    assert [(len(s), len(set(s.values[:, 0, 0, 0]))) for s in shares] == [(30, 1)] * 3
    everything = rows_of(*shares, split.validation(), split.test())
    assert len(everything) == len(set(everything)) == 460
    assert {len(share) for share in split.shards(9)} == {10}


def test_test_groups_never_train(tmp_path):
    split = domains(tmp_path, test_groups="DSLR")
    assert len(split.test()) == 60 and split.client_names() == ["client-amazon", "client-webcam"]
    assert not set(rows_of(split.test())) & set(rows_of(*split.shards(2), split.validation()))
    with pytest.raises(InputError, match="It has: amazon, dslr, webcam"):
        domains(tmp_path, test_groups="canon")


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": np.array([{}]), "y": [0]}, "not objects"),
        ({"pixels": [[1]]}, "Name the inputs x"),
        ({"x": np.ones((3, 2)), "y": [0, 1]}, "each of the 3 inputs"),
        ({"x": [[np.inf]], "y": [0]}, "infinite"),
        ({"x": [[1]], "y": [np.nan]}, "NaN"),
        ({"x": [[1]], "y": [2], "classes": ["a"]}, "must index"),
    ],
)
def test_a_bad_npz_is_refused(tmp_path, arrays, cause):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        read_records(tmp_path / "bad.npz", resolve({}))


def test_an_image_folder_of_mixed_sizes_and_modes(tmp_path):
    for name, mode, size in (
        ("cat/1.PNG", "L", 9),
        ("cat/2.jpg", "RGB", 30),
        ("dog/3.png", "P", 9),
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new(mode, (size, 12), "white").save(tmp_path / name)
    (tmp_path / "cat/._1.png").write_text("macOS leaves these")
    records = read_records(tmp_path, resolve({"image_size": 16}))
    assert records.values.shape == (3, 3, 16, 16) and records.values.min() > 250
    assert (records.labels.names, records.labels.codes.tolist()) == (("cat", "dog"), [0, 0, 1])
    (tmp_path / "dog/4.png").write_text("not an image")
    with pytest.raises(InputError, match=r"dog/4\.png"):
        read_records(tmp_path, resolve({}))


def table(values, labels, columns):
    return Records("t", "table", np.float32(values), Coded.of_values(np.array(labels)), columns)


def test_devices_agree_on_what_pooled_rows_would_give():
    one, two = RNG.normal(5, 2, (30, 3)), RNG.normal(-1, 7, (10, 2))
    a = table(one, ["idle", "Run"] * 15, ("x", "Y", "only here"))
    b = table(two[:, ::-1], ["run", "walk"] * 5, ("y", " X"))
    schema, pooled = agreed({"a": a.described(), "b": b.described()}), np.vstack([one[:, :2], two])
    assert (schema.columns, schema.classes) == (("x", "Y"), ("idle", "Run", "walk"))
    np.testing.assert_allclose([schema.mean, schema.spread], [pooled.mean(0), pooled.std(0)], 1e-5)
    inputs, labels = b.examples(schema).batch(np.arange(2))
    np.testing.assert_allclose(inputs, (two[:2] - pooled.mean(0)) / pooled.std(0), 1e-4)
    assert labels.tolist() == [1, 2]
    with pytest.raises(InputError, match=r"'swim'.*--classes"):
        table(two, ["swim"] * 10, ("x", "y")).examples(schema)
    with pytest.raises(InputError, match="no measurements called 'Y'"):
        table(two, ["run"] * 10, ("x", "z")).examples(schema)


def test_whole_labels_on_one_device_join_a_regression():
    whole = table([[0], [1]], [2, 4], ("x",))
    measured = Records("m", "table", np.float32([[0], [1]]), np.array([2.0, 4.0]), ("x",))
    schema = agreed({"a": whole.described(), "b": measured.described()})
    assert whole.examples(schema).labels.tolist() == [-1, 1]


def test_an_images_class_is_its_first_folder_under_the_split(tmp_path):
    for name in ("Training/cat/day1/a", "Training/dog/day1/b", "Testing/dog/c", "Testing/loose"):
        file = tmp_path / "pets" / f"{name}.png"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(file)
    records = read_records(tmp_path, resolve({}))
    assert [records.labels.names[code] for code in records.labels.codes] == ["dog", "cat", "dog"]
    assert records.for_testing.tolist() == [True, False, False]


def test_held_out_windows_share_no_row_with_training():
    windows = np.arange(0, 1000, 4)[:, None] + np.arange(16)
    data, settings = ArrayDataset(windows, np.arange(250) % 2), {"window": 16, "holdout": 0.2}
    training, held_out = hold_out(data, 0.2, resolve(settings).window_overlap)
    assert len(held_out) == 50 and len(training) > 150
    assert not np.intersect1d(training.values, held_out.values).size


def test_a_class_that_validation_lacks_is_pointed_out(tmp_path, caplog):
    np.savez(tmp_path / "d.npz", x=RNG.random((60, 2)), y=np.arange(60) % 2, classes=list("abc"))
    Federation.named(resolve({"dataset": str(tmp_path / "d.npz"), "rounds": 1})).simulate()
    assert "no example of ['c']" in caplog.text


def test_devices_in_a_table_are_the_clients_unless_a_partition_is_given(tmp_path):
    (tmp_path / "log.csv").write_text("pi,x,label\n" + "a,0.5,u\nb,0.7,v\n" * 50)
    given = {"dataset": str(tmp_path / "log.csv"), "group": "pi"}
    assert Split(resolve(given)).client_names() == ["client-a", "client-b"]
    assert len(Split(resolve(given | {"partition": "dirichlet:0.5"})).client_names()) == 10


def test_16_bit_images_keep_their_low_byte(tmp_path):
    for name, level in {"a": 3, "b": 200}.items():
        (tmp_path / name).mkdir()
        Image.fromarray(np.full((4, 4), level, np.uint16)).save(tmp_path / name / "1.png")
    assert (256 * read_records(tmp_path, resolve({})).values[:, 0, 0, 0]).tolist() == [3, 200]
