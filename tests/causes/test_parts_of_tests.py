"""A failure in another part of a test is another failure, though its words are the same."""

import subprocess
import sys

import pytest

from support.builds import configure

GTEST = """
#include <gtest/gtest.h>
static void Check(const std::string& name) { EXPECT_TRUE(name != getenv("BAD")); }
TEST(Ops, Gemm) { Check("gemm"); }
TEST(Ops, Conv) { Check("conv"); }
"""
CATCH2 = """
#include <catch2/catch_test_macros.hpp>
static void Check(const std::string& name) { bool ok = name != getenv("BAD"); CHECK(ok); }
static void Both() { SECTION("gemm") { Check("gemm"); } SECTION("conv") { Check("conv"); } }
TEST_CASE("one") { Both(); }
TEST_CASE("several") { SECTION("old") { CHECK(1 == 2); } Both(); }
TEST_CASE("often") { CHECK(1 == 2); Check(getenv("BAD")); Check("conv"); }
"""
LIT = """
import lit.formats
config.name, config.suffixes, config.test_format = "kernels", [".mlir"], lit.formats.ShTest()
"""
CHECK = """test $1 != $BAD || { echo "a.mlir:4:9: error: CHECK: expected string not found"; exit 1; }"""


@pytest.fixture
def compare(project):
    def run(stages):
        """Which tests are new when nothing has changed, and which when the other part fails."""
        found = []
        for bad, flags in [
            ("gemm", ["--out", "main"]),
            *((one, ["--history", "main"]) for one in ("gemm", "conv")),
        ]:
            configure(project, stages, env={"BAD": bad}, reruns=0, workers=1)
            done = project.cli("run", "--python", sys.executable, *flags)
            found.append([test.get("new") for test in done.results["tests"]])
        return found[1:]

    return run


def build(project, source, flags):
    subprocess.run(
        ["g++", "-xc++", "-", "-o", project.path / "unit", *flags], input=source, text=True, check=True
    )


def test_another_test_inside_a_script(project, compare, gtest_flags):
    build(project, GTEST, gtest_flags)
    suite = "import os, pytest\n@pytest.mark.parametrize('op', ['gemm', 'conv'])\n"
    suite += "def test(op):\n    ok = op != os.environ['BAD']\n    assert ok, 'wrong'"
    project.write({"a.sh": "./unit", "b.sh": f"{sys.executable} -m pytest test_a.py", "test_a.py": suite})
    assert compare({"inside": {"scripts": "*.sh"}}) == [[False] * 2, [True] * 2]


def test_another_section_of_catch2_or_one_more_failure(project, compare, gtest_flags):
    build(project, CATCH2, [*gtest_flags[:3], "-lCatch2Main", "-lCatch2"])
    project.write({"a.sh": "./unit one"})
    stages = {"cases": {"catch2": "unit"}, "inside": {"scripts": "a.sh"}, "command": "./unit one"}
    assert compare(stages) == [[False] * 5, [True] * 5]


def test_another_command_of_lit(project, compare, tool):
    tool("lit")
    test = "RUN: sh %S/check.sh gemm\nRUN: sh %S/check.sh conv"
    project.write({"t/lit.cfg.py": LIT, "t/check.sh": CHECK, "t/a.mlir": test})
    assert compare({"mlir": {"lit": "t"}}) == [[False], [True]]
