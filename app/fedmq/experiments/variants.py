"""What comparisons and stress scenarios share: named variants of their settings."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from fedmq_shared.config import specs
from fedmq_shared.config.settings import Group, Settings
from fedmq_shared.errors import FedmqError, InputError
from fedmq_shared.storage.folders import check_output


class Variant(Group):
    """Settings that replace the common ones. Its name is also that of its folder."""

    name: specs.Name
    settings: dict[str, Any] = Field(default_factory=dict)


def unique_names(tables: list[Any]) -> list[Any]:
    """Refuse two tables of one name."""
    counts = Counter(table.name for table in tables)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"More than one table is named {min(repeated)!r}. Rename one.")
    return tables


Variants = Annotated[list[Variant], Field(min_length=1), AfterValidator(unique_names)]


@contextmanager
def naming(part: str) -> Iterator[None]:
    """Begin the message of any error with the part of the experiment that it is about."""
    try:
        yield
    except FedmqError as error:
        error.args = (f"{part}: {error}",)
        raise


def keys_set_by(common: Mapping[str, Any], variants: Iterable[Variant]) -> set[str]:
    """The names of all the settings that an experiment's file gives."""
    return set(common).union(*(variant.settings for variant in variants))


def check_outputs(files: Iterable[Path], runs: Iterable[Settings], source: Path | None) -> None:
    """Refuse, before anything runs, to write over the experiment's inputs or any run's files."""
    inputs, outputs = {source}, set(files)
    for run in runs:
        assert run.out
        inputs |= {Path(run.dataset), run.validation, run.weights}
        outputs |= {run.out, *run.out.parents}
    for output in sorted(outputs):
        check_output(output, *filter(None, inputs))
