"""A stage that is one `bazel test`. Its results come from the build events and each test.xml."""

import json
import math
import re
import shutil
import time

from rocm_ci.config.plan import Stage
from rocm_ci.environments.leftovers import Leftovers
from rocm_ci.environments.steps import Steps, decisive_line
from rocm_ci.environments.variables import expand
from rocm_ci.errors import UnsoundError
from rocm_ci.gpus.lease import lease_environment
from rocm_ci.results.model import Attempt, Severity
from rocm_ci.stages import bazel_slots, bazel_targets
from rocm_ci.stages.bazel_events import Events, plain_label
from rocm_ci.stages.bazel_results import record_target
from rocm_ci.stages.context import StageContext
from rocm_ci.supervisor.commands import Completed, run_command
from rocm_ci.text import one_line

_BUILD_FAILED, _TESTS_FAILED, _NO_TESTS = 1, 3, 4
_ALWAYS = (
    *("--keep_going", "--color=no", "--curses=no", "--nozip_undeclared_test_outputs"),
    "--nobuild_event_json_file_path_conversion",  # Else a remote cache turns the files' paths into its URIs.
)
# Under --keep_going, a package that does not load takes its tests with it and leaves no build event.
_BROKEN_PACKAGE = re.compile(
    r"^(?:ERROR|WARNING): (.*(?:package contains errors|rror loading package|pattern parsing failed).*)",
    re.MULTILINE,
)
_SANITIZER_OPTION = re.compile(r"asan(?![a-z])|sanitize=address", re.IGNORECASE)


def run(stage: Stage, context: StageContext) -> None:
    _Run(stage, context).run()


class _Run:
    def __init__(self, stage: Stage, context: StageContext) -> None:
        self._stage = stage
        self._context = context
        self._steps = Steps(context.display, context.stop, context.journal.scrub)
        self._events_file = context.scratch / "events.json"
        self._events = Events(self._events_file)
        self._green: dict[str, bool] = {}  # By label: the targets that are in the journal.
        self._broken_packages: list[str] = []
        # Not `context.environment`: a sanitizer's preload is for the tests, and Bazel would get it too.
        env = context.project.env | {"ROCM_CI_STAGE": stage.name, "ROCM_CI_TEST_DIR": bazel_slots.TEST_DIR}
        env |= expand(context.project.configured, env)
        env |= expand(stage.env, env)
        self._env = lease_environment(context.host, bazel_slots.whole_lease(context.leases), env)
        self._bazel = [*stage.bazel.command, *stage.bazel.startup]

    def run(self) -> None:
        stage, context = self._stage, self._context
        context.scratch.mkdir(parents=True, exist_ok=True)
        if not shutil.which(self._bazel[0], path=self._env.get("PATH")):
            raise UnsoundError(
                f"Stage {stage.name} cannot run {self._bazel[0]}. "
                "Install it in the image, or make it executable."
            )
        options, patterns = bazel_targets.split_arguments(stage.args)
        selection = self._select(patterns)
        if selection is None:
            return
        leftovers = Leftovers()
        started = time.monotonic()
        try:
            # The user's options come last, and so win.
            argv = [*self._bazel, "test", *self._options(leftovers), *options]
            argv += ["--", *selection] if selection else []
            done = run_command(
                argv,
                env=self._env,
                stop=context.stop,
                on_output=self._follow,
                core_dumps=context.plan.core_dumps,
            )
        finally:
            leftovers.remove()
        self._record(everything=True)
        self._record_gpu_time(time.monotonic() - started)
        context.facts.instrumented |= any(
            _SANITIZER_OPTION.search(option) for option in self._events.options if _is_build_option(option)
        )
        if not done.stopped:
            self._judge(done)

    def _select(self, patterns: list[str]) -> list[str] | None:
        """None if nothing is to run. A wrapper script may bring all the targets itself."""
        context = self._context
        if context.only is not None:
            patterns = sorted({bazel_targets.label_of(test_id) for test_id, _ in context.only})
        elif context.plan.only:
            patterns = bazel_targets.narrow(patterns, context.plan.only)
        if not patterns and (context.only is not None or context.plan.only):
            return None
        ignored = bazel_targets.ignored(self._stage, self._env, self._steps, context.scratch)
        patterns = [*patterns, *(f"-{pattern}" for pattern in ignored)]
        return [*patterns, *(f"-{label}" for label in self._skip_known_issues(patterns))]

    def _skip_known_issues(self, patterns: list[str]) -> list[str]:
        """Rules skip whole targets, which must be listed first."""
        context = self._context
        if not context.skip:
            return []
        terms = (
            f"{'-' if term.startswith('-') else '+'} tests({json.dumps(term.lstrip('-'))})"
            for term in patterns
        )
        query = context.scratch / "query"
        query.write_text(" ".join(["set()", *terms]), encoding="utf-8")
        lines: list[str] = []
        argv = [*self._bazel, "query", "--keep_going", "--output=label", f"--query_file={query}"]
        done = run_command(
            argv, env=self._env, stop=context.stop, on_output=lambda text: lines.extend(text.split("\n"))
        )
        if not done.ok:
            context.journal.notice(
                f"`bazel query` {done.ending}, so known issues may not skip their targets."
            )
        labels = [plain_label(line) for line in lines if re.fullmatch(r"(@\S*)?//\S*:\S+", line)]
        skipped = {label: rule for label in labels if (rule := context.skip(label))}
        for label, rule in skipped.items():
            context.journal.attempt((label, 0), Attempt("skipped", message=f"known issue: {rule}"))
        return list(skipped)

    def _options(self, leftovers: Leftovers) -> list[str]:
        stage, context = self._stage, self._context
        options = [*_ALWAYS, f"--build_event_json_file={self._events_file}"]
        if context.plan.python:
            version = context.plan.python.replace("t", "-ft")
            options.append(f"--repo_env=HERMETIC_PYTHON_VERSION={version}")
        if stage.timeout:
            options.append(f"--test_timeout={math.ceil(stage.timeout * context.project.time_factor)}")
        if stage.reruns is not None:
            options.append(f"--flaky_test_attempts={stage.reruns + 1}")
        # By name, so that no value is on a command line. This machine's own settings stay on it.
        names = {"ROCM_CI_MODE", *context.project.configured, *stage.env}
        if not stage.bazel.remote:
            names |= context.project.exported - {"PATH"}
            options += bazel_slots.grant_options(self._env)
            if not bazel_slots.brings_run_under(stage, self._env):
                options += bazel_slots.pinning_options(context, leftovers)
        return options + [f"--test_env={name}" for name in sorted(names)]

    def _follow(self, output: str) -> None:
        self._context.display.say(output)
        self._broken_packages += _BROKEN_PACKAGE.findall(output)
        self._record(everything=False)

    def _record(self, everything: bool) -> None:
        self._events.read()
        for label, target in self._events.targets.items():
            settled = target.verdict is not None and all(target.parts.values())
            if label not in self._green and (everything or settled or target.fault is not None):
                self._green[label] = record_target(self._context, target)

    def _record_gpu_time(self, seconds: float) -> None:
        leases = self._context.leases
        if leases[0].devices and not self._stage.bazel.remote:
            held = seconds * len(bazel_slots.whole_lease(leases).devices)
            tries = (
                one
                for target in self._events.targets.values()
                for part in target.parts.values()
                for one in part
            )
            used = min(held, len(leases[0].devices) * sum(one.seconds for one in tries if not one.cached))
            self._context.journal.gpu_time({"tests": used, "idle": held - used})

    def _judge(self, done: Completed) -> None:
        """Bazel's exit status and its events must tell the same story."""
        events, journal = self._events, self._context.journal
        output = journal.scrub(done.output)
        ending = f"Bazel {done.ending}: {one_line(decisive_line(output))}"
        if done.status not in (0, _BUILD_FAILED, _TESTS_FAILED, _NO_TESTS):
            raise UnsoundError(ending, log=output)
        if events.damaged or not events.complete:
            raise UnsoundError(
                "Bazel's build events are missing or cut off, so results may be too. A wrapper script must "
                f"pass on all of its arguments, --build_event_json_file among them. {ending}",
                log=output,
            )
        if lost := events.bad_patterns or self._broken_packages:
            first_error = next(
                iter(re.findall(r"^ERROR: (.+)", output, re.MULTILINE)), journal.scrub(lost[0])
            )
            raise UnsoundError(f"Bazel could not load some targets: {one_line(first_error)}", log=output)
        if done.status in (_BUILD_FAILED, _TESTS_FAILED) and all(self._green.values()):
            severity: Severity = "unsound" if done.status == _BUILD_FAILED else "red"
            journal.problem(f"No target failed, but {ending}", severity, output)
        if any(not tries for target in events.targets.values() for tries in target.parts.values()):
            journal.problem(f"Some tests never ran. {ending}", log=output, interruption=True)


def _is_build_option(option: str) -> bool:
    """As against those of ours that hold a path or a variable's name."""
    return not re.match(r"--(build_event|test_env|sandbox_add|run_under=.*\.rocm-ci-slots)", option)
