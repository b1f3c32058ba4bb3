"""To other plugins and to conftests, a stage looks like an xdist run."""

import csv
import json
import re
import subprocess
import sys

import pytest
from _pytest.config import _prepareconfig

from rocm_ci.frameworks.pytest.plugin.replaced import HONOURED_KEYS, HONOURED_OPTIONS
from support.builds import FOUR_GPUS

HEARS = """
import os
def note(*words): print(*words, file=open("heard", "a"))
def role(config): return config.workerinput["given"] if hasattr(config, "workerinput") else "controller"
def pytest_configure_node(node): node.workerinput["given"] = "worker"
def pytest_sessionstart(session): note("start", role(session.config))
def pytest_runtest_logreport(report):
    if report.when == "call" and "PYTEST_XDIST_WORKER" not in os.environ:
        note(report.head_line, report.outcome)
def pytest_sessionfinish(session, exitstatus): note("end", role(session.config), int(exitstatus))
"""
MIXED = """
import os
def test_ok(): pass
def test_dies(): os.abort()
def test_flaky(): assert os.path.exists("once") or open("once", "w").close()
"""
PLUGINS = (
    *("pytest-html", "pytest-json-report", "pytest-reportlog", "pytest-csv", "pytest-split", "syrupy"),
    *(
        "pytest-randomly",
        "pytest-benchmark",
        "pytest-cov",
        "allure-pytest",
        "pytest-dependency",
        "pytest-order",
    ),
)
AUTOLOAD = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "", **FOUR_GPUS}


def test_one_controller_hears_everything_first_and_last(project):
    done = project.write({"conftest.py": HEARS, "test_a.py": MIXED}).cli(
        "test", "--workers", 2, "--reruns", 1
    )
    heard = (project.path / "heard").read_text().splitlines()
    assert (heard[0], heard[-1], done.red_problems) == ("start controller", "end controller 1", []), done
    assert sorted(line for line in heard if line.startswith("test_")) == [
        *("test_dies failed", "test_dies rerun", "test_flaky passed", "test_flaky rerun", "test_ok passed")
    ]


@pytest.mark.parametrize(
    ("hook", "act"),
    [
        ("pytest_configure_node()", "os.abort()"),
        pytest.param("pytest_testnodedown()", "time.sleep(99)", marks=pytest.mark.full),
    ],
)
def test_a_controller_that_fails_loses_no_result(project, hook, act):
    project.write({"conftest.py": f"import os, time\ndef {hook}: {act}", "test_a.py": "def test(): pass"})
    done = project.cli("test", "--workers", 2, "--import-timeout", 5)
    assert done.totals == {"passed": 1} and "The controller session" in done.red_problems[0], done


def test_a_suite_that_needs_no_controller_starts_none(project):
    project.write({"conftest.py": "print(1, file=open('starts', 'a'))", "test_a.py": "def test(): pass"})
    project.cli("test", "--workers", 2)
    assert len((project.path / "starts").read_text().split()) == 2


@pytest.mark.parametrize(
    ("conftest", "code"),
    [
        ("os.environ['HIP_VISIBLE_DEVICES'] = os.getenv('PYTEST_XDIST_WORKER')[2:]", 0),
        pytest.param(
            "def pytest_configure(config):\n if given := getattr(config, 'workerinput', None):\n"
            "  os.environ['ROCR_VISIBLE_DEVICES'] = given['workerid'][2:] + ',3'",
            0,
            marks=pytest.mark.full,
        ),
        ("os.environ['HIP_VISIBLE_DEVICES'] = os.getenv('PYTEST_XDIST_WORKER')[:0]", 3),
    ],
)
def test_a_conftest_that_pins_by_worker_id_stays_on_its_lease(project, conftest, code):
    test = "import os\nassert os.environ['HIP_VISIBLE_DEVICES'] == '0'\ndef test(): os.setpgrp()"
    done = project.write({"conftest.py": f"import os\n{conftest}", "test_a.py": test}).cli(
        "test", "--workers", 2, env=FOUR_GPUS
    )
    assert (done.code, "keeps its lease" in done.stdout) == (code, not code), done


def test_a_file_that_exits_on_import_is_red_by_name(project):
    parses = "import argparse; argparse.ArgumentParser().parse_args(['-x'])"
    project.write({"test_a.py": "raise SystemExit(0)", "test_b.py": parses, "test_c.py": "def test(): pass"})
    done = project.cli("test", "--workers", 1)
    assert (done.code, done.blocking, done.totals["passed"]) == (1, {"test_a.py", "test_b.py"}, 1), done


def test_the_limit_may_cover_the_call_alone_and_names_its_source(project):
    source = """
        import os, time, pytest
        @pytest.fixture
        def model(): time.sleep(1.5)
        def test_slow_fixture(model): pass
        def test_hangs(): time.sleep(60)
        @pytest.mark.flaky(reruns=1, reruns_delay=2)
        def test_waits():
            assert os.path.exists("at") or open("at", "w").close()
            assert time.time() > os.path.getmtime("at") + 2
    """
    project.write({"test_a.py": source, "pytest.ini": "[pytest]\ntimeout = 1\ntimeout_func_only = true"})
    done = project.cli("test", "--workers", 3)
    assert list(done.outcomes.values()) == ["passed", "timeout", "flaky"]
    assert "pytest's ini file" in done.test("test_hangs")["attempts"][0]["message"]


@pytest.mark.full
def test_coverage_survives_a_crash(project):
    tests = "import os, mine\ndef test_a(): mine.f()\n"
    tests += "def test_b(): os.path.exists('x') or (open('x', 'w'), os.abort())"
    project.write({"mine.py": "def f():\n    return 1", "test_a.py": tests})
    done = project.cli(
        "test",
        "--workers",
        1,
        "--reruns",
        1,
        "--",
        "-p",
        "pytest_cov.plugin",
        "--cov=mine",
        "--cov-fail-under=100",
    )
    assert (done.code, done.totals) == (0, {"passed": 1, "flaky": 1}), done


def test_every_setting_of_the_replaced_plugins_is_honoured_or_named(project):
    modules = ("xdist.plugin", "xdist.looponfail", "pytest_timeout", "pytest_rerunfailures")
    parser = _prepareconfig([])._parser
    groups = [group for group in parser._groups if group.name in ("xdist", "timeout", "rerunfailures")]
    idle = {one.dest: one for group in groups for one in group.options if one.dest not in HONOURED_OPTIONS}
    flags = []
    for option in idle.values():
        attributes = option.attrs()
        value = next(one for one in attributes.get("choices") or "1" if one != attributes.get("default"))
        flags.append(option.names()[-1] + ("" if attributes.get("nargs") == 0 else f"={value}"))
    keys = [key for key in parser._inidict if re.match("timeout|session_t|rerun|only_r|rsync|loop", key)]
    idle_keys = sorted(set(keys) - set(HONOURED_KEYS))
    project.write(
        {
            "pytest.ini": "\n".join(["[pytest]", *(f"{key} = 1" for key in idle_keys)]),
            "test_a.py": "def test(): pass",
        }
    )
    done = project.cli("test", "--workers", 1, "--", *(f"-p{name}" for name in modules), *flags)
    assert done.code == 0, done
    named = {notice["message"].split(" has no effect")[0] for notice in done.results["notices"]}
    assert named == {
        *(flag.partition("=")[0] for flag in flags),
        *(f"The ini key {key}" for key in idle_keys),
    }
    assert len(flags) > 10


@pytest.fixture(scope="module")
def pythons(tmp_path_factory):
    """Interpreters with the plugins: one with xdist, and one without."""
    found = {}
    for name, more in (("xdist", ["pytest-xdist"]), ("bare", [])):
        home = tmp_path_factory.mktemp(name)
        subprocess.run([sys.executable, "-m", "uv", "venv", "-q", "-p", sys.executable, home], check=True)
        found[name] = home / "bin/python"
        subprocess.run(
            [sys.executable, "-m", "uv", "pip", "install", "-q", "-p", found[name], *PLUGINS, *more],
            check=True,
        )
    return found


def written(folder):
    """What the plugins wrote, without times."""
    report = json.loads((folder / "r.json").read_text())
    log = [json.loads(line) for line in (folder / "r.jsonl").read_text().splitlines()]
    return {
        "html": re.findall(r'run-count">(\d+)|>(\d+ (?:Failed|Passed))', (folder / "r.html").read_text()),
        "json": (report["summary"], report["exitcode"], len(report["warnings"])),
        "log": sorted((line["nodeid"], line["outcome"]) for line in log if line.get("when") == "call"),
        "csv": sorted(
            (row["id"], row["status"])
            for row in csv.DictReader((folder / "r.csv").read_text().splitlines(True))
        ),
        "split": sorted(json.loads((folder / "durations").read_text())),
        "allure": len(list(folder.glob("allure/*-result.json"))),
        "cov": json.loads((folder / "cov.json").read_text())["totals"]["covered_lines"],
    }


@pytest.mark.full
@pytest.mark.parametrize("name", ["xdist", "bare"])
def test_plugins_write_what_they_write_under_xdist(project, pythons, name):
    source = """
        import time, warnings, pytest
        @pytest.mark.parametrize("n", range(6))
        def test_op(n, snapshot): time.sleep(0.2); assert n == snapshot
        def test_red(): warnings.warn("old"); assert 0
        def test_speed(benchmark): benchmark.pedantic(sum, ([1],), rounds=2)
    """
    project.write({"test_a.py": source, "test_b.py": source})

    def flags(to):
        return (
            f"--html={to}/r.html --json-report --json-report-file={to}/r.json "
            f"--report-log={to}/r.jsonl --csv={to}/r.csv "
            f"--alluredir={to}/allure --clean-alluredir --store-durations --durations-path={to}/durations "
            f"--cov=. --cov-report=json:{to}/cov.json --snapshot-update"
        ).split()

    project.write({"theirs/.keep": "", "ours/.keep": ""})
    xdist = [pythons["xdist"], "-m", "pytest", "-n", "2", *flags("theirs")]
    subprocess.run(xdist, cwd=project.path, env=project.environment(AUTOLOAD), capture_output=True)
    ours = ["test", "--python", pythons[name], "--workers", 2]
    done = project.cli(*ours, "--", *flags("ours"), env=AUTOLOAD)
    assert (done.totals, done.red_problems) == ({"passed": 14, "failed": 2}, []), done
    assert written(project.path / "ours") == written(project.path / "theirs")
    project.cli(*ours, "--shard", "1/2", "--", "--snapshot-update", env=AUTOLOAD)
    assert sum(path.read_text().count("# name:") for path in project.path.glob("__snapshots__/*")) == 12
    alone = project.cli(*ours[:-1], 1, "--", "--benchmark-json=b.json", env=AUTOLOAD)
    assert (len(json.loads((project.path / "b.json").read_text())["benchmarks"]), alone.red_problems) == (
        2,
        [],
    )


@pytest.mark.full
def test_tests_that_plugins_tie_together_are_not_parted(project, pythons):
    head = "import os, time, pytest\n"
    build = "@pytest.mark.dependency()\ndef test_build(): pass\n"
    needs = "@pytest.mark.dependency(depends=['test_build'])\n@pytest.mark.parametrize('n', range(6))\n"
    project.write(
        {
            "test_a.py": f"{head}{build}{needs}def test_use(n): time.sleep(0.4)",
            "test_b.py": f"{head}@pytest.mark.order(2)\ndef test_reads(): assert os.path.exists('made')",
            "test_c.py": f"{head}@pytest.mark.order(1)\ndef test_makes(): time.sleep(2); open('made', 'w')",
        }
    )
    done = project.cli("test", "--python", pythons["bare"], "--", "-p", "no:randomly", env=AUTOLOAD)
    assert done.totals == {"passed": 9}, done
