"""What every kind of stage is given."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from rocm_ci.config.plan import JobPlan, Stage
from rocm_ci.config.variables import expand
from rocm_ci.display import Display
from rocm_ci.environments.environment import Environment
from rocm_ci.errors import UnsoundError
from rocm_ci.gpus.leases import Lease, lease_environment
from rocm_ci.gpus.topology import Host
from rocm_ci.processes.stop import Stop
from rocm_ci.results.history import History
from rocm_ci.results.journal import Journal
from rocm_ci.results.remaining import Remaining


class CutShortError(UnsoundError):
    """A stage could not run all of its tests. Running the rest later makes up for it."""


@dataclass
class JobFacts:
    """What one stage learns that matters to the rest of the job."""

    drained: set[str] = field(default_factory=set)  # Cards.
    probed: set[str] = field(default_factory=set)  # Cards that passed their probe before this stage.
    instrumented: bool = False  # Code built with the sanitizer was loaded.
    coverage_files: list[Path] = field(default_factory=list)  # From pytest-cov, one for each worker.
    coverage: Callable[[bool], None] | None = None  # Reports pytest-cov's figure; judges it if told to.
    junit_paths: dict[str, Path] = field(default_factory=dict)  # By stage: pytest's --junitxml.
    misused: bool = False  # pytest refused its arguments.


@dataclass
class StageContext:
    """All that a stage needs of its job.

    A stage that sees `stop.reason` just returns, and one that cannot go on raises `UnsoundError`. The job
    records either as a problem.
    """

    plan: JobPlan
    stage: Stage
    journal: Journal
    display: Display
    stop: Stop
    host: Host
    project: Environment
    scratch: Path  # The stage's own; removed when the job ends.
    facts: JobFacts
    history: History
    left: Remaining  # In a rerun, what is left of the stage.
    skip: Callable[[str], str | None] | None  # From a test's id to the known issue that skips it.
    leases: list[Lease] = field(default_factory=list)  # One for each worker, on healthy cards only.

    @property
    def directory(self) -> Path:
        """Where the stage's processes run."""
        return Path(os.path.realpath(Path(self.journal.execution.directory, self.stage.directory)))

    def variables(self, test_dir: Path | str) -> dict[str, str]:
        """The project's variables, with the config's and the stage's."""
        env = {**self.project.env, "ROCM_CI_STAGE": self.stage.name, "ROCM_CI_TEST_DIR": str(test_dir)}
        env |= expand(self.project.configured, env)
        return env | expand(self.stage.env, env)

    def environment(self, lease: Lease, test_dir: Path, reports: Path) -> dict[str, str]:
        """The whole environment of a test process. `reports` is where a sanitizer writes."""
        for folder in (test_dir, reports):
            folder.mkdir(parents=True, exist_ok=True)
        env = self.variables(test_dir)
        return lease_environment(self.host, lease, env | self.project.test_env(reports, env))
