"""The fault table: 17 faults, each among 28 healthy tests, on rocm-ci and its peers.

The peers get an environment of their own, since pytest-forked does not work on the newest pytest.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import xml.etree.ElementTree as ElementTree
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import native
import workloads

PATIENCE = 35
PEER_PACKAGES = "pytest==9.1.1 pytest-xdist pytest-timeout pytest-rerunfailures pytest-forked pytest-abort"
PLAIN = "-q -p no:cacheprovider --junitxml=j.xml"
TIMEOUT = "-p pytest_timeout --timeout 3"
TOOLS = {
    "rocm-ci": f"{sys.executable} -m rocm_ci test --python python --workers 4 --timeout 3 --reruns 1 "
    f"-- {PLAIN}",
    "xdist, tuned": f"pytest {PLAIN} {TIMEOUT} -p xdist.plugin -p pytest_rerunfailures -n 4 --reruns 1 "
    "--dist worksteal --max-worker-restart 1000 -o timeout_func_only=true -o faulthandler_timeout=5 "
    "-o faulthandler_exit_on_timeout=true",
    "pytest-abort with xdist": f"pytest-abort-retry --clear-crash-log -- pytest {PLAIN} {TIMEOUT} "
    "-p pytest_abort.plugin -p xdist.plugin -n 4 --max-worker-restart 50 --timeout-method thread",
    "pytest-forked": f"pytest {PLAIN} {TIMEOUT} -p pytest_forked --forked -o timeout_func_only=true",
    "pytest": f"pytest {PLAIN}",
}
KINDS = {
    "gtest": {"gtest": "cases"},
    "ctest": {"ctest": "."},
    "scripts": {"scripts": "test_*.py"},
    "ranks": {"pytest": "-p no:cacheprovider", "ranks": 2},
}
RUN = f"{sys.executable} -m rocm_ci run --config ci.yml"
NOT_APPLICABLE = "n/a"
HEAD = "import atexit, ctypes, os, pathlib, signal, subprocess, time, pytest\n"
SEGV = "ctypes.string_at(0)"
HEALTHY = "assert 'POISON' not in os.environ; time.sleep(0.02)"


@dataclass
class Fault:
    source: str
    red: int = 1  # Cases of the faulty file that the JUnit file must show as red.
    green: bool = False  # The right exit code is 0.
    files: dict = field(default_factory=dict)
    signal: int | None = None


def test(body):
    return f"def test_fault():\n    {body}\n"


def fixture(before, after):
    return (
        f"@pytest.fixture(autouse=True)\ndef around():\n    {before}\n    yield\n    {after}\n{test('pass')}"
    )


WAITS = test("pathlib.Path('waiting').touch(); time.sleep(2.5)")
FAULTS = {
    "segfault in a test": Fault(test(SEGV)),
    "abort in setup": Fault(fixture("os.abort()", "pass")),
    "segfault in teardown": Fault(fixture("pass", SEGV)),
    "`os._exit(0)`": Fault(test("os._exit(0)")),
    "SIGKILL of the test's process": Fault(test("os.kill(os.getpid(), 9)")),
    "hang in `time.sleep`": Fault(test("time.sleep(999)")),
    "native hang, GIL held, signals blocked": Fault(
        test(
            "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); ctypes.PyDLL(None).sleep(999)"
        )
    ),
    "segfault at import": Fault(SEGV),
    "hang at import": Fault("time.sleep(999)"),
    "segfault at exit": Fault(f"atexit.register(lambda: {SEGV})\n{test('pass')}", red=0),
    "a child keeps the output": Fault(test("os.fork() or (time.sleep(999), os._exit(0))"), red=0, green=True),
    "process left unusable": Fault(
        test(
            "os.environ['POISON'] = '1'; raise OSError('HIP error: an illegal memory access was encountered')"
        )
    ),
    "flaky": Fault(test("assert os.path.exists('once') or pathlib.Path('once').touch()"), red=0, green=True),
    "30 crashes in one file": Fault(workloads.functions(30, lambda n: SEGV), red=30),
    "a conftest forces exit 0": Fault(
        test("assert 0"),
        files={"conftest.py": "def pytest_sessionfinish(session):\n    session.exitstatus = 0"},
    ),
    "SIGTERM to the runner": Fault(WAITS, signal=signal.SIGTERM),
    "SIGKILL to the runner": Fault(WAITS, signal=signal.SIGKILL),
}

# Where each test is a process of its own, there are no phases, and no conftest.
OF_PYTEST = ("abort in setup", "segfault in teardown", "a conftest forces exit 0")
NATIVE = {
    "segfault in a test": "TEST(test_m, f) { raise(SIGSEGV); }",
    "abort in setup": "struct test_m : testing::Test { void SetUp() { abort(); } }; TEST_F(test_m, f) {}",
    "segfault in teardown": "struct test_m : testing::Test { void TearDown() { raise(SIGSEGV); } };"
    "TEST_F(test_m, f) {}",
    "`os._exit(0)`": "TEST(test_m, f) { _exit(0); }",
    "SIGKILL of the test's process": "TEST(test_m, f) { raise(SIGKILL); }",
    "hang in `time.sleep`": "TEST(test_m, f) { sleep(999); }",
    "native hang, GIL held, signals blocked": "TEST(test_m, f) { sigset_t all; sigfillset(&all);"
    "sigprocmask(SIG_BLOCK, &all, 0); sleep(999); }",
    "segfault at exit": "TEST(test_m, f) { atexit([] { raise(SIGSEGV); }); }",
    "a child keeps the output": "TEST(test_m, f) { if (!fork()) { sleep(999); _exit(0); } }",
    "process left unusable": 'TEST(test_m, f) { setenv("POISON", "1", 1);'
    'FAIL() << "HIP error: an illegal memory access was encountered"; }',
    "flaky": 'TEST(test_m, f) { if (access("once", F_OK)) { fopen("once", "w"); FAIL(); } }',
    "30 crashes in one file": "".join(f"TEST(test_m, f{n}) {{ raise(SIGSEGV); }}" for n in range(30)),
    **dict.fromkeys(
        ("SIGTERM to the runner", "SIGKILL to the runner"),
        'TEST(test_m, f) { fopen("waiting", "w"); usleep(2500000); }',
    ),
}


def applies(kind, name):
    if kind in ("ctest", "scripts"):  # An exit status of 0 is their very definition of a pass.
        return name not in (*OF_PYTEST, "`os._exit(0)`")
    return kind != "gtest" or name in NATIVE


def as_native(name, folder):
    """Builds the suite as one GoogleTest binary."""
    healthy = [f'TEST(test_a, t{n}) {{ ASSERT_FALSE(getenv("POISON")); usleep(20000); }}' for n in range(28)]
    head = ["#include <gtest/gtest.h>", "#include <signal.h>", "#include <unistd.h>"]
    tail = [case.replace("test_a", "test_z") for case in healthy[12:]]
    (folder / "cases.cc").write_text("\n".join([*head, *healthy[:12], NATIVE[name], *tail]))
    subprocess.check_call(["c++", "cases.cc", "-o", "cases", "-lgtest_main", *native.GOOGLETEST], cwd=folder)


def as_scripts(folder):
    """Makes a script of each test function, and a CTest test of each script."""
    for file in sorted(folder.glob("test_?.py")):
        source = file.read_text().replace(", pytest\n", "\n")
        file.unlink()
        for function in re.findall(r"^def (test\w+)", source, re.MULTILINE) or [""]:
            (folder / f"{file.stem}_{function}.py").write_text(f"{source}\n{function}()\n")
    tests = [f"add_test({file.stem} python {file.name})\n" for file in sorted(folder.glob("test_*.py"))]
    (folder / "CTestTestfile.cmake").write_text("".join(tests))


def as_kind(kind, name, folder):
    stage = {**KINDS[kind], "gpus": 0, "workers": 4, "timeout": 3, "reruns": 1}
    if kind == "ranks":
        stage["import-timeout"] = 10
    (folder / "ci.yml").write_text(json.dumps({"stages": {"faults": stage}}))
    if kind == "gtest":
        as_native(name, folder)
    elif kind != "ranks":
        as_scripts(folder)


def end_leftovers(folder):
    """Kills what the run that we started left in its own folder. Returns how many that were."""
    left = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cwd").readlink() == folder:
                os.kill(int(process.name), signal.SIGKILL)
                left += 1
    return left


def execute(command, fault, folder, env):
    """Returns the exit code, or None for a run that does not end."""
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": folder, "env": env}
    process = subprocess.Popen(command.split(), **quiet)
    while fault.signal and process.poll() is None and not (folder / "waiting").exists():
        time.sleep(0.01)
    if fault.signal:
        process.send_signal(fault.signal)
    try:
        return process.wait(PATIENCE)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
        return None


def judge(fault, code, left, xml):
    if code is None:
        return "never ends"
    if code == 0 and not fault.green:
        return "**wrongly green**"
    if not xml.exists():
        return "results lost"
    cases = {
        (case.get("classname"), case.get("name")): case for case in ElementTree.parse(xml).iter("testcase")
    }
    red = {key for key, case in cases.items() if any(child.tag in ("failure", "error") for child in case)}
    healthy = {key for key in cases if re.search(r"\btest_[az]", str(key))}
    if len(healthy) != 28:
        return "tests lost"
    if not fault.signal and (red & healthy or sum("test_m" in str(key) for key in red) != fault.red):
        return "wrong results"
    return "process left" if left else "ok" if (code == 0) == fault.green else "wrong exit code"


def try_fault(tool, name, programs):
    if not applies(tool, name):
        return NOT_APPLICABLE
    command, fault = TOOLS.get(tool, RUN), FAULTS[name]
    if tool in ("ctest", "scripts") and name == "segfault at exit":
        fault = replace(fault, red=1)  # The process is the test.
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary).resolve()
        sizes = {"test_a.py": 12, "test_z.py": 16}
        healthy = {file: HEAD + workloads.functions(size, lambda n: HEALTHY) for file, size in sizes.items()}
        workloads.write({**healthy, "test_m.py": HEAD + fault.source, **fault.files}, folder)
        if tool in KINDS:
            as_kind(tool, name, folder)
        env = {
            **os.environ,
            "PATH": os.pathsep.join([str(programs), str(native.NATIVE / "bin"), os.environ["PATH"]]),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ABORT_LAST_RUNNING_DIR": str(folder / "running"),
            "PYTEST_ABORT_CRASHED_TESTS_LOG": str(folder / "crashed.jsonl"),
        }
        code = execute(command, fault, folder, env)
        time.sleep(1)
        left, xml = (
            end_leftovers(folder),
            folder / ("rocm-ci-results/junit.xml" if tool in KINDS else "j.xml"),
        )
        if fault.signal == signal.SIGKILL and (folder / "rocm-ci-results").exists():
            report = [sys.executable, "-m", "rocm_ci", "report", "rocm-ci-results"]
            subprocess.run(report, cwd=folder, capture_output=True, check=False)
            xml = folder / "rocm-ci-results/junit.xml"
        return judge(fault, code, left, xml)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", default=[*TOOLS, *KINDS], help=f"of {', '.join(TOOLS | KINDS)}")
    tools = parser.parse_args().tools
    with tempfile.TemporaryDirectory() as peers, ThreadPoolExecutor(2) as threads:
        if not TOOLS.keys().isdisjoint(tools):
            subprocess.check_call([sys.executable, "-m", "venv", peers])
            subprocess.check_call([f"{peers}/bin/pip", "install", "--quiet", *PEER_PACKAGES.split()])
        print(f"| Failure | {' | '.join(tools)} |\n|{'---|' * (len(tools) + 1)}")
        rows = []
        for name in FAULTS:
            rows.append(list(threads.map(lambda tool, n=name: try_fault(tool, n, f"{peers}/bin"), tools)))
            print(f"| {name} | {' | '.join(rows[-1])} |", flush=True)
    scores = [
        f"**{column.count('ok')}** of {len(column) - column.count(NOT_APPLICABLE)}"
        for column in zip(*rows, strict=True)
    ]
    print(f"| **ok** | {' | '.join(scores)} |")


if __name__ == "__main__":
    main()
