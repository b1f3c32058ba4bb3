"""Measures triage, merging, memory and the page's opening time on generated runs.

    python benchmarks/reports.py [triage] [conclude] [merge] [page] [history] [large] [--keep DIR]

Each figure comes from the real command in a process of its own. `large` takes a few minutes.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

from rocm_ci.journal.history import KEPT_RUNS, History
from rocm_ci.journal.records import Attempt, Execution, ListedTest, StageStart
from rocm_ci.journal.stage_history import RECENT_RUNS
from rocm_ci.journal.writer import Journal, new_token
from rocm_ci.plan import JobId
from rocm_ci.verdict.judge import judge

MODES = ("py3.11", "py3.12", "py3.13", "py3.14", "asan")
GPUS = 4
TESTS_A_FILE = 250
FRAMES = "".join(
    f'  File "/venv/lib/site-packages/jax/_src/layer_{depth}.py", line {depth * 37} in apply_{depth}\n'
    for depth in range(40)
)
FAULTS = (
    ("crashed", "SIGABRT", "Memory access fault by GPU node-2 (Agent handle: 0x{n}f0) on address 0x7f{n}."),
    ("crashed", "SIGSEGV", "Segmentation fault\n\nCurrent thread 0x{n} (most recent call first):"),
    ("failed", None, "E   AssertionError: Not equal to tolerance\nE   Mismatched elements: {n} / 4096"),
    ("failed", None, "E   NotImplementedError: no lowering rule for primitive 'eigh' with {n} operands"),
    ("timeout", None, "The test passed its limit of 600 s."),
)


def node_id(number: int) -> str:
    return f"tests/ops_{number // TESTS_A_FILE}_test.py::OpsTest::test_op_{number // 25}[f32-shape{number}]"


def write_mode(folder: Path, mode: str, tests: int, failures: int = 163) -> Path:
    """One job's results, shaped like a real run's: four busy GPUs, some skips, a few kinds of failure."""
    folder.mkdir(parents=True)
    chance = random.Random(mode)
    failing = set(chance.sample(range(tests), failures))
    job = Execution(
        JobId("unit-tests", mode, ("single-gpu",)), new_token(mode), arch="gfx942", simulated=True
    )
    journal = Journal(folder, job)
    clocks = [job.started] * GPUS
    with journal.stage(
        StageStart("single-gpu", reproduce=("rocm-ci", "run", "--mode", mode, "--test", "{test}"))
    ):
        for first in range(0, tests, TESTS_A_FILE):
            numbers = range(first, min(first + TESTS_A_FILE, tests))
            journal.select(
                (node_id(first).partition("::")[0], [ListedTest(node_id(n), 0, n - first) for n in numbers])
            )
        for number in range(tests):
            gpu = clocks.index(min(clocks))
            attempt = Attempt("passed", round(chance.expovariate(2), 4), clocks[gpu], (str(gpu),), gpu, gpu)
            if number in failing:
                attempt.outcome, attempt.signal, text = chance.choice(FAULTS)
                attempt.message = text.format(n=number)
                attempt.log = journal.logs.save(node_id(number), f"{attempt.message}\n{FRAMES}")
            elif number % 10 == 0:
                attempt.outcome, attempt.message = "skipped", "needs two GPUs"
            clocks[gpu] += attempt.seconds
            journal.attempt((node_id(number), 0), attempt)
    journal.end()
    return folder


def measure(label: str, *arguments: object) -> None:
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "rocm_ci", *map(str, arguments)], stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 1:  # Every generated run has red tests.
        sys.exit(f"{label}: exit {process.returncode}")
    seconds, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    print(f"{label}: {seconds:.2f} s ({cpu:.2f} s of CPU), {usage.ru_maxrss / 1024:.0f} MB", flush=True)


def triage(work: Path) -> None:
    chance = random.Random(0)
    for number in range(50_000):
        folder = work / "logs" / f"test_{number}"
        folder.mkdir(parents=True)
        if number % 10 == 0:
            text = chance.choice(FAULTS)[2].format(n=number)
            (folder / "error.txt").write_text(f"{FRAMES}{text}\nwhile lowering op_{chance.randrange(120)}.\n")
    conditions = ('log: "lowering op_{}."', r"pattern: 'lower\w+ op_{}\b'", 'line: [lowering, "op_{}."]')
    rules = [f"- name: rule {number}\n  {conditions[number % 3].format(number)}\n" for number in range(60)]
    (work / "rules.yml").write_text("".join(rules))
    for jobs in (1, 2):
        label = f"triage, 50,000 log folders, 5,000 failures, 60 rules, -j {jobs}"
        measure(label, "triage", work / "logs", "--rules", work / "rules.yml", "-j", jobs)


def conclude(work: Path) -> None:
    measure("all reports of 50,000 tests", "report", write_mode(work / "one", MODES[0], 50_000))
    measure("the same with 5,000 failures", "report", write_mode(work / "red", MODES[0], 50_000, 5_000))


def merge(work: Path) -> None:
    folders = [write_mode(work / mode, mode, 50_000) for mode in MODES]
    measure("merge of five modes of 50,000 tests", "report", *folders, "--out", work / "merged")


def page(work: Path) -> None:
    from playwright.sync_api import sync_playwright

    if not (work / "merged").exists():
        merge(work)
    path = work / "merged" / "report.html"
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        started = time.perf_counter()
        tab.goto(path.as_uri())
        tab.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        opened = time.perf_counter()
        tab.fill("#search", "shape4999")
        searched, shown = time.perf_counter(), tab.inner_text("#shown")
    size = path.stat().st_size / 1e6
    print(f"page of 250,000 results, {size:.0f} MB: drawn in {opened - started:.2f} s")
    print(f"a search that finds {shown}: {searched - opened:.2f} s")


def history(work: Path) -> None:
    """A history that is as full as it gets: the same run, as often as any part of it is kept."""
    if not (work / "merged").exists():
        merge(work)
    verdict, past, path = judge(work / "merged"), History(), work / "history.json"
    for _ in range(RECENT_RUNS):
        past = past.updated(verdict.results, verdict.run, verdict.keys)
    runs = [replace(past.latest, number=number + 1) for number in range(KEPT_RUNS)]
    History(past.stages.values(), runs).save(path)
    del verdict, past  # A job loads it before it has any results.
    started = time.perf_counter()
    assert History.load(path).latest
    seconds, size = time.perf_counter() - started, path.stat().st_size / 1e6
    print(f"history of five modes of 50,000 tests: {size:.0f} MB, loads in {seconds:.2f} s")


def large(work: Path) -> None:
    folders = [write_mode(work / f"large-{mode}", mode, 500_000) for mode in MODES]
    measure("all reports of 500,000 tests", "report", folders[0])
    measure("merge of five modes of 500,000 tests", "report", *folders, "--out", work / "large")


def main() -> None:
    parts = {part.__name__: part for part in (triage, conclude, merge, page, history, large)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["triage", "conclude", "merge", "page", "history"])
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave what was generated")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.parts:
            parts[name]((args.keep or Path(scratch)).absolute())


if __name__ == "__main__":
    main()
