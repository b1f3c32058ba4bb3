"""`rocm-ci report` and `rocm-ci triage`, run as a user runs them."""

import json
import resource
import subprocess
import sys

import pytest

from rocm_ci.jobs import conclude
from rocm_ci.journal.folder import REPORTS
from rocm_ci.journal.records import JOURNAL
from support.journals import MEMORY_FAULT, Concluded, Ran, write_job

JUNIT = """<testsuite name="pytest"><testcase classname="t.test_a" name="test_ok"/>
<testcase classname="t.test_a" name="test_dies"><error message="worker crashed"/></testcase></testsuite>"""
GREEN = '<testsuite><testcase name="fine"/></testsuite>'


def test_folders_junit_and_crash_logs_merge_and_an_unreadable_file_is_named_and_red(project):
    crashes = '{"nodeid": "t/test_a.py::test_dies"}\n{"nodeid": "t/test_b.py::test_gone", "duration": 2}\n'
    project.write({"für alle.xml": JUNIT, "crashed_tests.jsonl": crashes, "cut.xml": JUNIT[:60]})
    for mode in ("py3.12", "asan"):
        write_job(project.path / "artifacts" / mode, [Ran(f"{mode}::t", "crashed", MEMORY_FAULT)], mode)
    run = project.cli("report", "artifacts", "cut.xml", "für alle.xml", "gone.xml", "crashed_tests.jsonl")
    assert run.code == 1, run
    assert run.outcomes == {
        "asan::t": "crashed",
        "py3.12::t": "crashed",
        "t.test_a::test_ok": "passed",
        "t/test_a.py::test_dies": "crashed",
        "t/test_b.py::test_gone": "crashed",
    }
    assert [message.split(":")[0] for message in run.red_problems] == ["cut.xml", "gone.xml"]
    assert run.test("asan::t")["cause"] == run.test("py3.12::t")["cause"] == "GPU memory fault"
    assert MEMORY_FAULT in run.log("asan::t")


@pytest.mark.parametrize(
    ("files", "code"),
    [
        ({"a.xml": GREEN, "crashed_tests.jsonl": ""}, 0),
        ({"a.xml": GREEN, "b.xml": "not XML"}, 1),
        ({"a.xml": GREEN, "crashed_tests.jsonl": "not JSON"}, 1),
        ({"a.xml": "<testsuite/>"}, 3),
        ({"a.txt": ""}, 2),
    ],
)
def test_the_exit_code_of_a_folder_of_files(project, files, code):
    run = project.write({f"in/{name}": text for name, text in files.items()}).cli("report", "in")
    assert run.code == code, run


def test_a_lone_folder_is_reported_in_place_finished_or_not(project):
    folder = write_job(project.path / "killed", [Ran("a::ran"), Ran("a::lost")])
    journal = (folder / JOURNAL).read_text()
    (folder / JOURNAL).write_text(journal[: journal.rindex('"outcome"')])
    run = project.cli("report", "killed")
    run.folder = folder
    assert (run.code, run.outcomes) == (3, {"a::ran": "passed", "a::lost": "not-run"}), run
    assert not (project.path / "rocm-ci-results").exists()


def test_reporting_into_a_source_loses_nothing_and_doubles_nothing(project):
    Concluded(write_job(project.write({"a.xml": GREEN}).path / "rocm-ci-results", [Ran("a::t", "crashed")]))
    for _ in range(2):
        (project.path / "a.xml").touch()
        run = project.cli("report", "rocm-ci-results", "rocm-ci-results/crashed_tests.jsonl", "a.xml")
        assert run.totals == {"crashed": 1, "passed": 1}
    refused = project.cli("report", "rocm-ci-results/junit.xml")
    assert (refused.code, refused.totals) == (2, run.totals), refused


def test_files_beside_a_result_folder_count_but_its_own_crashes_only_once(project):
    folder = Concluded(write_job(project.path / "in/job", [Ran("a::t", "crashed")]))
    project.write({"in/a.xml": JUNIT, "in/crashed_tests.jsonl": folder.read("crashed_tests.jsonl")})
    assert project.cli("report", "in").totals == {"crashed": 1, "error": 1, "passed": 1}


def test_reruns_are_joined_whatever_pytest_calls_its_suite(project):
    project.write({"test_a.py": "def test_a(): assert 0"})
    flags = ["-p", "pytest_rerunfailures", "--reruns", "2", "-o", "junit_suite_name=jax", "--junitxml=a.xml"]
    subprocess.run([sys.executable, "-m", "pytest", *flags], cwd=project.path, env=project.environment())
    written = project.path / "a.xml"
    written.write_text(written.read_text().replace(' name="pytest tests"', ""))  # As older versions do.
    assert project.cli("report", "a.xml").totals == {"failed": 1}


def test_a_baseline_of_other_tests_is_pointed_out(project):
    write_job(project.write({"a.xml": JUNIT}).path / "before", [Ran("a::t")])
    assert "The baseline has none of these" in project.cli("report", "a.xml", "--baseline", "before").stdout


def test_a_newer_format_is_refused_before_the_output_is_cleared(project):
    Concluded(write_job(project.path / "rocm-ci-results", [Ran("a::t")]))
    newer = write_job(project.path / "newer", [Ran("b::t")]) / JOURNAL
    newer.write_text(newer.read_text().replace('"format":3', '"format":7'))
    run = project.cli("report", "newer", "--out", "rocm-ci-results")
    assert (run.code, "format 7" in run.stderr, run.outcomes) == (2, True, {"a::t": "passed"})


@pytest.mark.parametrize("baseline", ["before", pytest.param("before/results.json", marks=pytest.mark.full)])
def test_a_baseline_tells_new_old_fixed_vanished_and_newly_skipped(project, baseline):
    story = {
        "old": ("failed", "failed"),
        "worse": ("failed", "crashed"),
        "new": ("passed", "failed"),
        "added": (None, "failed"),
        "fixed": ("timeout", "passed"),
        "vanished": ("passed", None),
        "muted": ("failed", "skipped"),
        "idle": ("skipped", "skipped"),
    }
    for side, folder in enumerate(("before", "after")):
        write_job(
            project.path / folder,
            [Ran(name, told[side], f"KeyError: {name}") for name, told in story.items() if told[side]],
        )
    Concluded(project.path / "before")
    run = project.cli("report", "after", "--baseline", baseline, "--out", "compared", "--verbose")
    changes = {kind: [test["id"] for test in tests] for kind, tests in run.results["changes"].items()}
    assert changes == {
        "new": ["worse", "new", "added"],
        "fixed": ["fixed"],
        "vanished": ["vanished"],
        "newly_skipped": ["muted"],
    }
    assert [cause["new"] for cause in run.results["causes"]] == [1, 1, 1, 0]
    for text in (run.stdout, (run.folder / "summary.md").read_text()):
        assert all(
            f"{title} since the baseline" in text
            for title in ("New failures", "Fixed", "Gone", "Newly skipped")
        )


def test_a_wrong_baseline_is_refused_and_a_damaged_history_is_only_left_out(project):
    project.write({"a.xml": GREEN, "h.json": "{"})
    refused, run = (project.cli("report", "a.xml", flag, "h.json") for flag in ("--baseline", "--history"))
    assert (refused.code, "h.json" in refused.stderr) == (2, True)
    assert (run.code, "h.json is damaged" in run.stdout) == (0, True)


def test_triage_reads_a_plain_folder_of_log_folders_alike_in_parallel(project):
    logs = {f"logs/test_{n}/error.txt": MEMORY_FAULT if n % 2 else f"KeyError: {n}" for n in range(420)}
    rules = (
        "- {name: fft, issue: 'https://example.com/7', outcome: crashed, file: {name: '*.mlir', text: fft}}"
    )
    project.write({**logs, "rules.yml": rules, "logs/test_fine/out.txt": MEMORY_FAULT, "logs/notes.txt": ""})
    project.write({"elsewhere/CRASH_MARKER": "", "elsewhere/9.mlir": "add", "elsewhere/10.mlir": "fft"})
    (project.path / "logs/test_fft").symlink_to(project.path / "elsewhere")
    alone, parallel = (
        project.cli("triage", "logs", "--rules", "rules.yml", "--json", "-j", n) for n in (1, 2)
    )
    answer = json.loads(alone.stdout)
    assert (alone.code, parallel.stdout, answer["passing"], answer["failing"]) == (1, alone.stdout, 1, 421)
    assert {
        cause["name"]: (cause["kind"], cause["issue"], len(cause["tests"])) for cause in answer["causes"]
    } == {
        "GPU memory fault": ("gpu-memory-fault", None, 210),
        "KeyError: 0": ("other", None, 210),
        "fft": ("other", "https://example.com/7", 1),
    }


def test_triage_finds_failures_under_ids_with_slashes(project):
    files = ("t/a.py::x/error.txt", "t/a.py::y/out.txt", "fine/dumps/1.txt", "fine/more/2.txt")
    run = project.write({f"logs/{file}": "" for file in files}).cli("triage", "logs", "--json")
    answer = json.loads(run.stdout)
    assert (run.code, answer["passing"], answer["causes"][0]["tests"]) == (1, 2, ["t/a.py::x"])


def test_triage_does_not_take_other_results_for_passing_tests(project):
    write_job(project.write({"xml/a/junit.xml": JUNIT}).path / "artifacts/a", [Ran("a::t", "failed")])
    refused = project.cli("triage", "artifacts")
    assert (refused.code, "merge with `rocm-ci report`" in refused.stderr) == (2, True)
    assert project.cli("triage", "xml").code == 1


def test_triage_prints_causes_then_passing_and_failing_and_writes_nothing(project):
    folder = write_job(
        project.path / "out", [Ran("a::t", "crashed", f"::error::x\n{MEMORY_FAULT} ##[x]"), Ran("a::u")]
    )
    text, data = (
        project.cli("triage", "out", *flags, env={"GITHUB_ACTIONS": "true"}) for flags in ([], ["--json"])
    )
    assert "GPU memory fault\n    a::t    crashed" in text.stdout and text.stdout.endswith(
        "Passing: 1\nFailing: 1\n"
    )
    assert "##[" not in text.stdout + data.stdout
    assert json.loads(data.stdout)["causes"][0]["lines"][-1].endswith("##[x]")
    assert sorted(path.name for path in folder.iterdir()) == [JOURNAL, "logs"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["nowhere"],
        ["."],
        pytest.param([".", "-j", "0"], marks=pytest.mark.full),
        pytest.param([".", "--rules", "none.yml"], marks=pytest.mark.full),
    ],
)
def test_triage_refuses_wrong_usage(project, arguments):
    run = project.cli("triage", *arguments)
    assert (run.code, run.stdout) == (2, ""), run


@pytest.mark.full
def test_huge_and_oddly_encoded_logs_are_triaged_under_caps_on_memory_and_time(project):
    project.write(
        {"logs/huge/error.txt": "start\n", "logs/odd/error.txt": "", "logs/long/error.txt": "a/" * 10**6}
    )
    with (project.path / "logs/huge/error.txt").open("r+b") as file:
        file.seek(2**31)
        file.write(b"\n" * 2**22 + MEMORY_FAULT.encode())
    coloured = MEMORY_FAULT.replace("access", "\x1b[1;31maccess\x1b[0m")
    (project.path / "logs/odd/error.txt").write_bytes(b"\xff\xfe" + f"é\r\n{coloured}\r\n".encode("cp1252"))

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (400 * 2**20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))

    run = project.cli("triage", "logs", "--json", preexec_fn=cap)
    assert [cause["tests"] for cause in json.loads(run.stdout)["causes"]] == [["huge", "odd"], ["long"]], run


def test_a_real_run_skips_tolerates_and_decodes_in_the_test_job_only(project):
    project.write(
        {
            ".github/rocm-ci.yml": "known-issues: known.yml\nstages: {unit: {pytest: test_a.py}}",
            "known.yml": """
                - {name: hangs, test: test_a.py::test_hangs, skip: true}
                - name: broken decoder
                  tolerate: true
                  not: {file: {name: "*.gz", decoder: "false", text: x}}
                - name: fft
                  tolerate: true
                  outcome: crashed
                  file: {name: "*-program.gz", decoder: "echo >> decoded; gzip -dc {}", text: stablehlo.fft}
            """,
            "test_a.py": """
                import gzip, os, pathlib, time
                def test_hangs(): time.sleep(600)
                def test_dies():
                    home = pathlib.Path(os.environ["ROCM_CI_TEST_DIR"])
                    for number, operation in ((9, b"stablehlo.add"), (10, b"stablehlo.fft")):
                        (home / f"{number}-program.gz").write_bytes(gzip.compress(operation))
                    os.abort()
            """,
        }
    )
    run = project.cli("run", "--mode", "py3.12", "--python", "python")
    assert (run.code, run.test("test_hangs")["outcome"], run.test("test_dies")["cause"]) == (
        0,
        "skipped",
        "fft",
    ), run
    assert run.results["unused_rules"] == ["broken decoder"]
    assert "The decoder `false`" in run.results["problems"][0]["message"]
    again = project.cli("report", "rocm-ci-results", "--out", "merged")
    assert (again.code, again.test("test_dies")["tolerated"]) == (0, True)
    assert project.cli("triage", "merged", "--rules", "known.yml").code == 0
    assert (project.path / "decoded").read_text() == "\n"


def test_a_merge_that_forks_writes_the_same_reports(tmp_path, monkeypatch):
    folder = write_job(tmp_path, [Ran("a::t", "crashed", MEMORY_FAULT), Ran("a::u")])
    alone = Concluded(folder, all_shards=True)
    expected = {name: alone.read(name) for name in REPORTS}
    for name in REPORTS:
        (folder / name).unlink()
    monkeypatch.setattr(conclude, "_WORTH_FORKING", 1)
    monkeypatch.setattr(conclude, "usable_processes", lambda: 3)
    forked = Concluded(folder, all_shards=True)
    assert {name: forked.read(name) for name in REPORTS} == expected
