import sys

import pytest

from fedmq_shared.data.tables import grid


@pytest.fixture(params=["with polars", "without"])
def either_reader(request, monkeypatch):
    """Makes every file large enough for polars, and runs the test once more without polars."""
    monkeypatch.setattr(grid, "_MIN_BULK_CHARACTERS", 0)
    if request.param == "without":
        monkeypatch.setitem(sys.modules, "polars", None)
