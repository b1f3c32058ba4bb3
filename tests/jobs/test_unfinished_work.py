"""Judgements that a cancelled run or one shard could not make survive until a rerun or a merge."""

import signal
import subprocess
import sys

import pytest

from support.builds import FOUR_GPUS, configure
from support.processes import wait_until

WAITS = """
import os, time
def wait():
    if not os.path.exists("started"):
        open("started", "w").close(); time.sleep(60)
"""
ASAN = {"sanitizer": "address"}


def cancel_and_rerun(project, *args, how=signal.SIGTERM):
    job = project.start(*args)
    wait_until((project.path / "started").exists)
    job.send_signal(how)
    assert project.finish(job).code != 0
    return project.cli("rerun", "rocm-ci-results")


@pytest.mark.parametrize(
    ("how", "scope", "in_test"),
    [
        (signal.SIGTERM, "module", True),
        (signal.SIGKILL, "session", False),
        pytest.param(signal.SIGKILL, "module", True, marks=pytest.mark.full),
        pytest.param(signal.SIGTERM, "session", False, marks=pytest.mark.full),
    ],
)
def test_a_teardown_that_never_ran_is_owed(project, how, scope, in_test):
    source = f"""{WAITS}
import pytest
@pytest.fixture(scope="{scope}")
def pool():
    blocks = []
    yield blocks
    wait()
    assert not blocks, "a leak"
def test_leaks(pool): pool.append(1)
def test_later(): {in_test} and wait()
"""
    project.write({"test_a.py": "def test_first(): pass", "test_b.py": source})
    done = cancel_and_rerun(project, "test", "--workers", 1, how=how)
    assert done.code == 1 and "a leak" in done.red_problems[0], done
    assert len(done.test("test_first")["attempts"]) == 1


def test_coverage_is_owed(project):
    project.write({"test_a.py": f"{WAITS}def test_a(): pass\ndef test_b(): wait()\ndef unused():\n    pass"})
    coverage = ["-p", "pytest_cov.plugin", "--cov=.", "--cov-fail-under=100"]
    done = cancel_and_rerun(project, "test", "--workers", 1, "--", *coverage)
    assert done.code == 1 and "below --cov-fail-under" in done.red_problems[0], done


@pytest.mark.full
def test_the_check_of_instrumentation_is_owed(project):
    configure(project, {"unit": {"pytest": ".", "workers": 1}}, ASAN)
    project.write({"test_a.py": f"{WAITS}def test_a(): pass\ndef test_b(): wait()"})
    done = cancel_and_rerun(project, "run", "--python", sys.executable)
    assert done.code == 1 and "no instrumented code" in done.red_problems[0], done


@pytest.mark.full
def test_instrumentation_is_judged_for_each_stage_over_its_shards(project):
    build = "echo 'int f;' | cc -x c $CFLAGS -shared -fPIC - -o libf.so $LDFLAGS"
    stages = {"loads": {"pytest": "test_a.py", "workers": 1}, "bare": {"pytest": "test_b.py", "workers": 1}}
    configure(project, stages, ASAN, build=build)
    tests = "import ctypes\ndef test_a(): {}\ndef test_b(): pass"
    project.write({"test_a.py": tests.format("ctypes.CDLL('./libf.so')"), "test_b.py": tests.format("pass")})
    for n in (1, 2):
        assert project.cli("run", "--python", sys.executable, "--shard", f"{n}/2", "--out", f"s{n}").code == 0
    merged = project.cli("report", "s1", "s2", "--out", "all")
    assert merged.code == 0 and merged.caveats.count("instrumented") == 1, merged
    assert "The stage bare loaded no instrumented code" in merged.caveats


@pytest.mark.parametrize(("flags", "words"), [([], "different commits"), (["--", "-x"], "args of tests")])
def test_unlike_shards_do_not_merge(project, flags, words):
    def commit():
        git = ["git", "-c", "user.name=ci", "-c", "user.email=ci@example.com"]
        subprocess.run([*git, "commit", "-qm", "next", "--allow-empty"], cwd=project.path, check=True)

    project.write({"test_a.py": "def test_a(): pass\ndef test_b(): pass"})
    subprocess.run(["git", "init", "-q"], cwd=project.path, check=True)
    commit()
    project.cli("test", "--shard", "1/2", "--out", "s1")
    if not flags:
        commit()
    project.cli("test", "--shard", "2/2", "--out", "s2", "--workers", 1, *flags)
    merged = project.cli("report", "s1", "s2", "--out", "all")
    assert merged.code == 3 and words in merged.red_problems[0], merged


@pytest.mark.full
def test_a_shard_that_never_listed_keeps_its_split(project):
    tests = "".join(f"def test_{n}(): time.sleep({0.3 * (n == 3)})\n" for n in range(6))
    project.write({"test_a.py": f"{WAITS}wait()\n{tests}", "started": ""})
    project.cli("test", "--workers", 1, "--out", "past")
    shard = ["test", "--workers", 1, "--history", "past", "--shard"]
    project.cli(*shard, "1/2", "--out", "s1")
    (project.path / "started").unlink()
    assert cancel_and_rerun(project, *shard, "2/2", how=signal.SIGKILL).code == 0
    assert project.cli("report", "s1", "rocm-ci-results", "--out", "all").code == 0


def test_scrubbing_never_makes_two_tests_one(project):
    source = "import os, pytest\n@pytest.mark.parametrize('key', os.environ['KEYS'].split())\n"
    project.write({"test_a.py": f"{source}def test(key): assert key.endswith('b') or os.path.exists('ok')"})
    cases = "<testcase name='secret-one-a'><failure/></testcase><testcase name='secret-two-b'/>"
    project.write({"x": f"<testsuite>{cases}</testsuite>"})
    stages = {"unit": {"pytest": ".", "workers": 1}, "native": {"run": "cp x x.xml", "junit": "x.xml"}}
    configure(project, stages, secrets={"secret-1": "A", "secret-2": "B"}, env={"KEYS": "$A $B"})
    env = {"ROCM_CI_SECRET_1": "secret-one-a", "ROCM_CI_SECRET_2": "secret-two-b"}
    assert project.cli("run", "--python", sys.executable, env=env).totals == {"failed": 2, "passed": 2}
    again = project.write({"ok": ""}).cli("rerun", "rocm-ci-results", env=env)
    assert again.totals == {"flaky": 1, "failed": 1, "passed": 2}


@pytest.mark.full
def test_our_own_kill_of_a_worker_is_no_crash(project):
    project.write({"test_crash.py": "import os; os.abort()", "test_ok.py": "def test_ok(): pass"})
    stages = "{single-gpu: {exclude: test_crash.py}, multi-gpu: {exclude: test_crash.py}}"
    project.write({".github/rocm-ci.yml": f"modes: {{main: {{stages: {stages}}}}}"})
    done = project.cli("run", "--python", sys.executable, env=FOUR_GPUS)
    assert done.code == 0, done


def test_a_full_temporary_folder_blames_no_test(project):
    if subprocess.call(["unshare", "-rm", "true"]):
        pytest.skip("this machine allows no mount namespace")
    fill = "def test_fills(tmp_path): (tmp_path / 'x').write_bytes(bytes(2**21))\ndef test_next(): print(1)"
    project.write({"test_a.py": fill, "small/.keep": ""})
    script = "mount -t tmpfs -o size=1m tmpfs small && TMPDIR=$PWD/small rocm-ci test --workers 1"
    done = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script],
        cwd=project.path,
        env=project.environment(),
        capture_output=True,
    )
    assert done.returncode == 3 and b"No space is left" in done.stdout and b"2 not run" in done.stdout


def test_junit_of_an_interrupted_or_failing_run_is_never_a_pass(project):
    project.write({"test_a.py": "def test_a(): pass\ndef test_b(): raise KeyboardInterrupt"})
    pytest_command = [sys.executable, "-m", "pytest", "--junitxml=logs/a/test.xml"]
    subprocess.run(pytest_command, cwd=project.path, env=project.environment(), capture_output=True)
    assert project.cli("report", "logs/a/test.xml", "--out", "out").code == 1
    assert [project.cli("triage", path).code for path in ("logs", "logs/a")] == [1, 2]


@pytest.mark.parametrize(("how", "code"), [(signal.SIGKILL, 3), (signal.SIGTERM, 1)])
def test_a_stage_with_its_own_install_is_not_lost_when_the_run_ends_before_it(project, how, code):
    first = "test -e started || { touch started; sleep 60; }"
    configure(project, {"first": first, "own": {"run": "false", "own-job": True, "install": "true"}})
    done = cancel_and_rerun(project, "run", "--python", sys.executable, how=how)
    assert (done.code, done.outcomes["first"]) == (code, "passed"), done
