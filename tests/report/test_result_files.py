"""The final summary, results.json, junit.xml and crashed_tests.jsonl."""

import json
import resource
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rocm_ci.journal.history import History
from rocm_ci.journal.junit import read_junit
from rocm_ci.journal.records import OUTCOMES, Finding, GpuTime
from rocm_ci.plan import JobPlan, Stage
from support.journals import MEMORY_FAULT, Concluded, Ran, write_job

CRASH = {"seconds": 0.7, "devices": ("2",), "signal": "SIGABRT", "message": "It died", "started": 1e9}
ONE_OF_EACH = [
    Ran("t/test_a.py::Fft::test_crash[f16]", "crashed", f"{MEMORY_FAULT}\n  in fft", attempt=CRASH),
    Ran("t/test_a.py::test_hang", "timeout", "in wait", attempt={"seconds": 600}),
    Ran("t/test_b.py::test_flaky", "failed passed", "KeyError: 1"),
    Ran("t/test_b.py::test_lost", ""),
    *(Ran(f"t/test_c.py::test_{name}", name) for name in OUTCOMES[:6]),
]


@pytest.fixture
def done(tmp_path):
    return Concluded(write_job(tmp_path / "out", ONE_OF_EACH))


def test_results_json_follows_the_contract(done):
    results = done.results
    assert (results["format"], results["verdict"], results["problems"]) == (1, "red", [])
    assert results["totals"] == {"total": 10, **dict.fromkeys(OUTCOMES, 1)}
    crash, log = results["tests"][0], results["tests"][0]["attempts"][0].pop("log")
    assert crash.pop("cause_key")
    assert crash == {
        "id": "t/test_a.py::Fft::test_crash[f16]",
        "mode": "py3.12",
        "stage": "unit",
        "outcome": "crashed",
        "cause": "GPU memory fault",
        "attempts": [
            {
                "outcome": "crashed",
                "seconds": 0.7,
                "devices": ["2"],
                "signal": "SIGABRT",
                "message": "It died",
            }
        ],
    }
    assert MEMORY_FAULT in done.read(log)
    red = {"failed", "error", "crashed", "timeout", "not-run"}
    assert all((test["cause"] is not None) == (test["outcome"] in red) for test in results["tests"])


def test_results_are_ascii_and_keep_any_id(tmp_path):
    ids = ['a"é\ud800', "é", "plain"]
    done = Concluded(write_job(tmp_path, list(map(Ran, ids))))
    assert done.read("results.json").isascii()
    assert [test["id"] for test in done.results["tests"]] == ids


def test_the_final_summary_has_totals_crashes_hangs_and_files(done):
    for part in (
        "Crashed tests:\n  t/test_a.py::Fft::test_crash[f16]  (0.70 s, SIGABRT, GPU 2)",
        "Timed-out tests:\n  t/test_a.py::test_hang  (10.0 min)",
        "Files with failures:\n  t/test_a.py  (1 crashed, 1 timed out)\n"
        "  t/test_c.py  (1 failed, 1 with an error)",
    ):
        assert part in done.verbose
    for part in (
        "Red: 4 failures, 1 test did not run",
        "test_crash[f16]    crashed (SIGABRT)",
        "test_hang    timed out",
        "1 failed, 1 with an error, 1 crashed, 1 timed out, 1 not run, 1 passed, 1 skipped, "
        "1 failed as expected, 1 passed unexpectedly, 1 flaky.",
    ):
        assert part in done.console


def test_junit_has_one_case_for_each_test_and_crashes_are_errors_with_stacks(done):
    suite = ElementTree.parse(done.folder / "junit.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["10", "1", "4", "2"]
    crash = suite.find("testcase")
    assert (crash.get("classname"), crash.get("name")) == ("t.test_a.Fft", "test_crash[f16]")
    assert "in fft" in crash.find("error").text
    told_apart_by_junit = {"xfailed": "skipped", "xpassed": "passed"}
    expected = [told_apart_by_junit.get(test.outcome, test.outcome) for test in done.report.tests]
    assert [case.outcome for case in read_junit(done.folder / "junit.xml")] == expected


def test_a_flaky_test_is_a_failure_in_junit_only_where_flaky_is_red(tmp_path):
    done = Concluded(write_job(tmp_path, [Ran("a::t", "crashed passed", "KeyError: 1")], flaky_is_red=True))
    assert ElementTree.parse(tmp_path / "junit.xml").find(".//testcase/failure") is not None
    assert done.causes == {"a::t": "KeyError: 1"}


def test_the_crash_log_has_pytest_aborts_fields_and_is_appended_where_asked(tmp_path, monkeypatch):
    shared = tmp_path / "crashes" / "all.jsonl"
    shared.parent.mkdir()
    shared.write_text('{"nodeid": "earlier"}')
    monkeypatch.setenv("PYTEST_ABORT_CRASHED_TESTS_LOG", str(shared))
    Concluded(write_job(tmp_path / "out", ONE_OF_EACH))
    text = Concluded(tmp_path / "out").read("crashed_tests.jsonl")
    record = json.loads(text)
    assert {"test_name", "reason", "crash_time", "pid", "source", "logged_at"} < record.keys()
    assert [record[key] for key in ("nodeid", "test_class", "duration", "gpu_id")] == [
        ONE_OF_EACH[0].id,
        "Fft",
        0.7,
        "2",
    ]
    assert shared.read_text() == '{"nodeid": "earlier"}\n' + text


def test_a_problem_shows_its_decisive_lines_and_is_an_error_in_junit(tmp_path):
    def fail(journal):
        log = "compiling\n" * 300 + "gemm.c:7:1: error: unknown type name 'half'\nmake: *** [all] Error 1"
        journal.problem("other", "The build failed.", "unsound", log)
        journal.problem("other", "A card was taken out of use.", "warning")

    done = Concluded(write_job(tmp_path, [Ran("a::t")], during=fail))
    assert all("The build failed." in text and "unknown type name" in text for text in done.for_people)
    assert done.read("summary.md").count("compiling") == 2  # In the opening, and in the folded list.
    assert [problem["red"] for problem in done.results["problems"]] == [True, False]
    assert [error.get("message") for error in ElementTree.parse(tmp_path / "junit.xml").iter("error")] == [
        "The build failed."
    ]
    assert done.results["verdict"] == "unsound"


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"simulated": True, "arch": "gfx942"}, "Simulated host"),
        ({"plan": JobPlan(stages=(Stage("unit", gpus=1),))}, "ran on the CPU"),
        ({"partial": "the commit differs"}, "the commit differs"),
        (
            {"during": lambda journal: journal.warn("no instrumented code was loaded")},
            "no instrumented code",
        ),
    ],
)
def test_every_report_carries_the_caveats(tmp_path, facts, words):
    done = Concluded(write_job(tmp_path, [Ran("a::t")], **facts))
    assert all(
        words in text for text in [*done.for_people, done.read("results.json"), done.read("junit.xml")]
    )


@pytest.mark.parametrize(
    "facts",
    [
        {"arch": "gfx942", "plan": JobPlan(stages=(Stage("unit", gpus=1),))},
        {"plan": JobPlan(stages=(Stage("unit", gpus=0),))},
    ],
)
def test_a_run_that_got_what_it_asked_for_has_no_caveat(tmp_path, facts):
    assert Concluded(write_job(tmp_path, [Ran("a::t")], **facts)).results["caveats"] == []


@pytest.mark.parametrize("multi", [[], [Ran("a::multi")]])
def test_an_empty_default_multi_gpu_stage_gives_the_commonest_skip_reasons(tmp_path, multi):
    reasons = ["slow", *["needs two devices"] * 3]
    skips = [Ran(f"a::t{n}", "skipped", attempt={"message": reason}) for n, reason in enumerate(reasons)]
    default = {"multi": {"multi_gpu_default": True, "allow_empty": True}}
    done = Concluded(write_job(tmp_path, {"single": [Ran("a::t"), *skips], "multi": multi}, stage=default))
    assert done.code == 0
    assert all(("selected no tests" in text) == (not multi) for text in done.for_people)
    assert ('"needs two devices" (3); "slow" (1)' in done.read("summary.md")) == (not multi)


@pytest.mark.parametrize("times", [1, 2])
def test_findings_are_reported_and_repeated_contention_advises_a_lower_density(tmp_path, times):
    finding = Finding("contention", "It passed alone.", True, ("b::neighbour",), ("c::earlier",))
    done = Concluded(
        write_job(tmp_path, [Ran(f"a::t{n}", "failed passed", finding=finding) for n in range(times)])
    )
    assert done.results["tests"][0]["finding"]["neighbours"] == ["b::neighbour"]
    for text in done.in_full:
        assert all(words in text for words in ("It passed alone.", "b::neighbour", "c::earlier"))
        assert ("workers-per-card" in text) == (times > 1)


@pytest.mark.parametrize(
    ("restarts", "lazy", "advised"), [(1500, False, True), (240, False, False), (1500, True, False)]
)
def test_gpu_time_is_stated_and_dear_restarts_advise_lazy(tmp_path, restarts, lazy, advised):
    seconds = {"tests": 2400, "start-up": 1800, "hangs": 900, "retries": 600, "idle": 300}
    folder = write_job(
        tmp_path, [Ran("a::t")], arch="gfx942", during=lambda log: log.write(GpuTime(seconds, restarts, lazy))
    )
    done = Concluded(folder)
    stated = (
        "GPU time: 100.0 min; tests 40.0 min (40%), start-up 30.0 min (30%), hangs 15.0 min (15%), "
        "retries 10.0 min (10%), idle 5.0 min (5%)."
    )
    assert all(stated in text and ("lazy: true" in text) == advised for text in done.in_full)
    assert done.results["gpu_seconds"] == seconds


def test_the_history_tells_new_failures_and_flake_rates(tmp_path):
    history = History.load(None)
    for number, shaky in enumerate(["failed passed", "passed", "passed", "passed"]):
        tests = [*(Ran(f"old{n}", "failed", "KeyError: 1") for n in range(3)), Ran("shaky", shaky)]
        Concluded(write_job(tmp_path / str(number), tests), history=history)
        history = History.load(tmp_path / str(number) / "history.json")
    tests[-1] = Ran("shaky", "failed", "TypeError: 2")
    done = Concluded(write_job(tmp_path / "now", tests), history=history)
    assert [(cause.name, cause.new) for cause in done.report.causes] == [
        ("TypeError: 2", 1),
        ("KeyError: 1", 0),
    ]
    assert [done.results["tests"][-1][key] for key in ("new", "flake_rate")] == [True, 0.25]
    assert all("flaky in 25% of its recent runs" in text for text in done.in_full)
    kept = done.read("history.json")
    assert Concluded(done.folder).read("history.json") == kept


def test_an_empty_history_calls_nothing_new(tmp_path):
    done = Concluded(write_job(tmp_path, [Ran("a", "failed")]), history=History.load(None))
    assert (done.results["changes"], done.results["causes"][0]["new"]) == (None, None)


def test_a_full_disk_still_gives_the_summary_and_leaves_no_green_file(project):
    folder = write_job(project.path / "rocm-ci-results", [Ran("a::t")])
    Concluded(folder)
    run = project.cli(
        "report", folder, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
    )
    assert run.code == 3, run
    assert "Cannot write report.html" in run.stdout and "Unsound: 1 problem" in run.stdout
    assert run.results["verdict"] == "unsound"
    assert not [path for path in folder.iterdir() if "report.html" in path.name]


def test_a_log_outside_the_folder_is_never_read(tmp_path):
    (tmp_path / "private.txt").write_text("PRIVATE")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/link").symlink_to(tmp_path / "private.txt")
    logs = ["../private.txt", str(tmp_path / "private.txt"), "link", "logs", "\0"]
    done = Concluded(
        write_job(
            tmp_path / "out", [Ran(f"t{n}", "failed", attempt={"log": log}) for n, log in enumerate(logs)]
        )
    )
    assert not any("PRIVATE" in text for text in [*done.for_people, done.read("junit.xml")])


ANY_TEXT = st.text(st.characters() | st.sampled_from("<>&\"'\0\x1b\ud800\ufffe]"), max_size=20)


@settings(max_examples=50)
@given(ANY_TEXT, ANY_TEXT, ANY_TEXT, st.sampled_from(["failed", "skipped", "crashed passed", "timeout"]))
def test_the_files_are_valid_whatever_the_text(tmp_path_factory, name, message, log, outcomes):
    test = Ran(name, outcomes, log, attempt={"message": message, "properties": ((name, message),)})
    folder = write_job(
        tmp_path_factory.mktemp("out"), {message: [test]}, name, during=lambda log: log.warn(message)
    )
    done = Concluded(folder)
    assert len(ElementTree.parse(folder / "junit.xml").find("testsuite").findall("testcase")) == 1
    assert done.results["tests"][0]["id"] == json.loads(json.dumps(name))
