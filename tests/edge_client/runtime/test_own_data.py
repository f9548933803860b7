"""What a run can learn of a device's files, whatever its recipe asks for."""

import numpy as np
import pytest
from PIL import Image

from fedmq_client.runtime.own_data import OwnData
from fedmq_shared.config.loading import resolve
from fedmq_shared.config.roles import CLIENT
from fedmq_shared.errors import InputError
from fedmq_shared.schema import agreed

ROWS = 300


def columns(rows=ROWS):
    rng, each = np.random.default_rng(rows), range(rows)
    return {
        "time": [f"2026-01-{1 + n // 24:02} {n % 24:02}:00" for n in each],
        "day": [f"2026-02-{1 + n // 100:02}" for n in each],
        "visitor": [f"Secret{n}" for n in each],
        "patient": [f"Secret{n % 4}" for n in each],
        "note": [f"Secret {n % 3}, who was seen today, will need to come back soon" for n in each],
        "bed_id": [n * 7 % 5 for n in each],
        "card": [90_210_000 + n * 7 % 5 for n in each],
        "salary": rng.permutation(rows) * 3 + 500,
        "temp": rng.normal(20, 2, rows).round(3),
        "hum": rng.normal(50, 5, rows).round(3),
        "wind": ["NSE"[n % 3] for n in each],
        "state": [["idle", "busy"][n % 2] for n in each],
    }


@pytest.fixture
def device(tmp_path):
    def make(table=None, **flags):
        table = table or columns()
        rows = [table, *zip(*table.values(), strict=True)]
        (tmp_path / "log.tsv").write_text("".join("\t".join(map(str, r)) + "\n" for r in rows))
        return device_of(tmp_path / "log.tsv", **flags)

    return make


def device_of(path, **flags):
    data = OwnData(resolve({"dataset": str(path), "stay": True} | flags, role=CLIENT))
    data.check()
    return data


@pytest.mark.parametrize("shard", [{}, {"shard": "0/2"}])
@pytest.mark.parametrize("column", ["visitor", "patient", "state", "salary"])
def test_a_run_gets_no_label_beyond_the_features_that_the_owner_named(device, column, shard):
    with pytest.raises(InputError, match=f"not in --features.*with --label '{column}'"):
        device(features="temp,hum", **shard).describe({"label": column})


def test_a_run_chooses_among_the_columns_that_the_owner_named(device):
    table = columns() | {"label": [n % 2 for n in range(ROWS)]}
    data = device(table, features="temp,hum,wind")
    assert data.describe({"label": "label", "features": ["hum"]}).columns == ("hum",)
    assert data.describe({"features": ["temp", "salary"]}).columns[:2] == ("temp", "hum")
    schema = data.describe({"label": "wind"})
    assert (schema.columns, schema.classes) == (("temp", "hum"), ("E", "N", "S"))
    assert data.describe({"label": "temp", "window": 4, "horizon": 2}).label == "temp"
    assert device(features="temp", label="state").describe({"label": "patient"}).label == "state"


def test_a_device_that_names_nothing_offers_its_measurements_and_a_plausible_label(device):
    data = device()
    schema = data.describe({"label": "state", "features": ["temp", "wind"]})
    assert schema.columns == ("temp", "wind=E", "wind=N", "wind=S")
    assert schema.classes == ("busy", "idle")
    assert data.describe({"label": "temp", "window": 4, "horizon": 2}).horizon == 2
    assert data.describe({"task": "anomaly", "features": ["hum"]}).columns == ("hum",)


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        ({"label": "visitor"}, "nearly unique"),
        ({"label": "patient"}, "an identifier"),
        ({"label": "note"}, "free text"),
        ({"label": "time"}, "a timestamp"),
        ({"label": "day"}, "a timestamp"),
        ({"label": "bed_id", "label_kind": "number"}, "an identifier"),
        ({"label": "card"}, "an identifier"),
        ({"label": "salary", "label_kind": "class"}, "nearly unique"),
        ({"label": "visitor", "task": "anomaly", "horizon": 1}, "nearly unique"),
        ({"label": "state", "features": ["temp", "patient"]}, "an identifier"),
        ({"label": "state", "features": ["temp", "bed_id"]}, "an identifier"),
        ({"label": "state", "features": ["temp", "note"]}, "free text"),
    ],
)
def test_ids_free_text_and_times_are_not_offered(device, recipe, reason):
    with pytest.raises(InputError, match=f"it is {reason}. To offer it"):
        device().describe(recipe)


def test_a_run_cannot_reach_a_column_by_another_spelling(device):
    with pytest.raises(InputError, match="no column 'patient='"):
        device().describe({"label": "state", "features": ["temp", "patient="]})


def test_an_owner_who_names_the_label_offers_no_other_words(device):
    recipe = {"features": ["temp", "wind"]}
    with pytest.raises(InputError, match="with --features 'temp,wind'"):
        device(label="state").describe(recipe)
    assert device(label="state", features="temp,wind").describe(recipe).categories == ("wind",)


def test_a_run_cannot_make_a_row_the_header(device):
    table = {"guest": [f"Secret{n}" for n in range(40)]}
    table |= {name: columns(40)[name] for name in ("temp", "hum")}
    schema = device(table).describe({"label": str(table["temp"][0]), "task": "anomaly"})
    assert schema.columns == ("temp", "hum")


def test_words_are_counted_over_all_of_a_folders_tables(tmp_path):
    for n in range(60):
        rows = "".join(f"Secret{n},{row * row}.5\n" for row in range(12))
        (tmp_path / f"{n}.csv").write_text(f"who,x\n{rows}")
    with pytest.raises(InputError, match="too varied"):
        device_of(tmp_path).describe({"label": "who"})


def long_form(column, names):
    table = {"time": np.repeat(columns(30)["time"], len(names) // 30), column: names}
    return table | {"value": np.random.default_rng(0).normal(size=len(names)).round(3)}


def test_a_run_may_name_the_measurements_of_a_long_table_but_not_its_people(device):
    schema = device(long_form("sensor", ["a", "b", "c"] * 30)).describe({"label": "a"})
    assert schema.columns == ("b", "c")
    for column, names in (("patient", ["a", "b", "c"] * 30), ("who", ["a", *range(89)])):
        with pytest.raises(InputError, match="no column 'a'"):
            device(long_form(column, names)).describe({"label": "a"})


def test_the_name_of_a_measurement_in_one_row_stays(device):
    names = [name for n in range(30) for name in ("a", "b", f"Secret{n}")]
    assert device(long_form("sensor", names)).describe({"label": "a"}).columns == ("b",)


def test_nearly_unique_text_stays_even_if_the_owner_names_it(device):
    schema = device(label="visitor").describe({})
    assert b"Secret" not in schema.pack()
    with pytest.raises(InputError, match="name no class"):
        agreed({"a": schema})
    schema = device(columns(40), label="state", features="temp,visitor").describe({})
    assert schema.columns == ("temp",)


def test_a_folder_for_each_image_and_a_name_for_each_array_stay(tmp_path):
    names = [f"Secret{n}" for n in range(12)]
    for name in names:
        (tmp_path / "images" / name).mkdir(parents=True)
        Image.new("RGB", (4, 4)).save(tmp_path / "images" / name / "0.png")
    np.savez(tmp_path / "data.npz", x=np.ones((12, 2)), y=names)
    for path in ("images", "data.npz"):
        assert b"Secret" not in device_of(tmp_path / path).describe({}).pack()


@pytest.mark.parametrize("shard", [{}, {"shard": "0/1"}])
def test_a_rare_word_stays_and_the_other_rows_are_trained_on(device, shard):
    table = columns()
    table["state"][7] = table["wind"][9] = "Secret"
    recipe = {"label": "state", "features": ["temp", "wind"], "window": 2, "stride": 1}
    data = device(table, **shard)
    schema = data.describe(recipe)
    assert b"Secret" not in schema.pack() and schema.classes == ("busy", "idle")
    examples = data.examples(recipe, schema).data
    assert set(examples.labels) == {0, 1} and len(examples) == schema.count - 1
    assert "Secret" in device(table, classes="Secret", **shard).describe(recipe).classes


def test_a_tiny_device_tells_only_its_columns_and_trains_by_the_others_scaling(device):
    recipe = {"label": "state", "features": ["temp", "hum"]}
    large = device().describe(recipe)
    tiny = device(columns(3))
    told = tiny.describe(recipe)
    assert (told.mean, told.spread, told.count) == ((0, 0), (1, 1), 1)
    assert b"idle" not in told.pack()
    schema = agreed({"tiny": told, "large": large})
    assert schema.mean == pytest.approx(large.mean) and schema.classes == large.classes
    assert tiny.examples(recipe, schema).data.labels.tolist() == [1, 0, 1]


@pytest.mark.parametrize("shape", [{"window": 1, "stride": 200}, {"window": 298}, {"horizon": 299}])
def test_a_run_cannot_cut_the_data_down_to_a_few_rows_for_their_means(device, shape):
    schema = device().describe({"label": "temp", "features": ["hum"]} | shape)
    assert not any(schema.mean) and (schema.label_mean, schema.is_scaled) == (0, False)


@pytest.mark.parametrize("shape", [{}, {"window": 40, "stride": 1}, {"horizon": 1}])
def test_a_column_with_a_few_readings_stays(device, shape):
    table = columns() | {"weight": ["81.5" if n == 50 else "" for n in range(ROWS)]}
    schema = device(table).describe({"label": "temp"} | shape)
    assert schema.is_scaled and "weight" not in schema.columns and 81.5 not in schema.mean
