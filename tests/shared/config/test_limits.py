"""Values and files past the limits get one short message, whichever setting they are for."""

from pathlib import Path
from typing import get_args

import pytest

from fedmq_shared.config.loading import resolve
from fedmq_shared.config.settings import Settings
from fedmq_shared.config.toml_files import read_toml
from fedmq_shared.errors import InputError


def holds(hint, kind):
    return hint is kind or any(holds(part, kind) for part in get_args(hint))


def settings_of(*kinds):
    fields = Settings.model_fields.items()
    return [key for key, field in fields if any(holds(field.annotation, kind) for kind in kinds)]


def refusal(call, *arguments):
    with pytest.raises(InputError) as caught:
        call(*arguments)
    assert len(str(caught.value)) < 500
    return str(caught.value)


@pytest.mark.parametrize("key", [*settings_of(Path), "dataset", "model"])
def test_no_path_may_be_empty_or_impossible(key):
    for text, cause in (("", "empty"), (" ", "empty"), ("a\0", "null"), ("a" * 300, "too long")):
        assert cause in refusal(resolve, {key: text})


@pytest.mark.parametrize("key", settings_of(int, float))
def test_no_number_may_be_endless(key):
    for value in (10**9000, "9" * 9000, "nan", "-inf"):
        assert key.replace("_", "-") in refusal(resolve, {key: value}).replace("_", "-")


@pytest.mark.parametrize(
    "given",
    [
        {"clients": 10**9},
        {"shard": "0/999999999"},
        {"threads": 10**9},
        {"slow": "1:999999999"},
        {"density_up": 1e-60},
        {"density_down": 1e-60},
        {"learning_rate": 1e-60},
        {"deadline": 1e-60},
        {"decision_window": 1e-60},
        {"momentum": 1 - 1e-12},
        {"partition": f"dirichlet:0.{'0' * 400}1"},
        {"policy": "x" * 10**6},
        {"x" * 10**6: 1},
    ],
    ids=lambda given: min(given)[:20],
)
def test_a_value_that_would_exhaust_memory_or_round_to_nothing_is_refused(given):
    assert min(given)[:20].replace("_", "-") in refusal(resolve, given)


FILES = {
    "dotted key": ("a" + ".a" * 20_000 + " = 1", "dotted parts"),
    "quoted parts": ("a" + ' . \'a=\' . "\\""' * 10_000 + " = 1", "dotted parts"),
    "dotted table": ("[a" + ".a" * 20_000 + "]", "dotted parts"),
    "long integer": ("rounds = " + "9" * 9000, "too many digits"),
    "long hexadecimal": ("preset = [0x" + "f" * 9000 + "]", "too many digits"),
    "deep lists": ("a = " + "[" * 9000 + "]" * 9000, "too deeply"),
    "deep tables": ("a = " + "{a=" * 9000 + "1" + "}" * 9000, "too deeply"),
    "long table twice": (f"[{'a' * 9000}]\n" * 2, "line 2"),
    "large": ("#" * 2**21, "over 1 MiB"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_toml_file_past_a_limit_is_refused(tmp_path, name):
    text, cause = FILES[name]
    (tmp_path / "a.toml").write_text(text)
    assert cause in refusal(read_toml, tmp_path / "a.toml")


def test_many_dots_that_are_no_key_are_fine(tmp_path):
    (tmp_path / "a.toml").write_text(f"# {'.' * 99}\nx = {[0.5] * 99}\ny = {['a.b.c'] * 99}")
    assert read_toml(tmp_path / "a.toml") == {"x": [0.5] * 99, "y": ["a.b.c"] * 99}
