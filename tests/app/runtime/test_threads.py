"""NumPy keeps to one thread during a run, and gets its threads back afterwards."""

import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import support

PREAMBLE = """
import numpy, threadpoolctl, types
blas = threadpoolctl.ThreadpoolController()
blas.limit(limits=3)

def show(_=None):
    print(blas.info()[0]["num_threads"])
"""


def threads_shown(program):
    """It runs in a process of its own, where no other test's run holds the limit."""
    command = [sys.executable, "-c", PREAMBLE + dedent(program)]
    shown = subprocess.check_output(command, cwd=Path(support.__file__).parent, timeout=120)
    return list(map(int, shown.split()))


def test_in_a_simulation_and_in_a_real_run(broker):
    program = f"""
        import live, support
        with support.tiny(rounds=1).simulation() as simulation:
            simulation.server.run.on_commit.append(show)
            simulation.run()
        show()
        url, callback = "{broker.endpoint}", types.SimpleNamespace(on_round_end=show)
        for role in live.aggregator(url, rounds=1, callback=callback), live.client(url):
            role.result(100)
        show()
    """
    assert threads_shown(program) == [1, 3, 1, 3]


def test_runs_may_end_in_any_order():
    program = """
        from fedmq_shared.tensors.blas import one_blas_thread
        runs = [one_blas_thread(), one_blas_thread()]
        for run in runs:
            run.__enter__()
        for run in runs:
            run.__exit__(None, None, None)
            show()
    """
    assert threads_shown(program) == [1, 3]
