"""Ranks in step, and tests that start their own."""

import subprocess
import sys

import pytest

from support.builds import FOUR_GPUS, configure

IN_STEP = """
import os, pathlib, time, pytest
RANK, FAULT = int(os.environ["RANK"]), os.environ["FAULT"]
def all_reduce(step):
    pathlib.Path(f"at-{step}-{RANK}").touch()
    while len(list(pathlib.Path().glob(f"at-{step}-*"))) < int(os.environ["WORLD_SIZE"]): time.sleep(0.01)
def stuck_kernel(): time.sleep(100)
@pytest.mark.parametrize("n", range(4 + (FAULT == "more" and RANK)))
def test_reduce(n):
    if (n, RANK) == (2, 1): exec(os.environ["ACT"])
    all_reduce(n)
    assert (n, RANK, FAULT) != (2, 1, "after")
"""
SPAWNS = """
import ctypes, multiprocessing, os, socket, time, pytest
def faulting_kernel(): ctypes.string_at(0)
def stuck_kernel(): time.sleep(100)
def main(rank, peer, fault):
    if rank == 2: globals()[fault]()
    if fault == "stuck_kernel": peer.recv()
@pytest.mark.parametrize("fault", ["faulting_kernel", "stuck_kernel"])
def test_spawns(fault):
    spawn = multiprocessing.get_context("spawn")
    ends = spawn.Pipe()
    ranks = [spawn.Process(target=main, args=(rank, ends[0], fault)) for rank in range(3)]
    for rank in ranks: rank.start()
    for rank in ranks: rank.join()
    assert not any(rank.exitcode for rank in ranks)
"""


def run(project, python=sys.executable, timeout=60, **env):
    configure(project, {"ranks": {"pytest": ".", "ranks": 2, "timeout": timeout}})
    return project.cli("run", "--python", python, env={**FOUR_GPUS, "FAULT": "", "ACT": "", **env})


@pytest.mark.parametrize(
    ("env", "outcome"),
    [
        ({"FAULT": "after"}, "failed"),
        ({"ACT": "os.abort()"}, "crashed"),
        pytest.param({"ACT": "stuck_kernel()", "timeout": 3}, "timeout", marks=pytest.mark.full),
        pytest.param({"ACT": "os._exit(0)"}, "crashed", marks=pytest.mark.full),
        pytest.param({"ACT": "assert 0"}, "failed", marks=pytest.mark.full),
        pytest.param({"ACT": "pytest.skip('not here')"}, "error", marks=pytest.mark.full),
        pytest.param({"ACT": "pytest.xfail('known')"}, "error", marks=pytest.mark.full),
    ],
)
def test_one_ranks_fault_costs_one_test_and_names_it(project, env, outcome):
    done = run(project.write({"test_a.py": IN_STEP}), **env)
    assert (done.totals, done.red_problems) == ({"passed": 3, outcome: 1}, []), done
    [attempt] = done.test("[2]")["attempts"]
    assert "rank 1" in attempt["message"].lower() and len(attempt["devices"]) == 2
    if outcome == "timeout":  # The process that started the ranks only waits for them.
        assert done.log("[2]").index("stuck_kernel (") < done.log("[2]").index("launch_ranks (")


@pytest.mark.parametrize(
    ("other", "rule"),
    [("time.sleep(1); os.abort()", "outcome: crashed"), ("time.sleep(100)", "message: known")],
)
def test_a_rule_for_one_ranks_fault_hides_no_other_ranks(project, other, rule):
    source = f"""
        import os, time, pytest
        def test_fine(): pass
        def test_two():
            if os.environ["RANK"] == "0": pytest.fail("known")
            {other}
    """
    rules = f"- {{name: k, tolerate: true, test: test_a.py, {rule}}}"
    done = run(project.write({"test_a.py": source, ".github/known-issues.yml": rules}))
    assert (done.code, done.blocking) == (1, {"test_two"}), done


@pytest.mark.full
def test_ranks_that_collect_differently_are_red(project):
    done = run(project.write({"test_a.py": IN_STEP}), FAULT="more")
    assert "4 on rank 0, 5 on rank 1" in done.red_problems[0]


@pytest.mark.full
def test_a_tests_own_children_give_the_cause(project):
    done = project.write({"test_a.py": SPAWNS}).cli("test", "--workers", 1, "--timeout", 6)
    assert [test["cause"].split(" (")[0] for test in done.results["tests"]] == [
        "segfault in faulting_kernel",
        "hang in stuck_kernel",
    ]
    assert "rank 2 differs" in done.log("[stuck_kernel]") and "Alike:" in done.log("[stuck_kernel]")


def test_each_worker_has_a_port_of_its_own_unless_one_is_set(project):
    project.write(
        {"conftest.py": "import os; open('port-' + os.environ['MASTER_PORT'], 'w')", "test_a.py": ""}
    )
    project.cli("test", "--workers", 3)
    project.cli("test", "--workers", 2, env={"MASTER_PORT": 7})
    assert len(list(project.path.glob("port-*"))) == 4 and (project.path / "port-7").exists()


@pytest.mark.full
def test_real_torch_distributed_on_gloo(project, tmp_path, tool):
    env = tmp_path / "torch"
    options = ["--quiet", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix", env]
    packages = ["python=3.12", "pytorch=*=cpu_generic*", "pytest"]
    subprocess.run([tool("micromamba"), "create", *options, *packages], check=True)
    source = """
        import os, pytest, torch, torch.distributed as dist
        @pytest.fixture(scope="session", autouse=True)
        def group():
            dist.init_process_group("gloo"); yield; dist.destroy_process_group()
        @pytest.mark.parametrize("n", range(5))
        def test_sum(n):
            if (n, dist.get_rank()) == (2, 1): os.abort()
            dist.all_reduce(total := torch.ones(1))
            assert total == 2
    """
    done = run(project.write({"test_a.py": source}), env / "bin/python")
    assert (done.totals, done.red_problems) == ({"passed": 4, "crashed": 1}, []), done
