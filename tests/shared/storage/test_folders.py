import pytest

from fedmq_shared.errors import InputError
from fedmq_shared.storage.folders import check_output, sole_use_of


def test_a_folder_has_one_user_at_a_time(tmp_path):
    with sole_use_of(tmp_path), pytest.raises(InputError, match="Another"), sole_use_of(tmp_path):
        pass


@pytest.mark.parametrize(
    "spelling",
    [
        "run/run.sqlite",
        "run/run.sqlite-wal",
        "run/MODEL.safetensors",
        "run/checkpoints/../settings.toml",
        "run/checkpoints/000000001-step.safetensors",
        "run/clients/a/policy.safetensors",
        "run/graph.onnx",
        "run/clients/a/earlier/0a1b2c3d/model.safetensors",
        "linked-folder/summary.json",
        "linked-file",
        "data.csv",
        "hard-link.csv",
    ],
)
def test_a_runs_files_and_a_commands_inputs_are_not_written_over(tmp_path, spelling):
    for folder in ("run/checkpoints", "run/clients/a"):
        (tmp_path / folder).mkdir(parents=True)
    for file in ("run/run.sqlite", "run/clients/a/policy.safetensors", "data.csv"):
        (tmp_path / file).touch()
    (tmp_path / "linked-folder").symlink_to("run")
    (tmp_path / "linked-file").symlink_to("run/run.sqlite")
    (tmp_path / "hard-link.csv").hardlink_to(tmp_path / "data.csv")
    with pytest.raises(InputError, match="another file"):
        check_output(tmp_path / spelling, tmp_path / "data.csv")
    for free in ("run/export.onnx", "model.safetensors", "run/checkpoints/mine.safetensors"):
        check_output(tmp_path / free, tmp_path / "data.csv")
