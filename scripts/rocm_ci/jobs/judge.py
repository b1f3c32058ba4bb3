"""The one judge: what a folder's results come to, with the known issues applied."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from rocm_ci.results.completeness import check_completeness
from rocm_ci.results.folder import is_result_folder
from rocm_ci.results.history import History
from rocm_ci.results.merge import merge
from rocm_ci.results.model import Job, Results
from rocm_ci.results.reader import read_executions, read_results
from rocm_ci.triage.advice import caveats
from rocm_ci.triage.changes import Baseline, Gate, read_baseline
from rocm_ci.triage.report import Report, analyse


def judge(
    source: Path | Results,
    *,
    all_shards: bool = False,
    baseline: Baseline | None = None,
    history: History | None = None,
    gate: Gate = Gate(),  # noqa: B008 - It is a tuple.
    processes: int = 1,
) -> Report:
    """Judges results, finished or not, and writes nothing. With `all_shards`, a missing shard is a fault."""
    results = read_results(source) if isinstance(source, Path) else source
    report = analyse(results, baseline=baseline, history=history, gate=gate, processes=processes)
    check_completeness(report, all_shards)
    report.caveats[:0] = caveats(report)
    return report


def load_baseline(path: Path) -> Baseline:
    """Reads an earlier run from its result folder, or from its results.json alone."""
    if is_result_folder(path):
        return Baseline.of(judge(path))
    return read_baseline(path / "results.json" if path.is_dir() else path)


def red_stages(report: Report, job: Job) -> set[str]:
    """The job's stages that hold back those that need them. One that is allowed to fail does too."""
    if any(problem.red and problem.job is None for problem in report.problems):
        return set(job.id.stages)  # The journal is damaged.
    ended = {stage.name: stage.ended for stage in job.stages}
    return {
        *(name for name in job.id.stages if not ended.get(name)),
        *(test.stage for test in job.tests if test.red and not test.excused),
        *(one.stage for one in report.problems if one.red and one.job is job and one.stage),
    }


def red_stages_of(folders: Sequence[Path], history: History) -> set[str]:
    """The red stages in the result folders of one mode's other jobs, whose shards are judged together."""
    with TemporaryDirectory(prefix="rocm-ci-") as whole:
        merge(folders, Path(whole))
        report = judge(Path(whole), history=history)
        return {stage for job in report.jobs for stage in red_stages(report, job)}


def own_history(folder: Path, gate: Gate) -> History | None:
    """The history that a folder's run had, where its verdict depends on one."""
    gated = any(gate.needs_history(Job(execution)) for execution in read_executions(folder))
    return History.used_by(folder) if gated else None
