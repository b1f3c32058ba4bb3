"""Writes one suite for any framework, from a list of test names that say what each test does.

Every framework's tests call `act`, and a framework that lists its tests on a card calls `list` for them.
"""

import shutil
import subprocess
import sys
from functools import cache

from support.builds import FOUR_GPUS, bazel_environment, bazel_workspace, configure, write_program
from support.project import ROOT

# Its arguments are a test's name, and the process that a crash takes down. Status 77 is a skip.
ACT = """#!/bin/sh
cd "$(dirname "$0")"
echo "$1" >> ran
test -e mended && exit 0
test -e "skips_on_$ROCR_VISIBLE_DEVICES" && { echo "$1" >> skipped; echo "no device"; exit 77; }
# A healthy card waits for the sick one, or it might take every test before that has started.
test -e skips_on_* && timeout 20 sh -c 'until test -e skipped; do sleep 0.05; done'
case $1 in
  crashes*) kill -SEGV "${2:-$$}" ;;
  hangs*) sleep 600 ;;
  fails*) echo "error: $1 went wrong"; exit 1 ;;
esac
"""
LIST = """#!/bin/sh
cd "$(dirname "$0")"
if test -e "lists_less_on_$ROCR_VISIBLE_DEVICES"; then grep -v fails names; else cat names; fi
"""

PYTEST = """
import os, subprocess, pytest

@pytest.mark.parametrize("name", subprocess.check_output("./list", text=True).split())
def test(name):
    status = subprocess.call(["./act", name, str(os.getpid())])
    if status == 77:
        pytest.skip("no device")
    assert status == 0, f"{name} went wrong"
"""
NAMES = """
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <string>
#include <vector>

static std::vector<std::string> Names() {
  std::vector<std::string> names;
  FILE *list = popen("./list", "r");
  for (char name[100]; fscanf(list, "%99s", name) == 1;) names.push_back(name);
  pclose(list);
  return names;
}
"""
GOOGLETEST = """
#include <gtest/gtest.h>

struct Suite : testing::TestWithParam<std::string> {};
TEST_P(Suite, Acts) {
  int status = system(("./act " + GetParam() + " " + std::to_string(getpid())).c_str());
  if (WEXITSTATUS(status) == 77) GTEST_SKIP() << "no device";
  EXPECT_EQ(status, 0) << GetParam() << " went wrong";
}
INSTANTIATE_TEST_SUITE_P(All, Suite, testing::ValuesIn(Names()), [](auto info) { return info.param; });
"""
CATCH2 = """
#include <catch2/catch_test_macros.hpp>
#include <catch2/interfaces/catch_interfaces_capture.hpp>

static void Acts() {
  std::string name = Catch::getResultCapture().getCurrentTestName();
  int status = system(("./act " + name + " " + std::to_string(getpid())).c_str());
  if (WEXITSTATUS(status) == 77) SKIP("no device");
  if (status) FAIL(name << " went wrong");
}
static const std::vector<std::string> names = Names();
static const bool registered = [] {
  for (const std::string &name : names) { REGISTER_TEST_CASE(Acts, name); }
  return true;
}();
"""
# It finds its tests when CTest starts, as gtest_discover_tests does in its mode PRE_TEST.
CTEST = """
execute_process(COMMAND "{folder}/list" OUTPUT_VARIABLE names OUTPUT_STRIP_TRAILING_WHITESPACE)
string(REPLACE "\\n" ";" names "${{names}}")
foreach(name ${{names}})
  add_test(${{name}} "{folder}/act" ${{name}})
  set_tests_properties(${{name}} PROPERTIES SKIP_RETURN_CODE 77)
endforeach()
"""
CTEST_OF_A_BINARY = """
add_test(entry "{folder}/suite")
set_tests_properties(entry PROPERTIES WORKING_DIRECTORY "{folder}")
"""
LIT_CONFIG = """
import os, site
site.addsitedir(os.path.dirname(__file__))
import skipping
config.name, config.suffixes, config.test_format = "suite", [".test"], skipping.Format()
"""
# A shell test of lit cannot skip once it has begun.
LIT_FORMAT = """
import lit.formats, lit.Test

class Format(lit.formats.ShTest):
    def execute(self, test, config):
        result = super().execute(test, config)
        return lit.Test.Result(lit.Test.UNSUPPORTED, "no device") if "Code: 77" in result.output else result
"""
# It writes each case as soon as it has ended, so that those before a crash are reported.
COMMAND = """
status=0
for name in $(./list); do
  failure=
  output=$(./act $name $$) || { status=1; failure="<failure message='$output'/>"; }
  echo "<testsuite><testcase name='$name'>$failure</testcase></testsuite>" > $name.xml
done
exit $status
"""


class Suite:
    """A project with one stage of a framework. `request` is pytest's, for the fixtures that find tools."""

    def __init__(self, request, project, framework, names, **keys):
        self.project, self.names, self.env = project, names, dict(FOUR_GPUS)
        self.fixture = request.getfixturevalue
        self.session_folder = self.fixture("tmp_path_factory").getbasetemp()
        project.write({"names": "\n".join(names), "ran": ""})
        write_program(project.path / "act", ACT)
        write_program(project.path / "list", LIST)
        configure(project, {"suite": (ADAPTERS | VARIANTS)[framework](self) | keys})

    def cli(self, *args):
        return self.project.cli(*args, env=self.env)

    def run(self, *args):
        return self.cli("run", "--python", sys.executable, *args)

    def take_ran(self):
        """The names of the tests that have run since the last call, once for each time."""
        ran = sorted((self.project.path / "ran").read_text().split())
        self.project.write({"ran": ""})
        return ran

    def results(self, run):
        """The entries of results.json by the tests' names. Any other entry keeps its id."""
        entries = [
            (next((name for name in self.names if name in test["id"]), test["id"]), test)
            for test in run.results["tests"]
        ]
        assert len(dict(entries)) == len(entries), run
        return dict(entries)

    def outcomes(self, run):
        return {name: test["outcome"] for name, test in self.results(run).items()}


def _pytest(suite):
    suite.project.write({"test_suite.py": PYTEST})
    return {"pytest": "test_suite.py"}


def _command(suite):
    return {"run": COMMAND, "junit": "*.xml"}


@cache
def _compiled(binary, source, compiler, flags):
    subprocess.run(
        [compiler, "-xc++", "-", "-o", binary, *flags], input=NAMES + source, text=True, check=True
    )
    return binary


def _binary(suite, framework, source, flags):
    binary, compiler = suite.session_folder / f"suite-of-{framework}", suite.fixture("tool")("g++")
    (suite.project.path / "suite").symlink_to(_compiled(binary, source, compiler, tuple(flags)))
    return {framework: "suite"}


def _gtest(suite):
    return _binary(suite, "gtest", GOOGLETEST, suite.fixture("gtest_flags"))


def _catch2(suite):
    return _binary(suite, "catch2", CATCH2, [*suite.fixture("gtest_flags")[:3], "-lCatch2Main", "-lCatch2"])


def _ctest(suite, entries=CTEST):
    suite.env["PATH"] = f"{suite.project.environment()['PATH']}:{suite.fixture('tool')('ctest').parent}"
    suite.project.write({"build/CTestTestfile.cmake": entries.format(folder=suite.project.path)})
    return {"ctest": "build"}


def _ctest_cases(suite):
    _gtest(suite)
    return _ctest(suite, CTEST_OF_A_BINARY) | {"cases": True}


def _scripts(suite):
    suite.project.write({f"each/{name}.sh": f"exec ./act {name}" for name in suite.names})
    return {"scripts": "each/*.sh", "skip-code": 77}


def _lit(suite):
    suite.fixture("tool")("lit")
    tests = {f"each/{name}.test": f"RUN: {suite.project.path}/act {name}" for name in suite.names}
    suite.project.write({"each/lit.cfg.py": LIT_CONFIG, "each/skipping.py": LIT_FORMAT, **tests})
    return {"lit": "each"}


def _bazel(suite):
    folder = suite.project.path
    suite.env = bazel_environment(suite.fixture("tool"), folder.parent / "bazel")
    # Outside the sandbox, where they can write to `ran`, and never from Bazel's cache.
    targets = {name: {"script": f"exec {folder}/act {name}", "tags": ["local"]} for name in suite.names}
    bazel_workspace(suite.project, targets)
    return {"bazel": "--nocache_test_results //..."}


@cache
def _package_with_the_toy(session_folder):
    """A copy of rocm-ci that differs by one line of the registry."""
    folder = session_folder / "with-the-toy"
    shutil.copytree(ROOT / "scripts/rocm_ci", folder / "rocm_ci")
    shutil.copy(ROOT / "tests/support/toy_framework.py", folder / "rocm_ci/frameworks/toy.py")
    with (folder / "rocm_ci/frameworks/registry.py").open("a") as registry:
        registry.write('_register("rocm_ci.frameworks.toy")\n')
    return folder


def _toy(suite):
    suite.env["PYTHONPATH"] = _package_with_the_toy(suite.session_folder)
    return {"toy": "names", "toy-command": "./act"}


# Each writes the framework's files, and returns its stage's keys.
ADAPTERS = {
    "pytest": _pytest,
    "run": _command,
    "gtest": _gtest,
    "catch2": _catch2,
    "ctest": _ctest,
    "lit": _lit,
    "scripts": _scripts,
    "bazel": _bazel,
    "toy": _toy,
}
# Other ways to use a framework, which must keep its guarantees. Each name begins with the framework's.
VARIANTS = {"ctest-cases": _ctest_cases}
