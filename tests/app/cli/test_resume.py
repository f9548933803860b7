"""A resumed run keeps every setting unless it is given another."""

import shutil
import tomllib
from pathlib import Path

import pytest
from stored import FANS, FIXTURES, output_of, summary_of, working_copies
from support import LINEAR, blobs

import fedmq
from fedmq_shared.errors import InputError

RUN = Path("run")
QUICK = ["--model=mlp", "--clients=2", "--samples=100", "--policy=always", "--rounds=1"]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def simulate(*flags):
    output_of("simulate", f"--out={RUN}", *flags)


def settings_of(folder=RUN):
    return tomllib.loads((folder / "settings.toml").read_text())


def budgets(folder=RUN):
    return [row["budget"] for row in summary_of(folder)["rounds"]]


def test_a_resume_keeps_the_rule_and_the_budget_and_says_what_changed(caplog):
    simulate(*QUICK, "--aggregate=median", "--budget=20kB")
    simulate(*QUICK, "--rounds=2")
    assert settings_of()["aggregate"] == "median" and budgets() == [20_000, 20_000]
    assert "Changed for the run in run: rounds from 1 to 2." in caplog.messages
    simulate("--rounds=3", "--budget=none")
    simulate("--rounds=4")
    assert "rounds from 2 to 3; budget from 20000 to none." in caplog.text
    assert budgets() == [20_000, 20_000, None, None]


@pytest.mark.parametrize("sites", [[], ["--sites=2"], ["--sites=2", "--clients=3"]])
def test_the_folder_alone_resumes_a_run_on_a_table_from_anywhere(sites, tmp_path, monkeypatch):
    shutil.copy(FIXTURES / "v1/fans.csv", ".")
    simulate(*FANS, *sites, "--policy=always", "--rounds=1")
    begun = settings_of()
    (tmp_path / "other").mkdir()
    monkeypatch.chdir("other")
    output_of("simulate", "--out=../run", "--rounds=2")
    assert len(budgets(tmp_path / RUN)) == 2
    assert settings_of(tmp_path / RUN) == begun | {"rounds": 2}


def test_a_refused_resume_leaves_the_folder_as_it_was():
    def contents():
        return {path: path.read_bytes() for path in RUN.rglob("*") if path.is_file()}

    simulate(*QUICK, "--budget=20kB")
    output_of("tune", RUN, "--budget=30kB")
    before = contents()
    with pytest.raises(InputError, match="seed is 1 now, but was 0"):
        simulate("--seed=1", "--budget=40kB", "--rounds=2")
    assert contents() == before


def test_a_new_flag_outranks_tuning_and_a_repeated_one_does_not(caplog):
    first = [*QUICK, "--budget=20kB"]
    simulate(*first)
    output_of("tune", RUN, "--budget=30kB", "--compute-budget=9s")
    simulate(*first, "--rounds=2")
    assert "budget stays 30000, as tuned. To go back: fedmq tune run --budget 20000" in caplog.text
    simulate("--rounds=3", "--budget=40kB")
    assert "budget is now 40000, no longer 30000 as tuned." in caplog.text
    simulate("--rounds=4", "--compute-budget=none")
    assert budgets() == [20_000, 30_000, 40_000, 40_000]
    assert not tomllib.loads((RUN / "tuning.toml").read_text())


def test_the_python_api_resumes_likewise():
    def run(**settings):
        data = {"clients": [blobs(30)], "validation": blobs(30)}
        return fedmq.simulate(LINEAR, **data, out=RUN, **settings)

    run(rounds=1, budget="20kB")
    run(rounds=2)
    run(rounds=3, budget=None)
    assert budgets() == [20_000, 20_000, None]


def test_a_run_of_format_2_resumes_from_its_folder_alone_and_names_what_is_gone(caplog):
    (folder,) = working_copies("v2/interrupted")
    output_of("simulate", f"--out={folder}")
    assert budgets(folder) == [20_000] * 8 and settings_of(folder)["aggregate"] == "median"
    assert "gone: gamma-step was 0.1, and is now 0.2." in caplog.text
    assert "gone: beta-step was 0.3, and is now 0.15; give-way was 0.25" in caplog.text
    assert "Changed" not in caplog.text
    caplog.clear()
    output_of("simulate", f"--out={folder}", "--rounds=9")
    assert "gone" not in caplog.text


@pytest.mark.parametrize("command", [["simulate"], ["tune", "run"]])
def test_a_removed_flag_says_what_holds_now(command):
    with pytest.raises(InputError, match=r"now holds beta-step at 0\.15\. Remove it"):
        output_of(*command, "--beta-step=0.3")
