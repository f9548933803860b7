import re

import click
import pytest
from click.testing import CliRunner

from fedmq.cli.group import fedmq
from fedmq_shared.cli.options import SettingsCommand
from fedmq_shared.errors import InputError

COMMANDS = fedmq.commands


@pytest.mark.parametrize("name", [n for n in COMMANDS if isinstance(COMMANDS[n], SettingsCommand)])
def test_help_starts_with_the_common_flags_and_lists_each_flag_once(name):
    text = CliRunner().invoke(fedmq, [name, "--help"]).output
    common = text.partition("Common options:")[2].partition("\n\n")[0]
    assert 4 <= len(re.findall(r"^  --", common, re.MULTILINE)) <= 13
    flags = [param.opts[0] for param in COMMANDS[name].params if not param.hidden]
    assert sorted(re.findall(r"^  (--(?!help)[\w-]+)", text, re.MULTILINE)) == sorted(flags)


@pytest.mark.parametrize("name", COMMANDS)
def test_no_command_takes_an_empty_path_for_the_current_folder(name):
    for param in COMMANDS[name].params:
        if isinstance(param.type, click.Path):
            with pytest.raises(InputError, match="it is empty"):
                param.type.convert("", param, None)


def test_the_aggregator_takes_a_policy_and_flags_that_never_did_anything_still_parse():
    for name, flag in (
        ("aggregator", "--policy=always"),
        ("simulate", "--min-battery=30"),
        ("game", "--out=somewhere"),
    ):
        COMMANDS[name].make_context(name, [flag])


def test_help_says_what_kind_of_value_a_flag_takes():
    text = CliRunner().invoke(fedmq, ["run", "--help"]).output
    for usage in ("--budget SIZE", "--deadline TIME", "--out PATH", "--clients N", "--classes A,B"):
        assert f"  {usage} " in text
