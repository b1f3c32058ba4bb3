"""A stage that is one `bazel test`. Its results come from the build events and each test.xml."""

import math
import re
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from rocm_ci.environments.shell import Shell, decisive_line
from rocm_ci.errors import CutShortError, UnsoundError, UsageError
from rocm_ci.frameworks.bazel import command_line
from rocm_ci.frameworks.bazel.command_line import covered, label_of, whole_lease
from rocm_ci.frameworks.bazel.events import Events, Target
from rocm_ci.frameworks.bazel.results import record_target
from rocm_ci.gpus.leases import lease_environment
from rocm_ci.gpus.sysroot import wait_for_driver
from rocm_ci.journal.names import plain_label
from rocm_ci.journal.records import GpuTime, Instrumented, ListedTest, Matched, Severity
from rocm_ci.plan import BazelOptions, Stage, Traits
from rocm_ci.processes.commands import Completed, run_command
from rocm_ci.runner.context import KEEP_ABORTING, StageContext
from rocm_ci.runner.foreground import DebugRequest, Foreground
from rocm_ci.runner.framework import USUAL_KEYS, Framework, Guarantee, Need
from rocm_ci.runner.lockout import Lockout
from rocm_ci.runner.resets import MOST_EXCUSES
from rocm_ci.runner.selection import skips
from rocm_ci.settings.shapes import ARGUMENTS, BOOLEAN, LINE, SCRIPT, Key, Layers
from rocm_ci.settings.values import join_arguments
from rocm_ci.terms import HIP, ROCR
from rocm_ci.text import one_line

_BUILD_FAILED, _TESTS_FAILED, _NO_TESTS = 1, 3, 4
_UPLOAD_FAILED = (38, 45)
_ALWAYS = (
    *("--keep_going", "--color=no", "--curses=no", "--nozip_undeclared_test_outputs"),
    "--nobuild_event_json_file_path_conversion",  # Else a remote cache turns the files' paths into its URIs.
    "--experimental_remote_download_regex=.*/testlogs/.*",  # By the name that Bazel 6 knows too.
)
# Under --keep_going, a package that does not load takes its tests with it and leaves no build event.
_BROKEN_PACKAGE = re.compile(
    r"^(?:ERROR|WARNING): (.*(?:package contains errors|rror loading package|pattern parsing failed).*)",
    re.MULTILINE,
)
_SANITIZER_OPTION = re.compile(r"asan(?![a-z])|sanitize=address", re.IGNORECASE)


class _Run:
    def __init__(self, context: StageContext) -> None:
        self._stage = stage = context.stage
        self._context = context
        self._shell = Shell(context.display, context.stop, context.journal.scrub, context.directory)
        self._events_file = context.scratch / "events.json"
        self._events = Events(self._events_file)
        self._green: dict[str, bool] = {}  # By label: the targets that are in the journal.
        self._recorded: set[str] = set()  # Those of them that come from Bazel's latest start.
        self._earlier: dict[str, Target] = {}  # What its earlier starts left unrecorded.
        self._broken_packages: list[str] = []
        self._named: dict[str, list[str]] = {}  # The patterns that each name from `--test` comes to.
        self._skipped: list[str] = []  # The labels that known issues skip.
        self._lockout = Lockout(context)
        self._suspected: set[str] = set()  # The labels that passed during a reset, and so are not recorded.
        # Stored results may spell an external label as the events do, and a rerun must add to their tests.
        stored = {label_of(name) for name, _ in context.left.red | (context.left.only or set())}
        self._stored = {plain_label(label): label for label in stored}
        self._arguments, self._patterns = command_line.split_arguments(stage.args)
        self._replaces = False  # Whether our patterns stand in for a --target_pattern_file.
        # Not `context.environment`: a sanitizer's preload is for the tests, and Bazel would get it too.
        env = context.variables(command_line.TEST_DIR)
        self._env = lease_environment(context.host, whole_lease(context.leases), env)

    def run(self) -> None:
        stage, context = self._stage, self._context
        context.scratch.mkdir(parents=True, exist_ok=True)
        if not self._shell.which(stage.bazel.command[0], self._env):
            raise UnsoundError(
                f"Stage {stage.name} cannot run {stage.bazel.command[0]}. "
                "Install it in the image, or make it executable."
            )
        selection = self._select()
        if selection is None:
            return
        self._run_once(selection)
        for _ in range(MOST_EXCUSES):
            if self._suspected:
                self._run_suspected()
        if self._suspected and not context.stop.reason:
            raise CutShortError(
                f"A GPU of the host was reset each time that {min(self._suspected)} ran. "
                "Look at the driver's messages in dmesg, and run the job again with --nocache_test_results."
            )

    def _run_suspected(self) -> None:
        context = self._context
        wait_for_driver(context.host.files, lambda: context.stop.reason)
        if context.stop.reason:
            return
        self._look_at_driver(now=True)
        labels, self._suspected, self._replaces = sorted(self._suspected), set(), True
        self._events_file.unlink()
        self._events, self._earlier = Events(self._events_file), {}
        self._recorded.difference_update(labels)  # A wrapper may bring the others along.
        self._run_once(labels, "--nocache_test_results")

    def _run_once(self, selection: list[str], *more: str) -> None:
        context = self._context
        started = time.monotonic()
        with ExitStack() as leftovers:
            # The user's options come last, and so win.
            options = [*self._options(leftovers), *self._arguments, *more]
            done = self._test(options, selection, self._follow)
        self._record(everything=True)
        self._record_matches()
        self._record_gpu_time(time.monotonic() - started)
        self._note_local_tests()
        built_with = filter(_is_build_option, self._events.options)
        if context.plan.sanitizer and any(map(_SANITIZER_OPTION.search, built_with)):
            context.journal.write(Instrumented())
        if not done.stopped:
            self._judge(done)

    def _test(self, options: list[str], patterns: list[str], on_output: Callable[[str], None]) -> Completed:
        context = self._context
        with command_line.command(context, self._env, options, patterns, self._replaces) as (argv, env):
            return run_command(
                argv,
                env=env,
                stop=context.stop,
                cwd=context.directory,
                on_output=on_output,
                core_dumps=context.plan.core_dumps,
                on_tick=self._look_at_driver,
            )

    def _look_at_driver(self, now: bool = False) -> None:
        self._lockout.look((), now)

    def _met_a_reset(self, target: Target) -> bool:
        """Whether one of its processes may have been turned away by the driver, and so have seen no GPU."""
        tries, epoch = [one for one in target.tries if not one.cached], time.time() - time.monotonic()
        spans = [(one.started - epoch, one.started + one.seconds - epoch) for one in tries]
        self._look_at_driver(now=any(ended > self._lockout.open_at for _, ended in spans))
        return any(self._context.resets.met(*span) for span in spans)

    def _select(self) -> list[str] | None:
        """The patterns to run, or None if nothing is to run. A wrapper or a file may bring all targets."""
        context, patterns = self._context, self._patterns
        ignored = command_line.ignored(self._stage, self._env, self._shell, context.scratch)
        left_out = [f"-{pattern}" for pattern in ignored]
        again = sorted({label_of(test_id) for test_id, _ in context.left.only or ()})
        if context.left.only is None:
            brought = all(pattern.startswith("-") for pattern in patterns)
            if not (context.rules.may_skip or context.plan.only or (ignored and brought)):
                return [*patterns, *left_out]
        elif not context.rules.may_skip and not any(label.startswith("@") for label in again):
            self._replaces = True
            return [*again, *left_out] if again else None
        listing = self._list()
        self._replaces = True
        if context.left.only is not None:
            spelt = {plain_label(label): label for label in listing.targets}
            patterns = [spelt.get(plain_label(label), label) for label in again]
        else:
            only = context.plan.only
            patterns = command_line.narrow(listing, only) if only else listing.patterns
            self._named = {name: command_line.narrow(listing, [name]) for name in only}
        if not patterns or context.stop.reason:
            return None
        chosen = patterns if context.left.only is not None or context.plan.only else listing.targets
        for label, target in listing.targets.items():
            skippable = target.is_test and label in chosen and not covered(ignored, label)
            if skippable and skips(context, ListedTest(self._id_of(label))):
                left_out.append(f"-{label}")
                self._skipped.append(label)
        return [*patterns, *left_out]

    def _list(self) -> Events:
        """Lists targets by a `test` that builds nothing. Unlike `query`, it has the wrapper's arguments."""
        context = self._context
        path = context.scratch / "listing.json"
        # Only the analysis tells tests, which rules may skip, from other targets.
        depth = "--nobuild" if context.rules.may_skip else "--noanalyze"
        options = [*self._loading_options(path), *self._arguments, depth, "--bes_backend="]
        context.display.say("Listing the stage's targets.")
        done = self._test(options, self._patterns, lambda _: None)
        listing = Events(path)
        listing.read()
        if not done.stopped and (listing.damaged or not listing.complete or not listing.patterns):
            output = context.journal.scrub(done.output)
            raise UnsoundError(
                f"Bazel could not list the targets of stage {self._stage.name}. Correct its arguments, and "
                f"let a wrapper pass them all on. It {done.ending}: {one_line(decisive_line(output))}",
                log=output,
            )
        return listing

    def _id_of(self, label: str) -> str:
        return self._stored.get(plain_label(label), plain_label(label))

    def _loading_options(self, events: Path) -> list[str]:
        options = [*_ALWAYS, f"--build_event_json_file={events}"]
        if python := self._context.plan.python:
            options.append(f"--repo_env=HERMETIC_PYTHON_VERSION={python.replace('t', '-ft')}")
        return options

    def _options(self, leftovers: ExitStack) -> list[str]:
        stage, context = self._stage, self._context
        options = self._loading_options(self._events_file)
        if stage.timeout:
            options.append(f"--test_timeout={math.ceil(stage.timeout * context.project.time_factor)}")
        if stage.reruns is not None:
            options.append(f"--flaky_test_attempts={stage.reruns + 1}")
        # By name, so that no value is on a command line. This machine's own settings stay on it.
        names = {"ROCM_CI_MODE", *context.project.configured, *stage.env}
        if not stage.bazel.remote:
            names |= context.project.exported - {"PATH"}
            options += [f"--test_env={name}" for name in (ROCR, HIP) if name in self._env]
            names |= self._env.keys() & {KEEP_ABORTING}
            if command_line.brings_run_under(stage, self._env, context.directory):
                options += command_line.bounding_options(context, self._env)
            else:
                options += command_line.pinning_options(context, leftovers)
        return options + [f"--test_env={name}" for name in sorted(names)]

    def _follow(self, output: str) -> None:
        self._context.display.say(output)
        self._broken_packages += _BROKEN_PACKAGE.findall(output)
        self._record(everything=False)

    def _record(self, everything: bool) -> None:
        while not self._events.read():  # Bazel starts again by itself after a cache eviction.
            targets = self._events.targets
            self._earlier |= {label: targets[label] for label in targets if label not in self._recorded}
            self._broken_packages += self._events.bad_patterns
            self._events, self._recorded = Events(self._events_file), set()
        self._record_targets((self._earlier if everything else {}) | self._events.targets, everything)

    def _record_targets(self, targets: dict[str, Target], everything: bool) -> None:
        """Journals settled targets. What an eviction can cause, such as a failed build, waits for the end."""
        for label, target in targets.items():
            passed = target.verdict in ("PASSED", "FLAKY")
            settled = (passed or target.verdict in ("FAILED", "TIMEOUT")) and all(target.parts.values())
            if label in self._recorded or not (everything or settled):
                continue
            self._recorded.add(label)
            if passed and (label in self._suspected or self._met_a_reset(target)):
                self._suspected.add(label)
                continue
            no_news = target.build_error is None and target.verdict in ("PASSED", None) and target.cached
            if not (self._green.get(label) and no_news):
                self._green[label] = record_target(self._context, replace(target, label=self._id_of(label)))

    def _record_matches(self) -> None:
        """Only the run tells which names had tests, since options and wrappers leave targets out too."""
        targets = (self._earlier | self._events.targets).values()
        labels = [
            *self._skipped,
            *(one.label for one in targets if one.is_test or one.build_error is not None),
        ]
        if names := [name for name, own in self._named.items() if any(covered(own, one) for one in labels)]:
            self._context.journal.write(Matched(names))

    def _note_local_tests(self) -> None:
        local = [
            label for label, target in self._events.targets.items() if any(t.local for t in target.tries)
        ]
        if local and self._stage.bazel.remote:
            self._context.journal.note(
                f"The stage {self._stage.name} is `remote`, but {len(local)} of its targets ran on this "
                f"machine with no GPU lease, such as {self._id_of(min(local))}. Move them to a stage "
                "without `remote`, or pass --strategy=TestRunner=remote."
            )

    def _record_gpu_time(self, seconds: float) -> None:
        own = self._context.leases
        if own[0].devices and not self._stage.bazel.remote:
            held = seconds * len(whole_lease(own).devices)
            tries = (one for target in self._events.targets.values() for one in target.tries)
            used = min(held, len(own[0].devices) * sum(one.seconds for one in tries if not one.cached))
            self._context.journal.write(GpuTime({"tests": used, "idle": held - used}))

    def _judge(self, done: Completed) -> None:
        """Checks that Bazel's exit status and its events tell the same story."""
        events, journal = self._events, self._context.journal
        output = journal.scrub(done.output)
        ending = f"Bazel {done.ending}: {one_line(decisive_line(output))}"
        status = done.status or events.status or done.status  # A wrapper may swallow it.
        if status in _UPLOAD_FAILED and events.complete and events.status is not None:
            status = events.status
            journal.note("Bazel could not upload its build events to --bes_backend. The results are whole.")
        if status not in (0, _BUILD_FAILED, _TESTS_FAILED, _NO_TESTS):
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
        if len(set(map(plain_label, events.targets))) < len(events.targets):
            raise UnsoundError(
                "Two repositories of one name have a target of one name, so their results cannot be told "
                f"apart. Move one of them from {self._stage.name} to a stage of its own."
            )
        if status in (_BUILD_FAILED, _TESTS_FAILED) and all(self._green.values()):
            severity: Severity = "unsound" if status == _BUILD_FAILED else "red"
            journal.problem("exit-status", f"No target failed, but {ending}", severity, output)
        if any(not tries for target in events.targets.values() for tries in target.parts.values()):
            journal.problem("cut-short", f"Some tests never ran. {ending}", log=output, interruption=True)


def _is_build_option(option: str) -> bool:
    """Whether an option shapes the build, unlike those of ours that hold a path or a variable's name."""
    return not re.match(
        r"--(build_event|target_pattern_file|test_env|sandbox_add|run_under=.*\.rocm-ci-slots)", option
    )


def _build(stage: Stage, own: Layers, layers: Layers) -> Stage:
    bazel = BazelOptions(
        command=own.get("wrapper") or BazelOptions.command,
        **own.fields(("startup", "ignore-file", "ignore-command", "remote", "wrapper-adds-verb")),
    )
    verb = () if bazel.wrapper_adds_verb else (*bazel.startup, "test")
    arguments = join_arguments([own.get("bazel"), *layers.lists("args", "bazel-args")])
    return replace(stage, args=arguments, bazel=bazel, program=(*bazel.command, *verb))


@contextmanager
def _foreground(context: StageContext, request: DebugRequest) -> Iterator[Foreground]:
    """`bazel run` gives a test the terminal, where `bazel test` does not."""
    bazel, (label, _, case) = context.stage.bazel, request.test.id.partition("::")
    if bazel.wrapper_adds_verb:
        raise UsageError(
            f"Stage {context.stage.name} starts Bazel through a wrapper that only tests. "
            f"Use `bazel run {label}`."
        )
    options = command_line.split_arguments(context.stage.args)[0]
    options += [f"--run_under={shlex.join(request.under)}"] * bool(request.under)
    options += [f"--test_filter={case.replace('::', '.')}"] * bool(case)
    env = lease_environment(
        context.host, context.leases[0], context.variables(request.env["ROCM_CI_TEST_DIR"])
    )
    yield Foreground(
        [*bazel.command, *bazel.startup, "run", *options, label, "--", *request.args], env, context.directory
    )


FRAMEWORK = Framework(
    name="bazel",
    title="Bazel",
    ids="LABEL, or LABEL::CLASS::CASE",
    traits=Traits(has_targets=True, uses_environment=False),
    guarantees={Guarantee.CONTAINS_CRASHES, Guarantee.RERUNS_THE_REST, Guarantee.TOLERATES_SAFELY},
    key=Key(ARGUMENTS, "Makes this a Bazel stage, with these targets and options."),
    own_keys={
        "wrapper": Key(ARGUMENTS, "A command to call in place of `bazel`, with Bazel's arguments."),
        "wrapper-adds-verb": Key(BOOLEAN, "The wrapper says `test` itself, and gets only what follows it."),
        "startup": Key(ARGUMENTS, "Bazel's start-up options, which go before `test`."),
        "ignore-file": Key(LINE, "A file that lists targets to leave out."),
        "ignore-command": Key(SCRIPT, "A command that prints targets to leave out."),
        "remote": Key(BOOLEAN, "Tests run by remote execution, so the stage leases no local GPU."),
    },
    job_keys={"bazel-args": Key(ARGUMENTS, "Arguments added to every Bazel stage.")},
    heeds=USUAL_KEYS - {"shards", "stop-hopeless"},
    needs={
        "workers": Need(lambda stage: not stage.bazel.remote, "a stage that is not `remote`"),
        "workers-per-card": Need(
            lambda stage: stage.workers_per_card != "auto", "another kind of stage; Bazel has no `auto`"
        ),
        "wrapper-adds-verb": Need(
            lambda stage: stage.bazel.command != ("bazel",), "a stage with a `wrapper`"
        ),
    },
    build=_build,
    run=lambda context: _Run(context).run(),
    foreground=_foreground,
)
