import pytest

from fedmq_shared.config.loading import resolve
from fedmq_shared.data.paths import read_records


@pytest.fixture
def read(tmp_path):
    """Reads a table of these lines, whose label is `y`."""

    def read(lines, **settings):
        (tmp_path / "log.csv").write_text("\n".join(lines) + "\n")
        return read_records(tmp_path / "log.csv", resolve({"label": "y"} | settings))

    return read
