"""Wall time of rocm-ci beside pytest-xdist at its best, in interleaved runs. The least of each counts."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import xml.etree.ElementTree as ElementTree
from dataclasses import dataclass
from pathlib import Path

import workloads

XDIST = [
    *(
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "xdist.plugin",
        "-p",
        "pytest_timeout",
        "-p",
        "no:cacheprovider",
    ),
    *("--dist", "worksteal", "--max-worker-restart", "1000", "--junitxml=j.xml"),
]
OURS = [sys.executable, "-m", "rocm_ci", "test", "--python", sys.executable]
# Each side loads only the plugins that it needs, and both may cache bytecode.
ENV = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONDONTWRITEBYTECODE": ""}


@dataclass
class Workload:
    name: str
    files: dict
    workers: int
    targets: dict  # By rocm-ci's extra flags.
    red: int | None = 0
    timeout: int = 60
    args: tuple = ()


WORKLOADS = {
    "trivial": Workload("20,000 trivial tests", workloads.trivial(), 2, {"": 0.6}),
    "jax": Workload("JAX-shaped", workloads.jax_shaped(), 4, {"": 0.85}),
    "crashes": Workload(
        "JAX-shaped, 20 crashes", workloads.jax_shaped(20), 4, {"": 0.65, "--lazy": 0.45}, 20
    ),
    "skew": Workload("Skewed durations", workloads.skewed(), 4, {"--history rocm-ci-results": 0.9}),
    "hangs": Workload("24 of 32 hang, 10 s limit", workloads.hanging_family(), 4, {"": 0.4}, 24, timeout=10),
    "numpy": Workload("NumPy's suite", {}, 2, {"": 1}, None, 600, ("--pyargs", "numpy", "-m", "not slow")),
}


def timed(command, folder):
    started = time.perf_counter()
    subprocess.run(command, cwd=folder, env=ENV, capture_output=True, check=False)
    return time.perf_counter() - started


def check_both_ran_everything(workload, folder):
    totals = json.loads((folder / "rocm-ci-results/results.json").read_text())["totals"]
    assert totals["total"] == len(ElementTree.parse(folder / "j.xml").findall(".//testcase")), totals
    assert not totals["not-run"], totals
    assert workload.red in (None, totals["total"] - totals["passed"]), totals


def measure(workload, folder, repeats):
    workloads.write(workload.files, folder)
    size = ["--timeout", str(workload.timeout)]
    commands = {None: [*XDIST, "-n", str(workload.workers), *size, *workload.args]}
    for flags in workload.targets:
        commands[flags] = [
            *OURS,
            "--workers",
            str(workload.workers),
            *size,
            *flags.split(),
            "--",
            *workload.args,
        ]
    timed([*commands[None], "--collect-only"], folder)  # Warms the bytecode caches.
    if any("--history" in flags for flags in workload.targets):
        timed([*OURS, "--workers", "8"], folder)
    best = {}
    for _ in range(repeats):
        for flags, command in commands.items():
            best[flags] = min(timed(command, folder), best.get(flags, float("inf")))
            if flags is not None:
                check_both_ran_everything(workload, folder)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args()
    print("| Workload | Workers | xdist | rocm-ci | Share | Target |\n|---|--:|--:|--:|--:|--:|")
    for workload in map(WORKLOADS.get, args.names or WORKLOADS):
        with tempfile.TemporaryDirectory() as folder:
            best = measure(workload, Path(folder), args.repeats)
        for flags, target in workload.targets.items():
            name = workload.name + (f", `{flags.split()[0]}`" if flags else "")
            share = best[flags] / best[None]
            times = f"{best[None]:.1f} s | {best[flags]:.1f} s | {share:.2f}"
            missed = "" if share <= target else ", missed"
            print(f"| {name} | {workload.workers} | {times} | {target}{missed} |", flush=True)


if __name__ == "__main__":
    main()
