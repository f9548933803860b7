import re

import pytest

from fedmq_shared.config.loading import resolve, revised
from fedmq_shared.config.settings import Settings
from fedmq_shared.errors import InputError


def test_a_flag_beats_the_file_which_beats_the_preset(tmp_path):
    file = tmp_path / "a.toml"
    file.write_text('preset = "fedavg"\ncodec = "int8"\nrounds = 5')
    settings = resolve({"rounds": "7"}, file)
    assert (settings.mode, settings.codec, settings.rounds) == ("sync", "int8", 7)


def test_naming_layers_turns_fedfa_on_and_a_models_name_changes_nothing():
    assert resolve({"model": "compact"}).augment == resolve({}).augment == "auto"
    assert resolve({"augment_layers": "3"}).augment == "fedfa"


def test_durations_take_units_and_none_unsets():
    settings = resolve({"deadline": "2min", "decision_window": "250ms", "budget": "none"})
    assert (settings.deadline, settings.decision_window, settings.budget) == (120, 0.25, None)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    file = tmp_path / "a.toml"
    file.write_bytes('Data-Dir = "données"\r\nbad = "zero:1"\r\n'.encode(encoding))
    settings = resolve({}, file)
    assert (str(settings.data_dir), *map(str, settings.bad)) == ("données", "zero:1")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"round": 3}, "Did you mean 'rounds'?"),
        ({"rounds": 0}, "rounds cannot be 0"),
        ({"rounds": True}, "rounds cannot be True"),
        ({"budget": "lots"}, "200kB"),
        ({"learning_rate": "nan"}, "learning-rate cannot be"),
        ({"partition": "dirichlet:0"}, "A above 0"),
        ({"policy": "random:2"}, "P from 0 to 1"),
        ({"bad": ["lazy:2"]}, "shifted-labels"),
        ({"shard": "3/3"}, "0/3"),
        ({"name": "pi/#"}, "letters, digits"),
        ({"hard_budget": True}, "needs a budget"),
    ],
)
def test_a_bad_setting_is_named_with_its_fix(given, message):
    with pytest.raises(InputError, match=re.escape(message)):
        resolve(given)


def test_broken_toml_is_refused_with_its_line(tmp_path):
    file = tmp_path / "a.toml"
    file.write_text("rounds = 3\nbudget = 200kB")
    with pytest.raises(InputError, match="line 2"):
        resolve({}, file)


def test_specs_are_parsed_into_their_parts_and_stored_as_they_were_written():
    written = {"partition": "dirichlet:.50", "bad": ["zero:2"], "slow": "4:2.5", "shard": "1/3"}
    settings = resolve(written)
    assert (settings.partition.kind, settings.partition.concentration) == ("dirichlet", 0.5)
    assert (settings.bad[0].kind, settings.bad[0].count) == ("zero", 2)
    assert (settings.slow.count, settings.slow.factor) == (4, 2.5)
    assert (settings.shard.index, settings.shard.count) == (1, 3)
    assert settings.model_dump(mode="json", include=set(written)) == written
    assert dict(Settings.model_validate_json(settings.model_dump_json())) == dict(settings)


def test_a_revised_copy_is_checked_and_remembers_what_the_user_gave():
    settings = revised(resolve({"rounds": 3, "budget": "1MB"}), clients="4")
    assert (settings.rounds, settings.clients) == (3, 4)
    assert settings.is_given("rounds") and not settings.is_given("policy")
    with pytest.raises(InputError, match="needs a budget"):
        revised(settings, hard_budget=True, budget="none")


@pytest.mark.parametrize(
    ("given", "first", "last"),
    [
        ({}, 0.03, 0.0015),
        ({"optimizer": "muon"}, 0.03, 0.0015),
        ({"rounds": 400}, 0.03, 0.0015),
        ({"rounds": 65}, 0.03, 0.00525),
        ({"rounds": 30}, 0.03, 0.009),
        ({"rounds": 5}, 0.03, 0.009),
        ({"rounds": "none"}, 0.03, 0.009),
        ({"learning_rate": 0.1}, 0.1, 0.03),
        ({"optimizer": "adam"}, 0.003, 0.0009),
        ({"preset": "fedavg"}, 0.03, 0.009),
        ({"preset": "paper"}, 0.01, 0.01),
        ({"final_rate": 0}, 0.03, 0),
    ],
)
def test_only_a_long_untuned_run_falls_to_a_twentieth_of_its_rate(given, first, last):
    settings = resolve({"rounds": 100} | given)
    assert [settings.learning_rate_in(n) for n in (1, 400)] == pytest.approx([first, last])
