"""Times the gtest kind beside `ctest -j4` and four static shards, and measures a long listing's memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NATIVE = Path(__file__).resolve().parents[1] / ".tools/native"
GOOGLETEST = [f"-I{NATIVE}/include", f"-L{NATIVE}/lib", f"-Wl,-rpath,{NATIVE}/lib", "-lgtest_main", "-lgtest"]
CASES, SLICE = 10_000, 8
SOURCE = """
#include <gtest/gtest.h>
#include <unistd.h>
struct Many : testing::TestWithParam<int> {};
TEST_P(Many, Run) { if (getenv("SKEW") && GetParam() % 4 == 0) usleep(4000); }
INSTANTIATE_TEST_SUITE_P(All, Many, testing::Range(0, atoi(getenv("CASES"))));
int main(int argc, char **argv) { sleep(1); testing::InitGoogleTest(&argc, argv); return RUN_ALL_TESTS(); }
"""


def measure(folder: Path, command: list[str], *variables: dict[str, str]) -> tuple[float, int]:
    """Runs the command once for each set of variables, all at once. Returns the seconds and the peak MB."""
    began, peak = time.monotonic(), 0
    processes = [
        subprocess.Popen(command, cwd=folder, env=os.environ | env, stdout=subprocess.DEVNULL)
        for env in variables
    ]
    for process in processes:
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command} failed.")
        peak = max(peak, usage.ru_maxrss // 1024)
    return time.monotonic() - began, peak


def main(folder: Path) -> None:
    subprocess.run(
        ["g++", "-xc++", "-", "-o", folder / "many", *GOOGLETEST], input=SOURCE.encode(), check=True
    )
    (folder / ".github").mkdir()
    config = {"modes": {"plain": {}}, "stages": {"s": {"gtest": "many"}}}
    (folder / ".github/rocm-ci.yml").write_text(json.dumps(config))
    ours = [sys.executable, "-m", "rocm_ci", "run", "--python", sys.executable]
    quick = {"CASES": str(CASES), "ROCM_CI_SYSROOT": "4xmi300x"}
    for name, env in (("quick", quick), ("skewed", quick | {"SKEW": "1"})):
        shards = [env | {"GTEST_TOTAL_SHARDS": "4", "GTEST_SHARD_INDEX": str(index)} for index in range(4)]
        own, theirs = measure(folder, [*ours, "--out", name], env)[0], measure(folder, ["./many"], *shards)[0]
        print(f"{name}: rocm-ci {own:.1f} s, four shards {theirs:.1f} s", flush=True)
    tests = (f'add_test(t{n} "{folder}/many" --gtest_filter=All/Many.Run/{n})\n' for n in range(SLICE))
    (folder / "CTestTestfile.cmake").write_text("".join(tests))
    seconds = measure(folder, [str(NATIVE / "bin/ctest"), "-j4"], quick)[0]
    print(f"quick: ctest -j4 {seconds * CASES / SLICE:.0f} s, from {SLICE} cases", flush=True)
    peak = measure(folder, [*ours, "--test", "many::All/Many.Run/7"], quick | {"CASES": "500000"})[1]
    print(f"listing 500,000 cases: {peak} MB in the largest process")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
