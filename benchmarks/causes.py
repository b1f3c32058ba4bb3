"""Plants separate bugs in NumPy, runs a part of its own suite, and counts those that are one cause each."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from speed import ENV

FILES = [
    "fft/tests/test_helper.py",
    "lib/tests/test_twodim_base.py",
    "lib/tests/test_type_check.py",
    "lib/tests/test_ufunclike.py",
    "lib/tests/test_arraysetops.py",
]

# Each bug notes the tests that reach it, which is the truth that the causes are held against.
HEAD = """
import ctypes, os, threading
import numpy as np

def reached(bug):
    with open(os.path.join(os.path.dirname(__file__), "reached"), "a") as file:
        print(bug, os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0], file=file)
"""
PLANT = """
real_{name} = np.{bug}
def {name}(*args, **options):
    result = real_{name}(*args, **options)
    reached("{bug}")
    {effect}
np.{bug} = {name}
"""
EFFECTS = {
    "fft.fftfreq": "return result * 1.001",
    "fft.rfftfreq": "return result * np.nan",
    "vander": "return result * 3",
    "ediff1d": "return result + 100",
    "fliplr": "return result + 7",
    "union1d": "return result[::-1]",
    "flipud": "threading.Event().wait()",
    "isposinf": "threading.Event().wait()",
    "isneginf": "ctypes.string_at(0)",
    "real_if_close": "ctypes.string_at(0)",
    "mintypecode": "raise RuntimeError('unsupported layout')",
    "setxor1d": "raise RuntimeError('unsupported layout')",
}


def run(folder):
    """The cause of each red test, and the tests that reached each bug."""
    for file in FILES:
        shutil.copy(Path(np.__file__).parent / file, folder)
    planted = (PLANT.format(bug=bug, name=bug.split(".")[-1], effect=how) for bug, how in EFFECTS.items())
    (folder / "planted.py").write_text(HEAD + "".join(planted))
    (folder / "conftest.py").write_text("import planted\n")
    command = [Path(sys.executable).with_name("rocm-ci"), "test", "--workers", "2", "--timeout", "3"]
    subprocess.run([*command, "--python", sys.executable], cwd=folder, env=ENV, stdout=subprocess.DEVNULL)
    triage = subprocess.run(
        [command[0], "triage", "rocm-ci-results", "--json"], cwd=folder, capture_output=True
    )
    causes = {test: cause["name"] for cause in json.loads(triage.stdout)["causes"] for test in cause["tests"]}
    reached = defaultdict(set)
    for line in (folder / "reached").read_text().splitlines():
        bug, _, test = line.partition(" ")
        reached[bug].add(test)
    return causes, reached


def main():
    with tempfile.TemporaryDirectory() as folder:
        causes, reached = run(Path(folder))
    names = {bug: {causes[test] for test in reached[bug] if test in causes} for bug in EFFECTS}
    shared = {bug for bug in names if any(names[bug] & names[other] for other in names.keys() - {bug})}
    print("| Bug in | Red tests | Causes |\n|---|--:|---|")
    for bug, own in names.items():
        print(f"| `{bug}` | {len(reached[bug] & causes.keys())} | {'; '.join(sorted(own))} |")
    exact = sum(len(own) == 1 and bug not in shared for bug, own in names.items())
    print(f"\n{exact} of {len(names)} bugs are exactly one cause each, and {len(shared)} share a cause.")


if __name__ == "__main__":
    main()
