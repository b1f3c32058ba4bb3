"""Compares the outcome of every test under plain pytest and under `rocm-ci test`.

python benchmarks/compare.py [--python EXE] [--workers N] -- --pyargs numpy
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

# Takes pytest's own word for each report, as its summary line does. It shares no code with rocm-ci.
RECORDER = """
import json, os, pytest

SEEN = []

def pytest_configure(config):
    global CONFIG
    CONFIG = config

def pytest_collectreport(report):
    entry = [report.nodeid, ["error" if report.failed else "skipped"]]
    if not report.passed and entry not in SEEN:
        SEEN.append(entry)

def pytest_runtest_logstart(nodeid):
    SEEN.append([nodeid, []])

@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    if report.failed or type(report) is pytest.TestReport:
        SEEN[-1][1].append(CONFIG.hook.pytest_report_teststatus(report=report, config=CONFIG)[0])

def pytest_unconfigure():
    with open(os.path.join(os.path.dirname(__file__), "seen.json"), "w") as file:
        json.dump(SEEN, file)
"""
WORST_FIRST = ("failed", "error", "xfailed", "xpassed", "skipped", "passed")


def outcomes_under_pytest(python, args, cwd=None, env=None):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "plain_recorder.py").write_text(RECORDER)
        env = {**(env or os.environ), "PYTHONHASHSEED": "1"}
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, env.get("PYTHONPATH")]))
        command = [python, "-m", "pytest", "-q", "-p", "plain_recorder", "--continue-on-collection-errors"]
        subprocess.run([*command, *args], cwd=cwd, env=env, stdout=subprocess.DEVNULL, check=False)
        seen = json.loads(Path(folder, "seen.json").read_text())
    return [(name, next(word for word in WORST_FIRST if word in words)) for name, words in seen]


def differences(expected, results):
    """Addresses in ids are left out, since no two processes share them."""

    def counted(pairs):
        return Counter((re.sub(r"0x[0-9a-f]{6,}", "0x", name), outcome) for name, outcome in pairs)

    theirs, ours = counted(expected), counted((test["id"], test["outcome"]) for test in results["tests"])
    return sorted(
        [f"{name}: {outcome} under pytest" for name, outcome in theirs - ours]
        + [f"{name}: {outcome} under rocm-ci" for name, outcome in ours - theirs]
    )


def compare(python, args, flags=(), cwd=None, env=None):
    """Returns the number of tests, and the differences."""
    expected = outcomes_under_pytest(python, args, cwd, env)
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "rocm_ci", "test", "--python", python, *flags, "--out", out]
        subprocess.run([*command, "--", *args], cwd=cwd, env=env, stdout=subprocess.DEVNULL, check=False)
        results = json.loads(Path(out, "results.json").read_text())
    problems = [f"problem: {problem['message']}" for problem in results["problems"]]
    return len(expected), differences(expected, results) + problems


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable)
    parser.add_argument("--workers", default="2")
    parser.add_argument("--lazy", action="store_true")
    parser.add_argument("args", nargs="*")
    options = parser.parse_args()
    tests, found = compare(
        options.python, options.args, ["--workers", options.workers, *["--lazy"] * options.lazy]
    )
    print(*found, f"{tests:,} tests, {len(found)} differences", sep="\n")
    return bool(found) or not tests


if __name__ == "__main__":
    sys.exit(main())
