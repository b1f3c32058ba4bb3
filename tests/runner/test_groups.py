"""Tests that must run in one process never pass merely because a retry or a sick card has them run alone."""

import shutil

import pytest

from support.builds import FOUR_GPUS, configure
from support.processes import wait_until
from support.repositories import commit

CRASHES = "[{name: crashes, outcome: crashed, tolerate: true}]"
STEPS = """
import os, pytest
def first_time():
    return not os.path.exists("tried") and not open("tried", "w").close()
@pytest.fixture(scope="module")
def blocks(): return []
@pytest.fixture
def checked(blocks): assert not blocks
def test_allocate(blocks): blocks.append(1)
"""


def run(project, steps):
    project.write({"test_a.py": STEPS + steps})
    return project.cli("test", "--workers", 2, "--", "--reruns", 1, "--dist", "loadfile")


@pytest.mark.parametrize(
    "step", ["(blocks): assert not blocks", "(blocks): blocks and os.abort()", "(checked): pass"]
)
def test_a_step_that_always_finds_a_leak_stays_red(project, step):
    done = run(project, f"def test_no_leak{step}")
    assert (done.blocking, len(done.test("no_leak")["attempts"])) == ({"test_no_leak"}, 2), done
    assert len(done.test("allocate")["attempts"]) == 1
    assert project.cli("rerun", "rocm-ci-results").blocking == {"test_no_leak"}


@pytest.mark.parametrize("fault", ["assert not first_time()", "first_time() and os.abort()"])
def test_a_step_that_depends_on_a_flaky_one_still_runs(project, fault):
    steps = f"def test_grow(blocks): {fault}; blocks.append(2)\ndef test_use(blocks): assert blocks == [1, 2]"
    assert list(run(project, steps).outcomes.values()) == ["passed", "flaky", "passed"]


@pytest.mark.parametrize("mark", ["@group", ""], ids=["of the group", "between its tests"])
def test_after_a_tolerated_crash_the_rest_of_a_group_still_follows_its_earlier_tests(project, mark):
    source = f"""
import os, pytest
group, blocks = pytest.mark.xdist_group("pool"), []
@group
def test_allocate(): blocks.append(1)
{mark}
def test_crashes(): os.abort()
@group
def test_use(): assert blocks == [1]
@group
def test_no_leak(): assert not blocks
"""
    project.write({"test_a.py": source, "rules.yml": CRASHES})
    done = project.cli("test", "--workers", 2, "--rules", "rules.yml")
    assert done.blocking == {"test_no_leak"}, done
    assert [len(test["attempts"]) for test in done.results["tests"]] == [1] * 4


@pytest.mark.parametrize("fault", ["os.abort()", "pytest.fail()", "pytest.skip()"])
def test_a_group_that_had_to_go_on_without_a_test_that_passed_is_red(project, fault):
    steps = f"""
def test_only_once(): first_time() or {fault}
def test_crashes(): os.abort()
def test_last(blocks): assert blocks
"""
    rules = "[{name: crashes, test: test_a.py::test_crashes, tolerate: true}]"
    project.write({"test_a.py": STEPS + steps, "rules.yml": rules})
    done = project.cli("test", "--rules", "rules.yml", "--", "--dist", "loadfile")
    assert (done.code, done.blocking, done.outcomes["test_a.py::test_last"]) == (1, set(), "passed"), done
    assert "test_a.py::test_only_once had to run again" in done.stdout


def test_a_killed_run_remembers_that_a_group_went_on_without_a_test(project):
    steps = """
def test_only_once(): first_time() or os.abort()
def test_crashes(): os.abort()
def test_last(): pass
"""
    waits = """
import os, time
def test_waits():
    if not os.path.exists("waited"): open("waited", "w").close(); time.sleep(60)
"""
    rules = "[{name: crashes, test: test_a.py::test_crashes, tolerate: true}]"
    project.write({"test_a.py": STEPS + steps, "test_b.py": waits, "rules.yml": rules})
    running = project.start("test", "--workers", 1, "--rules", "rules.yml", "--", "--dist", "loadfile")
    wait_until((project.path / "waited").exists)
    running.kill()
    project.finish(running)
    done = project.cli("rerun")
    assert done.blocking == {"test_only_once"}, done  # The problem makes it run everything again.


def test_an_earlier_test_that_fails_now_and_then_costs_a_group_only_further_starts(project):
    steps = """
def test_fails_every_other_time(blocks):
    with open("runs", "a") as runs: runs.write("."); assert runs.tell() % 2
    blocks.append(2)
@pytest.mark.parametrize("time", range(6))
def test_crashes(time): os.abort()
def test_last(blocks): assert blocks == [1, 2]
"""
    project.write({"test_a.py": STEPS + steps, "rules.yml": CRASHES})
    done = project.cli("test", "--rules", "rules.yml", "--", "--dist", "loadfile")
    assert (done.code, done.totals) == (0, {"passed": 3, "crashed": 6}), done


@pytest.mark.parametrize("first", ["os.abort()", "pass"])
def test_no_later_test_overtakes_the_rest_of_a_group(project, first):
    group = "import os, pytest\n@pytest.mark.xdist_group('g')\n"
    project.write(
        {
            "test_a.py": f"{group}def test_first(): {first}\n{group}def test_crashes(): os.abort()",
            "test_b.py": f"{group}def test_leaks(): open('junk', 'w').close()",
            "test_c.py": "import os\ndef test_clean(): assert not os.path.exists('junk')",
            "rules.yml": CRASHES,
        }
    )
    for isolate in ("worker", "file"):
        (project.path / "junk").unlink(missing_ok=True)
        done = project.cli("test", "--workers", 1, "--isolate", isolate, "--rules", "rules.yml")
        assert done.blocking == {"test_clean"}, done


def test_a_crash_in_a_ctest_chain_repeats_nothing_and_keeps_the_workers_files(project, tool):
    entries = """
add_test(a sh -c [[echo x >> db; touch "$TMPDIR/made"]])
add_test(b sh -c [[kill -SEGV $$]])
add_test(c sh -c [[test $(wc -l < db) = 1 -a -e "$TMPDIR/made"]])
set_tests_properties(b PROPERTIES DEPENDS a)
set_tests_properties(c PROPERTIES DEPENDS b)
"""
    tool("ctest")
    configure(project, {"native": {"ctest": "build"}}).write({"build/CTestTestfile.cmake": entries})
    assert project.cli("run", env=FOUR_GPUS).outcomes == {"a": "passed", "b": "crashed", "c": "passed"}


def test_fail_on_flaky_is_honoured(project):
    project.write({"test_a.py": STEPS + "def test_once(): assert not first_time()"})
    done = project.cli("test", "--", "--reruns", 1, "--fail-on-flaky", "test_a.py")
    assert (done.code, done.outcomes["test_a.py::test_once"]) == (1, "flaky")


# Each card in SICK lists no group. Any other is slower to list, so that it would not be heard first.
LEAKS = """
import os, time, pytest
if os.environ["ROCR_VISIBLE_DEVICES"] not in os.environ["SICK"]:
    pytestmark = pytest.mark.xdist_group("pool")
    time.sleep(0.5)
blocks = []
def test_allocate(): blocks.append(1)
@pytest.mark.parametrize("pool", [object()], ids={ids})
def test_no_leak(pool): assert not blocks or not globals().get("pytestmark")
def test_last(): pass
"""


@pytest.fixture
def on_cards(project):
    def run(*command, cards, sick):
        return project.cli(*command, env={**FOUR_GPUS, "ROCR_VISIBLE_DEVICES": cards, "SICK": sick})

    project.write({"test_a.py": LEAKS.format(ids=None)})
    return run


def red_problems(done):
    return [one["code"] for one in done.results["problems"] if one["red"]]


def test_a_rerun_of_one_test_takes_its_group_from_the_card_that_lists_it(on_cards):
    assert on_cards("test", cards="1", sick="0").blocking == {"test_no_leak[pool0]"}
    done = on_cards("rerun", cards="0,1", sick="0")
    assert (done.blocking, red_problems(done)) == ({"test_no_leak[pool0]"}, []), done


def test_a_rerun_whose_only_card_lists_no_group_stays_red(on_cards):
    assert on_cards("test", cards="1", sick="0").code == 1
    for _ in range(2):
        done = on_cards("rerun", cards="0", sick="0")
        assert done.code and red_problems(done) == ["collection"], done


@pytest.mark.parametrize("cards", ["1", "0,1"])
def test_a_rerun_that_first_learns_of_a_group_does_not_accept_its_earlier_passes(project, on_cards, cards):
    check = "assert os.path.exists('mended')"
    project.write({"test_b.py": f"import os\ndef test_b(): {check}\ndef test_c(): {check}"})
    assert on_cards("test", cards="0", sick="0").blocking == {"test_b", "test_c"}
    project.write({"mended": ""})
    done = on_cards("rerun", cards=cards, sick="0")
    assert (done.blocking, red_problems(done)) in [({"test_no_leak[pool0]"}, []), (set(), ["collection"])], (
        done
    )


@pytest.mark.parametrize("ids", [None, "repr"])
def test_a_group_that_only_a_later_card_lists_is_never_green(project, on_cards, ids):
    project.write({"test_a.py": LEAKS.format(ids=ids)})
    done = on_cards("test", cards="0,1", sick="0")
    assert done.code and (done.blocking or red_problems(done) == ["collection"]), done


def test_a_rerun_is_held_to_the_group_that_only_a_later_card_listed(on_cards):
    assert on_cards("test", cards="0,1", sick="0").code
    assert red_problems(on_cards("rerun", cards="0", sick="0")) == ["collection"]


def test_a_rerun_may_not_list_another_test_in_place_of_one_of_the_group(project, on_cards):
    source = """
import os, pytest
blocks = []
@pytest.mark.parametrize("on", ["cpu" if os.environ["ROCR_VISIBLE_DEVICES"] == os.environ["SICK"] else "gpu"])
def test_allocate(on): blocks.append(on)
def test_no_leak(): assert "gpu" not in blocks
"""
    project.write({"test_a.py": source})
    assert on_cards("test", "--", "--dist", "loadfile", cards="1", sick="0").blocking == {"test_no_leak"}
    assert red_problems(on_cards("rerun", cards="0", sick="0")) == ["collection"]


@pytest.mark.parametrize("slower", ["not in", "in"])
def test_of_two_lists_of_the_same_tests_the_one_with_more_groups_is_taken(project, on_cards, slower):
    waits = f"if os.environ['ROCR_VISIBLE_DEVICES'] {slower} os.environ['SICK']: time.sleep(1)"
    other = f"import os, time, pytest\n{waits}\n@pytest.mark.xdist_group('b')\ndef test_b(): pass"
    project.write({"test_b.py": other})
    done = on_cards("test", cards="0,1", sick="0")
    assert red_problems(done) == [], done


def test_a_group_with_no_chosen_test_is_no_problem(project, on_cards):
    project.write({"test_b.py": "def test_b(): pass\ndef test_c(): pass"})
    assert on_cards("test", "--test", "test_b.py", cards="0,1", sick="0").code == 0


def test_cards_may_give_the_same_group_different_names(project, on_cards):
    mark = "pytestmark = pytest.mark.xdist_group(os.environ['ROCR_VISIBLE_DEVICES'])"
    tests = "@pytest.mark.parametrize('n', [os.getpid(), os.getpid() + 1])\ndef test_a(n): pass"
    project.write({"test_a.py": f"import os, pytest\n{mark}\n{tests}"})
    done = on_cards("test", cards="0,1", sick="")
    assert (done.code, done.totals) == (0, {"passed": 2}), done


def test_a_rerun_after_an_edit_may_have_smaller_groups(project, on_cards):
    commit(project, {})
    assert on_cards("test", cards="1", sick="0").code == 1
    project.write({"test_a.py": LEAKS.format(ids=None).replace("xdist_group", "slow")})
    assert red_problems(on_cards("rerun", cards="1", sick="0")) == []


def test_a_group_with_a_test_that_a_rule_skips_leaves_nothing_to_rerun(project):
    rules = "[{name: slow, test: test_a.py::test_last, skip: true}]"
    project.write({"test_a.py": STEPS + "def test_last(): pass", "rules.yml": rules})
    assert project.cli("test", "--rules", "rules.yml", "--", "--dist", "loadfile").totals["skipped"] == 1
    assert len(project.cli("rerun").test("allocate")["attempts"]) == 1


def test_a_rerun_tells_groups_apart_whose_ids_differ_only_in_digits(project, on_cards):
    source = """
import os, pytest
def marks(name):
    is_hidden = name == "f16" and os.environ["ROCR_VISIBLE_DEVICES"] == os.environ["SICK"]
    return [] if is_hidden else [pytest.mark.xdist_group(name)]
pytestmark = pytest.mark.parametrize("kind", [pytest.param(one, marks=marks(one)) for one in ("f32", "f16")])
blocks = []
def test_allocate(kind): blocks.append(kind)
def test_no_leak(kind): assert kind == "f32" or kind not in blocks
"""
    project.write({"test_a.py": source})
    assert on_cards("test", cards="1", sick="0").blocking == {"test_no_leak[f16]"}
    assert red_problems(on_cards("rerun", cards="0", sick="0")) == ["collection"]


def test_a_group_of_cases_that_each_process_numbers_otherwise_is_the_same_group(project, on_cards):
    source = """
import dataclasses, os, pytest
Op = dataclasses.make_dataclass("Op", ["size"])
sizes = range(6)[:: 1 if os.environ["ROCR_VISIBLE_DEVICES"] == "0" else -1]
big = [pytest.mark.xdist_group("big")]
@pytest.mark.parametrize("op", [pytest.param(Op(size), marks=big * (size > 3)) for size in sizes])
def test_op(op): assert op.size != 5 or os.environ["SICK"]
"""
    project.write({"test_a.py": source})
    done = on_cards("test", cards="0,1", sick="")
    assert (len(done.blocking), red_problems(done)) == (1, []), done
    for cards in "01":
        shutil.copytree(project.path / "rocm-ci-results", project.path / cards)
        assert on_cards("rerun", cards, "--out", cards, cards=cards, sick="2").code == 0


# A sick card's list is as long as the other's, so it stays in use.
OTHER_CASE = """
import os, pytest
sick, group = os.environ["ROCR_VISIBLE_DEVICES"] == os.environ["SICK"], pytest.mark.xdist_group("gpu")
blocks = []
@group
def test_begin(): blocks.append("begun")
@pytest.mark.parametrize("on", ["cpu" if sick else pytest.param("gpu", marks=group)])
def test_allocate(on): assert on == "cpu" or blocks == ["begun"]; blocks.append(on)
@group
def test_no_leak(): assert "gpu" not in blocks
"""


@pytest.mark.parametrize("sick", "01")
def test_a_group_leaves_a_card_that_lacks_one_of_its_tests(project, on_cards, sick):
    slow = "import os, time\ndef test_slow(): time.sleep(2); assert os.path.exists('mended')"
    project.write({"test_0.py": slow, "test_a.py": OTHER_CASE})
    done = on_cards("test", cards="0,1", sick=sick)
    assert (done.blocking, red_problems(done)) == ({"test_slow", "test_no_leak"}, []), done
    project.write({"mended": ""})
    again = on_cards("rerun", cards="0,1", sick=sick)
    assert (again.blocking, red_problems(again)) == ({"test_no_leak"}, []), again


def test_a_rerun_may_give_a_group_numbers_of_another_sign_and_size(project, on_cards):
    source = """
import os, pytest
mended = os.path.exists("mended")
@pytest.mark.parametrize(("x", "y"), [(0.5, -3) if mended else (-0.25, 1e-07)])
def test_x(x, y): pass
def test_mended(): assert mended
"""
    project.write({"test_a.py": source})
    assert on_cards("test", "--", "--dist", "loadfile", cards="1", sick="0").blocking == {"test_mended"}
    project.write({"mended": ""})
    assert on_cards("rerun", cards="1", sick="0").code == 0
