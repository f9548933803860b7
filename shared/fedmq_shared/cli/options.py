"""Command-line options made from the settings."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource
from click.shell_completion import CompletionItem
from pydantic.fields import FieldInfo

from fedmq_shared.cli.logs import LOG_FORMAT
from fedmq_shared.config import removed, specs
from fedmq_shared.config.loading import resolve
from fedmq_shared.config.roles import Role
from fedmq_shared.config.settings import GROUPS, REPEATABLE, Settings
from fedmq_shared.config.units import parse_duration, parse_size
from fedmq_shared.errors import InputError


class _CheckedPath(click.Path):
    """A path argument that is checked as a path setting is."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            specs.path(value)
        except ValueError as error:
            name = param.name if param else "a path"
            raise InputError(f"{name} cannot be {value!r:.80}: {error}.") from None
        return super().convert(value, param, ctx)


PATH = _CheckedPath(path_type=Path)

_METAVARS = (
    (parse_size, "SIZE"),
    (parse_duration, "TIME"),
    (specs.names, "A,B"),
    (Path, "PATH"),
    (int, "N"),
    (float, "NUMBER"),
)


def choices_of(field: FieldInfo) -> tuple[str, ...]:
    """The values that a setting allows, if it allows only a few."""
    hints = (field.annotation, *get_args(field.annotation))
    return next((get_args(hint) for hint in hints if get_origin(hint) is Literal), ())


def option_for(key: str, default: object, *, hidden: bool = False) -> click.Option:
    """The flag of a setting. Its value stays text, to be checked as it would be in a file."""
    field, flag = Settings.model_fields[key], key.replace("_", "-")
    help_text = f"{field.description}{_default_note(default)}"
    if field.annotation is bool:
        return click.Option([f"--{flag}/--no-{flag}"], help=help_text, hidden=hidden)
    return click.Option(
        [f"--{flag}"],
        help=help_text,
        hidden=hidden,
        metavar=_metavar(field),
        multiple=key in REPEATABLE,
        envvar="FEDMQ_BROKER" if key == "broker" else None,
        shell_complete=lambda _, __, typed: _completions(choices_of(field), typed),
    )


def _refuse_removed(_: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        removed.refuse({str(option.name): value})


REMOVED_OPTIONS = [
    click.Option(
        [f"--{key.replace('_', '-')}"], hidden=True, expose_value=False, callback=_refuse_removed
    )
    for key in removed.HELD_AT
]
"""Flags that are gone. Each says so, where click would only call it unknown."""


def _metavar(field: FieldInfo) -> str:
    """What `--help` calls the flag's value."""
    parts = [*field.metadata, *_parts_of(field.annotation)]
    marks = [getattr(part, "func", part) for part in parts]  # a validator, by its parser
    kind = next((name for mark, name in _METAVARS if mark in marks), "TEXT")
    return "|".join(choices_of(field)) or kind


def _parts_of(hint: object) -> list[object]:
    return [hint, *(part for inner in get_args(hint) for part in _parts_of(inner))]


def _default_note(default: object) -> str:
    if default in (None, ()):
        return ""
    if isinstance(default, bool):
        return " [on]" if default else " [off]"
    return f" [{default:g}]" if isinstance(default, float) else f" [{default}]"


def _completions(choices: Sequence[str], typed: str) -> list[CompletionItem]:
    if not choices:
        return [CompletionItem(typed, type="file")]
    return [CompletionItem(choice) for choice in choices if choice.startswith(typed)]


def given(values: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of the running command that the user gave, without click's defaults."""
    source = click.get_current_context().get_parameter_source
    return {key: value for key, value in values.items() if source(key) != ParameterSource.DEFAULT}


class SettingsCommand(click.Command):
    """A command that takes a role's settings as flags and from --config, and calls `run` with them.

    Its help starts with the `common` flags. The `ignored` ones are hidden, and cause a warning:
    scripts may still pass them.
    """

    def __init__(
        self,
        run: Callable[[Settings], None],
        role: Role,
        common: Sequence[str],
        *,
        defaults: Mapping[str, Any] | None = None,
        ignored: Sequence[str] = (),
    ) -> None:
        self._run = run
        self._role = role
        self._common = [*common, "config"]
        self._defaults = defaults or {}
        config = click.Option(
            ["--config"],
            type=PATH,
            metavar="FILE.toml",
            help="A file of settings, under the names of these flags. A flag wins over the file.",
        )
        options = [
            option_for(key, self._defaults.get(key, field.default), hidden=key in ignored)
            for key, field in Settings.model_fields.items()
            if key in role.keys or key in ignored
        ]
        super().__init__(
            run.__name__,
            callback=self._call,
            params=[config, LOG_FORMAT, *options, *REMOVED_OPTIONS],
            help=run.__doc__,
        )

    def _call(self, config: Path | None, **values: Any) -> None:
        self._run(resolve(given(values), config, self._defaults, self._role))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {str(param.name): param.get_help_record(ctx) for param in self.get_params(ctx)}
        sections = {"Common options": self._common}
        sections |= {group.title: list(group.model_fields) for group in GROUPS}
        for title, keys in (sections | {"Other": list(rows)}).items():
            if listed := [row for key in keys if (row := rows.pop(key, None))]:
                with formatter.section(title):
                    formatter.write_dl(listed, col_max=24)
