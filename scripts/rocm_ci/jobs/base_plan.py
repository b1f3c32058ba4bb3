"""What a change is built on: the base commit, its own plan for a job, and what the change has moved since."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from msgspec import convert, to_builtins

from rocm_ci.config.choice import mode_in
from rocm_ci.config.matrix import image_of
from rocm_ci.config.modes import Mode
from rocm_ci.config.source import Inputs
from rocm_ci.environments.separation import Separation
from rocm_ci.errors import UnsoundError, UsageError
from rocm_ci.git import ask_git, changed_files, checkout_of, commit_named, files_between, first_parents
from rocm_ci.jobs.edits import read_edits
from rocm_ci.journal.past_run import IMAGE, is_output
from rocm_ci.journal.records import SHORT_HASH, Base, Commit, Execution, to_json
from rocm_ci.plan import JobPlan, Stage
from rocm_ci.text import Scrubber

_DEPENDENCY_FILE = re.compile(
    r"(?i)(^|/)((requirements|constraints)[^/]*(/.*)?\.(txt|in)|[^/]*[-_]requirements\.txt|pyproject\.toml"
    r"|setup\.(py|cfg)|environment[^/]*\.ya?ml|[^/]*\.lock)$"
)
_SETTINGS_FILES = ("*.txt", "*.in", "*.toml", "*.cfg", "*.lock", "*.yml", "*.yaml", "*.sh", "*setup.py")
_OF_THE_CONTAINER = ("container-options", "volumes")


def base_named(directory: Path, name: str) -> Base:
    """The base that `--base` names. If that branch has moved on, it is the commit where the two parted."""
    root = checkout_of(directory.resolve())
    if not root:
        raise UsageError(f"--base needs a git checkout, and {directory.resolve()} is in none.")
    if not (commit := commit_named(root, name)):
        raise UsageError(f"--base {name}: {root} has no such commit. Check the name, or fetch more history.")
    commit = ask_git(root, "merge-base", commit, "HEAD") or commit
    return Base(commit, tuple(one[:SHORT_HASH] for one in first_parents(root, commit)))


def changed_since(directory: Path, base: Base) -> set[str] | None:
    """The files that differ from the base, be they committed or not. None where git cannot tell."""
    root = checkout_of(directory.resolve()) or directory
    committed, edits = files_between(root, base.commit, "HEAD"), read_edits(root, Scrubber())
    if committed is None or edits is None:
        return None
    return committed | {name for name, digest in edits.items() if "/" in name or not is_output(name, digest)}


def about(root: Path, commit: str) -> Commit:
    subject, _, author = ask_git(root, "log", "-1", "--format=%s%n%an", commit, "--").rpartition("\n")
    return Commit(subject[:200], author[:100], tuple(one[:SHORT_HASH] for one in first_parents(root, commit)))


def inputs_digest(plan: JobPlan, inputs: Inputs, execution: Execution) -> str:
    """A digest of all that shapes a job's tests and is in no commit."""
    given: list[object] = [
        plan.name,
        execution.workflow,
        execution.started_in,
        inputs.flags(),
        inputs.container_options,
    ]
    if plan.standalone:
        given += [
            (one.args, one.gpus, one.timeout, one.import_timeout, one.isolate, one.lazy)
            for one in plan.stages
        ]
    config = Path(inputs.config).resolve()
    if inputs.config and not config.is_relative_to(execution.repository) and config.is_file():
        given.append(config.read_text(errors="replace"))
    return hashlib.sha256(to_json(given)).hexdigest()[:16]


def moved_by_change(execution: Execution, versions: Collection[str]) -> set[str]:
    """Those of the image and the packages that the lines of the change name. With the image, all move."""
    assert execution.base
    diff = ask_git(
        Path(execution.repository), "diff", "--unified=0", execution.base.commit, "--", *_SETTINGS_FILES
    )
    lines = [
        line
        for line in diff.lower().split("\n")
        if line.startswith(("+", "-")) and line[:3] not in ("+++", "---")
    ]
    added, removed = (
        set(re.findall(r"\w[\w.-]*", "\n".join(one for one in lines if one[0] == sign))) for sign in "+-"
    )
    if execution.image and re.split("[:/]", execution.image.lower())[-1] in added - removed:
        return {IMAGE, "ROCm", *versions}
    return {name for name in versions if name.lower() in added | removed and name not in ("Python", "ROCm")}


def plan_of_base(
    plan: JobPlan, execution: Execution, apart: Separation, commit: str, beside: Collection[str]
) -> tuple[JobPlan, Path]:
    """The job as the base's own config has it, and its working directory.

    `beside` are the stages that have run in the change's checkout. Raises if it cannot be tried here.
    """
    changed = (
        changed_files(apart.checkout, commit) if commit_named(apart.checkout, commit) else _changed(apart)
    )
    if execution.workflow in changed:
        raise UnsoundError(f"the change alters the workflow, {execution.workflow}")
    if plan.standalone:
        directory = apart.tree / Path(execution.directory).relative_to(apart.checkout)
        rules = plan.known_issues and directory / apart.moved(plan.known_issues)
        own = replace(plan, known_issues=str(rules) if rules and rules.is_file() else None)
    else:
        inputs = replace(convert(execution.inputs, Inputs), modes=(plan.mode,), stages=(), tests=())
        mine, _ = mode_in(apart.checkout / execution.started_in, inputs)
        inputs = replace(
            inputs, config=apart.moved(inputs.config), working_directory=apart.moved(inputs.working_directory)
        )
        theirs, directory = mode_in(apart.tree / execution.started_in, inputs)
        if altered := _altered(mine, theirs, plan, changed):
            raise UnsoundError(f"the change alters {altered}")
        stages = _stages_there(theirs, plan.job_id().stages, beside)
        own = replace(
            theirs.plan, stages=stages, interpreter=plan.interpreter, require_gpus=plan.require_gpus
        )
    programs = (Path(path) for stage in plan.stages for path in stage.paths if plan.build)
    if shared := [one for one in programs if one.is_absolute() and not one.is_relative_to(apart.checkout)]:
        raise UnsoundError(f"it would share {shared[0]} with the change. Build inside the checkout")
    if plan.interpreter:  # The base shares it, with whatever was installed there for the change.
        touched = next(
            filter(_DEPENDENCY_FILE.search, changed), "`install`" * (own.installs != plan.installs)
        )
        if touched:
            raise UnsoundError(f"the change alters {touched}, and the base would share its Python's packages")
    return replace(own, only=()), directory


def _stages_there(theirs: Mode, names: Collection[str], beside: Collection[str]) -> tuple[Stage, ...]:
    """The base's stages of these names, and those that they need and whose files they would find."""
    own = [stage for stage in theirs.plan.stages if stage.name in names]
    if own[1:] and (apart := next((stage for stage in own if stage.own_install), None)):
        raise UnsoundError(f"the `install` of the stage {apart.name} would reach other stages there")
    wanted = set(names)
    for stage in reversed(theirs.plan.stages):
        place = theirs.stages[stage.name].place
        needs = (name for name in stage.needs if stage.name in wanted and name in theirs.stages)
        wanted.update(name for name in needs if name in beside or theirs.stages[name].place == place)
    stages = (stage for stage in theirs.plan.stages if stage.name in wanted)
    return tuple(stage if stage.name in names else replace(stage, own_install="") for stage in stages)


def _changed(apart: Separation) -> list[str]:
    """For a base that only the tree has fetched."""
    there, here = (set(ask_git(root, "ls-files", "-sz").split("\0")) for root in (apart.tree, apart.checkout))
    return [entry.partition("\t")[2] for entry in there ^ here]


def _altered(mine: Mode, theirs: Mode, plan: JobPlan, changed: Collection[str]) -> str | None:
    """What the change makes of the machine itself, which the base would then have to share."""
    if image_of(mine.plan, {}) != image_of(theirs.plan, {}):
        return "the image"
    if mine.plan.setup != theirs.plan.setup:
        return "`setup`"
    named = set(re.findall(r"[\w.-]+", plan.setup))
    scripts = (name for name in changed if Path(name).name in named and not _DEPENDENCY_FILE.search(name))
    if script := next(scripts, None):
        return f"{script}, which `setup` uses"
    shared = [name for name in plan.job_id().stages if name in theirs.stages]
    if any(mine.stages[name].place.runner != theirs.stages[name].place.runner for name in shared):
        return "`runner`"
    return next(
        (f"`{key}`" for key in _OF_THE_CONTAINER if mine.settings.get(key) != theirs.settings.get(key)), None
    )


def stored_inputs(inputs: Inputs) -> dict[str, object]:
    return {name: value for name, value in to_builtins(inputs).items() if value not in (None, "", (), [])}
