import json
import signal
import sys

import pytest

from rocm_ci.cli.main import main
from support.builds import FOUR_GPUS, configure, is_alive
from support.processes import wait_until
from support.project import Project

PASSING = '<testsuite><testcase classname="s" name="{0}"/></testsuite>'
FAILING = '<testsuite><testcase classname="s" name="{0}"><failure message="3 != 4"/></testcase></testsuite>'


def writes(name, xml, then="true"):
    return {"run": f"echo '{xml.format(name)}' > {name}.xml; {then}", "junit": f"{name}.xml"}


STAGES = {
    "passes": "true",
    "fails": "echo 'error: rank 3 disagrees'; echo bye; exit 4",
    "dies": "kill -SEGV $$",
    "child-dies": "sh -c 'kill -ABRT $$' | cat",
    "hangs": {"run": "setsid sleep 600 & echo $! > daemon; sleep 600", "timeout": 0.5},
    "one-gpu": 'test "$ROCR_VISIBLE_DEVICES" = 0',
    "all-gpus": {"run": 'test "$ROCR_VISIBLE_DEVICES $A" = "0,1,2,3 b"', "gpus": "all", "env": {"A": "b"}},
    "flaky": {"run": "test -e tried || { touch tried; false; }", "reruns": 2},
    "needy": {"run": "touch needy", "needs": "fails"},
    "good-xml": writes("good", PASSING),
    "bad-xml": writes("bad", FAILING, "exit 8"),
    "bad-xml-exit-0": writes("quiet", FAILING),
    "good-xml-exit-1": writes("loud", PASSING, "exit 1"),
    "good-xml-crash": writes("late", PASSING, "kill -BUS $$"),
    "torn-xml": writes("torn", "<testsuite><testcase"),
    "stale-xml": {"run": "true", "junit": "stale.xml"},
    "no-xml": {"run": "true", "junit": "out/**/*.xml"},
    "one-of-two-xml": {**writes("half", PASSING), "junit": ["half.xml", "other.xml"]},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    project = configure(Project(tmp_path_factory.mktemp("commands") / "my prøject"), STAGES)
    return project.write({"stale.xml": PASSING.format("stale")}).cli("run", env=FOUR_GPUS)


def test_every_way_that_a_command_can_end(run):
    assert run.outcomes == {
        "passes": "passed",
        "fails": "failed",
        "dies": "crashed",
        "child-dies": "crashed",
        "hangs": "timeout",
        "one-gpu": "passed",
        "all-gpus": "passed",
        "flaky": "flaky",
        "needy": "not-run",
        "s::good": "passed",
        "s::bad": "failed",
        "s::quiet": "failed",
        "s::loud": "passed",
        "good-xml-exit-1": "failed",
        "s::late": "passed",
        "good-xml-crash": "crashed",
        "torn-xml": "error",
        "stale-xml": "error",
        "no-xml": "error",
        "s::half": "passed",
        "one-of-two-xml": "error",
    }, run
    assert run.code == 1

    def first(name):
        return next(test for test in run.results["tests"] if test["id"] == name)["attempts"][0]

    assert [first(name)["signal"] for name in ("dies", "child-dies")] == ["SIGSEGV", "SIGABRT"]
    assert first("all-gpus")["devices"] == ["0", "1", "2", "3"]
    assert "rank 3 disagrees" in first("fails")["message"] and "bye" in run.log("fails")
    assert "earlier run" in first("stale-xml")["message"]
    assert not is_alive((run.folder.parent / "daemon").read_text().strip())


def test_ctest(project, tool):
    ctest = tool("ctest")
    tests = 'add_test(adds true)\nadd_test(divides sh -c "echo wrong quotient && false")\nadd_test(lost ./no)'
    stage = {"run": f"{ctest} --output-junit ctest.xml", "junit": "ctest.xml"}
    run = configure(project, {"native": stage}).write({"CTestTestfile.cmake": tests}).cli("run")
    assert (run.code, run.outcomes) == (1, {"adds": "passed", "divides": "failed", "lost": "error"})
    assert "wrong quotient" in run.log("divides")


def test_junit_with_no_cases_means_that_nothing_ran(project):
    run = configure(project, {"native": writes("empty", "<testsuite/>")}).cli("run")
    assert run.code == 3 and "Nothing ran" in run.red_problems[0]


def test_passing_cases_that_never_used_their_gpu_are_red(project, monkeypatch, capsys):
    configure(project, {"native": writes("case", PASSING)})
    monkeypatch.chdir(project.path)
    for name, value in FOUR_GPUS.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("rocm_ci.gpus.sysroot.KfdWatch.opened", lambda _: False)  # As on a real host.
    assert main(["run", "--python", sys.executable]) == 1
    assert "no process opened /dev/kfd" in capsys.readouterr().out


def test_a_rerun_runs_the_red_commands_whole(project):
    stages = {
        "green": "echo ran >> green",
        "native": writes("case", PASSING, "test -e mended || kill -SEGV $$"),
    }
    assert configure(project, stages).cli("run", "--out", "first").code == 1
    run = project.write({"mended": ""}).cli("rerun", "first", "--out", "second")
    assert (run.code, run.outcomes) == (0, {"green": "passed", "s::case": "passed", "native": "flaky"}), run
    assert (project.path / "green").read_text() == "ran\n"


@pytest.mark.full
def test_narrowing_to_a_stages_name_or_to_a_case(project):
    xml = '<testsuite><testcase name="wanted"/><testcase name="other"><failure/></testcase></testsuite>'
    configure(project, {"plain": "true", "native": writes("cases", xml, "touch ran; exit 1")})
    assert project.cli("run", "--test", "tests/test_a.py::test_b").code == 3
    assert not (project.path / "ran").exists()
    run = project.cli("run", "--test", "wanted", "--test", "plain")
    assert (run.code, run.outcomes) == (0, {"plain": "passed", "wanted": "passed"})


@pytest.mark.full
def test_a_known_issue_skips_a_command(project):
    configure(project, {"sick": {"run": "false", "allow-empty": True}, "well": "true"})
    project.write({".github/known-issues.yml": "- {name: sick, test: sick, skip: true}"})
    run = project.cli("run")
    assert (run.code, run.outcomes) == (0, {"sick": "skipped", "well": "passed"}), run


def test_a_cancelled_command_is_not_run(project):
    process = configure(project, {"long": "touch began; sleep 600", "next": "true"}).start("run")
    wait_until((project.path / "began").exists)
    process.send_signal(signal.SIGINT)
    run = project.finish(process)
    assert (run.code, run.outcomes) == (3, {"long": "not-run", "next": "not-run"})


def test_a_stage_that_skipped_every_test_holds_back_one_that_needs_it(project):
    skipped = '<testsuite><testcase name="a"><skipped/></testcase></testsuite>'
    stages = {
        "idle": writes("idle", skipped),
        "optional": {**writes("optional", skipped), "allow-empty": True},
        "held": {"run": "true", "needs": "idle"},
        "free": {"run": "true", "needs": "optional"},
    }
    run = configure(project, stages).cli("run")
    assert (run.code, run.outcomes["held"], run.outcomes["free"]) == (3, "not-run", "passed")


SICK = (
    "echo $ROCR_VISIBLE_DEVICES >> tried; "
    'test $ROCR_VISIBLE_DEVICES != 0 || { echo "%s"; touch sick; exit 1; }'
)
HANG = "HW Exception by GPU node-2 (Agent handle: 0x1) reason :GPU Hang"


@pytest.mark.parametrize(
    ("text", "keys", "cards", "outcome"),
    [
        (HANG, {}, "0 0 1", "failed"),  # Its first card was not found faulty, so the pass excuses nothing.
        (HANG, {"probe": "test $ROCR_VISIBLE_DEVICES != 0 -o ! -e sick"}, "0 1", "flaky"),
        pytest.param(HANG, {"reruns": 1}, "0 0 1", "flaky", marks=pytest.mark.full),
        ("HIP out of memory", {}, "0", "failed"),
        pytest.param("an ordinary failure", {"reruns": 1}, "0 0", "failed", marks=pytest.mark.full),
    ],
)
def test_only_a_devices_fault_moves_a_command_to_another_card(project, text, keys, cards, outcome):
    run = configure(project, {"native": SICK % text}, **keys).cli("run", env=FOUR_GPUS)
    assert ((project.path / "tried").read_text().split(), run.outcomes) == (
        cards.split(),
        {"native": outcome},
    )


def test_a_case_that_passes_on_another_card_is_not_laundered(project):
    bad = f'<testsuite><testcase classname="s" name="a"><failure message="{HANG}"/></testcase></testsuite>'
    project.write({"0.xml": bad, "1.xml": PASSING.format("a")})
    stage = {"run": "cp $ROCR_VISIBLE_DEVICES.xml out.xml", "junit": "out.xml"}
    run = configure(project, {"native": stage}).cli("run", env=FOUR_GPUS)
    assert (run.outcomes, run.test("a")["finding"]["kind"]) == ({"s::a": "failed"}, "device")


def test_gpu_time_counts_the_cards_that_a_command_left_idle(project):
    seconds = configure(project, {"native": "sleep 0.3"}).cli("run", env=FOUR_GPUS).results["gpu_seconds"]
    assert seconds["idle"] + seconds["start-up"] >= 2.9 * seconds["tests"] > 0.8


def test_binary_output_does_not_hide_the_cause(project):
    fault = "Memory access fault by GPU node-2"
    script = f"printf 'a\\0%.0s' $(seq 32); echo; echo '{fault}'; exit 1"
    run = configure(project, {"dumps": script}).cli("run", env=FOUR_GPUS)
    assert fault in json.dumps(run.results["causes"], ensure_ascii=False), run


@pytest.mark.parametrize(
    ("last_line", "code"), [("[ RUN      ] A.Exits", 1), ("[==========] 1 test ran.", 0)]
)
def test_a_tolerated_case_does_not_explain_a_harness_that_left_mid_test(project, last_line, code):
    xml = '<testsuite><testcase name="old"><failure message="known bug"/></testcase></testsuite>'
    stage = {"run": f"echo '{xml}' > a.xml; echo '{last_line}'; false", "junit": "a.xml"}
    project.write({".github/known-issues.yml": "- {name: old, test: '*old', tolerate: true}"})
    run = configure(project, {"native": stage}).cli("run", env=FOUR_GPUS)
    assert run.code == code, run
