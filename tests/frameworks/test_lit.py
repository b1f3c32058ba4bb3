"""A stage of the real lit, and lit inside other stages."""

import sys

import pytest

from support.builds import FOUR_GPUS, configure

CONFIG = """
import lit.formats
config.name, config.suffixes, config.test_format = "kernels", [".mlir"], lit.formats.ShTest()
"""
TESTS = {
    "lease.mlir": "RUN: sh -c 'test ${#ROCR_VISIBLE_DEVICES} = 1 -a -n \"$OWN\"'",
    "deep/fails.mlir": "RUN: false",
    "expected.mlir": "XFAIL: *\nRUN: false",
    "mended.mlir": "XFAIL: *\nRUN: true",
    "unsupported.mlir": "REQUIRES: fp8\nRUN: false",
    "no_command.mlir": "",
    "left_out.mlir": "RUN: false",
}


@pytest.fixture
def run(project, tool):
    tool("lit")
    project.write({"t/lit.cfg.py": CONFIG, **{f"t/{name}": text for name, text in TESTS.items()}})
    return lambda stages: configure(project, stages).cli("run", "--python", sys.executable, env=FOUR_GPUS)


def test_each_test_gets_its_lease_and_lits_own_result(project, run):
    done = run({"mlir": {"lit": "t", "args": "--filter-out left_out", "env": {"OWN": "1"}, "reruns": 0}})
    assert {name.removeprefix("kernels::"): outcome for name, outcome in done.outcomes.items()} == {
        "lease.mlir": "passed",
        "expected.mlir": "xfailed",
        "unsupported.mlir": "skipped",
        **dict.fromkeys(["deep/fails.mlir", "mended.mlir", "no_command.mlir"], "failed"),
    }, done
    for name, code in (("lease", 0), ("unsupported", 1)):
        debugged = project.cli("debug", "--test", f"kernels::{name}.mlir", env=FOUR_GPUS)
        assert debugged.code == code and f"{name}.mlir" in debugged.stdout, debugged


def test_a_folder_without_tests_is_not_green(project, run):
    project.write({"gone/readme": ""})
    done = run({"mlir": {"lit": ["t/lease.mlir", "gone"]}})
    assert done.code == 3 and "gone" in done.red_problems[0], done


def test_other_stages_that_run_lit_warn_of_the_lease(project, run):
    command = "lit t/expected.mlir"
    project.write({"a.sh": command})
    done = run(
        {"a": {"scripts": "a.sh"}, "b": {"run": command, "gpus": 1}, "c": {"run": command, "gpus": "all"}}
    )
    assert [f"`{name}` runs lit" in done.caveats for name in "abc"] == [True, True, False], done
