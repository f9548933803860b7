"""The order of the merge on a resume, and what survives in settings.toml."""

import shutil

import pytest
from stored import FIXTURES

from fedmq_shared.config import roles, stored
from fedmq_shared.config.loading import resolve, revised
from fedmq_shared.config.toml_files import read_toml, write_toml
from fedmq_shared.errors import InputError


@pytest.fixture
def start(tmp_path):
    """Resolves settings for the run in `tmp_path`, and stores them as its aggregator would."""

    def start(role=roles.FEDERATION, file=None, defaults=None, **given):
        settings = resolve(given | {"out": tmp_path}, file, defaults, role)
        (tmp_path / "run.sqlite").touch()
        stored.save_settings(tmp_path, settings, names_data=True)
        return settings

    return start


STEPS = [
    {},
    {"preset": "frugal", "quorum": "none"},
    {"preset": "fedavg", "mode": "async"},
    {"preset": "none", "augment_layers": "none", "bad": ("none",)},
    {"preset": "paper"},
    {"epsilon": 3, "batch_size": 32},
    {"task": "anomaly"},
    {"local_steps": 30},
    {"horizon": 3, "seed": 0},
    {"augment_layers": "a,b", "bad": "zero:1", "partition": "dirichlet:0.5"},
]


@pytest.mark.parametrize("first", STEPS)
def test_a_resume_is_the_first_command_with_the_new_flags_after_it(first, start, tmp_path):
    for second in STEPS:
        (tmp_path / "run.sqlite").unlink(missing_ok=True)
        start(**first)
        at_once = resolve(first | second | {"out": tmp_path})
        for resumed in (start(**second), start()):
            assert dict(resumed) == dict(at_once)
            assert resumed.model_fields_set == at_once.model_fields_set


def test_a_commands_own_defaults_count_only_for_a_new_run(start):
    assert start(defaults={"rounds": 40}).rounds == 40
    resumed = start(defaults={"rounds": 50, "budget": "30kB"})
    assert (resumed.rounds, resumed.budget) == (40, None)


def test_a_file_outranks_the_stored_run_and_a_flag_the_file(start, tmp_path):
    start(rounds=1, batch_size=1, mode="sync")
    write_toml(file := tmp_path / "own.toml", {"rounds": 2, "batch_size": 2})
    resumed = start(file=file, rounds=3)
    assert (resumed.rounds, resumed.batch_size, resumed.mode) == (3, 2, "sync")


def test_another_runs_file_outranks_the_stored_run_even_with_a_default(start, tmp_path):
    start()
    other = shutil.copy(tmp_path / stored.FILE, tmp_path / "other.toml")
    start(mode="sync")
    assert start(file=other).mode == "async"


@pytest.mark.parametrize("given", [{}, {"seed": 0}, {"seed": 4}])
def test_a_client_that_reads_the_runs_file_knows_whether_a_seed_was_given(given, start, tmp_path):
    start(**given)
    client = resolve({}, tmp_path / stored.FILE, role=roles.CLIENT)
    assert (client.is_given("seed"), client.seed) == (bool(given), given.get("seed", 0))


def test_a_value_that_was_edited_in_the_file_holds(start, tmp_path):
    start(rounds=5)
    file = tmp_path / stored.FILE
    write_toml(file, read_toml(file) | {"rounds": 6, "partition": "iid"})
    resumed = start()
    assert resumed.rounds == 6 and resumed.is_given("partition")


def test_the_broker_is_kept_for_a_resume_alone_and_never_with_a_password(start, tmp_path, caplog):
    file = tmp_path / stored.FILE
    start(roles.AGGREGATOR, broker="mqtt://localhost:1", dashboard=True)
    resumed = start(roles.AGGREGATOR)
    assert (resumed.broker, resumed.dashboard) == ("mqtt://localhost:1", True)
    assert resolve({}, file).broker is None
    for url in ("mqtt://me:secret@localhost:1", "wss://localhost:1/mqtt?token=secret"):
        start(roles.AGGREGATOR, broker=url)
        assert "secret" not in file.read_text() + caplog.text


def test_a_site_keeps_its_own_settings_and_inherits_the_rest_again(start, tmp_path):
    site = start(roles.SITE, budget="50kB", upstream="mqtt://localhost:1")
    stored.save_settings(tmp_path, revised(site, rounds=4, seed=3), names_data=True)
    resumed = start(roles.SITE)
    assert (resumed.budget, resumed.upstream) == (50_000, "mqtt://localhost:1")
    assert not resumed.is_given("rounds") and not resumed.is_given("seed")


def test_a_run_of_format_1_keeps_its_defaults_with_no_notice(start, tmp_path, caplog):
    shutil.copy(FIXTURES / "v1/columns" / stored.FILE, tmp_path)
    (tmp_path / "run.sqlite").touch()
    for resumed in (start(), start()):
        assert (resumed.quorum, resumed.low_rank, resumed.keep_best) == (0.75, False, False)
    assert not caplog.messages


def test_a_stored_run_of_the_paper_still_has_no_base_bonus(start, tmp_path, caplog):
    paper = {"preset": "paper", "beta_rule": "lower", "give_way": 0.0, "bonus_step": 0.0}
    old = read_toml(FIXTURES / "v2/finished" / stored.FILE) | paper | {"participation": 0.42}
    write_toml(tmp_path / stored.FILE, old)
    (tmp_path / "run.sqlite").touch()
    assert start().participation == 0 and not caplog.messages


def test_removed_keys_in_a_users_file_get_one_message(tmp_path):
    write_toml(file := tmp_path / "own.toml", {"give-way": 0, "max_weight": 2})
    with pytest.raises(InputError, match=r"give-way at 0\.5, max-weight at 3.*--beta-rule lower"):
        resolve({}, file)
