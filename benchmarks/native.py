"""Measures a `gtest` stage on four simulated GPUs: its starts, its supervisor, and its time.

Name the parts to run, as in `python benchmarks/native.py large cancel`. With none, all run.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NATIVE = Path(__file__).resolve().parents[1] / ".tools/native"
GOOGLETEST = [f"-I{NATIVE}/include", f"-L{NATIVE}/lib", f"-Wl,-rpath,{NATIVE}/lib", "-lgtest"]
SOURCE = r"""
#include <fstream>
#include <gtest/gtest.h>
#include <unistd.h>
static int Setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }
struct Many : testing::TestWithParam<int> {};
TEST_P(Many, Run) {
  static int pause = Setting("MICROSECONDS"), skew = Setting("SKEW");
  static int fails = Setting("FAILS_EVERY"), skips = Setting("SKIPS_EVERY");
  if (pause) usleep(skew && GetParam() % 4 == 0 ? pause * skew : pause);
  if (skips && GetParam() % skips == 1)
    GTEST_SKIP() << "no kernel " << std::string(1 + GetParam() / skips, 'x');
  if (fails) EXPECT_NE(GetParam() % fails, 0) << "wrong sum";
  if (GetParam() && GetParam() == Setting("HANGS_AT")) std::ofstream("hangs"), sleep(600);
}
// Names as long as rocBLAS's.
INSTANTIATE_TEST_SUITE_P(All, Many, testing::Range(0, Setting("CASES")),
    [](auto info) { return std::string(118, 'n') + std::to_string(info.param); });
int main(int argc, char **argv) {
  std::ofstream("starts", std::ios::app) << "\n";
  sleep(Setting("START_SECONDS"));
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
"""
# Runs rocm-ci, and notes what that process alone has used.
SUPERVISOR = """
import atexit, pathlib, resource, runpy
def note():
    used = resource.getrusage(resource.RUSAGE_SELF)
    pathlib.Path("used").write_text(f"{used.ru_utime + used.ru_stime:.0f} CPU-s, {used.ru_maxrss >> 10} MiB")
atexit.register(note)
runpy.run_module("rocm_ci", run_name="__main__")
"""


def environment(settings: dict[str, int]) -> dict[str, str]:
    return {**os.environ, "ROCM_CI_SYSROOT": "4xmi300x"} | {name: str(it) for name, it in settings.items()}


def start(keys: dict[str, object], settings: dict[str, int]) -> "subprocess.Popen[bytes]":
    Path("starts").write_text("")
    Path("ci.yml").write_text(
        json.dumps({"modes": {"plain": {}}, "stages": {"s": {"gtest": "many", **keys}}})
    )
    command = [sys.executable, "-c", SUPERVISOR, "run", "--config", "ci.yml", "--python", sys.executable]
    return subprocess.Popen([*command, "--out", "out"], env=environment(settings), stdout=subprocess.DEVNULL)


def totals() -> dict[str, int]:
    with Path("out/results.json").open() as file:
        return {name: number for name, number in json.load(file)["totals"].items() if number}


def run(keys: dict[str, object], **settings: int) -> tuple[float, str]:
    """Returns the seconds, and what else there is to tell."""
    began = time.monotonic()
    start(keys, settings).wait()
    seconds, starts = time.monotonic() - began, len(Path("starts").read_text())
    return seconds, f"{starts} starts, supervisor {Path('used').read_text()}, {totals()}"


def large() -> None:
    print("500,000 passing cases:", run({}, CASES=500_000)[1])


def retries() -> None:
    print("100 failures, one rerun:", run({"reruns": 1}, CASES=2000, FAILS_EVERY=20, START_SECONDS=1)[1])
    print("100 different skips:", run({}, CASES=2000, SKIPS_EVERY=20, START_SECONDS=1)[1])


def shards() -> None:
    for name, more in (("even", {"MICROSECONDS": 2000}), ("skewed", {"MICROSECONDS": 1000, "SKEW": 5})):
        settings = {"CASES": 100_000, "START_SECONDS": 3, **more}
        (ours, rest), began = run({}, **settings), time.monotonic()
        parts = [settings | {"GTEST_TOTAL_SHARDS": 4, "GTEST_SHARD_INDEX": index} for index in range(4)]
        processes = [
            subprocess.Popen("./many", env=environment(it), stdout=subprocess.DEVNULL) for it in parts
        ]
        if any([process.wait() for process in processes]):  # noqa: C419 - It waits for all.
            sys.exit("A static shard failed.")
        print(f"{name}: rocm-ci {ours:.1f} s, four shards {time.monotonic() - began:.1f} s; {rest}")


def cancel() -> None:
    process = start(
        {"workers": 1, "stop-hopeless": False}, {"CASES": 50_001, "FAILS_EVERY": 1, "HANGS_AT": 50_000}
    )
    while not Path("hangs").exists():
        time.sleep(0.1)
    sizes = [-2, -1]
    while sizes[-1] != sizes[-2]:  # The supervisor is still reading the failures.
        time.sleep(2)
        sizes.append(sum(path.stat().st_size for path in Path("out").rglob("*.jsonl")))
    began = time.monotonic()
    process.send_signal(signal.SIGINT)
    process.wait()
    print(f"cancelled with 50,000 failures: {time.monotonic() - began:.1f} s, {totals()}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (large, retries, shards, cancel)}
    with tempfile.TemporaryDirectory() as temporary:
        os.chdir(temporary)
        subprocess.run(
            ["g++", "-O1", "-xc++", "-", "-o", "many", *GOOGLETEST], input=SOURCE.encode(), check=True
        )
        for name in sys.argv[1:] or parts:
            parts[name]()
            sys.stdout.flush()
