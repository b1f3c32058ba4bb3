"""The whole output of six typical runs, as reviewed snapshots.

ROCM_CI_UPDATE_SNAPSHOTS=1 writes them anew.
"""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from rocm_ci.report import comment
from support.builds import FOUR_GPUS, configure
from support.journals import Concluded, Ran, write_job
from support.processes import wait_until
from support.repositories import commit

SNAPSHOTS = Path(__file__).with_name("snapshots")
PASSING = "import pytest\n\n@pytest.mark.parametrize('size', range(20))\ndef test_copy(size):\n    pass\n"
GRAD = "import pytest\n\ndef test_grad():\n    slope = %s\n    assert slope == pytest.approx(1.0)\n"
OLD = """
import pytest

@pytest.mark.parametrize("size", range(7))
@pytest.mark.parametrize("op", "abcdefghijkl")
def test_op(op, size):
    raise NotImplementedError(f"no kernel for {op}")
"""
BROKEN = """
import ctypes, time

def read_plan():
    return ctypes.string_at(0)

def all_reduce():
    time.sleep(600)

def test_plan():
    read_plan()

def test_sum():
    all_reduce()
"""
CHANGING = {
    r"Host \S+": "Host HOST",
    r"; Python .*": "; Python VERSION, and packages.",
    r"\b(?=[0-9a-f]{7}\b)[0-9a-f]{7}": "COMMIT",
    r'(File ")/[^"]*/': r"\1…/",
    r"(__init__.py\", line|__init__.py:) ?\d+": r"\1 N",
    r"Thread \d+ \(\w+\)": "Thread N",
    r"0x[0-9a-f]+": "0xADDRESS",
    r"(?m)^progress: .*\n": "",
}


def check(name, output):
    for pattern, words in CHANGING.items():
        output = re.sub(pattern, words, output)
    if os.environ.get("ROCM_CI_UPDATE_SNAPSHOTS"):
        (SNAPSHOTS / f"{name}.txt").write_text(output)
    assert output == (SNAPSHOTS / f"{name}.txt").read_text()
    assert len(output.splitlines()) <= 30


def start(project, files, *flags, **keys):
    configure(project, {"unit": {"pytest": "tests"}}, workers=1, **keys).write(
        {"tests/test_copy.py": PASSING, **files}
    )
    return project.start("run", "--python", sys.executable, *flags, env=FOUR_GPUS)


@pytest.mark.parametrize(
    ("name", "files", "keys"),
    [
        ("green", {}, {}),
        ("one-failure", {"tests/test_fft.py": GRAD % 1.5}, {"reruns": 1}),
        ("crash-and-hang", {"tests/test_ops.py": BROKEN}, {"timeout": 2}),
        ("failed-build", {}, {"build": "echo \"gemm.hip:12:5: error: unknown type name 'bf16'\"; exit 2"}),
    ],
)
def test_a_typical_run(project, name, files, keys):
    done = project.finish(start(project, files, **keys))
    check(name, done.stdout)
    for command in re.findall(r"Debug it:  (.*)", done.stdout)[: name == "one-failure"]:
        pasted = subprocess.run(
            ["bash", "-c", command], cwd=project.path, env=project.environment(), capture_output=True
        )
        assert (pasted.returncode, b"1 failed" in pasted.stdout) == (1, True)


def test_one_new_failure_among_many_old(project):
    configure(project, {"unit": {"pytest": "tests"}}, workers=1, fail_on="new")
    base = commit(
        project, {"tests/test_copy.py": PASSING, "tests/test_ops.py": OLD, "tests/test_fft.py": GRAD % 1.0}
    )
    done = project.finish(start(project, {"tests/test_fft.py": GRAD % 1.5}, "--base", base, fail_on="new"))
    check("one-new-among-old", done.stdout)
    verbose = project.cli("report", done.folder, "--verbose").stdout
    assert all(test["id"] in verbose for test in done.results["tests"] if test["cause"])


def test_a_cancelled_run(project):
    job = start(
        project,
        {
            "tests/test_ops.py": "import time\ndef test_a(): open('began', 'w'); time.sleep(600)\n"
            "def test_b(): pass"
        },
    )
    wait_until((project.path / "began").exists)
    job.send_signal(signal.SIGTERM)
    check("cancelled", project.finish(job).stdout)


@pytest.mark.parametrize(("causes", "notes", "most"), [(1, 0, 15), (1, 40, 15), (3, 0, 60), (90, 40, 60)])
def test_the_ending_and_the_comment_keep_to_their_lines(tmp_path, causes, notes, most):
    def crash(number):
        name = "".join(chr(ord("g") + int(digit)) for digit in str(number))
        return (
            "".join(f"{step}\n" for step in "abcdef")
            + f"X{name}Error: no\n"
            + "".join(f"more {step}\n" for step in "uvwxyz")
        )

    tests = [
        Ran(f"t{cause}[{case}]", "crashed", crash(cause)) for cause in range(causes) for case in range(9)
    ]
    done = Concluded(
        write_job(tmp_path, tests, during=lambda journal: [journal.warn(f"w{n}") for n in range(notes)])
    )
    assert len(done.report.causes) == causes and len(done.console.splitlines()) <= most
    assert ("--verbose" in done.console) == (causes > 3 or notes > 0) and "t0[8]" in done.console
    text = comment.render(
        done.report, comment.Links("https://a.example", {"a": "https://b.example"}, "Again.")
    )
    assert len(text.splitlines()) <= 56 and "tolerate" not in text


def test_a_green_comment_is_short_whatever_failed_before(tmp_path):
    tests = [Ran("ok"), *(Ran(f"t{n}", "failed", f"E   KeyError: '{'x' * n}'") for n in range(84))]
    folder = write_job(
        tmp_path / "now", tests, during=lambda journal: [journal.warn(f"w{n}") for n in range(9)]
    )
    done = Concluded(
        folder, baseline=write_job(tmp_path / "base", tests, commit="b" * 40), settings={"fail-on": "new"}
    )
    text = comment.render(done.report, comment.Links("https://a.example"))
    assert len(text.splitlines()) < 12 and "bbbbbbb" in text and "KeyError" not in text
