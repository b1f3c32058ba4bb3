"""Running chosen tests in a chosen order, in one process."""

import io
import os
import sys

import pytest

from rocm_ci.environments.prepare import Environment
from rocm_ci.frameworks.registry import run_in_order
from rocm_ci.gpus.leases import plan_leases
from rocm_ci.gpus.topology import discover
from rocm_ci.jobs.execution import new_execution
from rocm_ci.jobs.live_rules import LiveRules
from rocm_ci.journal.reader import read_results
from rocm_ci.journal.records import StageStart
from rocm_ci.journal.writer import Journal
from rocm_ci.plan import JobPlan, Stage
from rocm_ci.processes.commands import Stop
from rocm_ci.report.live import PlainDisplay
from rocm_ci.runner.context import StageContext
from support.builds import FOUR_GPUS

A = """
import os
def test_victim(): assert "POLLUTED" not in os.environ
def test_crash(): os.abort()
def test_poison(): raise RuntimeError("HIP error: an illegal memory access was encountered")
"""
B = "import os\ndef test_polluter(): os.environ['POLLUTED'] = '1'"


@pytest.fixture
def run(project, tmp_path):
    project.write({"test_a.py": A, "test_b.py": B})
    stage, host = Stage("unit", reruns=2, isolate="test"), discover({**os.environ, **FOUR_GPUS})
    plan = JobPlan(stages=(stage,))

    def run(*names):
        journal = Journal(tmp_path, new_execution(plan, project.path, host, 1, None))
        environment = Environment(sys.executable, project.environment(), {})
        context = StageContext(
            plan=plan,
            stage=stage,
            journal=journal,
            display=PlainDisplay(io.StringIO()),
            stop=Stop(),
            host=host,
            project=environment,
            scratch=tmp_path,
            rules=LiveRules(journal, None),
        )
        keys = [(f"test_{'b' if name == 'polluter' else 'a'}.py::test_{name}", 0) for name in names]
        with journal.stage(StageStart("unit")):
            return run_in_order(context, keys, plan_leases(host, stage, (), True)[2])

    return run


def test_the_order_is_the_callers_and_nothing_is_retried(run, tmp_path):
    attempts = run("polluter", "poison", "victim")
    assert [attempt.outcome for attempt in attempts] == ["passed", "failed", "failed"]
    assert {(attempt.devices, attempt.worker) for attempt in attempts} == {(("2",), 0)}
    recorded = [attempt.signature for test in read_results(tmp_path).tests for attempt in test.attempts]
    assert len(recorded) == 3 and "illegal" in recorded[1].lower()


def test_what_the_stage_lacks_or_a_dead_process_never_reached_is_not_run(run):
    outcomes = [attempt.outcome for attempt in run("victim", "missing", "crash", "polluter")]
    assert outcomes == ["passed", "not-run", "crashed", "not-run"]
