from support import LINEAR, blobs, entries, in_background

import fedmq


def test_a_device_with_no_folder_counts_its_daily_bytes_over_all_runs(broker, tmp_path):
    def rounds_joined(run):
        usual = {"broker": str(broker.endpoint), "policy": "always"}
        others = [
            in_background(fedmq.run_client, LINEAR, data=blobs(60), name="free", **usual),
            in_background(
                fedmq.run_aggregator,
                LINEAR,
                validation=blobs(60, 1),
                **usual | {"clients": 2, "rounds": 8, "out": tmp_path / run},
            ),
        ]
        fedmq.run_client(LINEAR, data=blobs(60, 2), name="metered", daily_bytes="3kB", **usual)
        for each in others:
            each.result(120)
        return sum(entry.client == "metered" for entry in entries(tmp_path / run))

    assert rounds_joined("first") > 0 == rounds_joined("second")
