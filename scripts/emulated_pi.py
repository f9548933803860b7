"""Runs the small client on an emulated Raspberry Pi 4 processor, beside two x86 clients.

    python scripts/emulated_pi.py FOLDER

It needs Debian or Ubuntu with qemu-user and Mosquitto. FOLDER gets an arm64 Python and wheels,
about 400 MB, and is reused. Emulation shows that the client works on ARM, but not how fast.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from fedmq_broker.local.broker import LocalBroker

ROOT = Path(__file__).parent.parent
ROUNDS = 6
# Without a description of an ARM processor, onnxruntime crashes as it is imported.
CPUINFO = """processor\t: 0
Features\t: fp asimd evtstrm crc32 cpuid
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x0
CPU part\t: 0xd08
CPU revision\t: 3

"""


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def unpack_python(folder: Path, system: Path) -> None:
    """Fetch arm64 packages with an apt state of their own, so that this machine's is untouched."""
    for part in ("lists/partial", "cache/archives/partial"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    (folder / "status").touch()
    options = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State::Lists": folder / "lists",
        "Dir::State::Status": folder / "status",
        "Dir::Cache": folder / "cache",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
    run(*apt, "update")
    run(
        *apt, "install", "-y", "--download-only", "--no-install-recommends", "python3", "libstdc++6"
    )
    for package in folder.glob("cache/archives/*.deb"):
        run("dpkg", "-x", package, system)
    (system / "proc").mkdir(exist_ok=True)
    (system / "proc/cpuinfo").write_text(CPUINFO)


def emulated_client(folder: Path) -> list[str]:
    system, wheels = folder / "system", folder / "wheels"
    if not (system / "proc/cpuinfo").exists():
        unpack_python(folder, system)
    python = (system / "usr/bin/python3").resolve()
    with tempfile.TemporaryDirectory() as built:
        pip = [sys.executable, "-m", "pip", "-q"]
        run(*pip, "wheel", "--no-deps", "-w", built, ROOT / "edge_client")
        platforms = [
            f"--platform=manylinux{tag}_aarch64" for tag in ("_2_28", "_2_27", "_2_26", "2014")
        ]
        target = [f"--target={wheels}", f"--python-version={python.name.removeprefix('python')}"]
        run(
            *pip,
            "install",
            "-U",
            "--only-binary=:all:",
            *platforms,
            *target,
            *Path(built).iterdir(),
        )
    emulator = ["qemu-aarch64", "-cpu", "cortex-a72", "-L", system, "-E", f"PYTHONPATH={wheels}"]
    return list(map(str, [*emulator, python, wheels / "bin/fedmq-edge"]))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    arm, fedmq = (
        emulated_client(parser.parse_args().folder.resolve()),
        [sys.executable, "-m", "fedmq"],
    )
    small = [sys.executable, "-c", "from fedmq_client.cli.edge import main; main()"]
    with LocalBroker() as broker, tempfile.TemporaryDirectory() as out:
        url = f"--broker={broker.endpoint}"
        own = [
            "--clients=3",
            f"--rounds={ROUNDS}",
            "--mode=sync",
            "--policy=always",
            "--augment=fedfa",
        ]
        commands = [[*fedmq, "aggregator", url, *own, "--decision-window=60", f"--out={out}"]]
        commands += [
            [*c, url, f"--shard={n}/3"] for n, c in enumerate([arm, small, [*fedmq, "client"]])
        ]
        processes = [
            subprocess.Popen(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
            for command in commands
        ]
        try:
            logs = [
                process.communicate(timeout=900)[0]
                for process in (processes[1], *processes[2:], processes[0])
            ]
        finally:
            for process in processes:
                process.kill()
        summary = json.loads(Path(out, "summary.json").read_text())
    # A client checks each version's hash, and fetches the model afresh if its own differs.
    accepted, mismatches = (
        logs[0].count("update accepted"),
        logs[0].count("does not match its hash"),
    )
    print(f"The ARM client had {accepted} of {ROUNDS} updates accepted.")
    print(f"Its model differed from the aggregator's {mismatches} times.")
    print(f"The test accuracy is {summary['test_accuracy']:.1%}.")
    if (accepted, mismatches, processes[1].returncode) != (ROUNDS, 0, 0):
        sys.exit(logs[0])


if __name__ == "__main__":
    main()
