"""The supervisor's own time and memory on large suites, and how quickly the command starts."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import workloads
from speed import ENV

# Workers are other processes, so RUSAGE_SELF is the supervisor alone, its reports included.
MEASURED = """
import json, resource, sys
from rocm_ci.cli.main import main
code = main(["test", "--workers", "2", "--python", sys.executable])
usage = resource.getrusage(resource.RUSAGE_SELF)
print(json.dumps([code, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024]))
"""


def supervisor(tests):
    with tempfile.TemporaryDirectory() as folder:
        workloads.write(workloads.trivial(tests), Path(folder))
        output = subprocess.check_output([sys.executable, "-c", MEASURED], cwd=folder, env=ENV, text=True)
    code, seconds, megabytes = json.loads(output.splitlines()[-1])
    assert code == 0
    return seconds, megabytes


def help_seconds():
    started = time.perf_counter()
    subprocess.check_output([Path(sys.executable).with_name("rocm-ci"), "--help"], env=ENV)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[50_000, 500_000])
    print(f"`rocm-ci --help`: {min(help_seconds() for _ in range(5)):.3f} s\n")
    print("| Tests | Supervisor's CPU time | Its peak memory |\n|--:|--:|--:|")
    for tests in parser.parse_args().sizes:
        seconds, megabytes = supervisor(tests)
        print(f"| {tests:,} | {seconds:.1f} s | {megabytes:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
