"""Follows Bazel's build event file while Bazel writes it, and gathers what it says of each target."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

Event = dict[str, Any]


class Part(NamedTuple):
    """One process of a test target. Bazel counts both from 1."""

    shard: int = 1
    run: int = 1


@dataclass(frozen=True)
class Try:
    number: int
    status: str
    seconds: float
    started: float
    cached: bool
    local: bool  # It ran on this machine, just now.
    files: dict[str, Path]  # By Bazel's name for each, such as test.xml. Only those on this machine.


@dataclass
class Target:
    label: str  # As the events spell it, which Bazel also takes as a pattern.
    is_test: bool = False
    built: bool = False
    parts: dict[Part, list[Try]] = field(default_factory=dict)  # Empty if a filter left the test out.
    verdict: str | None = None  # The overall status of a test.
    build_error: str | None = None  # Why it did not build.
    build_error_logs: list[Path] = field(default_factory=list)
    incompatible: bool = False

    @property
    def tries(self) -> list[Try]:
        return [one for part in self.parts.values() for one in part]

    @property
    def cached(self) -> bool:
        return all(one.cached for one in self.tries)


class Events:
    def __init__(self, path: Path) -> None:
        self.targets: dict[str, Target] = {}
        self.patterns: list[str] = []  # Those from a wrapper or a file too.
        self.suites: dict[str, list[str]] = {}  # The tests of each test_suite.
        self.bad_patterns: list[str] = []
        self.options: list[str] = []  # Those from rc files too, in the order in which they apply.
        self.status: int | None = None  # The build's own, whatever became of the upload of its events.
        self.complete = False
        self.damaged = False
        self._path = path
        self._offset = 0
        self._first_line = b""  # It holds the invocation's UUID.
        self._action_logs: dict[str, Path] = {}
        self._handlers: dict[str, Callable[[Event, Event], None]] = {
            "optionsParsed": self._on_options,
            "pattern": self._on_pattern,
            "patternSkipped": self._on_pattern,
            "targetConfigured": self._on_configured,
            "configuredLabel": self._on_label,
            "unconfiguredLabel": self._on_label,
            "actionCompleted": self._on_action,
            "targetCompleted": self._on_completed,
            "testResult": self._on_result,
            "testSummary": self._on_summary,
            "buildFinished": self._on_finished,
        }
        self._explanations: dict[str, str] = {}

    def read(self) -> bool:
        """Takes in the whole lines that are new. False if Bazel started again, and so rewrote the file."""
        try:
            with self._path.open("rb", buffering=0) as file:
                file.seek(self._offset)
                lines = file.readall().split(b"\n")[:-1]
                file.seek(0)
                if file.read(len(self._first_line)) != self._first_line:
                    return False
        except FileNotFoundError:
            return True
        for line in lines:
            self._first_line = self._first_line or line
            self._offset += len(line) + 1
            try:
                self._take(json.loads(line.decode(errors="replace")))
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
                self.damaged = True
        return True

    def _take(self, event: Event) -> None:
        self.complete |= bool(event.get("lastMessage"))
        for kind, subject in event["id"].items():
            if kind in self._handlers and not subject.get("aspect"):
                self._handlers[kind](subject, event)

    def _target(self, subject: Event) -> Target:
        label = re.sub(r"^@+//", "//", subject["label"])
        return self.targets.setdefault(label, Target(label))

    def _on_options(self, _: Event, event: Event) -> None:
        self.options = [str(option) for option in event.get("optionsParsed", {}).get("cmdLine", [])]

    def _on_pattern(self, subject: Event, event: Event) -> None:
        if "expanded" in event:
            self.patterns = [str(pattern) for pattern in subject.get("pattern", [])]
            for suite in event["expanded"].get("testSuiteExpansions", []):
                self.suites[suite["suiteLabel"]] = [str(label) for label in suite.get("testLabels", [])]
            for child in event.get("children", []):
                if "targetConfigured" in child:
                    self._target(child["targetConfigured"])
        if event.get("aborted", {}).get("reason") == "LOADING_FAILURE":
            self.bad_patterns.append(str(event["aborted"].get("description") or subject["pattern"]))

    def _on_label(self, subject: Event, event: Event) -> None:
        self._explanations[subject["label"]] = str(event.get("aborted", {}).get("description", ""))

    def _on_configured(self, subject: Event, event: Event) -> None:
        target = self._target(subject)
        target.is_test |= "testSize" in event.get("configured", {})
        self._note_abort(target, event)

    def _on_action(self, subject: Event, event: Event) -> None:
        if path := _local_path(event.get("action", {}).get("stderr", {})):
            self._action_logs[subject["primaryOutput"]] = path

    def _on_completed(self, subject: Event, event: Event) -> None:
        target = self._target(subject)
        self._note_abort(target, event)
        if "completed" not in event:
            return
        target.built = bool(event["completed"].get("success"))
        if not target.built:
            target.build_error = str(
                event["completed"].get("failureDetail", {}).get("message", "see Bazel's output")
            )
        for child in event.get("children", []):
            if "testResult" in child:
                target.parts.setdefault(_part(child["testResult"]), [])
            elif path := self._action_logs.get(child.get("actionCompleted", {}).get("primaryOutput")):
                target.build_error_logs.append(path)

    def _note_abort(self, target: Target, event: Event) -> None:
        aborted = event.get("aborted", {})
        target.incompatible |= aborted.get("reason") == "SKIPPED"
        if aborted.get("reason") in ("LOADING_FAILURE", "ANALYSIS_FAILURE"):
            causes = (next(iter(child.values())).get("label") for child in event.get("children", []))
            explained = "\n".join(filter(None, (self._explanations.get(cause) for cause in causes)))
            target.build_error = explained or str(aborted.get("description") or aborted["reason"])

    def _on_result(self, subject: Event, event: Event) -> None:
        if (result := event.get("testResult")) is None:
            return
        execution = result.get("executionInfo", {})
        cached = bool(result.get("cachedLocally") or execution.get("cachedRemotely"))
        attempt = Try(
            int(subject.get("attempt", 1)),
            str(result.get("status", "NO_STATUS")),
            _seconds(result, "testAttemptDuration"),
            max(int(result.get("testAttemptStartMillisEpoch", 0)) / 1000, 0),
            cached,
            not cached and bool(re.search("local|sandbox|standalone|worker", execution.get("strategy", ""))),
            _files(result.get("testActionOutput", [])),
        )
        self._target(subject).parts.setdefault(_part(subject), []).append(attempt)

    def _on_summary(self, subject: Event, event: Event) -> None:
        if "testSummary" in event:
            self._target(subject).verdict = str(event["testSummary"].get("overallStatus", "NO_STATUS"))

    def _on_finished(self, _: Event, event: Event) -> None:
        if "exitCode" in event.get("finished", {}):
            self.status = int(event["finished"]["exitCode"].get("code", 0))


def _files(outputs: list[Event]) -> dict[str, Path]:
    files = {output["name"]: path for output in outputs if (path := _local_path(output))}
    for name, path in list(files.items()):
        # Bazel 9 lists the undeclared outputs one by one, in place of their folder.
        if name.startswith("test.outputs/") and name.count("/") < len(path.parents):
            files.setdefault("test.outputs", path.parents[name.count("/") - 1])
    return files


def _part(subject: Event) -> Part:
    return Part(int(subject.get("shard", 1)), int(subject.get("run", 1)))


def _seconds(result: Event, name: str) -> float:
    if name in result:
        return max(float(result[name].removesuffix("s")), 0)
    return max(int(result.get(f"{name}Millis", 0)) / 1000, 0)


def _local_path(file: Event) -> Path | None:
    uri = file.get("uri", "")
    return Path(unquote(uri.removeprefix("file://"))) if uri.startswith("file://") else None
