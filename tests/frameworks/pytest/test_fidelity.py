"""A suite means here what it means under pytest."""

import json
import os
import subprocess
import sys
import xml.etree.ElementTree as ElementTree

import pytest

from compare import differences, outcomes_under_pytest

PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": ""}
NOTE = "import os, time, pytest\ndef note(text):\n    with open('notes', 'a') as f: f.write(f'{text}\\n')\n"
both_ways = pytest.mark.parametrize("lazy", [[], ["--lazy"]], ids=["eager", "lazy"])


def notes(project):
    return (project.path / "notes").read_text().splitlines()


@pytest.fixture
def python():
    return os.environ.get("ROCM_CI_TEST_PYTHON", sys.executable)


@pytest.fixture
def run(project, python):
    def run(*args, workers=1, env=None):
        count = ["--workers", workers] if workers else []
        return project.cli("test", "--python", python, *count, *args, env=env)

    return run


@pytest.fixture
def run_lazily(project, run):
    """The only eager worker dies in its first test, so that a lazy one runs all the others."""

    def run_lazily(*args):
        project.write({"a0_test.py": "import os\ndef test_dies(): os._exit(1)"})
        done = run("--lazy", *args)
        assert done.test("test_dies")["outcome"] == "crashed"
        done.results["tests"].remove(done.test("test_dies"))
        return done

    return run_lazily


VARIETY = {
    "pytest.ini": """
        [pytest]
        testpaths = suite
        addopts = --strict-markers --doctest-modules --doctest-glob=*.txt -m "not slow"
        markers = slow
        filterwarnings = error
    """,
    "outside/test_never.py": "def test_no(): assert 0",
    "suite/guide.txt": ">>> 1 + 1\n2\n",
    "suite/test_skipped_file.py": "import pytest\npytest.importorskip('no_such_module')",
    "suite/test_kinds.py": """
        '''
        >>> 1
        2
        '''
        import unittest, warnings, pytest
        @pytest.mark.slow
        def test_slow(): assert 0
        def test_warns(): warnings.warn("careful")
        @pytest.mark.xfail(strict=True)
        def test_strict(): pass
        @pytest.mark.xfail
        def test_xpasses(): pass
        @pytest.mark.xfail
        def test_xfails(): assert 0
        def test_no_fixture(missing): pass
        @pytest.fixture
        def untidy():
            yield
            raise OSError
        def test_untidy(untidy): pass
        @pytest.mark.parametrize("x", ["a b", "é", "::", "[", "-k", "\\n", "\\0", "<&>", "@f", "a b"])
        def test_ids(x): pass
        def test_prefix(): pass
        def test_prefix_longer(): pass
        class TestCase(unittest.TestCase):
            @classmethod
            def setUpClass(cls): cls.ready = True
            def test_ready(self): assert self.ready
            @unittest.expectedFailure
            def test_expected(self): self.fail()
            @unittest.skip("no")
            def test_skips(self): pass
            def test_subtests(self):
                for n in range(3):
                    with self.subTest(n=n): self.assertNotEqual(n, 1)
    """,
    "other.ini": "[pytest]\ntestpaths = outside\n",
}


@pytest.mark.parametrize(
    "args",
    [
        [],
        pytest.param(
            ["--import-mode=importlib", "-k", "not ids", "--deselect", "suite/test_kinds.py::TestCase"],
            marks=pytest.mark.full,
        ),
        pytest.param(["-c", "other.ini"], marks=pytest.mark.full),
        pytest.param(["-m", "slow", "-s"], marks=pytest.mark.full),
        pytest.param(["--pyargs", "suite.test_kinds", "suite/guide.txt"], marks=pytest.mark.full),
        pytest.param(
            ["suite/test_kinds.py::test_prefix", "suite/test_kinds.py::TestCase"], marks=pytest.mark.full
        ),
    ],
    ids=" ".join,
)
def test_each_test_ends_as_under_pytest(project, python, run, args):
    project.write(VARIETY)
    expected = outcomes_under_pytest(python, args, project.path, project.environment())
    done = run("--", *args, workers=2)
    assert expected
    assert differences(expected, done.results) == []
    assert not done.red_problems


def test_lazy_workers_agree_with_pytest(project, python, run_lazily):
    project.write(VARIETY)
    expected = outcomes_under_pytest(python, ["suite"], project.path, project.environment())
    done = run_lazily("--", "a0_test.py", "suite")
    assert differences(expected, done.results) == []
    assert not done.results["notices"]


def test_a_failing_subtest_fails_its_test(project, run):
    project.write(VARIETY)
    done = run("--", "-k", "subtests")
    assert (done.code, done.test("test_subtests")["outcome"]) == (1, "failed")


TREE = {
    "notes.py": NOTE,
    "conftest.py": """
        from notes import *
        @pytest.fixture(scope="session", autouse=True)
        def everywhere(): note("session")
        @pytest.fixture
        def from_root(): pass
    """,
    "sub/__init__.py": "",
    "sub/conftest.py": """
        from notes import *
        @pytest.fixture(scope="package", autouse=True)
        def package(): note("package")
        @pytest.fixture(scope="module", autouse=True)
        def module(): note("module")
        @pytest.fixture
        def from_sub(): pass
    """,
    **{f"sub/test_{n}.py": "def test_a(from_root, from_sub): pass\ndef test_b(): pass" for n in range(3)},
}


def test_fixtures_are_set_up_as_often_as_under_pytest(project, run):
    project.write(TREE)
    assert run().totals == {"passed": 6}
    assert notes(project) == ["session", "package", "module", "module", "module"]


def test_a_lazy_worker_has_every_conftest_and_keeps_its_fixtures(project, run_lazily):
    project.write(TREE)
    done = run_lazily("--", "-k", "test_a or dies")
    assert list(done.outcomes.values()) == ["passed"] * 3
    assert notes(project) == ["session", "session", "package", "module", "module", "module"]


def test_a_lazy_worker_imports_only_its_own_files(project, run):
    files = {f"test_{n}.py": f"{NOTE}note({n})\ndef test_dies(): os._exit(1)" for n in range(3)}
    project.write(files)
    assert run("--lazy").totals == {"crashed": 3}
    assert notes(project) == ["0", "1", "2", "1", "2"]


def test_lazy_falls_back_when_a_hook_needs_the_whole_collection(project, run_lazily):
    project.write(
        {f"test_{name}.py": "def test_x(): pass\ndef test_y(): pass\ndef test_z(): pass" for name in "ab"}
    )
    project.write({"conftest.py": "def pytest_collection_modifyitems(items): items[:] = items[::2]"})
    done = run_lazily()
    kept = ["test_a.py::test_y", "test_b.py::test_x", "test_b.py::test_z"]
    assert done.outcomes == dict.fromkeys(kept, "passed")
    assert "fell back" in json.dumps(done.results["notices"])


def test_lazy_falls_back_when_one_file_shapes_another(project, run_lazily):
    project.write(
        {
            "shared.py": "KINDS = ['f32']",
            "test_a.py": "import shared\nshared.KINDS.append('f16')",
            "test_b.py": """
                import pytest, shared
                @pytest.mark.parametrize("k", shared.KINDS)
                def test(k): pass
            """,
        }
    )
    assert run_lazily().outcomes == {"test_b.py::test[f32]": "passed", "test_b.py::test[f16]": "passed"}


def test_every_worker_imports_every_file_by_default(project, run):
    project.write(
        {
            "test_a.py": "import os\ndef test_dies(): os._exit(1)\ndef test_set(): assert os.SET",
            "test_b.py": "import os\nos.SET = True",
        }
    )
    assert run().totals == {"crashed": 1, "passed": 1}


def test_pytest_s_order_across_files_is_kept(project, run):
    conftest = (
        f"{NOTE}@pytest.fixture(scope='session', params=[1, 2])\ndef backend(request): note(request.param)"
    )
    project.write({"conftest.py": conftest, **{f"test_{n}.py": "def test(backend): pass" for n in range(3)}})
    assert run().totals == {"passed": 6}
    assert run("--history", "rocm-ci-results/history.json").totals == {"passed": 6}
    assert notes(project) == ["1", "2", "1", "2"]


@both_ways
def test_ids_that_differ_between_processes_run_each_value_once(project, run, lazy):
    source = f"""{NOTE}
class Thing:
    def __init__(self, n): self.n = n
@pytest.mark.parametrize("thing", [Thing(n) for n in range(3)], ids=repr)
def test_address(thing): note(thing.n)
@pytest.mark.parametrize("word", [[word] for word in {{"a", "b", "c", "d"}}])
def test_set(word): note(word[0])
"""
    project.write({"test_a.py": source})
    assert run("--isolate", "test", *lazy).totals == {"passed": 7}
    assert sorted(notes(project)) == list("012abcd")


def test_a_repeated_test_has_a_result_each_time(project, run):
    conftest = "def pytest_collection_modifyitems(items): items.append(items[0])"
    source = "RUNS = []\ndef test_a(): RUNS.append(1); assert len(RUNS) == 1\ndef test_b(): pass"
    project.write({"conftest.py": conftest, "test_a.py": source})
    done = run()
    assert [test["outcome"] for test in done.results["tests"]] == ["passed", "passed", "failed"]


def test_two_files_of_one_name_clash_as_under_pytest(project, run):
    project.write({f"{folder}/test_same.py": "def test(): pass" for folder in "ab"})
    assert run("--lazy", workers=2).outcomes == {"a/test_same.py::test": "passed", "b/test_same.py": "error"}


def test_a_module_is_torn_down_when_its_next_test_was_taken_away(project, run):
    source = f"""{NOTE}
@pytest.fixture(scope="module", autouse=True)
def untidy():
    yield
    raise OSError("untidy")
def test_waits():
    while not os.path.exists("notes"): time.sleep(0.01)
def test_taken(): note("taken")
"""
    project.write({"test_a.py": source})
    done = run(workers=2)
    assert (done.code, done.totals, len(done.red_problems)) == (1, {"passed": 2}, 2)


def test_maxfail_counts_over_all_workers(project, run):
    source = f"{NOTE}@pytest.mark.parametrize('n', range(20))\ndef test(n): time.sleep(0.05); assert 0"
    project.write({"test_a.py": source, "test_b.py": source})
    done = run("--", "--maxfail=3", workers=2)
    assert done.code == 1
    assert done.totals in ({"failed": 3, "not-run": 37}, {"failed": 4, "not-run": 36})


def test_output_is_shown_with_dash_s(project, run):
    project.write({"test_a.py": "def test(): print('spoken aloud')"})
    assert "spoken aloud" in run("--", "-s").stdout
    assert "spoken aloud" not in run().stdout


def test_nothing_of_ours_is_on_the_path(project, run):
    source = """
        import importlib.util, os, sys
        def test():
            assert sys.path[:2].count(os.getcwd())
            assert not importlib.util.find_spec("channel")
            assert "rocm_ci" not in sys.modules and "PYTHONPATH" not in os.environ
    """
    project.write({"test_a.py": source})
    assert run().code == 0


@pytest.mark.parametrize(
    ("isolate", "processes"),
    [
        pytest.param("worker", 1, marks=pytest.mark.full),
        ("file", 2),
        pytest.param("test", 4, marks=pytest.mark.full),
    ],
)
def test_a_stage_can_ask_for_fresh_processes(project, run, isolate, processes):
    source = f"{NOTE}def test_a(): note(os.getpid())\ndef test_b(): note(os.getpid())"
    project.write({"test_a.py": source, "test_b.py": source})
    assert run("--isolate", isolate).code == 0
    assert len(set(notes(project))) == processes


SLOW_FILE = (
    f"{NOTE}@pytest.mark.parametrize('n', range(8))\ndef test(n): note(os.getpid()); time.sleep(0.2)\n"
)


@pytest.mark.parametrize("plugins", [None, PLUGINS], ids=["alone", "beside-the-plugins"])
class TestReplacedPlugins:
    def test_workers_come_from_dash_n_in_addopts(self, project, run, plugins):
        conftest = f"{NOTE}note(os.environ.get('PYTEST_XDIST_WORKER'))"
        project.write(
            {
                "pytest.ini": "[pytest]\naddopts = -n 3",
                "conftest.py": conftest,
                "test_a.py": "def test(): pass",
            }
        )
        assert run(workers=None, env=plugins).totals == {"passed": 1}
        assert sorted(set(notes(project)) - {"None"}) == ["gw0", "gw1", "gw2"]  # None: the controller.

    def test_loadfile_keeps_a_file_in_one_process(self, project, run, plugins):
        project.write({"test_a.py": SLOW_FILE})
        assert run("--", "-nauto", "--dist", "loadfile", workers=2, env=plugins).totals == {"passed": 8}
        assert len(set(notes(project))) == 1

    def test_reruns_and_timeouts_are_never_run_twice_over(self, project, run, plugins):
        source = f"""{NOTE}
def test_flag(): note("flag"); assert 0
@pytest.mark.flaky(reruns=2)
def test_mark(): note("mark"); assert 0
@pytest.mark.flaky(reruns=2, only_rerun="OSError")
def test_other_error(): note("other"); assert 0
@pytest.mark.flaky(reruns=0)
def test_hangs(): time.sleep(999)
def test_recorded(record_property): record_property("speed", 3)
"""
        args = ["--reruns", "1", "--timeout", "1.5", "--junitxml=out/j.xml", "--strict-markers"]
        project.write({"test_a.py": source})
        done = run("--", *args, env=plugins)
        assert done.totals == {"failed": 3, "timeout": 1, "passed": 1}
        assert sorted(notes(project)) == ["flag"] * 2 + ["mark"] * 3 + ["other"]
        xml = ElementTree.parse(project.path / "out/j.xml")
        assert len(xml.findall(".//testcase")) == 5
        assert xml.find(".//testcase//property[@name='speed']").get("value") == "3"


def test_a_group_stays_in_one_process_across_files(project, run):
    source = f"{SLOW_FILE}pytestmark = pytest.mark.xdist_group('db')"
    project.write({"test_a.py": source, "test_b.py": source})
    assert run(workers=2).totals == {"passed": 16}
    assert len(set(notes(project))) == 1


def test_a_project_s_own_timeout_option_stays_its_own(project, run):
    conftest = "def pytest_addoption(parser): parser.addoption('--timeout')"
    source = "import time\ndef test(request): time.sleep(0.3); assert request.config.option.timeout == '0.01'"
    project.write({"conftest.py": conftest, "test_a.py": source})
    assert run("--", "--timeout=0.01").code == 0


def test_workers_have_their_own_id_and_temporary_folder(project, run):
    source = f"{NOTE}def test(worker_id, tmp_path): (tmp_path / 'kept').touch(); note(worker_id)"
    project.write({f"test_{n}.py": source for n in range(3)})
    assert run("--isolate", "file", "--", "--basetemp=base", workers=2, env=PLUGINS).totals == {"passed": 3}
    assert len(set(notes(project))) == 3
    assert len(list(project.path.glob("base/gw*/test0/kept"))) == 3


def test_last_failed_knows_the_failures_of_all_workers(project, python, run):
    project.write(
        {f"test_{n}.py": "import os\ndef test_ok(): pass\ndef test_bad(): os._exit(1)" for n in "ab"}
    )
    run(workers=2)
    command = [python, "-m", "pytest", "--lf", "--collect-only", "-q"]
    listed = subprocess.check_output(command, cwd=project.path, env=project.environment(), text=True)
    assert listed.split("\n")[:3] == ["test_a.py::test_bad", "test_b.py::test_bad", ""]


@pytest.mark.parametrize(("required", "code"), [pytest.param(80, 0, marks=pytest.mark.full), (90, 1)])
def test_coverage_is_one_figure_for_all_workers(project, run, required, code):
    project.write({"lib.py": "".join(f"def {name}():\n    return 1\n" for name in "abc")})
    project.write({f"test_{name}.py": f"import lib\ndef test(): lib.{name}()" for name in "ab"})
    args = ["-p", "pytest_cov", "--cov=lib", "--cov-report=json", f"--cov-fail-under={required}"]
    done = run("--isolate", "file", "--", *args, workers=2)
    assert (done.code, done.totals, len(done.red_problems)) == (code, {"passed": 2}, code)
    assert json.loads((project.path / "coverage.json").read_text())["totals"]["covered_lines"] == 5


@pytest.mark.parametrize(
    "args", [["--no-such-flag"], pytest.param(["no_such_folder"], marks=pytest.mark.full), ["--collect-only"]]
)
def test_wrong_pytest_arguments_are_wrong_usage(project, run, args):
    project.write({"test_a.py": "def test(): pass"})
    done = run("--", *args)
    assert done.code == 2
    assert args[0] in done.stderr


def test_hooks_and_fixtures_see_what_they_would_under_pytest(project, run):
    conftest = f"""{NOTE}
def pytest_addoption(parser): parser.addoption("--max-chunk")
def pytest_runtest_teardown(item, nextitem):
    note([item.config.option.max_chunk, item.execution_count, nextitem is None])
"""
    source = """
        import os, pytest, unittest.mock
        @pytest.fixture(scope="module")
        def bare():
            with unittest.mock.patch.dict(os.environ, clear=True): yield
        def test_a(bare): pass
        def test_b(bare): pass
    """
    project.write({"conftest.py": conftest, "test_a.py": source, "test_b.py": "def test(): pass"})
    assert run("--", "--max-chunk=8", env={"ROCM_CI_SYSROOT": "4xmi300x"}).code == 0
    assert notes(project) == ["['8', 1, False]", "['8', 1, False]", "['8', 1, True]"]


def test_the_temporary_folder_and_the_cache_are_cleared_once(project, run):
    source = f"""{NOTE}
def test(tmp_path_factory, cache):
    shared = tmp_path_factory.getbasetemp().parent / "shared"
    note([shared.exists(), cache.get("seen", False)])
    shared.touch(); cache.set("seen", True)
"""
    project.write({"test_a.py": source, "test_b.py": source})
    for _ in range(2):
        run("--isolate", "file", "--", "--basetemp=base", "--cache-clear")
    assert notes(project) == ["[False, False]", "[True, True]"] * 2


def test_warnings_are_counted_over_all_workers(project, python, run):
    if b"--max-warnings" not in subprocess.check_output([python, "-m", "pytest", "--help"], cwd=project.path):
        pytest.skip("this pytest has no --max-warnings")
    project.write({f"test_{n}.py": "import warnings\ndef test(): warnings.warn('x')" for n in "ab"})
    assert [run("--isolate", "file", "--", "--max-warnings", limit).code for limit in (1, 2)] == [1, 0]
