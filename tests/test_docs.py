"""The manual against the code."""

import re
import runpy
import shlex

import pytest
from support import ROOT

from fedmq.cli.group import fedmq as command_line
from fedmq_shared.compression.entropy import unpack_patch
from fedmq_shared.protocol import messages, wire

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROTOCOL = (ROOT / "docs/protocol.md").read_text("utf-8")


def test_the_settings_page_is_current():
    page = runpy.run_path(ROOT / "scripts/settings_page.py")["page"]()
    assert (ROOT / "docs/settings.md").read_text("utf-8") == page


def test_the_protocol_page_lists_every_field_in_order():
    rows = re.findall(r"^\| (\d*) ?\| `([A-Z]\w+)` \| (.*?) \|", PROTOCOL, re.MULTILINE)
    listed = {name: (code, tuple(re.findall(r"`(\w+)`", fields))) for code, name, fields in rows}
    parts = (messages.RewardTerms, messages.TrainConfig, messages.Telemetry, messages.PrivacyBudget)
    kinds = [*messages.KINDS.items(), *(("", part) for part in parts)]
    assert listed == {kind.__name__: (str(code), kind._fields) for code, kind in kinds}


def test_the_protocol_pages_bytes_mean_what_it_says():
    join, patch = map(bytes.fromhex, re.findall(r"^hex: (.*)", PROTOCOL, re.MULTILINE))
    assert wire.encode(messages.Join(7, 5)) == join
    decoded = unpack_patch(patch, 10)
    assert (decoded.indices.tolist(), decoded.values.tolist()) == ([1, 4], [0.25, -0.5])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_commands_parse(page):
    text = page.read_text("utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", file.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
    scripts = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).replace("\\\n", "")
    for line in re.findall(r"^(?:\.venv/bin/)?fedmq (.*)", scripts, re.MULTILINE):
        name, *arguments = shlex.split(line.partition(" > ")[0].removesuffix("&"), comments=True)
        if "--help" not in arguments:
            command_line.commands[name].make_context(name, arguments)


@pytest.mark.parametrize("name", command_line.commands)
def test_each_commands_help_has_an_example_that_parses(name):
    command = command_line.commands[name]
    example = re.search(rf"Example: .*fedmq {name}([^>)\n]*)", command.help)
    command.make_context(name, shlex.split(example[1]))


def test_the_files_that_the_architecture_names_exist():
    sources = [path.as_posix() for path in ROOT.glob("*/fedmq*/**/*.py")]
    for name in re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text("utf-8")):
        assert any(source.endswith(f"/{name}") for source in sources), name
