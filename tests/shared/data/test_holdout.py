from fedmq_shared.config.loading import resolve
from fedmq_shared.data.split import Split


def test_a_rare_event_in_one_stretch_reaches_validation_without_sharing_a_row(tmp_path):
    rows = [f"{n},{(n * 7919) % 2003 / 7},{int(1000 <= n < 1022)}" for n in range(2000)]
    (file := tmp_path / "log.csv").write_text("\n".join(["time,level,label", *rows]))
    split = Split(resolve({"dataset": str(file), "window": 4, "features": "level"}))
    training, validation = split.shard(0, 1), split.validation()
    assert training.class_counts[1] > validation.class_counts[1] > 0
    assert not set(training.values.ravel()) & set(validation.values.ravel())
