import json
import os

import pytest

from support.builds import FOUR_GPUS, as_if_slow, configure
from support.hosts import lockable_host
from support.project import Project

pytestmark = pytest.mark.usefixtures("ctest_on_path")


def case(name, script, properties="LABELS none"):
    return f"add_test({name} sh -c [[{script}]])\nset_tests_properties({name} PROPERTIES {properties})\n"


def run_suite(tmp_path, cases, *args, stage=None, files=None):
    project = configure(Project(tmp_path / "my p"), {"native": stage or {"ctest": "build"}})
    project.write({"build/CTestTestfile.cmake": "".join(cases), **(files or {})})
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
        **dict.fromkeys(["up", "write", "read", "down", "will-fail", "pinned"], "passed"),
        **dict.fromkeys(["wrong", "regex", "bad-setup"], "failed"),
        **dict.fromkeys(["needs-file", "missing", "blocked", "resources"], "error"),
        **dict.fromkeys(["skips", "off"], "skipped"),
        "hangs": "timeout",
        "segfaults": "crashed",
    }
    assert (tmp_path / "my p/build/order").read_text().split() == ["up", "write", "read", "down"]
    assert "SIGSEGV" in run.log("segfaults")
    assert "Stacks" in run.log("hangs")
    assert "`gpus: 2`" in run.log("resources")


def test_one_test_brings_its_fixture(tmp_path):
    assert run_suite(tmp_path, FIXTURE, "--test", "read").outcomes == {"read": "passed"}
    assert (tmp_path / "my p/build/order").read_text().split() == ["up", "read", "down"]


def test_a_failing_cleanup_is_red_even_if_it_was_not_chosen(tmp_path):
    cases = [case("use", "true", "FIXTURES_REQUIRED f"), case("down", "false", "FIXTURES_CLEANUP f")]
    run = run_suite(tmp_path, cases, "--test", "use")
    assert run.code == 1, run
    assert "cleanup down failed" in run.red_problems[0]


def test_a_retry_finds_its_fixture_set_up(tmp_path):
    more = case("more", "echo more >> order", "FIXTURES_SETUP db DEPENDS up")
    flaky = case("flaky", "echo flaky >> order; ! mkdir once", "FIXTURES_REQUIRED db")
    run = run_suite(tmp_path, [more, FIXTURE[0], FIXTURE[3], flaky], stage={"ctest": "build", "reruns": 1})
    assert run.outcomes == {**dict.fromkeys(["up", "more", "down"], "passed"), "flaky": "flaky"}
    order = (tmp_path / "my p/build/order").read_text().split()
    # The worker that is to run the retry may have been handed the cleanup first.
    assert order in (["up", "more", "flaky", "flaky", "down"], ["up", "more", "flaky", "down"] * 2)


def test_tests_of_one_fixture_spread_and_the_build_is_read_once_a_card(tmp_path):
    use = "sleep 0.3; kill -0 $(cat pid) && echo $ROCR_VISIBLE_DEVICES >> order"
    cases = ['execute_process(COMMAND sh -c "printf x >> reads")\n', FIXTURE[0], FIXTURE[3]]
    cases += [case(f"use{n}", use, "FIXTURES_REQUIRED db") for n in range(8)]
    assert list(run_suite(tmp_path, cases).outcomes.values()) == ["passed"] * 10
    first, *gpus, last = (tmp_path / "my p/build/order").read_text().split()
    assert (first, len(gpus), last) == ("up", 8, "down")
    assert len(set(gpus)) > 1
    assert len((tmp_path / "my p/build/reads").read_text()) <= 4


def test_a_test_run_alone_keeps_all_that_the_build_says(tmp_path):
    cases = [
        "execute_process(COMMAND touch more.cmake)\ninclude(more.cmake)\nset(ENV{ALL} yes)\n",
        case("words", 'test "$ALL $A" = "yes a;b"', r"ENVIRONMENT [[A=a\;b]]"),
        case("regex", "echo bad", r"FAIL_REGULAR_EXPRESSION [[\[x]] FAIL_REGULAR_EXPRESSION bad"),
        case("late", "echo go; exec sleep 20", 'TIMEOUT_AFTER_MATCH "0.2;go"'),
        case("builds", "cp /bin/true made", "FIXTURES_SETUP made"),
        "add_test(built ./made)\nset_tests_properties(built PROPERTIES FIXTURES_REQUIRED made)\n",
        case(
            "two",
            'test "$CTEST_RESOURCE_GROUP_0_GPUS" != "$CTEST_RESOURCE_GROUP_1_GPUS"',
            'RESOURCE_GROUPS "2,gpus:1"',
        ),
    ]
    assert run_suite(tmp_path, cases, stage={"ctest": "build", "gpus": 2}).outcomes == {
        **dict.fromkeys(["words", "builds", "built", "two"], "passed"),
        "regex": "failed",
        "late": "timeout",
    }


def test_a_preset_selects_tests_and_sets_their_variables(tmp_path):
    presets = {
        "configurePresets": [{"name": "dev", "environment": {"A": "${presetName}"}}],
        "testPresets": [
            {"name": "base", "configurePreset": "dev", "filter": {"exclude": {"name": "slow"}}},
            {
                "name": "ci",
                "inherits": "base",
                "filter": {"include": {"label": "q"}},
                "environment": {"B": "$env{A}!"},
            },
        ],
    }
    stage, files = {"ctest": "build", "args": "--preset ci"}, {"CMakePresets.json": json.dumps(presets)}
    cases = [
        case("one", 'test "$B" = ci!', "LABELS q"),
        case("slow", "false", "LABELS q"),
        case("other", "false"),
    ]
    assert run_suite(tmp_path, cases, stage=stage, files=files).outcomes == {"one": "passed"}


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


@pytest.mark.parametrize("args", [("--test", "use"), ()])
def test_a_fixture_that_was_set_up_during_a_reset_is_set_up_again(project, tmp_path, args):
    finds_gpu = "if mkdir met; then ../lock; echo cpu; else echo gpu; fi"
    cases = [
        case("up", f"mkdir db && {finds_gpu} > db/device", "FIXTURES_SETUP db"),  # It needs its cleanup.
        case("use", "grep cpu db/device", "FIXTURES_REQUIRED db"),
        case("down", "rm -r db", "FIXTURES_CLEANUP db"),
    ]
    configure(project.write({"build/CTestTestfile.cmake": "".join(cases)}), {"native": {"ctest": "build"}})
    run = project.cli("run", *args, env=lockable_host(project, tmp_path) | {"PATH": os.environ["PATH"]})
    assert (run.code, run.blocking, run.red_problems) == (1, {"use"}, []), run
