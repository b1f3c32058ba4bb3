import os

import pytest

from support.builds import FOUR_GPUS, as_if_slow, configure
from support.project import Project


def case(name, script, properties="LABELS none"):
    return f"add_test({name} sh -c [[{script}]])\nset_tests_properties({name} PROPERTIES {properties})\n"


@pytest.fixture(autouse=True)
def ctest_on_path(tool, monkeypatch):
    monkeypatch.setenv("PATH", str(tool("ctest").parent), prepend=os.pathsep)


def run_suite(tmp_path, cases, *args, stage=None):
    project = configure(Project(tmp_path / "my p"), {"native": stage or {"ctest": "build"}})
    project.write({"build/CTestTestfile.cmake": "".join(cases)})
    return project.cli("run", *args, env={**FOUR_GPUS, "PATH": os.environ["PATH"]})


ENDINGS = [
    case("hangs", "exec sleep 30", "TIMEOUT 0.5"),
    case("segfaults", "kill -SEGV $$", "WILL_FAIL 1"),
    case("wrong", "exit 1"),
]
FIXTURE = [
    case("down", "echo down >> order; kill $(cat pid)", "FIXTURES_CLEANUP db"),
    case("read", "echo read >> order; kill -0 $(cat pid)", "FIXTURES_REQUIRED db DEPENDS write"),
    case("write", "echo write >> order", "FIXTURES_REQUIRED db"),
    case("up", "echo up >> order; sleep 60 > /dev/null 2>&1 & echo $! > pid", "FIXTURES_SETUP db"),
]


def test_verdicts_are_those_of_ctest(tmp_path):
    pinned = 'test "$ROCR_VISIBLE_DEVICES $A $B" != "9 a b" -a "$A $B" = "a b"'
    own = 'ENVIRONMENT "ROCR_VISIBLE_DEVICES=9;A=a" ENVIRONMENT_MODIFICATION B=set:b'
    cases = [
        *ENDINGS,
        *FIXTURE,
        case("will-fail", "exit 1", "WILL_FAIL 1"),
        case("regex", "echo bad", "FAIL_REGULAR_EXPRESSION bad"),
        case("skips", "exit 77", "SKIP_RETURN_CODE 77"),
        case("off", "exit 1", "DISABLED 1"),
        case("needs-file", "true", "REQUIRED_FILES absent"),
        "add_test(missing /no/such/program)\n",
        case("pinned", pinned, own),
        case("resources", 'test "$CTEST_RESOURCE_GROUP_COUNT" = 2', 'RESOURCE_GROUPS "2,gpus:1"'),
        case("bad-setup", "exit 1", "FIXTURES_SETUP broken"),
        case("blocked", "true", "FIXTURES_REQUIRED broken"),
        case("nightly", "exit 1", "LABELS nightly"),
    ]
    run = run_suite(tmp_path, cases, stage={"ctest": "build", "args": "-LE nightly"})
    assert run.outcomes == {
        **dict.fromkeys(["up", "write", "read", "down", "will-fail", "pinned", "resources"], "passed"),
        **dict.fromkeys(["wrong", "regex", "bad-setup"], "failed"),
        **dict.fromkeys(["needs-file", "missing", "blocked"], "error"),
        **dict.fromkeys(["skips", "off"], "skipped"),
        "hangs": "timeout",
        "segfaults": "crashed",
    }
    assert (tmp_path / "my p/build/order").read_text().split() == ["up", "write", "read", "down"]
    assert "SIGSEGV" in run.log("segfaults")
    assert "Stacks" in run.log("hangs")


def test_one_test_brings_its_fixture(tmp_path):
    assert run_suite(tmp_path, FIXTURE, "--test", "read").outcomes == {"read": "passed"}
    assert (tmp_path / "my p/build/order").read_text().split() == ["up", "read", "down"]


@pytest.mark.full
def test_a_failing_cleanup_is_red_even_if_it_was_not_chosen(tmp_path):
    cases = [case("use", "true", "FIXTURES_REQUIRED f"), case("down", "false", "FIXTURES_CLEANUP f")]
    assert run_suite(tmp_path, cases, "--test", "use").outcomes == {"use": "error"}


@pytest.mark.full
def test_locks_and_serial_tests_hold_across_workers(tmp_path):
    cases = [case(f"lock{n}", "mkdir on.l && sleep 0.4 && rmdir on.l", "RESOURCE_LOCK l") for n in range(4)]
    cases += [case(f"free{n}", f"mkdir on.{n} && sleep 0.4 && rmdir on.{n}") for n in range(4)]
    cases.insert(6, case("alone", "! ls -d on.* && sleep 0.4 && ! ls -d on.*", "RUN_SERIAL 1"))
    assert list(run_suite(tmp_path, cases).outcomes.values()) == ["passed"] * 9


def test_a_command_that_calls_ctest_tells_its_endings_apart(tmp_path, monkeypatch):
    as_if_slow(tmp_path, monkeypatch)
    stage = {"run": "ctest --test-dir build --output-junit j.xml", "junit": "build/j.xml"}
    run = run_suite(tmp_path, ENDINGS, stage=stage)
    assert run.outcomes == {"hangs": "timeout", "segfaults": "crashed", "wrong": "failed"}
    assert "SEGFAULT" not in run.log("wrong") + run.log("hangs")
    assert "`ctest: BUILD_FOLDER`" in str(run.results)


def test_a_build_that_no_card_can_list_is_unsound(tmp_path):
    run = run_suite(tmp_path, ['message(FATAL_ERROR "no device")\n'])
    assert (run.code, run.outcomes) == (3, {"native": "not-run"}), run
    assert "no device" in run.red_problems[0]
