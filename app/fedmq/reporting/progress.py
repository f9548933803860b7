"""Logs a run's progress: its start, a line for each round, and its result."""

import logging
import statistics
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fedmq_aggregator.server.run import Run
from fedmq_shared.config.units import format_size

log = logging.getLogger("fedmq")

_MAX_NAMES = 10
_FEW_EXAMPLES = 100
_ROUNDING = 1e-6  # scores are worked out in 32 bits
_SEEDED = "The seed gives the noise away, so the model is not private. Give none for one that is."


@contextmanager
def quietly() -> Iterator[None]:
    """Log only warnings and errors within this block."""
    level = log.level
    log.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        log.setLevel(level)


def show_start(run: Run, *, is_site: bool) -> None:
    """Log the model's size, and whether the run is new, resumed or finished."""
    layout, closed = run.model.layout, run.state.round
    log.info("Model: %s parameters, %s.", f"{layout.size:,}", format_size(layout.dense_bytes))
    for key in ("density_up", "density_down"):
        if run.settings.codec == "auto" and 0 < (getattr(run.settings, key) or 0) < 1 / layout.size:
            log.warning(
                "%s is less than one of the model's parameters, so it will hardly learn. "
                "Raise it, or leave it unset.",
                key.replace("_", "-"),
            )
    if run.finished and is_site:
        log.info("%s has served its run to the end.", run.store.folder)
    elif run.state.stopped_early:
        text = "%s stopped early, in round %d. Change --rounds to go on."
        log.info(text, run.store.folder, closed)
    elif run.finished:
        log.info("%s already holds %d rounds. Raise --rounds to go on.", run.store.folder, closed)
    elif closed:
        log.info("Resuming %s after round %d.", run.store.folder, closed)


def show_round(
    row: Mapping[str, Any], rounds: int, metric: str, display_names: Mapping[str, str]
) -> None:
    """Log a round's line, from its row of summary.json. A star marks those who use FedFA."""
    joined = [
        display_names.get(name, name.removeprefix("client-")) + "*" * (name in row["augmented"])
        for name in row["joined"]
    ]
    names = " ".join(joined[:_MAX_NAMES]) + (" …" if len(joined) > _MAX_NAMES else "")
    log.info(
        "round %*d/%d  %s %6s  %9s  α %.2f β %.2f γ %.2f  joined %d of %d%s",
        len(str(rounds)),
        row["round"],
        rounds,
        metric,
        _format_score(row["accuracy"], metric),
        format_size(row["bytes"]),
        row["alpha"],
        row["beta"],
        row["gamma"],
        len(joined),
        len(joined) + len(row["skipped"]),
        f": {names}" if names else "",
        extra={"facts": row},
    )


def show_end(summary: Mapping[str, Any], folder: object) -> None:
    """Log the final scores, from summary.json."""
    plain, balanced = summary["test_accuracy"], summary["test_balanced_accuracy"]
    metric = summary["metric"]
    if balanced is not None and abs(plain - balanced) >= 0.001:
        log.info("Balanced test accuracy, with every class counting alike: %.1f%%.", 100 * balanced)
    part = "test" if "test_metrics" in summary else "validation"
    if "last_value_rmse" in (errors := summary.get("test_metrics", summary.get("metrics", {}))):
        log.info(
            "The forecast's RMSE on %s data is %.4g. Repeating the last value gives %.4g.",
            *(part, errors["rmse"], errors["last_value_rmse"]),
        )
    if 0 < summary.get("test_examples", 0) < _FEW_EXAMPLES:
        log.info("The test score is from only %d examples.", summary["test_examples"])
    _show_devices(summary)
    if summary.get("model_round", rounds := len(summary["rounds"])) != rounds:
        log.info("The model of round %d is kept, as the last is worse.", summary["model_round"])
    metric, verdict = summary.get("test_metric") or metric, _against_guessing(summary)
    log.info(
        "%s after %d round%s, %s and %.1f s. Results are in %s.%s",
        "Finished" if plain is None else f"Test {metric} {_format_score(plain, metric)}",
        len(summary["rounds"]),
        "" if len(summary["rounds"]) == 1 else "s",
        format_size(summary["bytes_up"] + summary["bytes_down"]),
        summary["seconds"],
        folder,
        f" {verdict}" if verdict else "",
    )


def warn_of_result(summary: Mapping[str, Any]) -> None:
    """Warn a program, which sees no last lines, of a result that is less than it seems."""
    if summary.get("epsilon_is_simulated"):
        log.warning("The ε is simulated. %s", _SEEDED)
    if verdict := _against_guessing(summary):
        log.warning("%s", verdict)


def _against_guessing(summary: Mapping[str, Any]) -> str | None:
    """A sentence, if the model is no better than guessing the commonest class."""
    scores = [row["accuracy"] for row in summary["rounds"]] + [summary.get("device_accuracy")]
    best = max((score for score in scores if score is not None), default=None)
    for score, baseline, verb, part in (
        (best, summary.get("baseline_accuracy"), "never beat", "held-out"),
        (summary["test_accuracy"], summary.get("test_baseline_accuracy"), "does not beat", "test"),
    ):
        if score is not None and baseline is not None and score <= baseline + _ROUNDING:
            guess = f"guessing the commonest class ({baseline:.1%} on the {part} data)"
            return f"The model {verb} {guess}."
    return None


def _show_devices(summary: Mapping[str, Any]) -> None:
    """Log what the devices found on their own held-out data, and the privacy that they spent."""
    clients, metric = summary["clients"], summary["metric"]
    if scored := [client for client in clients if client["local_accuracy"] is not None]:
        worst = min(scored, key=lambda client: client["local_accuracy"])
        mean = _format_score(summary.get("device_accuracy"), metric)
        count = summary.get("device_examples", 0)
        log.info("On the devices' %d held-out examples, the %s is %s.", count, metric, mean)
        score = _format_score(worst["local_accuracy"], metric)
        log.info("Worst served: %s, at %s on its own data.", worst["display_name"], score)
    if compared := [client for client in scored if client["personal_accuracy"] is not None]:
        keys = ("personal_accuracy", "local_accuracy", "alone_accuracy")
        means = (statistics.fmean(client[key] for client in compared) for key in keys)
        text = "The mean device scores %s with its personal model, %s with the global, %s alone."
        log.info(text, *(_format_score(mean, metric) for mean in means))
    if spent := [client["epsilon"] for client in clients if client["epsilon"] is not None]:
        if summary.get("epsilon_is_simulated"):
            log.info("The largest simulated ε of a device is %.3g. %s", max(spent), _SEEDED)
        else:
            log.info("The most privacy that a device has spent is ε = %.3g.", max(spent))
        uploaders = {name for row in summary["rounds"] for name in row["uploads"]}
        bare = [c for c in clients if c["epsilon"] is None and c["name"] in uploaders]
        if bare:
            names = ", ".join(client["display_name"] for client in bare[:_MAX_NAMES])
            log.info("No ε holds for the %d that trained in the clear: %s.", len(bare), names)


def _format_score(score: float | None, metric: str) -> str:
    return "-" if score is None else format(score, ".1%" if metric == "accuracy" else ".3f")
