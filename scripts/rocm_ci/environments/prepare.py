"""Takes a job from a checkout to the environment of its tests: secrets, Python, setup, build and install."""

import os
import shlex
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rocm_ci.environments import caches, interpreters, wheels
from rocm_ci.environments.caches import Caches
from rocm_ci.environments.interpreters import create_aliases, make_venv
from rocm_ci.environments.kept import Built, Kept, holding, recipe_of
from rocm_ci.environments.outputs import Outputs
from rocm_ci.environments.sanitizer import TIME_FACTOR, Sanitizer, find_sanitizer
from rocm_ci.environments.separation import Separation
from rocm_ci.environments.shell import Shell
from rocm_ci.errors import UnsoundError
from rocm_ci.journal.records import Versions
from rocm_ci.journal.writer import Journal
from rocm_ci.plan import JobPlan
from rocm_ci.processes.commands import bash
from rocm_ci.processes.process import removing
from rocm_ci.settings.values import expand, path_with
from rocm_ci.text import Scrubber
from rocm_ci.words import duration, short_commit

SLOT_PREFIX = "ROCM_CI_SECRET_"  # Of the variables that carry secrets, mapped by the config or not.
_SHELLS_OWN = frozenset({"_", "PWD", "OLDPWD", "SHLVL"})


@dataclass
class Environment:
    """What a prepared job hands to its stages."""

    python: str  # Empty in a job that has only Bazel stages.
    env: dict[str, str]  # The whole environment, without the secret slots and before `configured`.
    configured: dict[str, str]  # The config's `env`, not yet expanded, less what `setup` overwrote.
    sanitizer: Sanitizer | None = None  # None in a job that has only Bazel stages, too.
    sanitized: bool = False
    exported: set[str] = field(default_factory=set)  # The variables that `setup` set.
    caches: Caches | None = None  # None where there is no mode, or only Bazel.
    versions: dict[str, str] = field(default_factory=dict)  # Of Python and key packages.
    own_packages: set[str] = field(default_factory=set)  # Those that were made from the checkout.
    import_path: list[str] = field(default_factory=list)  # Known only at another commit.

    @property
    def time_factor(self) -> float:
        return TIME_FACTOR if self.sanitized else 1.0

    def test_env(self, reports: Path, env: Mapping[str, str]) -> dict[str, str]:
        """What test processes get, on top of `env`. Sanitizer reports go under `reports`."""
        sanitizer = self.sanitizer.test_env(reports, self.python, env) if self.sanitizer else {}
        return self.cache_env(env) | sanitizer

    def cache_env(self, env: Mapping[str, str]) -> dict[str, str]:
        """Goes on top of `env`, last of all, since `setup` and the config may move a cache."""
        return self.caches.variables(env) if self.caches else {}


# What a job does about the environment of the mode's last local run.
Keeping = Literal["no", "keep", "reuse"]


@contextmanager
def prepare(
    plan: JobPlan,
    journal: Journal,
    shell: Shell,
    scratch: Path,
    wheels: Path | None,
    apart: Separation | None = None,
    keeping: Keeping = "no",
) -> Iterator[Environment]:
    """Gives the environment for a job's tests. `wheels` is a folder that `rocm-ci build` filled."""
    with ExitStack() as leftovers:
        kept = None
        if keeping != "no" and not plan.standalone:
            kept = leftovers.enter_context(holding(plan, shell.directory, keeping == "reuse"))
        job = _Preparation(plan, journal, shell, scratch, leftovers, apart, kept)
        if kept and kept.built:
            job.resume(kept.built)
            job.check()
        elif not plan.standalone:
            with job.explaining():
                job.set_up()
                job.install(job.handed_wheels(wheels) or job.fitting(job.build()))
            job.keep()
            job.check()
        elif journal.execution.commit and not apart:  # Its results may have to stand for that commit.
            job.record_versions()
        if apart:
            job.keep_apart(apart)
        yield job.environment
        if not plan.standalone:
            job.explain_failed_imports()


@contextmanager
def build_wheels(plan: JobPlan, journal: Journal, shell: Shell, scratch: Path) -> Iterator[list[Path]]:
    """Gives the wheels of a build. They may lie in a temporary folder, which goes when the context ends."""
    with ExitStack() as leftovers:
        job = _Preparation(plan, journal, shell, scratch, leftovers)
        with job.explaining():
            job.set_up()
            built = job.build()
        yield built


class _Preparation:
    def __init__(
        self,
        plan: JobPlan,
        journal: Journal,
        shell: Shell,
        scratch: Path,
        leftovers: ExitStack,
        apart: Separation | None = None,
        kept: Kept | None = None,
    ) -> None:
        self._plan = plan
        self._apart = apart
        self._journal = journal
        self._shell = shell
        self._section = shell.display.section
        self._kept = kept
        self._home = (kept.folder if kept else scratch.absolute()) / "environment"
        self._commands: Path | None = None  # The folder whose `python` and `pip` are the mode's.
        self._recompile: dict[str, str] = {}
        self._leftovers = leftovers
        self.environment = Environment(
            plan.interpreter or "",
            apart.variables(os.environ) if apart else dict(os.environ),
            dict(plan.env),
            sanitized=bool(plan.sanitizer),
        )
        _deliver_secrets(plan, self.environment.env, leftovers, journal)
        self._given = dict(self.environment.env)

    def keep(self) -> None:
        """Leaves what `resume` needs."""
        if not self._kept:
            return
        project, scrub = self.environment, self._journal.scrub
        changed = {
            name: project.env.get(name)
            for name in {*project.env, *self._given}
            if project.env.get(name) != self._given.get(name)
        }
        built = Built(
            directory=str(self._shell.directory),
            recipe=recipe_of(self._plan),
            commit=self._journal.execution.commit,
            ended=time.time(),
            python=project.python,
            prefix=str(project.caches.prefix if project.caches else ""),
            env={name: value for name, value in changed.items() if not value or scrub(value) == value},
            exported=sorted(project.exported),
            overwritten=sorted(self._plan.env.keys() - project.configured.keys()),
        )
        self._kept.save(built)

    def resume(self, built: Built) -> None:
        """Goes on from an earlier run's install, without `setup`, `build` or `install`."""
        plan, project = self._plan, self.environment
        self._make_temp()
        project.env = {name: value for name, value in (project.env | built.env).items() if value is not None}
        project.env["ROCM_CI_ARCH"] = self._journal.execution.arch or ""
        project.python, project.exported = built.python, set(built.exported)
        project.configured = {
            name: value for name, value in plan.env.items() if name not in built.overwritten
        }
        if built.prefix:
            project.caches = Caches(plan.mode, bool(plan.sanitizer), Path(built.prefix))
        shutil.rmtree(self._home / "asan", ignore_errors=True)
        self._find_sanitizer()
        commit = f" at commit {short_commit(built.commit)}" if built.commit else ""
        ago = duration(max(time.time() - built.ended, 1))
        self._journal.warn(
            "Nothing was built (--no-build): "
            f"the tests used the environment that was built {ago} ago{commit}."
        )

    def _make_temp(self) -> None:
        """$ROCM_CI_TEMP goes with the job. A kept environment only puts it aside, as it may hold a build."""
        temp, aside = self._home / "temp", self._home / "temp-of-last-run"
        with suppress(OSError):
            aside.rename(temp)
        temp.mkdir(parents=True, exist_ok=True)
        if self._kept and not self._plan.secrets:
            self._leftovers.callback(lambda: temp.exists() and temp.rename(aside))
        else:
            self._leftovers.enter_context(removing(temp if self._kept else self._home))

    def _find_sanitizer(self) -> None:
        if self._plan.sanitizer and self._plan.uses_environment:
            self.environment.sanitizer = find_sanitizer(
                self._plan, self._env(), self._shell, self._home / "asan"
            )
            self.environment.env["ROCM_CI_ASAN_RUNTIME"] = self.environment.sanitizer.runtime

    def set_up(self) -> None:
        plan, shell, env = self._plan, self._shell, self.environment.env
        self._make_temp()
        env["ROCM_CI_MODE"] = plan.mode
        env["ROCM_CI_SANITIZER"] = plan.sanitizer or ""
        env["ROCM_CI_ARCH"] = self._journal.execution.arch or ""
        env["ROCM_CI_TEMP"] = str(self._home / "temp")
        env["ROCM_CI_PYTHON_VERSION"] = plan.python or ""
        if plan.interpreter or plan.wheels or plan.uses_environment:
            self._choose_python()
        if plan.setup:
            with self._section("Setup"):
                self._run_setup()
            self._locate_caches()
        if plan.build or plan.installs:
            self._recompile = caches.recompile(shell.directory, self._env(), self._home / "setuptools.cfg")
            for message in caches.cmake_notes(shell.directory, plan.mode, bool(plan.sanitizer)):
                self._journal.note(message)
        self._find_sanitizer()

    def build(self) -> list[Path]:
        """Runs the build, and returns the wheels that it made."""
        env = self._build_env()
        outputs = Outputs(self._plan.wheels, env, self._shell.directory)
        if self._plan.build:
            with self._section("Build"):
                self._shell.run("The build", bash(self._plan.build), env, "build")
        return wheels.built_wheels(outputs)

    def handed_wheels(self, folder: Path | None) -> list[Path]:
        """The wheels to install from another job's build. Nothing if the job must build for itself."""
        if folder is None or not self.environment.python:
            return []
        handed = sorted(folder.rglob("*.whl"))
        if not handed:
            raise UnsoundError(f"There are no wheels in {folder}. See why the job that builds them failed.")
        return self.fitting(handed, may_build=bool(self._plan.build))

    def fitting(self, built: list[Path], may_build: bool = False) -> list[Path]:
        """Those of the wheels that fit. With `may_build`, it is all or none."""
        if not built:
            return []
        tags = wheels.supported_tags(self.environment.python, self._env(), self._shell)
        fitting, misfits = wheels.choose(built, tags)
        if misfits:
            version = self.environment.env["ROCM_CI_PYTHON_VERSION"]
            why = f"{misfits[0].name} does not fit Python {version} on this runner"
            if may_build:
                self._journal.note(f"{why}, so this job built its own.")
                return []
            if not fitting:
                raise UnsoundError(f"{why}. Build with $ROCM_CI_PYTHON, the mode's Python.")
            self._journal.note(f"{why}, and was left out.")
        return fitting

    def install(self, chosen: list[Path]) -> None:
        if not chosen and not self._plan.installs:
            return
        with self._section("Install"):
            if chosen:
                folder = self._home / "wheels"
                wheels.gather(chosen, folder)
                self.environment.env["ROCM_CI_WHEELS"] = str(folder)
                wheels.install(sorted(folder.iterdir()), self.environment.python, self._env(), self._shell)
            for script in self._plan.installs:
                self._shell.run("The install", bash(script), self._build_env(), "install")

    def check(self) -> None:
        """Records the versions, and makes sure that pytest stages can start."""
        if not self.environment.python:
            return
        has_pytest = self.record_versions()
        version = self.environment.versions["Python"]
        if not has_pytest and any(stage.traits.needs_pytest for stage in self._plan.stages):
            error = interpreters.no_pytest(
                self._plan.interpreter or f"mode {self._plan.mode} (Python {version})"
            )
            raise UnsoundError(" ".join([str(error), *self._for_other_versions({"pytest"})]))

    def record_versions(self) -> bool:
        """Journals the versions of Python and key packages, and returns whether pytest is among them."""
        stage = next((stage for stage in self._plan.stages if stage.traits.needs_pytest), None)
        env = self._env()
        env |= expand(stage.env if stage else {}, env)
        version, found, has_pytest = interpreters.read_versions(self.environment.python, env, self._shell)
        self.environment.versions = {
            "Python": version,
            **{name: str(found[name][0]) for name in sorted(found)},
        }
        homes = (Path(self._journal.execution.repository), self._home)
        self.environment.own_packages = {
            name for name, (_, origin) in found.items() if any(map(Path(origin).is_relative_to, homes))
        }
        self._journal.write(Versions(self.environment.versions))
        return has_pytest

    def keep_apart(self, apart: Separation) -> None:
        """Has another commit's tests import its own files, and compile into caches of its own."""
        project = self.environment
        project.caches = project.caches or Caches(
            self._plan.mode, False, self._home, private=self._home / "caches"
        )
        if project.python:
            project.import_path = apart.import_path(project.python, self._env(), self._shell)
        folders = [there for folder in project.import_path if (there := apart.moved(folder)) != folder]
        # What it installed comes first anyway.
        if folders and not (self._plan.installs or self._plan.wheels):
            where = project.configured if "PYTHONPATH" in project.configured else project.env
            where["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, where.get("PYTHONPATH")]))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Adds the cure to a step that failed for want of a package which the image has."""
        try:
            yield
        except UnsoundError as error:
            python = self.environment.python
            if not python or self._shell.stop.reason:
                raise
            cures = self._for_other_versions(interpreters.named_in(error.log))
            cures += interpreters.hidden_by_isolation(error.log, python, self._env(), self._shell)
            if not cures:
                raise
            message = " ".join([f"{str(error).rstrip('.')}.", *cures])
            raise UnsoundError(message, error.log, error.code) from error

    def explain_failed_imports(self) -> None:
        if self.environment.python and not self._shell.stop.reason:
            names = interpreters.named_in_results(self._journal.folder, self._journal.execution.token)
            for cure in self._for_other_versions(names):
                self._journal.note(f"Tests of mode {self._plan.mode} could not import a package. {cure}")

    def _for_other_versions(self, names: set[str]) -> list[str]:
        return interpreters.for_other_versions(names, self.environment.python, self._env(), self._shell)

    def _configured_env(self) -> dict[str, str]:
        return self.environment.env | expand(self.environment.configured, self.environment.env)

    def _env(self) -> dict[str, str]:
        env = self._configured_env()
        return env | self.environment.cache_env(env)

    def _locate_caches(self) -> None:
        if self.environment.caches:
            self.environment.caches.locate_uv(self._configured_env(), self._shell)

    def _build_env(self) -> dict[str, str]:
        env, sanitizer = self._env() | self._recompile, self.environment.sanitizer
        return env | sanitizer.build_env(env) if sanitizer else env

    def _choose_python(self) -> None:
        plan, shell, env = self._plan, self._shell, self.environment.env
        base = interpreters.describe(plan.interpreter, self._env(), shell) if plan.interpreter else None
        if plan.interpreter and not base:
            raise UnsoundError(f"--python {plan.interpreter} does not run. Name a Python 3 interpreter.")
        if base and not self._apart:  # Another commit must not install into the user's own Python.
            if plan.python and not base.is_version(plan.python):
                note = f"--python is Python {base.version}, in place of the mode's {plan.python}."
                self._journal.note(note)
            self._commands = self._home / "bin"
            create_aliases(base, self._commands)
            env["PATH"] = path_with(base.scripts, env)
            self.environment.python = base.path
        else:
            base = base or interpreters.find_or_install(plan.python, self._env(), shell, self._home)
            python = make_venv(base, self._home / "venv", self._env(), shell)
            self._commands = python.parent
            self.environment.python = str(python)
        if shell.display.verbose:
            shell.display.say(f"Python {base.version} at {base.path}")
        env["ROCM_CI_PYTHON"] = self.environment.python
        if plan.uses_environment or not plan.python:
            env["ROCM_CI_PYTHON_VERSION"] = base.short_version
        self._activate()
        prefix = Path(base.prefix) if self._commands == self._home / "bin" else self._home / "venv"
        private = self._home / "caches" if self._apart else None
        self.environment.caches = Caches(plan.mode, bool(plan.sanitizer), prefix, private=private)
        self._locate_caches()

    def _activate(self) -> None:
        if self._commands:
            self.environment.env["PATH"] = path_with(self._commands, self.environment.env)
            if not self._plan.interpreter or self._apart:
                self.environment.env["VIRTUAL_ENV"] = str(self._commands.parent)

    def _run_setup(self) -> None:
        saved = self._home / "exported"
        save = f"/usr/bin/env -0 > {shlex.quote(str(saved))}"
        before = self._env()
        # The trap serves a script that calls `exit`; the last line, one that sets a trap of its own.
        script = f"trap {shlex.quote(save)} EXIT; eval {shlex.quote(self._plan.setup)}\n{save}"
        self._shell.run("Setup", bash(script), before, "setup")
        if not saved.exists():
            raise UnsoundError("Setup left its shell before its variables could be read. Remove its `exec`.")
        entries = (os.fsdecode(entry).partition("=") for entry in saved.read_bytes().split(b"\0") if entry)
        after = {name: value for name, _, value in entries}
        saved.unlink()
        for name in (before.keys() | after.keys()) - _SHELLS_OWN:
            if before.get(name) != after.get(name):
                self.environment.configured.pop(name, None)
                self.environment.env.pop(name, None)
                if name in after:
                    self.environment.env[name] = after[name]
                    self.environment.exported.add(name)
        self._activate()  # Else `pip` could now mean another Python than the one that runs the tests.


def scrubber() -> Scrubber:
    """Hides the secrets that this process was given."""
    return Scrubber(value for name, value in os.environ.items() if name.startswith(SLOT_PREFIX))


def _deliver_secrets(plan: JobPlan, env: dict[str, str], leftovers: ExitStack, journal: Journal) -> None:
    """Moves secrets from their slots in `env` to their variables and files. An absent one sets neither."""
    values = {slot: env.pop(slot) for slot in list(env) if slot.startswith(SLOT_PREFIX)}
    absent = []
    for secret in plan.secrets:
        value = values.get(secret.slot)
        if not value:
            absent.append(secret.file or secret.env or secret.slot)
            continue
        if secret.file:
            path = journal.execution.directory / Path(secret.file).expanduser()
            _write_secret(path, os.fsencode(value), leftovers)
            value = str(path)
        if secret.env:
            env[secret.env] = value
    if absent:
        journal.note(f"No secret was given for {', '.join(absent)}. A fork's pull request gets none.")


def _write_secret(path: Path, value: bytes, leftovers: ExitStack) -> None:
    try:
        if path.is_file() and not path.is_symlink() and path.read_bytes() == value:
            path.unlink()  # Ours, from a job whose whole container was killed.
        for folder in reversed([parent for parent in path.parents if not parent.exists()]):
            folder.mkdir()
            leftovers.callback(_remove_if_empty, folder)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        leftovers.enter_context(removing(path))
        with os.fdopen(descriptor, "wb") as file:
            file.write(value)
    except OSError as error:
        raise UnsoundError(
            f"cannot write a secret to {path}: {error.strerror}. "
            "Under `secrets`, name a file that does not exist yet, in a folder that can be written."
        ) from error


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()
