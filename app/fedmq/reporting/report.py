"""Runs side by side in one HTML file, with figures and CSV tables in a folder next to it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedmq.reporting import charts
from fedmq.reporting.dashboard.history import ROUND_KEYS, History
from fedmq.reporting.dashboard.page import render_page
from fedmq.reporting.dashboard.study import Variant, means_of, variants_in
from fedmq.reporting.tabulate import save_csv
from fedmq_shared.errors import InputError
from fedmq_shared.storage.durable import replacing
from fedmq_shared.storage.folders import check_output

FILE = "report.html"

Row = Mapping[str, Any]

_TITLE = "fedmq report"
_FIGURES = [f"{name}.{suffix}" for name in ("accuracy", "load") for suffix in ("png", "svg")]
_FORMAT_1 = {"aggregate": "fedavg", "reward": "standard"}  # its only rules, which it did not name
_DEVICE_COLUMNS = (
    *("name", "status", "why", "speed", "cpu", "battery", "temperature", "updates"),
    *("gain", "bonus", "pay", "payoff", "not_accepted", "display_name"),
    *("site", "epsilon", "simulated_epsilon", "simulated_as"),
)
_COLUMNS = {
    "scores": ("data", "name", "value", "baseline_name", "baseline"),
    "rounds": (*ROUND_KEYS, "joined", "asked", "score_name", "score", "baseline", "joules"),
    "devices": _DEVICE_COLUMNS,
    "sites": ("name", "status", "members", "updates", "gain", "pay", "payoff", "not_accepted"),
}


def write_report(folders: Sequence[Path], out: Path | None = None) -> tuple[Path, Path]:
    """Write the report to `out`, an .html file or a folder. Returns the file and its extras."""
    file = out if out and out.suffix.lower() in (".html", ".htm") else (out or folders[0]) / FILE
    extras = file.with_name(f"{file.stem}-files")
    for path in (file, extras, *file.parents):
        check_output(path)
    _check_is_ours(file, extras)
    variants, histories = _read(folders)
    views = [history.view() | {"name": name} for name, history in histories.items()]
    tables = {part: list(_rows(views, part)) for part in _COLUMNS}
    results = [{"run": name} | history.results() for name, history in histories.items()]
    tables = {f"{name}.csv": rows for name, rows in {"results": results, **tables}.items() if rows}
    try:
        extras.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make {extras}: {error.strerror}. Choose another --out.") from None
    title = ", ".join(_short_names(folders))
    page = {
        "title": title,
        "is_study": any(run not in folders for each in variants for run in each.runs.values()),
        "variants": [means_of(variant, histories) for variant in variants],
        "runs": views,
        "folder": extras.name,
        "files": [*tables, *_FIGURES],
    }
    markup = render_page(f"{title} · {_TITLE}", ("report.js",), page)
    with replacing(file, durable=False) as stream:
        stream.write(markup.encode(errors="replace"))
    for name, rows in tables.items():
        save_csv(rows, extras / name)
    _save_figures(variants, histories, extras)
    return file, extras


def _check_is_ours(file: Path, extras: Path) -> None:
    """Refuse to write over anything but an earlier report and its files."""

    def holds(path: Path, mark: str) -> bool:
        try:
            return mark.encode() in path.read_bytes()
        except OSError:
            return False

    foreign = [] if holds(file, f" · {_TITLE}</title>") else [file]
    if foreign and not holds(extras / "results.csv", ",validation_accuracy,rounds,clock,"):
        names = (*(f"{name}.csv" for name in ("results", *_COLUMNS)), *_FIGURES)
        foreign += [extras / name for name in names]
    for path in filter(Path.exists, foreign):
        raise InputError(f"{path} is no part of a fedmq report. Move it, or choose another --out.")


def _read(folders: Sequence[Path]) -> tuple[list[Variant], dict[str, History]]:
    """The variants and the runs that have a closed round. A lone run is a variant of its own."""
    variants: list[Variant] = []
    histories: dict[str, History] = {}
    for name, folder in zip(_short_names(folders), folders, strict=True):
        found = variants_in(folder)
        prefix = f"{name}/" if found and len(folders) > 1 else ""
        known = len(histories)
        for variant in found or [Variant(name, {name: folder})]:
            runs = {}
            for run, path in variant.runs.items():
                history = History(path)
                history.refresh()
                history.settings |= {k: history.settings.get(k, v) for k, v in _FORMAT_1.items()}
                if history.rounds:
                    runs[prefix + run], histories[prefix + run] = path, history
            if runs:
                variants.append(variant._replace(name=prefix + variant.name, runs=runs))
        if len(histories) == known:
            raise InputError(
                f"{folder} holds no closed round. Name the folder that was given as --out."
            )
    return variants, histories


def _short_names(folders: Sequence[Path]) -> list[str]:
    """The shortest ends of the folders' paths that tell them apart."""
    paths = [folder.resolve().parts for folder in folders]
    if len(set(paths)) < len(paths):
        raise InputError("A run is named twice. Name each once.")
    depth = 1
    while len({path[-depth:] for path in paths}) < len(paths):
        depth += 1
    return ["/".join(path[-depth:]) for path in paths]


def _rows(views: Iterable[Row], part: str) -> Iterator[dict[str, Any]]:
    for view in views:
        for row in view[part]:
            named = {"score_name": view["curve"]["title"], **row}
            yield {"run": view["name"]} | {key: named[key] for key in _COLUMNS[part]}


def _save_figures(
    variants: Sequence[Variant], histories: Mapping[str, History], folder: Path
) -> None:
    """The scores of each variant's runs together, and the load of its first."""
    curves, loads = [], {}
    for variant in variants:
        runs = [histories[name] for name in variant.runs]
        curve = charts.curve_of(variant.name, [run.summary for run in runs], runs[0].clock)
        curves.append(curve._replace(metric=f"{variant.job} {curve.metric}".strip()))
        loads[next(iter(variant.runs))] = runs[0].rounds
    figures = {"accuracy": charts.accuracy_figure(curves), "load": charts.load_figure(loads)}
    for name in _FIGURES:
        charts.save(figures[Path(name).stem], folder / name)
