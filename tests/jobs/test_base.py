"""Is a failure the change's own? The base is tried for real, in a repository."""

import json
import sys

import pytest

from support.builds import CONFIG, FOUR_GPUS, configure
from support.repositories import commit, git, install_fake_package

SUITE = """
import os, lib
def note(name):
    with open(os.environ["LEDGER"], "a") as file:
        print(lib.WHERE, name, file=file)
def test_old(): note("old"); assert lib.OLD == 1
def test_new(): note("new"); assert lib.NEW == 1
def test_fine(): note("fine")
"""


def lib(where, old=0, new=1):
    return f"WHERE, OLD, NEW = {where!r}, {old}, {new}\n"


@pytest.fixture
def ci(project, tmp_path):
    """Runs `test`, or `run` where there is a config. Its `ledger` has what ran last time."""
    file = tmp_path / "ledger"

    def run(*flags, env=None, python=sys.executable):
        file.write_text("")
        words = ["run"] if (project.path / CONFIG).exists() else ["test", "--workers", 1]
        env = {"LEDGER": file, "PYTHONDONTWRITEBYTECODE": 1, **(env or {})}
        done = project.cli(*words, *["--python", python] * bool(python), "--fail-on", "new", *flags, env=env)
        run.ledger = file.read_text().splitlines()
        return done

    return run


@pytest.fixture
def base(project):
    return commit(project, {"test_a.py": SUITE, "lib.py": lib("base")})


def test_only_the_failing_tests_run_on_an_untested_base(project, ci, base):
    commit(project, {"lib.py": lib("change", new=0)})
    done = ci("--base", base)
    assert (done.code, done.results["compared_with"]) == (1, base), done
    assert (done.test("test_old")["new"], done.test("test_new")["new"]) == (False, True)
    assert sorted(one for one in ci.ledger if "base" in one) == ["base new", "base old", "base old"]
    assert f"passes on the base ({base[:7]})" in done.stdout
    assert project.cli("report", done.folder).results["tests"] == done.results["tests"]
    assert git(project.path, "status", "--short") == ""


def test_a_green_change_never_touches_its_base(project, ci, base):
    commit(project, {"lib.py": lib("change", old=1)})
    assert (ci("--base", base).code, len(ci.ledger)) == (0, 3)


def test_a_stored_result_saves_the_experiment_and_an_old_failure_runs_once_and_last(project, ci, base):
    ci("--out", "out")
    commit(project, {"lib.py": lib("change")})
    assert ci("--base", base, "--history", "out", "--reruns", 2).code == 0
    assert ci.ledger == ["change new", "change fine", "change old"]


def test_a_branch_that_has_moved_on_is_taken_where_the_change_left_it(project, ci, base):
    commit(project, {"lib.py": lib("later", new=0)})
    git(project.path, "checkout", "-qb", "topic", base)
    commit(project, {"lib.py": lib("change", new=0)})
    done = ci("--base", "main")
    assert (done.code, done.results["compared_with"]) == (1, base)
    assert "no such commit" in ci("--base", "mian").stderr


def test_without_trying_the_nearest_ancestor_stands_in(project, ci, base):
    ci("--out", "out")
    later = [commit(project, {}), commit(project, {})][-1]
    commit(project, {"lib.py": lib("change")})
    done = ci("--base", later, "--history", "out", "--no-try-base")
    assert (done.code, done.results["compared_with"], len(ci.ledger)) == (0, base, 3)
    assert "2 commits behind" in done.caveats
    done = ci("--base", later, "--no-try-base")
    assert done.code == 1 and "`try-base` is off" in done.caveats


@pytest.mark.parametrize(("requirements", "tries"), [("", True), ("triton==2", False)])
def test_a_stored_result_is_out_of_date_unless_the_change_moved_the_package(
    project, ci, base, tmp_path, requirements, tries
):
    install_fake_package(tmp_path / "site", "triton", "1")
    ci("--out", "out", env={"PYTHONPATH": tmp_path / "site"})
    install_fake_package(tmp_path / "site", "triton", "2")
    commit(project, {"lib.py": lib("change"), "pins.txt": requirements})
    done = ci("--base", base, "--history", "out", env={"PYTHONPATH": tmp_path / "site"})
    assert (done.code, "base old" in ci.ledger) == (0, tries), done


def test_one_failing_test_is_no_excuse_for_another(project, ci):
    suite = "import lib\nseen = []\ndef test_a():\n seen.append(1)\n assert 0\n"
    suite += "def test_b():\n if seen or not lib.NEW: raise KeyError('scale')"
    base = commit(project, {"test_a.py": suite, "lib.py": lib("base")})
    commit(project, {"test_a.py": suite.replace("seen.append(1)", "pass"), "lib.py": lib("change", new=0)})
    assert [test["new"] for test in ci("--base", base).results["tests"]] == [False, True]


def test_a_failure_after_others_runs_after_them_on_the_base(project, ci):
    base = commit(
        project, {"test_a.py": "seen = []\ndef test_a(): seen.append(1)\ndef test_b(): assert not seen"}
    )
    commit(project, {"README": ""})
    done = ci("--base", base)
    assert done.code == 0 and done.test("test_b")["on_base"]["attempts"] == ["failed", "failed"], done


def test_a_hang_needs_one_attempt(project, ci):
    base = commit(project, {"test_a.py": "import time\ndef test_a(): pass\ndef test_b(): time.sleep(99)"})
    done = ci("--base", base, "--timeout", 1)
    assert (done.code, done.test("test_b")["on_base"]["attempts"]) == (0, ["timeout"])


@pytest.mark.parametrize("how", ["PYTHONPATH", "editable", "by path", "installed"])
def test_the_base_never_goes_by_the_changes_files(project, ci, tmp_path, how):
    source, site, env = project.path / "src", tmp_path / "site", {}
    opening = f"import sys; sys.path.insert(0, {str(source)!r})" * (how == "by path")
    base = commit(project, {"test_a.py": opening + SUITE, "src/lib.py": lib("base", old=1)})
    commit(project, {"src/lib.py": lib("change")})
    site.mkdir()
    env["PYTHONPATH"] = source if how == "PYTHONPATH" else site
    if how == "editable":
        (site / "sitecustomize.py").write_text(f"import sys; sys.path.append({str(source)!r})")
    if how == "installed":
        install_fake_package(site, "lib", "1")
        (site / "lib.py").write_text(lib("change"))
        (site / "lib.dist-info/direct_url.json").write_text(
            json.dumps({"url": project.path.as_uri(), "dir_info": {}})
        )
    done = ci("--base", base, env=env)
    why = {
        "by path": "read the checkout's own files (src/lib.py)",
        "installed": "installed from this checkout",
    }
    assert done.code == 1 and why.get(how, "passes on the base") in done.stdout, done


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ({}, {"env": {"BREAK": "1"}}, "passes on the base"),
        ({"env": {"BREAK": "1"}}, {"env": {"BREAK": "1"}, "image": "rocm:8"}, "the change alters the image"),
        ({"env": {"BREAK": "1"}}, {"env": {"BREAK": "1"}, "setup": "true"}, "the change alters `setup`"),
        ({"build": "echo error: no; false"}, {"env": {"BREAK": "1"}}, "The build failed"),
        ({}, {"env": {"BREAK": "1"}, "install": "true"}, "would share its Python's packages"),
    ],
)
def test_the_base_has_its_own_config_or_is_not_tried(project, ci, before, after, words):
    configure(project, {"unit": {"pytest": ""}}, workers=1, **before)
    base = commit(
        project,
        {"test_a.py": "import os\ndef test_a(): pass\ndef test_b(): assert 'BREAK' not in os.environ"},
    )
    commit(configure(project, {"unit": {"pytest": ""}}, workers=1, **after), {})
    done = ci("--base", base)
    assert done.code == 1 and words in done.stdout, done


def test_the_base_has_an_environment_caches_and_submodules_of_its_own(project, ci, tmp_path):
    inner = type(project)(tmp_path / "kernels")
    commit(inner, {"lib.py": lib("base")})
    install = 'cp kernels/lib.py "$(python -c "import site; print(site.getsitepackages()[0])")"'
    configure(
        project,
        {"unit": {"pytest": "test_a.py"}},
        workers=1,
        install=install,
        env={"TRITON_CACHE_DIR": str(tmp_path / "jit")},
    )
    commit(project, {"test_a.py": SUITE + "note(os.environ['TRITON_CACHE_DIR'])"})
    git(project.path, "submodule", "-q", "add", inner.path, "kernels")
    base = commit(project, {})
    commit(inner, {"lib.py": lib("change", new=0)})
    git(project.path / "kernels", "pull", "-q")
    commit(project, {})
    done = ci("--base", base, python=None)
    assert [test.get("new") for test in done.results["tests"]] == [False, True, None], done
    assert {one.split()[0] for one in ci.ledger if str(tmp_path / "jit") in one} == {"change"}


@pytest.mark.parametrize("how", ["wheel", "compiled wheel", "compiled editable"])
def test_a_copy_of_the_change_is_no_base_wherever_it_came_from(project, ci, tmp_path, how):
    site, suite = tmp_path / "site", "import kernels\ndef test_a(): pass\ndef test_b(): assert kernels.NEW"
    files = {"kernels/__init__.py": lib("change", new=0)}
    base = commit(project, {"test_a.py": suite, "src/kernels/__init__.py": lib("base")})
    own = {f"src/{name}": text for name, text in files.items() if "editable" not in how}
    changed = commit(project, own)
    if "compiled" in how:
        base, files["kernels/_c.so"] = changed, ""
        commit(project, {"src/c.hip": ""})
    if "editable" in how:
        install_fake_package(site, "ops", "1")
        origin = {"url": project.path.as_uri(), "dir_info": {"editable": True}}
        files |= {
            "ops.dist-info/direct_url.json": json.dumps(origin),
            "ops.dist-info/RECORD": "kernels/_c.so,,",
        }
    project.write({site / name: text for name, text in files.items()})
    done = ci("--base", base, env={"PYTHONPATH": site})
    assert done.code == 1 and "its tests would import" in done.caveats, done


@pytest.mark.parametrize("name", ["lib.py", "made.hip"])
def test_cached_bytecode_and_generated_kernels_are_the_changes_files_too(project, ci, tmp_path, name):
    folder = project.path / "build"
    use = "import lib; assert lib.NEW" if name == "lib.py" else f"assert open('{folder / name}').read() == ''"
    suite = f"import sys; sys.path.append('{folder}')\ndef test_a(): pass\ndef test_b(): {use}"
    base = commit(project, {"test_a.py": suite})
    commit(project, {f"build/{name}": lib("change", new=0)})
    done = ci("--base", base, env={"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": tmp_path / "pyc"})
    assert done.code == 1 and "read the checkout's own files" in done.caveats, done


@pytest.mark.parametrize(
    ("script", "code", "words"),
    [("touch made", 1, "passes on the base"), ("false", 1, "is red there"), ("true", 0, "")],
)
def test_a_command_that_a_stage_needs_runs_on_the_base_too(project, ci, script, code, words):
    configure(project, {"make": "sh make.sh", "check": {"run": "cat made", "needs": "make"}})
    base = commit(project, {"make.sh": script})
    commit(project, {"make.sh": "touch other"})
    done = ci("--base", base)
    assert done.code == code and words in done.stdout, done


def test_the_base_does_not_share_programs_that_are_built_outside_the_checkout(project, ci, tmp_path):
    program = tmp_path / "a.sh"
    configure(
        project, {"unit": {"scripts": str(program)}}, build=f"test -e {program} || cp -p a.sh {program}"
    )
    base = commit(project, {"a.sh": "true"})
    commit(project, {"a.sh": "echo error: wrong sum; false"})
    done = ci("--base", base)
    assert done.code == 1 and f"would share {program}" in done.caveats, done


def test_a_named_file_that_the_base_lacks_does_not_stop_it(project, ci, base):
    commit(project, {"test_b.py": "def test_b(): pass"})
    assert (done := ci("--base", base, "--", "test_a.py", "./test_b.py")).code == 0, done


def test_a_test_that_needs_those_before_it_is_not_old_for_failing_alone(project, ci):
    suite = "import lib\ndef test_a(): lib.fill()\ndef test_b(): assert lib.seen\ndef test_c(): assert 0"
    base = commit(project, {"test_a.py": suite, "lib.py": "seen = []\ndef fill(): seen.append(1)"})
    commit(project, {"lib.py": "seen = []\ndef fill(): pass"})
    done = ci("--base", base)
    assert (done.code, done.test("test_b")["new"], done.test("test_c")["new"]) == (1, True, False), done


def test_a_test_that_the_base_lacks_is_not_blamed_on_another_stage(project, ci):
    configure(project, {"unit": {"pytest": ""}, "lint": "echo fine"}, workers=1)
    base = commit(project, {"test_a.py": "def test_a(): pass\ndef test_b(): assert 0"})
    commit(project, {"test_b.py": "def test_c(): assert 0"})
    done = ci("--base", base)
    assert done.code == 1 and "did not run to its end" not in done.caveats, done


def test_what_an_old_failure_held_back_runs_after_all(project, ci):
    configure(project, {"one": {"pytest": "-x"}, "two": {"run": "true", "needs": "one"}}, workers=1)
    base = commit(project, {"test_a.py": SUITE, "lib.py": lib("base")})
    commit(project, {"lib.py": lib("change")})
    done = ci("--base", base)
    assert (done.code, done.totals) == (0, {"passed": 3, "failed": 1}), done


def test_a_native_test_and_a_command_are_tried_too(project, ci, gtest_flags):
    source = (
        "#include <gtest/gtest.h>\nTEST(A, Old) { EXPECT_EQ(1, 2); }\nTEST(A, New) { EXPECT_EQ(1, %d); }\n"
    )
    source += "int main(int n, char** v) { testing::InitGoogleTest(&n, v); return RUN_ALL_TESTS(); }"
    build = f"mkdir -p build; g++ $PWD/a.cc -o build/a {' '.join(map(str, gtest_flags))} -pthread"
    configure(project, {"native": {"gtest": "build/a"}, "lint": "echo error: long line; false"}, build=build)
    base = commit(project, {"a.cc": source % 1})
    commit(project, {"a.cc": source % 3})
    done = ci("--base", base, env=FOUR_GPUS)
    assert [test["new"] for test in done.results["tests"]] == [False, True, False], done


def test_an_old_failure_that_stops_a_command_before_other_tests_is_not_green(project, ci):
    configure(project, {"unit": {"run": "python -m pytest -x --junitxml out.xml", "junit": "out.xml"}})
    commit(project, {"test_a.py": SUITE, "lib.py": lib("before", old=1)})
    ci("--out", "out1")
    base = commit(project, {"lib.py": lib("base")})
    ci("--out", "out2", "--history", "out1")
    commit(project, {"lib.py": lib("change", new=0)})
    done = ci("--base", base, "--history", "out2")
    assert done.code == 1 and "2 tests of unit that ran before did not run" in done.red_problems[0], done


def test_skips_over_the_limit_are_tried_on_the_base(project, ci):
    suite = "import pytest\ndef test_a(): pass\ndef test_b(): %s"
    commit(project, {"test_a.py": suite % "pass"})
    ci("--out", "out")
    base = commit(project, {"test_a.py": suite % "pytest.skip('no')"})
    flags = ("--history", "out", "--max-new-skips", 0)
    mended = commit(project, {"test_a.py": suite % "pass"})
    commit(project, {"test_a.py": suite % "pytest.skip('no')"})
    assert [ci("--base", one, *flags).code for one in (base, mended)] == [0, 1]


@pytest.mark.parametrize(("failures", "outcome", "code"), [(2, "flaky", 0), (9, "failed", 1)])
def test_a_known_flake_gets_further_attempts_and_must_pass(project, ci, tmp_path, failures, outcome, code):
    suite = """
        import os
        def test_a():
            with open(os.environ["LEDGER"], "a") as file:
                file.write("x")
                assert file.tell() > int(os.environ["FAILURES"]), "no answer"
    """
    commit(project, {"test_a.py": suite})
    ci("--out", "out", "--reruns", 1, env={"FAILURES": 1})
    done = ci("--history", "out", env={"FAILURES": failures})
    assert (done.totals, done.code) == ({outcome: 1}, code)


def test_the_base_keeps_to_its_budget(project, ci, tmp_path):
    configure(project, {"unit": "echo error: no; false"}, build="test -e change || sleep 600", base_minutes=1)
    base = commit(project, {})
    commit(project, {"change": ""})
    (tmp_path / "sitecustomize.py").write_text(
        "import time\nreal = time.time\nstart = real()\ntime.time = lambda: start + (real() - start) * 30"
    )
    done = ci("--base", base, env={"PYTHONPATH": tmp_path})
    assert done.code == 1 and "Raise `base-minutes`" in done.caveats, done


def test_a_cause_names_its_commit_or_counts_them(project, ci, base):
    ci("--out", "out1")
    guilty = commit(project, {"lib.py": lib("x", new=0)}, "Fuse the kernels")
    assert f'It broke in {guilty[:7]} by A. Developer: "Fuse the kernels"' in ci("--history", "out1").stdout
    last = [commit(project, {}) for _ in range(4)][-1]
    assert f"one of 5 commits, {base[:7]}..{last[:7]}" in ci("--history", "out1").stdout


def test_deselected_tests_have_not_vanished_and_keep_their_past(project, ci):
    project.write(
        {
            "test_a.py": "import pytest\n@pytest.mark.parametrize('n', range(30))\n"
            "def test_slow(n): assert n\ndef test_a(): pass"
        }
    )
    ci("--out", "out1")
    assert "vanished" not in ci("--out", "out2", "--history", "out1", "--", "-k", "not slow").caveats
    assert ci("--history", "out2").code == 0


def test_explain_finds_a_commit_through_a_submodule_and_a_changed_package(project, ci, tmp_path):
    inner, env = (
        type(project)(tmp_path / "kernels"),
        {"PYTHONPATH": tmp_path / "site", "PYTHONDONTWRITEBYTECODE": 1},
    )
    commit(inner, {"lib.py": lib("good")})
    commit(
        project,
        {
            "test_a.py": "import triton\nfrom kernels import lib\n"
            "def test_a(): assert lib.NEW\ndef test_b(): assert triton.VERSION == '1'"
        },
    )
    git(project.path, "submodule", "-q", "add", inner.path, "kernels")
    good = commit(project, {})
    install_fake_package(tmp_path / "site", "triton", "1")
    ci("--out", "out1", env=env)
    commit(inner, {"lib.py": lib("bad", new=0)})
    git(project.path / "kernels", "pull", "-q")
    bump, _ = commit(project, {}), commit(project, {})
    install_fake_package(tmp_path / "site", "triton", "2")
    ci("--out", "out2", "--history", "out1", env=env)
    a, b = (
        project.cli("explain", "out2", "--test", f"test_a.py::test_{name}", "--good", good, env=env)
        for name in "ab"
    )
    assert (a.code, b.code) == (0, 0) and bump in a.stdout and "Changed: triton from 1 to 2" in b.stdout, (
        a,
        b,
    )


MADE = {"make": "touch made", "check": {"run": "cat made", "needs": "make"}}


@pytest.mark.parametrize("stages", [{"check": "cat made"}, {"build": "true", "check": "cat made"}])
def test_the_base_runs_a_needed_command_that_the_change_has_dropped(project, ci, stages):
    configure(project, MADE)
    base = commit(project, {})
    configure(project, stages)
    commit(project, {})
    done = ci("--base", base)
    assert done.code == 1 and "passes on the base" in done.stdout, done


@pytest.mark.parametrize(("script", "code"), [("touch made", 1), ("true", 0)])
def test_a_stage_with_its_own_install_gets_what_it_needs_on_the_base(project, ci, script, code):
    own = {**MADE["check"], "own-job": True, "install": "true"}
    configure(project, {"make": "sh make.sh", "check": own})
    base = commit(project, {"make.sh": script})
    commit(project, {"make.sh": "touch other"})
    assert (done := ci("--base", base)).code == code, done


def test_one_stages_install_does_not_break_another_stage_on_the_base(project, ci):
    basics, install = {"run": "test ! -e clash"}, "touch clash"
    configure(project, {"basics": basics, "models": {"run": "true", "own-job": True, "install": install}})
    base = commit(project, {})
    configure(project, {"basics": basics, "models": "true"}, install=install)
    commit(project, {})
    done = ci("--base", base, python=None)
    assert done.code == 1 and "the `install` of the stage models" in done.caveats, done
