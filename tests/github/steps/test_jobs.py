"""The build, run, finish and clean steps, with real tests and real processes."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from rocm_ci.github.steps.finish import end_supervisor, give_back
from rocm_ci.journal.folder import claim
from rocm_ci.journal.records import Execution
from rocm_ci.journal.writer import Journal
from rocm_ci.plan import JobId
from support.steps import MAKE_WHEEL, PULL_REQUEST

CONFIG = ".github/rocm-ci.yml"
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

# Each test notes that it ran, and fails while a file of its name lies in the folder above.
SUITE = """
import pathlib, pytest

@pytest.mark.parametrize("name", ["x", "y", "z"])
def test_it(name):
    with open("../ran", "a") as ran:
        ran.write(name)
    assert not pathlib.Path("..", name).exists()
"""


@pytest.fixture
def configure(project, new_run, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")

    def write(text="stages: {unit: {pytest: tests}}"):
        common = f"require-gpus: false\nworkers: 1\nmodes: {{a: {{python: {PYTHON}}}}}\n"
        project.write({CONFIG: common + text, "tests/test_a.py": SUITE, "make_wheel.py": MAKE_WHEEL})

    write()
    return write


def ran(tmp_path):
    """The tests that ran since the last call."""
    with (tmp_path / "ran").open("a+") as file:
        file.seek(0)
        names = "".join(sorted(file.read()))
        file.truncate(0)
    return names


def test_rerun_failed_jobs_runs_only_the_red_tests(configure, new_run, tmp_path):
    (tmp_path / "y").touch()
    run = new_run()
    [entry] = run.plan().json("test")
    first = run.execute(entry)
    assert (first.code, first.outputs["verdict"], first.json("totals")["failed"]) == (1, "red", 1)
    assert ran(tmp_path) == "xyz"
    (tmp_path / "y").unlink()
    run.attempt = 2
    assert (run.execute(entry).code, ran(tmp_path)) == (0, "y")
    totals = run.report().json("totals")
    assert (totals["total"], totals["passed"], totals["flaky"]) == (3, 2, 1)


def test_shards_cover_the_suite_once_and_a_lost_one_is_rerun(configure, new_run, tmp_path):
    run = new_run(shards=2)
    first, second = run.plan().json("test")
    run.execute(first)
    assert run.report("test=cancelled").code == 3
    again = new_run(number=2, event="workflow_dispatch", rerun_of="1", shards=2)
    assert again.plan().json("test") == [second]
    again.execute(second)
    assert (again.report().code, ran(tmp_path)) == (0, "xyz")


@pytest.mark.full
def test_a_stage_needs_one_on_another_runner(configure, new_run, tmp_path):
    configure(
        "stages:\n  one: {pytest: tests, runner: one-gpu}\n  all: {run: printf w >> ../ran, needs: one}"
    )
    (tmp_path / "x").touch()
    run = new_run()
    plan = run.plan()
    [first], [second] = plan.json("test"), plan.json("after")
    assert first["runner"] == ["one-gpu"] != second["runner"]
    run.execute(first)
    assert (run.execute(second).json("totals")["not-run"], ran(tmp_path)) == (1, "xyz")
    assert run.report("test=failure after=failure").outputs["verdict"] == "red"
    (tmp_path / "x").unlink()
    run.attempt = 2
    assert (run.execute(first).code, run.execute(second).code, ran(tmp_path)) == (0, 0, "wx")
    run.attempt = 3  # A green dependant is started again too, and keeps its results.
    assert (run.execute(second).code, ran(tmp_path)) == (0, "")
    assert run.report("test=success after=success").code == 0


def test_a_needed_job_that_is_red_holds_a_stage_back(configure, new_run, tmp_path):
    configure(
        "stages:\n  one: {pytest: tests, runner: one-gpu}\n  all: {run: printf w >> ../ran, needs: one}"
    )
    run = new_run()
    [entry] = run.plan().json("after")
    run.deliver(run.jobs[0], "failed", plan=None)
    assert (run.execute(entry).json("totals")["not-run"], ran(tmp_path)) == (1, "")


def test_a_green_job_that_is_started_again_runs_whole(configure, new_run, tmp_path):
    configure("stages: {unit: {run: printf w >> ../ran}}")
    run = new_run()
    [entry] = run.plan().json("test")
    for run.attempt in (1, 2):
        assert run.execute(entry).code == 0
    assert ran(tmp_path) == "ww"


@pytest.mark.parametrize(
    ("event", "payload", "code"),
    [("push", {}, 1), pytest.param("pull_request", PULL_REQUEST, 0, marks=pytest.mark.full)],
)
def test_an_old_failure_passes_only_where_a_change_is_proposed(
    configure, new_run, tmp_path, event, payload, code
):
    configure("fail-on: new\nstages: {unit: {pytest: tests}}")
    (tmp_path / "y").touch()
    first = new_run()
    first.execute(first.plan().json("test")[0])
    first.report("test=failure")
    run = new_run(number=2, event=event, payload=payload)
    assert run.execute(run.plan().json("test")[0]).code == code


def test_a_needed_job_that_delivered_nothing_counts_as_red(configure, new_run, tmp_path):
    configure(
        "stages:\n  one: {pytest: tests, runner: one-gpu}\n  all: {run: printf w >> ../ran, needs: one}"
    )
    run = new_run()
    assert run.execute(run.plan().json("after")[0]).code != 0
    assert ran(tmp_path) == ""


@pytest.mark.full
def test_wheels_are_built_once_and_reruns_get_the_same(configure, new_run, project, tmp_path):
    configure(
        "build: {run: printf b >> ../ran; python make_wheel.py, wheels: '*.whl', runner: cpu}\n"
        "stages: {unit: {run: python -I -c 'import tiny' && test -e ../mended}}"
    )
    run = new_run()
    plan = run.plan()
    [build] = plan.json("build")
    assert (build["runner"], "/dev/kfd" in build["options"]) == (["cpu"], False)
    assert run.execute(build, "build").code == 0
    next(project.path.glob("*.whl")).unlink()
    run.deliver(run.jobs[0], "failed", test="unit", plan=None)
    run.report("build=success test=failure")
    second = new_run(number=2, event="workflow_dispatch", rerun_of="1")
    assert second.plan().json("build") == []
    second.report("test=cancelled")
    (tmp_path / "mended").touch()
    third = new_run(number=3, event="workflow_dispatch", rerun_of="2")
    assert third.execute(third.plan().json("test")[0]).code == 0
    assert (third.report().code, ran(tmp_path)) == (0, "b")


def test_a_failed_build_shows_its_decisive_lines_and_is_built_again(configure, new_run):
    configure("build: {run: 'echo \"a.c:1:1: error: no such\" kernel; false', wheels: '*.whl', runner: cpu}")
    run = new_run()
    plan = run.plan()
    assert run.execute(plan.json("build")[0], "build").code == 3
    assert run.execute(plan.json("test")[0]).code == 3
    result = run.report("build=failure test=failure")
    assert result.code == 3 and "error: no such kernel" in result.summary
    assert len(new_run(number=2, event="workflow_dispatch", rerun_of="1").plan().json("build")) == 1


def test_a_job_does_not_build_the_wheels_that_another_failed_to_deliver(configure, new_run):
    configure("build: {run: python make_wheel.py, wheels: '*.whl', runner: cpu}")
    run = new_run()
    result = run.execute(run.plan().json("test")[0])
    assert result.code == 3 and "delivered no wheels" in result.log


def test_the_run_action_works_alone_and_in_a_subfolder(configure, new_run, project, tmp_path):
    project.write({"sub/tests/test_b.py": "def test_b(): pass"})
    run = new_run()
    run.new_job()
    result = run.step("run", settings="working-directory: sub")
    assert (result.code, result.json("totals")["total"]) == (0, 1)
    assert "::group::" in result.log
    assert "1 passed" in run.step("report").summary


def test_alone_the_settings_must_leave_one_job(new_run):
    run = new_run()
    run.new_job()
    assert "The settings leave 2 jobs" in run.step("run").log
    assert "read other settings" in run.step("run", job='{"id": "other"}').log
    assert run.step("finish").outputs == {}


def test_a_job_near_its_time_limit_stops_and_reports(configure, new_run):
    configure("stages: {unit: {run: sleep 600}}")
    run = new_run(timeout_minutes=10)
    inputs = run.begin(run.plan().json("test")[0])
    (run.home / "started").write_text(str(time.time() - 7 * 60 + 2))
    result = run.step("run", **inputs)
    assert (result.code, result.json("totals")["not-run"]) == (3, 1) and "deadline" in result.log


@pytest.mark.parametrize("killed", [False, True])
def test_finish_ends_a_supervisor_and_reports_from_its_journal(configure, new_run, project, tmp_path, killed):
    hang = """
    import os, time
    def test_a(): pass
    def test_b(): os.mkdir(f"pid-{os.getpid()}"); time.sleep(600)
    """
    configure("secrets: {secret-1: {file: key}}\nstages: {unit: {pytest: tests}}")
    project.write({"tests/test_a.py": hang})
    run = new_run()
    environment = run.environment(**run.begin(run.plan().json("test")[0]))
    supervisor = project.start("github", "run", env={**environment, "ROCM_CI_SECRET_1": "private"})
    try:
        while not list(project.path.glob("pid-*")):
            assert supervisor.poll() is None, supervisor.communicate()
            time.sleep(0.05)
        assert (project.path / "key").exists()
        if killed:
            supervisor.kill()
        finished = run.step("finish")
        supervisor.communicate(timeout=60)
    finally:
        supervisor.kill()
    results = json.loads(
        Path(finished.outputs["path"], finished.outputs["artifact"], "results.json").read_text()
    )
    assert [test["outcome"] for test in results["tests"]] == ["passed", "not-run"]
    assert supervisor.returncode == (-signal.SIGKILL if killed else 3)
    worker = Path("/proc", next(project.path.glob("pid-*")).name.removeprefix("pid-"), "cwd")
    while worker.exists() or (project.path / "key").exists():  # The test's time limit ends the wait.
        time.sleep(0.05)


def test_finish_kills_a_supervisor_that_does_not_listen(tmp_path):
    script = """
import os, pathlib, signal, sys, time
from rocm_ci.plan import JobId
from rocm_ci.journal import folder
from rocm_ci.journal import writer
from rocm_ci.journal import model
signal.signal(signal.SIGTERM, signal.SIG_IGN)
with folder.claim(pathlib.Path(sys.argv[1])):
    writer.Journal(pathlib.Path(sys.argv[1]), model.Execution(JobId("n", "m", ()), "t", pid=os.getpid()))
    print(flush=True)
    time.sleep(60)
"""
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], stdout=subprocess.PIPE) as deaf:
        deaf.stdout.readline()
        assert end_supervisor(tmp_path, grace=2)
    assert deaf.returncode == -signal.SIGKILL


def test_finish_spares_a_process_that_only_has_the_recorded_pid(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander, claim(tmp_path):
        Journal(tmp_path, Execution(JobId("n", "m", ()), "t", pid=bystander.pid)).end()
        assert not end_supervisor(tmp_path, grace=0.2)
    assert bystander.returncode == 0


def test_clean_leaves_nothing_of_ours(new_run, project):
    project.write({".rocm-ci-history/history.json": "{}"})
    run = new_run()
    run.plan()
    assert run.step("clean").code == 0
    assert not run.home.exists() and [path.name for path in project.path.iterdir()] == [".github"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_clean_gives_roots_files_to_the_runners_user(new_run, project, tmp_path, monkeypatch):
    project.write({"build/deep/a.o": "", "theirs": "", "../outside/file": ""})
    os.chown(project.path / "theirs", 999, 999)
    (project.path / "link").symlink_to(tmp_path / "outside")
    monkeypatch.setenv("HOME", str(tmp_path))
    run = new_run()
    run.new_job()
    (tmp_path / "temp").mkdir()
    os.chown(tmp_path / "temp", 1001, 1002)
    run.home = run.home.rename(tmp_path / "temp/home")
    assert run.step("clean").code == 0
    ours = ["project", "project/build/deep", "project/build/deep/a.o", "project/link"]
    assert {(tmp_path / name).lstat()[4:6] for name in ours} == {(1001, 1002)}
    assert [(tmp_path / name).stat().st_uid for name in ("project/theirs", "outside", "outside/file")] == [
        999,
        0,
        0,
    ]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_a_volume_inside_the_workspace_keeps_its_owner(project, monkeypatch):
    project.write({"data/set": "", "mine": ""})
    monkeypatch.setattr("rocm_ci.github.steps.finish._mount_points", lambda: {str(project.path / "data")})
    give_back([project.path], 1001, 1001)
    assert [(project.path / name).stat().st_uid for name in ("data", "data/set", "mine")] == [0, 0, 1001]


@pytest.mark.parametrize("in_container", [True, False])
def test_git_trusts_the_checkout_in_a_container_only(
    configure, new_run, project, monkeypatch, tmp_path, in_container
):
    configure("stages: {version: {run: git status}}")
    subprocess.run(["git", "init", "--quiet", project.path], check=True)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    for name in ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_COUNT", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    if in_container:
        monkeypatch.setattr("rocm_ci.github.checkout.CONTAINER_HOME", tmp_path)
    run = new_run()
    result = run.execute(*run.plan().json("test"))
    assert (result.code, "dubious ownership" in result.log) == ((0, False) if in_container else (1, True))


@pytest.mark.parametrize(
    "change",
    [
        lambda path: (path / CONFIG).unlink(),
        lambda path: (path / CONFIG).write_text((path / CONFIG).read_text().replace("tests}", "-k x tests}")),
        lambda path: (path / ".github/known-issues.yml").write_text(
            "- {name: b, test: tests, tolerate: true}"
        ),
    ],
    ids=["no config", "other arguments", "other rules"],
)
def test_a_job_with_other_settings_than_the_plans_is_unsound(configure, new_run, project, tmp_path, change):
    project.write({".github/known-issues.yml": "- {name: a, log: b}"})
    run = new_run()
    [entry] = run.plan().json("test")
    change(project.path)
    assert (run.execute(entry).code, ran(tmp_path)) == (3, "")
    assert "read other settings" in run.report("test=failure").problems


def test_variables_may_differ_between_runners_and_a_test_job_needs_no_event(configure, new_run, monkeypatch):
    configure("image: ci:$GITHUB_SHA-$POOL\nenv: {A: $POOL}\nstages: {unit: {run: 'true'}}")
    run = new_run()
    monkeypatch.setenv("POOL", "seven")
    [entry] = run.plan().json("test")
    assert entry["image"] == f"ci:{run.sha}-seven"
    assert "a (unit): waits for a runner with the labels linux-x86-64-4gpu-amd-gfx942" in run.planned.log
    monkeypatch.delenv("POOL")
    inputs = run.begin(entry)
    (run.home / "event").unlink()
    assert [run.step("setup").code, run.step("run", **inputs).code, run.step("finish").code] == [0, 0, 0]
    assert "needs the event file" in run.step("plan").log


def test_a_rerun_gets_the_image_of_the_commit_under_test(configure, new_run):
    configure("image: ci:$GITHUB_SHA\nstages: {unit: {run: 'false'}}")
    first = new_run()
    first.execute(*first.plan().json("test"))
    first.report("test=failure")
    rerun = new_run(2, "workflow_dispatch", rerun_of="1")
    rerun.sha = "d" * 40
    assert [entry["image"] for entry in rerun.plan().json("test")] == [f"ci:{first.sha}"]


@pytest.mark.parametrize("attributes", ["*.py text\n# a export-ignore", ".git* export-ignore"])
def test_an_archive_is_named_and_refused_where_files_may_be_missing(configure, new_run, project, attributes):
    project.write({".git/HEAD": "", "tests/.gitattributes": attributes})
    run = new_run()
    [entry] = run.plan().json("test")
    shutil.rmtree(project.path / ".git")
    (project.path / "tests/.gitattributes").unlink()
    code, report = run.execute(entry).code, run.report()
    if attributes.startswith(".git"):
        assert code == 3 and "files that tests/.gitattributes marks `export-ignore`" in report.problems
    else:
        assert code == 0 and "The checkout has no .git" in report.summary.replace("`", "")


@pytest.mark.parametrize(
    ("files", "key", "depth"),
    [
        ({}, "", 1),
        ({"pyproject.toml": 'requires = ["setuptools-scm>=8"]'}, "", 0),
        ({"setup.py": "setup(use_scm_version=True)"}, "fetch-depth: 50", 50),
    ],
)
def test_the_history_is_fetched_for_a_project_that_needs_it(configure, new_run, project, files, key, depth):
    configure(key)
    project.write(files)
    assert new_run().plan().json("test")[0]["fetch-depth"] == depth


def test_a_cache_is_for_one_mode_and_its_key_files_and_only_trusted_runs_save(new_run, project):
    config = (
        "cache: {paths: deps, key-files: '*.lock'}\nmodes: [a, a-2]\nstages: {u: {pytest: '', shards: 2}}"
    )
    project.write({CONFIG: config})
    assert "matches '*.lock' in `key-files`" in new_run().plan().log
    project.write({"a.lock": "1"})
    main = new_run(2).plan().json("test")
    assert [entry["saves-cache"] for entry in main] == [True, False, True, False]
    keys = [entry["cache-key"] for entry in main]
    assert keys[0] == keys[1] and not keys[2].startswith(keys[0])
    branch = new_run(3)
    branch.ref = "refs/heads/topic"
    for run in (branch, new_run(4, "pull_request", PULL_REQUEST), new_run(5, "workflow_dispatch")):
        assert [(one["cache-key"], one["saves-cache"]) for one in run.plan().json("test")] == [
            (key, False) for key in keys
        ]
    project.write({"a.lock": "2"})
    assert new_run(6).plan().json("test")[0]["cache-key"] not in keys


@pytest.mark.parametrize("written", [pytest.param("harmless", marks=pytest.mark.full), "$TOKEN"])
def test_a_cache_that_holds_a_secret_is_not_saved(configure, new_run, monkeypatch, written):
    stage = f"{{run: 'mkdir -p deps/.x; echo {written} > deps/.x/netrc; false'}}"
    configure(f"cache: deps\nsecrets: {{secret-1: TOKEN}}\nstages: {{unit: {stage}}}")
    run = new_run()
    [entry] = run.plan().json("test")
    monkeypatch.setenv("ROCM_CI_SECRET_1", "hunter2hunter2")
    done = run.execute(entry)
    assert done.outputs["cache-key"] == ("" if "$" in written else f"{entry['cache-key']}1-1")
    assert ("netrc holds a secret" in done.log) == ("$" in written)


def test_a_cache_may_not_hold_files_of_the_commit(new_run, project):
    project.write({CONFIG: "cache: [build, src]", "src/a.c": ""})
    subprocess.run("git init -q && git add src", shell=True, cwd=project.path, check=True)
    assert "holds 'src/a.c', which git tracks" in new_run().plan().log


@pytest.mark.parametrize(
    ("typed", "narrowed"),
    [
        ({"shards": "2", "debug": "false", "suite": "test"}, False),
        ({"require-gpus": "false"}, True),
        ({"rocm": "7.2"}, True),
        ({"backend": "triton"}, True),
    ],
)
def test_a_dispatch_that_changes_what_the_check_means_posts_nothing(new_run, typed, narrowed):
    settings = {
        "image": "dev-24:7.2",
        "install": "pip install .[test]",
        "require_gpus": "false",
        "env": "B=triton",
    }
    run = new_run(1, "workflow_dispatch", {"inputs": typed}, **settings)
    assert run.plan().json("record")["narrowed"] == narrowed


@pytest.mark.full
def test_shards_that_skipped_every_test_hold_back_a_stage_that_needs_them(configure, new_run, project):
    configure("stages: {unit: {pytest: tests, shards: 2}, later: {run: touch ran, needs: unit}}")
    project.write({"tests/conftest.py": "import pytest\ndef pytest_runtest_setup(): pytest.skip()"})
    run = new_run()
    assert [run.execute(entry).code for entry in run.plan().json("test")] == [0, 0]
    assert run.execute(*run.planned.json("after")).code == 1 and not (project.path / "ran").exists()
