"""Sites: on real brokers in network namespaces, which needs root, and simulated at scale."""

import json
import math
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from benchmarks.context import Context
from benchmarks.faults.namespaces import BROKER, Air
from fedmq.local.federation import Federation
from fedmq.reporting import audit
from fedmq.reporting.tabulate import markdown
from fedmq_aggregator.storage.database import Database
from fedmq_broker.local.broker import SPEED, find_mosquitto
from fedmq_shared.errors import FedmqError

SITES, DEVICES, ROUNDS = 2, 8, 40
KILLS, CUT_SECONDS = 20, 60
ROOT_URL, LOCAL_URL = f"mqtt://{BROKER}", "mqtt://127.0.0.1"


class _Processes:
    """Commands in namespaces, by name. One that is killed is started again."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.running: dict[str, subprocess.Popen[bytes]] = {}
        self._folder = folder
        stack.callback(self._stop)

    def start(self, name: str, namespace: str, *command: object) -> None:
        self._launch(name, ["ip", "netns", "exec", namespace, *map(str, command)])

    def kill(self, name: str) -> None:
        process = self.running[name]
        process.kill()
        process.wait()
        self._launch(name, process.args)

    def _launch(self, name: str, command: Any) -> None:
        with (self._folder / f"{name}.log").open("ab") as log:
            self.running[name] = subprocess.Popen(command, stdout=log, stderr=log)

    def _stop(self) -> None:
        for process in self.running.values():
            process.kill()
            process.wait()


def thin_links(context: Context) -> str:
    context.out.mkdir(parents=True, exist_ok=True)
    layouts = {"flat": (False, False), "sites": (True, False), "sites, with faults": (True, True)}
    return markdown([{"federation": name} | _run(context, *how) for name, how in layouts.items()])


def _run(context: Context, has_sites: bool, has_faults: bool) -> dict[str, object]:
    folder = Path(tempfile.mkdtemp("", "sites-", context.out))
    with ExitStack() as stack:
        air = Air(stack)
        air.loss, hub = 0.0, air.namespace("root")
        homes = [air.namespace(f"site-{index}") for index in range(SITES)]
        for index, home in enumerate(homes):
            air.link(hub, home, f"192.0.2.{10 + index}")
        threading.Thread(target=air.carry, daemon=True).start()
        processes = _Processes(folder, stack)
        _start_all(context, processes, folder, hub, homes, has_sites)
        if has_faults:
            _disturb(processes, air, lambda: _closed_rounds(folder / "root"))
        ending = [name for name in processes.running if name == "root" or name.startswith("site")]
        statuses = [processes.running[name].wait(900) for name in ending]
    summary = json.loads((folder / "root/summary.json").read_text())
    return {
        "test accuracy, %": f"{100 * summary['test_accuracy']:.2f}",
        "payload kB": (summary["bytes_up"] + summary["bytes_down"]) // 1000,
        "IP kB across the thin links": air.carried_bytes // 1000,
        "exit statuses": " ".join(map(str, statuses)),
        "ledgers": _check_ledgers(folder, summary) if has_sites else "",
    }


def _start_all(
    context: Context,
    processes: _Processes,
    folder: Path,
    hub: str,
    homes: list[str],
    has_sites: bool,
) -> None:
    for namespace, address in ((hub, BROKER), *((home, "127.0.0.1") for home in homes)):
        config = folder / f"{namespace}.conf"
        config.write_text(
            "\n".join([*SPEED, f"listener 1883 {address}", "allow_anonymous true", ""])
        )
        processes.start(f"broker-{namespace}", namespace, find_mosquitto(), "-c", config)
    mnist, fedmq = context.data_folders["mnist"], [sys.executable, "-m", "fedmq"]
    data = ["--dataset=mnist", "--samples=8000", *([f"--data-dir={mnist}"] if mnist else [])]
    link = ["--keepalive=10", "--threads=1"]
    own = ["--model=mlp", f"--rounds={ROUNDS}", f"--clients={SITES * DEVICES ** (not has_sites)}"]
    processes.start(
        "root",
        hub,
        *fedmq,
        "aggregator",
        *data,
        *link,
        *own,
        f"--broker={ROOT_URL}",
        f"--out={folder / 'root'}",
    )
    for index, home in enumerate(homes):
        name, near = f"site-{index}", f"--broker={LOCAL_URL if has_sites else ROOT_URL}"
        if has_sites:
            own = [f"--name={name}", f"--upstream={ROOT_URL}", f"--clients={DEVICES}"]
            processes.start(name, home, *fedmq, "site", *link, *own, near, f"--out={folder / name}")
        for shard in range(index * DEVICES, (index + 1) * DEVICES):
            own = [f"--shard={shard}/{SITES * DEVICES}", f"--out={folder / f'device-{shard}'}"]
            small = [sys.executable, "-c", "from fedmq_client.cli.edge import main; main()"]
            processes.start(f"device-{shard}", home, *small, *data, *link, *own, near)


def _closed_rounds(folder: Path) -> int:
    with suppress(FedmqError), Database(folder, read_only=True) as database:
        return database.state().round
    return 0


def _disturb(processes: _Processes, air: Air, closed: Callable[[], int]) -> None:
    """After each of the first rounds a process is killed, and halfway the links are cut."""
    rng = random.Random(0)
    for kill in range(KILLS):
        while closed() <= kill and processes.running["root"].poll() is None:
            time.sleep(0.02)
        if kill == KILLS // 2:
            air.loss = 1.0
            time.sleep(CUT_SECONDS)
            air.loss = 0.0
        time.sleep(rng.random() / 4)
        kind = rng.choice(["site", "site", "root", "broker", "device"])
        processes.kill(rng.choice([name for name in processes.running if name.startswith(kind)]))


def _check_ledgers(folder: Path, summary: dict[str, Any]) -> str:
    audit.verify(folder / "root")
    for site in summary["clients"]:
        audit.verify(folder / site["name"])
        paid_out = sum(total["pay"] for total in audit.statement(folder / site["name"])["totals"])
        if not math.isclose(paid_out, site["paid"], abs_tol=1e-3):
            return f"{site['name']} was paid {site['paid']:.3f}, but paid out {paid_out:.3f}"
    return "all verify, and agree"


def many_devices(context: Context) -> str:
    """Simulated, with 5 MNIST images on each device."""
    rows = []
    for sites, devices in ((2, 200), (20, 200), (20, 10_000)):
        job = {"dataset": "mnist", "samples": 5 * devices, "partition": "iid", "model": "mlp"}
        job |= {"clients": devices, "sites": sites, "rounds": 3, "policy": "always", "threads": 1}
        rows.append(
            {"sites": sites, "devices": devices} | _costs(Federation.named(context.settings(**job)))
        )
    return markdown(rows)


def _costs(federation: Federation) -> dict[str, str]:
    with federation.simulation() as simulation:
        sites = simulation.sites  # type: ignore[attr-defined]
        root_cpu, site_cpu = _timed(simulation.server), _timed(*(s.local.server for s in sites))
        summary = simulation.run().summary
        site_bytes = sum(
            s.local.server.run.state.bytes_up + s.local.server.run.state.bytes_down for s in sites
        )
    rounds, devices = len(summary["rounds"]), len(federation.shards)
    return {
        "root, CPU ms a round": f"{1000 * sum(root_cpu) / rounds:.0f}",
        "root, kB a round": f"{(summary['bytes_up'] + summary['bytes_down']) / rounds / 1e3:.1f}",
        "sites, CPU ms a device and round": f"{1000 * sum(site_cpu) / rounds / devices:.2f}",
        "kB a device and round": f"{site_bytes / rounds / devices / 1e3:.1f}",
    }


def _timed(*servers: Any) -> list[float]:
    """The CPU seconds of each thing that these aggregators go on to do."""
    spent: list[float] = []

    def timing(call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: object) -> Any:
            started = time.thread_time()
            result = call(*arguments)
            spent.append(time.thread_time() - started)
            return result

        return timed

    for server in servers:
        server.node.handle, server.run.close = timing(server.node.handle), timing(server.run.close)
    return spent
