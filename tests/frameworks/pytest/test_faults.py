"""Real processes that crash, hang and misbehave. The right test is blamed, and no other is lost."""

import json
import os
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from support.processes import running_in, wait_until

HEALTHY = "def test_one(): pass\ndef test_two(): pass\n"
DEATHS = {
    "segv": ("ctypes.string_at(0)", "SIGSEGV"),
    "abort": ("os.abort()", "SIGABRT"),
    "exit": ("os._exit(0)", None),
    "kill": ("os.kill(os.getpid(), 9)", "SIGKILL"),
}
PHASES = ("setup", "call", "teardown")
IMPORTS = "import atexit, ctypes, os, pathlib, signal, subprocess, sys, time, pytest\n"
# PyDLL keeps the GIL.
NATIVE_HANG = (
    "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); ctypes.PyDLL(None).sleep(999)"
)


def in_each_phase(name, statement):
    return f"""
def act_{name}():
    os.write(2, b"last words of {name}\\n"); {statement}
@pytest.fixture
def before_{name}(): act_{name}()
@pytest.fixture
def after_{name}():
    yield
    act_{name}()
def test_{name}_setup(before_{name}): pass
def test_{name}_call(): act_{name}()
def test_{name}_teardown(after_{name}): pass
"""


@pytest.fixture
def run(project):
    """Runs a file with a fault between two healthy ones, and checks that no process is left."""

    def run(source, *args, files=None, workers=1, env=None):
        project.write({"test_a.py": HEALTHY, "test_m.py": IMPORTS + source, "test_z.py": HEALTHY})
        done = project.write(files or {}).cli("test", "--workers", workers, *args, env=env)
        assert not running_in(project.path)
        return done

    return run


@pytest.mark.parametrize(
    "death", ["segv", "exit", *(pytest.param(one, marks=pytest.mark.full) for one in ("abort", "kill"))]
)
def test_a_death_in_any_phase_is_blamed_on_its_test(run, death):
    statement, expected_signal = DEATHS[death]
    done = run(in_each_phase(death, statement) + HEALTHY)
    assert (done.code, done.totals, done.red_problems) == (1, {"crashed": 3, "passed": 6}, [])
    for phase in PHASES:
        [attempt] = done.test(f"{death}_{phase}")["attempts"]
        assert attempt["signal"] == expected_signal
        assert f"in {phase}" in attempt["message"]
        log = done.log(f"{death}_{phase}")
        assert f"last words of {death}" in log
        assert (f"in act_{death}" in log) == (death in ("segv", "abort"))


def test_a_native_hang_in_any_phase_times_out_with_both_stacks(run):
    done = run(in_each_phase("hang", NATIVE_HANG), "--timeout", "1", workers=2)
    assert (done.code, done.totals) == (1, {"timeout": 3, "passed": 4})
    for phase in PHASES:
        assert f"in {phase}" in done.test(f"hang_{phase}")["attempts"][0]["message"]
        log = done.log(f"hang_{phase}")
        assert "act_hang" in log
        assert "libc.so" in log


def test_the_timeout_mark_wins_both_ways(run):
    source = """
@pytest.mark.timeout(60)
def test_slow(): time.sleep(1.5)
@pytest.mark.timeout(0.3)
def test_hangs(): time.sleep(999)
"""
    done = run(source, "--timeout", "1", "--", "--strict-markers")
    assert done.totals == {"passed": 5, "timeout": 1}
    assert "timeout mark" in done.test("test_hangs")["attempts"][0]["message"]


def test_a_test_that_ends_while_its_stacks_are_taken_has_timed_out(run):
    source = """
def test_late():
    py_spy_s_last_words = f"--pid {os.getpid()} ".encode()
    while py_spy_s_last_words not in subprocess.run(
        "cat /proc/[0-9]*/cmdline | tr -c '[:graph:]' ' '", shell=True, capture_output=True
    ).stdout: pass
"""
    done = run(source, "--timeout", "1")
    assert (done.totals, done.red_problems) == ({"timeout": 1, "passed": 4}, [])


def test_native_output_survives_capfd_and_earlier_phases(run):
    source = """
@pytest.fixture
def noisy(): print("from setup")
def test_dies(noisy, capfd): os.write(2, b"under capfd\\n"); os.abort()
"""
    log = run(source).log("test_dies")
    assert "from setup" in log
    assert "under capfd" in log


def test_an_out_of_memory_kill_is_named(run, tmp_path):
    events = tmp_path / "host/sys/fs/cgroup/memory.events"
    events.parent.mkdir(parents=True)
    events.write_text("oom_kill 4\n")
    source = f"""
def test_other_kill(): os.kill(os.getpid(), 9)
def test_hungry(): pathlib.Path({str(events)!r}).write_text("oom_kill 5\\n"); os.kill(os.getpid(), 9)
"""
    done = run(source, env={"ROCM_CI_SYSROOT": tmp_path / "host"})
    assert "out of memory" in done.test("test_hungry")["attempts"][0]["message"]
    assert "out of memory" not in done.test("test_other_kill")["attempts"][0]["message"]


@pytest.mark.full
@pytest.mark.parametrize("lazy", [[], ["--lazy"]])
def test_files_that_cannot_be_imported_stand_as_one_entry_each(run, lazy):
    files = {"test_n.py": "import time; time.sleep(999)", "test_o.py": "import no_such_module"}
    done = run("ctypes.string_at(0)", "--import-timeout", "5", *lazy, files=files, workers=2)
    assert (done.code, done.red_problems) == (1, [])
    assert done.totals == {"passed": 4, "crashed": 1, "timeout": 1, "error": 1}
    assert [done.outcomes[f"test_{name}.py"] for name in "mno"] == ["crashed", "timeout", "error"]
    assert done.test("test_m.py")["attempts"][0]["signal"] == "SIGSEGV"
    assert "no_such_module" in done.log("test_o.py")


@pytest.mark.parametrize(
    ("source", "outcome"),
    [("import missing", "error"), pytest.param("os.abort()", "crashed", marks=pytest.mark.full)],
)
def test_an_unimportable_file_named_by_a_test_id_spares_the_others(run, source, outcome):
    done = run(source, "--", "test_m.py::test_x", "test_a.py::test_one")
    assert done.outcomes == {"test_m.py": outcome, "test_a.py::test_one": "passed"}


@pytest.mark.parametrize(
    ("fault", "words", "starts"),
    [
        ("os.abort()", "SIGABRT", 2),
        pytest.param("time.sleep(999)", "Timed out", 1, marks=pytest.mark.full),
        pytest.param("import missing", "missing", 2, marks=pytest.mark.full),
    ],
)
def test_a_broken_conftest_gets_bounded_attempts(run, project, fault, words, starts):
    conftest = f"{IMPORTS}with open('starts', 'a') as f: f.write('x')\n{fault}"
    done = run("", "--import-timeout", "4", files={"conftest.py": conftest})
    assert done.code == 3
    assert words in done.red_problems[0]
    assert words in done.stderr
    assert (project.path / "starts").read_text() == "x" * starts


@pytest.mark.parametrize(
    ("scope", "fault", "words"),
    [
        ("session", "atexit.register(ctypes.string_at, 0)", "SIGSEGV"),
        pytest.param("session", "atexit.register(time.sleep, 999)", "Timed out", marks=pytest.mark.full),
        ("session", "raise RuntimeError('untidy')", "untidy"),
        ("module", "pytest.fail('untidy')", "untidy"),
        ("module", "os.abort()", "SIGABRT"),
    ],
)
def test_a_fault_after_the_tests_leaves_their_passes_and_a_red_problem(run, scope, fault, words):
    source = f"@pytest.fixture(scope={scope!r}, autouse=True)\ndef wide():\n    yield\n    {fault}\n{HEALTHY}"
    done = run(source, "--import-timeout", "4")
    assert (done.code, done.totals) == (1, {"passed": 6})
    [problem] = done.red_problems
    assert words in problem


def package(teardown):
    fixture = f"@pytest.fixture(scope='package', autouse=True)\ndef wide():\n    yield\n    {teardown}\n"
    return {"pack/__init__.py": "", "pack/conftest.py": IMPORTS + fixture, "pack/test_p.py": HEALTHY}


def test_a_package_s_teardown_does_not_count_towards_the_next_test_s_limit(run):
    source = "@pytest.mark.timeout(2)\ndef test(): pass"
    done = run(source, "--", "pack", "test_m.py", files=package("time.sleep(2.5)"))
    assert (done.code, done.totals) == (0, {"passed": 3})


@pytest.mark.full
def test_a_hang_in_a_package_s_teardown_loses_no_test(run):
    done = run(HEALTHY, "--import-timeout", "4", "--", "pack", "test_m.py", files=package("time.sleep(999)"))
    assert (done.code, done.totals) == (1, {"passed": 4})
    assert "Timed out between tests" in done.red_problems[0]


@pytest.mark.parametrize("scope", ["module", pytest.param("package", marks=pytest.mark.full)])
def test_a_teardown_that_poisons_its_process_harms_no_test(run, scope):
    files = package("os.environ['POISON'] = '1'; raise OSError('HIP error: an illegal memory access')")
    files["pack/conftest.py"] = files["pack/conftest.py"].replace("package", scope)
    done = run("def test(): assert 'POISON' not in os.environ", "--", "pack", "test_m.py", files=files)
    assert (done.code, done.totals, len(done.red_problems)) == (1, {"passed": 3}, 1)


def test_children_are_ended_and_never_waited_for(run):
    source = """
def test_daemon(): subprocess.run("setsid sh -c 'sleep 999 &'", shell=True)
def test_fork_then_crash():
    if os.fork() == 0:
        os.setsid(); time.sleep(999)
    os.abort()
def test_fork_that_runs_on(): os.fork()
def test_holds_output(): subprocess.Popen(["sleep", "999"])
"""
    assert run(source, "--", "-s").totals == {"passed": 7, "crashed": 1}


@pytest.mark.full
def test_tests_with_bad_manners_harm_only_themselves(run):
    source = """
def test_patches(monkeypatch):
    import json
    os.chdir("/"); time.time = time.monotonic = lambda: 0
    for owner, name in ((os, "write"), (json, "dumps"), (json, "loads"), (os, "listdir")):
        monkeypatch.setattr(owner, name, None)
def test_interrupts(): raise KeyboardInterrupt
def test_exits(): sys.exit(0)
def test_kills_group(): os.killpg(0, 9)
def test_kills_parent(): os.kill(os.getppid(), 9); time.sleep(999)
def test_stops(): os.kill(os.getpid(), signal.SIGSTOP)
def test_closes_all(): os.closerange(0, 1024)
"""
    done = run(source, "--timeout", "2")
    assert done.totals == {"passed": 5, "crashed": 4, "failed": 1, "timeout": 1}
    assert done.test("test_patches")["outcome"] == "passed"


def test_a_poisoned_process_is_replaced(run):
    source = """
POISON = []
def test_poisons():
    POISON.append(1)
    raise RuntimeError("HIP error: an illegal memory access was encountered")
def test_clean(): assert not POISON
@pytest.mark.xfail
def test_expected(): test_poisons()
def test_clean_again(): assert not POISON
"""
    assert run(source).totals == {"failed": 1, "xfailed": 1, "passed": 6}


@pytest.mark.full
def test_thirty_crashes_in_one_file_are_all_reported(run, tmp_path):
    source = "@pytest.mark.parametrize('n', range(30))\ndef test_dies(n): os.abort()\n" + HEALTHY
    log = tmp_path / "crashes.jsonl"
    done = run(source, workers=2, env={"PYTEST_ABORT_CRASHED_TESTS_LOG": log})
    assert done.totals == {"crashed": 30, "passed": 6}
    assert log.read_text() == (done.folder / "crashed_tests.jsonl").read_text()
    assert all(json.loads(line)["pid"].isdigit() for line in log.read_text().splitlines())
    assert len({json.loads(line)["nodeid"] for line in log.read_text().splitlines()}) == 30


FLAKY = """
def first_time(name):
    with open(name, "a") as pids:
        pids.write(f"{os.getpid()}\\n")
        return pids.tell() <= len(f"{os.getpid()}\\n")
def test_crashes_once():
    if first_time("crash"): os.abort()
def test_fails_once(): assert not first_time("fail")
"""
FLAKY_ONE = FLAKY + "del test_crashes_once"


@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--flaky-is-red"], 1)])
def test_a_pass_on_a_rerun_is_flaky(run, project, flags, code):
    done = run(FLAKY, "--reruns", "2", *flags)
    assert (done.code, done.totals) == (code, {"flaky": 2, "passed": 4})
    assert [attempt["outcome"] for attempt in done.test("crashes_once")["attempts"]] == ["crashed", "passed"]
    assert len(set((project.path / "fail").read_text().split())) == 2


def test_a_skip_on_a_rerun_launders_nothing(run):
    source = FLAKY + "def test_hides():\n    assert not first_time('hide')\n    pytest.skip()\n"
    assert run(source, "--reruns", "1", "--", "-k", "hides").totals == {"failed": 1}


@pytest.mark.parametrize(
    ("status", "source", "totals", "problems"),
    [
        (0, "def test_bad(): assert 0", {"failed": 1, "passed": 4}, 0),
        (1, "", {"passed": 4}, 1),
        pytest.param(5, "", {"passed": 4}, 1, marks=pytest.mark.full),
        (1, FLAKY_ONE, {"passed": 4, "flaky": 1}, 1),
    ],
)
def test_a_forced_exit_status_decides_nothing(run, status, source, totals, problems):
    conftest = f"""
        import os
        def pytest_sessionfinish(session):
            if os.environ["ROCM_CI_WORKER"] == "0": session.exitstatus = {status}
    """
    done = run(source, "--reruns", "1", files={"conftest.py": conftest})
    assert (done.code, done.totals, len(done.red_problems)) == (1, totals, problems)


def test_pytest_exit_leaves_the_rest_not_run(run):
    done = run("def test_quits(): pytest.exit('enough', returncode=0)")
    assert (done.code, done.totals) == (3, {"passed": 2, "not-run": 3})
    assert "enough" in done.red_problems[0]


@pytest.mark.parametrize("selection", ["nothing", "skips"])
def test_a_run_of_nothing_is_unsound(run, selection):
    done = run("def test_skips(): pytest.skip()", "--", "-k", selection)
    assert done.code == 3
    assert "Nothing ran" in done.red_problems[0]


@pytest.fixture
def hanging(project):
    """Starts a run, and returns once it is in a test that never ends and has a child."""

    def start(*args):
        source = """
            import os, pathlib, subprocess, time
            def test_passes(): pass
            def test_fails(): assert 0
            def test_waits():
                subprocess.Popen(["setsid", "sleep", "999"])
                pathlib.Path("pid.new").write_text(str(os.getpid())); os.rename("pid.new", "pid")
                time.sleep(999)
            def test_last(): pass
        """
        process = project.write({"test_a.py": source}).start("test", "--workers", "1", *args)
        wait_until((project.path / "pid").exists)
        return process

    return start


CUT_OFF = {"passed": 1, "failed": 1, "not-run": 2}


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.full)])
def test_a_cancelled_run_reports_the_truth(project, hanging, number):
    process = hanging()
    process.send_signal(number)
    done = project.finish(process)
    assert (done.code, done.totals) == (3, CUT_OFF)
    assert number.name in done.red_problems[0]
    assert not running_in(project.path)


def test_a_killed_supervisor_takes_its_workers_along(project, hanging):
    process = hanging()
    assert project.cli("test").code == 2  # The folder is being written.
    process.kill()
    project.finish(process)
    wait_until(lambda: not running_in(project.path))
    done = project.cli("report", "rocm-ci-results")
    assert (done.code, done.totals) == (3, CUT_OFF)


def test_the_deadline_stops_the_run(run):
    done = run("def test_waits(): time.sleep(999)", "--deadline", time.time() + 4)
    assert done.code == 3
    assert "deadline" in done.red_problems[0]
    assert set(done.totals) <= {"passed", "not-run"}


def test_core_dumps_are_off(run):
    source = """
def test_limits():
    import resource
    assert resource.getrlimit(resource.RLIMIT_CORE)[0] == 0
    assert os.environ["HSA_DISABLE_COREDUMP_ON_EXCEPTION"] == "1"
"""
    assert run(source).code == 0


def test_a_full_disk_ends_the_run_with_its_cause(project):
    project.write(
        {"test_a.py": "import pytest\n@pytest.mark.parametrize('n', range(900))\ndef test(n): pass"}
    )
    (project.path / "small").mkdir()
    script = "mount -t tmpfs -o size=64k none small || exit 77; exec rocm-ci test --workers 1 --out small"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    if not shutil.which("unshare") or subprocess.call([*command[:3], "true"]):
        pytest.skip("a private mount namespace is not allowed here")
    done = subprocess.run(
        command, cwd=project.path, env=project.environment(), capture_output=True, text=True
    )
    assert done.returncode == 3
    assert "No space left on device" in done.stderr
    assert not running_in(project.path)


@pytest.fixture
def freezer():
    """A process in a frozen version 1 cgroup ignores SIGKILL, as one stuck in a driver does."""
    group = Path(f"/sys/fs/cgroup/freezer/rocm-ci-test-{os.getpid()}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("this needs root and the version 1 freezer cgroup")
    yield group
    (group / "freezer.state").write_text("THAWED")
    wait_until(lambda: not (group / "cgroup.procs").read_text())
    group.rmdir()


@pytest.mark.full
def test_a_worker_that_cannot_be_killed_is_left_behind(project, freezer):
    source = f"""
        import os, pathlib, time
        def test_stuck():
            pathlib.Path("{freezer}/cgroup.procs").write_text(str(os.getpid()))
            pathlib.Path("{freezer}/freezer.state").write_text("FROZEN")
            time.sleep(999)
        def test_after(): pass
    """
    done = project.write({"test_a.py": source}).cli("test", "--workers", "2", "--timeout", "2")
    assert (done.code, done.totals) == (1, {"timeout": 1, "passed": 1})
    assert "could not be killed" in done.results["problems"][0]["message"]


@pytest.mark.full
def test_a_flood_of_output_leaves_a_small_folder(run):
    source = """
def flood(name):
    print(f"{name} begins", flush=True)
    for _ in range(150): os.write(1, (b"x" * 99 + b"\\n") * 10_000)
    print(f"{name} ends", flush=True)
def test_fails(): flood("fails"); assert 0
def test_crashes(): flood("crashes"); os.abort()
"""
    done = run(source)
    for name in ("fails", "crashes"):
        assert all(words in done.log(name) for words in (f"{name} begins", "rocm-ci cut", f"{name} ends"))
    assert sum(path.stat().st_size for path in done.folder.rglob("*")) < 5_000_000


def test_faults_amid_quick_tests_are_blamed_rightly_and_no_test_runs_twice(run, project):
    """Workers run ahead through quick tests, and give back the rest when one turns out slow."""
    source = """
@pytest.mark.parametrize("n", range(900))
def test(n):
    with open("ran", "a") as ran: ran.write(f"{n}\\n")
    if n == 200: os.write(2, b"last words"); os.abort()
    assert n != 400
    while n == 100 and "101" not in open("ran").read().split(): time.sleep(0.01)
"""
    done = run(source, workers=2)
    assert done.totals == {"passed": 902, "crashed": 1, "failed": 1}
    assert done.test("test[400]")["outcome"] == "failed"
    assert "last words" in done.log("test[200]")
    assert "Fatal Python error" in done.log("test[200]")
    assert sorted(map(int, (project.path / "ran").read_text().split())) == list(range(900))


@pytest.mark.full
def test_a_worker_past_its_limit_does_not_run_on_unheard(run, project):
    source = """
short = [pytest.mark.timeout(0.02)]
@pytest.mark.parametrize("n", [pytest.param(n, marks=short * (n % 50 == 40)) for n in range(200)])
def test(n):
    with open("ran", "a") as ran: ran.write(f"{n}\\n")
    if n % 50 == 40: time.sleep(0.085)
"""
    done = run(source, "--", "test_m.py")
    ran = (project.path / "ran").read_text().split()
    assert len(ran) == len(set(ran))
    assert done.totals["passed"] >= 196


@pytest.mark.full
def test_a_stalled_reader_of_the_output_times_no_test_out(project):
    source = """
@pytest.mark.parametrize("n", range(100))
def test(n):
    if os.environ["ROCM_CI_WORKER"] != "0":
        if n == 10: pathlib.Path("busy").touch()
        time.sleep(0.01)
    elif n == 0:
        while not os.path.exists("busy"): time.sleep(0.01)
        pathlib.Path("loud").touch()
        print(("x" * 99 + "\\n") * 3000)
"""
    project.write({"test_a.py": IMPORTS + source, "test_b.py": IMPORTS + source})
    process = project.start("test", "--workers", 2, "--timeout", 6, "--", "-s", "--dist", "loadfile")
    wait_until((project.path / "loud").exists)
    time.sleep(6.5)
    done = project.finish(process)
    assert (done.code, done.totals) == (0, {"passed": 200})


def test_an_interpreter_that_died_standing_by_is_replaced(project):
    source = """
def test_first(): os.abort()
def test_second():
    pathlib.Path("waiting").touch()
    while not os.path.exists("go"): time.sleep(0.01)
    os.abort()
def test_third(): pass
"""
    process = project.write({"test_a.py": IMPORTS + source}).start("test", "--workers", 1)

    def standing_by():
        third = b"ROCM_CI_WORKER=2\0"
        return [pid for pid in running_in(project.path) if third in Path(f"/proc/{pid}/environ").read_bytes()]

    wait_until((project.path / "waiting").exists)
    wait_until(standing_by)
    before = len(running_in(project.path))
    os.kill(standing_by()[0], signal.SIGKILL)
    wait_until(lambda: len(running_in(project.path)) <= before - 2)  # It and its keeper.
    (project.path / "go").touch()
    done = project.finish(process)
    assert (done.totals, done.red_problems) == ({"crashed": 2, "passed": 1}, [])


def test_many_open_files_stop_no_worker(project):
    def use_up_the_usual_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        for descriptor in range(3, 1100):
            os.dup2(0, descriptor)

    project.write({"test_a.py": HEALTHY})
    assert project.cli("test", preexec_fn=use_up_the_usual_limit, close_fds=False).totals == {"passed": 2}


def test_the_limit_on_open_files_grows_with_the_workers(project):
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (24, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    done = project.write({"test_a.py": HEALTHY}).cli("test", "--workers", 3, preexec_fn=lower)
    assert (done.code, done.totals) == (0, {"passed": 2})
