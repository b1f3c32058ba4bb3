"""Runs this example's job in a plain mode and in asan, on a simulated host with four GPUs.

The tests are red on purpose. This script exits 0 only if each of them ended as it should.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
OUT = Path("rocm-ci-results").resolve()

EXPECTED = {
    **{f"tests/test_healthy.py::test_dot[{size}]": "passed" for size in (1, 2, 16, 256)},
    "tests/test_healthy.py::test_a_worker_has_one_gpu": "passed",
    "tests/test_healthy.py::test_dot_across_all_gpus": "passed",
    "tests/test_faults.py::test_maximum_of_negative_values": "failed",
    "tests/test_faults.py::test_first_of_an_empty_vector": "crashed",
    "tests/test_faults.py::test_synchronize": "timeout",
    "tests/test_faults.py::test_running_total": "passed",
    "tests/test_faults.py::test_the_rest_of_the_file_still_runs": "passed",
}
EXPECTED_IN_ASAN = {**EXPECTED, "tests/test_faults.py::test_running_total": "crashed"}


def rocm_ci(*arguments):
    env = {name: value for name, value in os.environ.items() if not name.endswith("_VISIBLE_DEVICES")}
    env["ROCM_CI_SYSROOT"] = "4xmi300x"
    return subprocess.call([sys.executable, "-m", "rocm_ci", *map(str, arguments)], cwd=HERE, env=env)


def compiler_has_asan(scratch):
    compiler = shlex.split(os.environ.get("CC", "cc"))
    command = [*compiler, "-fsanitize=address", "-x", "c", "-", "-o", f"{scratch}/probe"]
    return subprocess.run(command, input=b"int main(void) { return 0; }", capture_output=True).returncode == 0


def surprises(results, modes):
    found = {(test["mode"], test["id"]): test["outcome"] for test in results["tests"]}
    expected = {
        (mode, test): outcome
        for mode in modes
        for test, outcome in (EXPECTED_IN_ASAN if mode == "asan" else EXPECTED).items()
    }
    return [
        f"{mode} {test}: expected {expected.get((mode, test))}, got {found.get((mode, test))}"
        for mode, test in sorted(found.keys() | expected.keys())
        if found.get((mode, test)) != expected.get((mode, test))
    ] + [problem["message"] for problem in results["problems"] if problem["red"]]


def main():
    modes = [f"py3.{min(max(sys.version_info.minor, 11), 14)}"]
    with tempfile.TemporaryDirectory() as scratch:
        if compiler_has_asan(scratch):
            modes.append("asan")
        folders = [Path(scratch, mode) for mode in modes]
        # With --python, the demo needs no other Python than the one it runs on.
        codes = [
            rocm_ci("run", "--mode", out.name, "--python", sys.executable, "--out", out) for out in folders
        ]
        codes.append(rocm_ci("report", *folders, "--out", OUT))
    if set(codes) != {1}:
        sys.exit(f"The demo went wrong: rocm-ci should exit 1 each time, but its exit codes were {codes}.")
    if wrong := surprises(json.loads((OUT / "results.json").read_text()), modes):
        sys.exit("\n  ".join(["The demo went wrong:", *wrong]))
    print("\nThe demo's tests passed, failed, crashed and hung just as they should.")
    if "asan" not in modes:
        print("The asan mode was left out: this C compiler has no AddressSanitizer.")
    print(f"The report is {OUT / 'report.html'}")


if __name__ == "__main__":
    main()
