"""What `fedmq predict` and `fedmq-edge predict` have in common."""

import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedmq_shared.cli.csv_text import write_csv
from fedmq_shared.cli.logs import log
from fedmq_shared.cli.options import given, option_for
from fedmq_shared.config.stored import FILE
from fedmq_shared.config.toml_files import read_toml
from fedmq_shared.data.notices import Notices, held
from fedmq_shared.storage.folders import check_output

if TYPE_CHECKING:
    from fedmq_shared.prediction.predictor import Predictor

_SPELLING = ("decimal", "dates", "missing", "header")  # of a table's cells
READING_OPTIONS = [option_for(key, None) for key in ("group", *_SPELLING)]


def print_predictions(
    predictor: "Predictor", folder: Path, file: Path, flags: dict[str, Any]
) -> None:
    """Print CSV for a file, which is read as the folder's model read its data, or by `flags`."""
    from fedmq_shared.prediction.files import predictions

    check_output(Path("/dev/stdout"), file)
    is_series = predictor.schema.shape[1:] or predictor.schema.horizon
    kept = (*_SPELLING, *(["group"] if is_series else []))
    as_trained = {key: v for key, v in read_toml(folder / FILE).items() if key in kept}
    notices: Notices = []
    try:
        with held(notices):
            rows = predictions(predictor, file, **as_trained | given(flags))
    finally:
        for notice in notices:
            if notice.levelno >= logging.WARNING:  # the rest would go among the rows
                log.handle(notice)
    write_csv(rows, sys.stdout)
