"""Decides which stages a run leaves out, by `when`, `paths` and `ignore-paths`. If unsure, a stage runs."""

import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from rocm_ci.config.keys import LABEL
from rocm_ci.config.modes import Mode
from rocm_ci.config.patterns import Patterns, joined
from rocm_ci.config.source import Inputs, Source
from rocm_ci.git import ask_git, checkout_of
from rocm_ci.plan import DEFAULT_RULES, LeftOut, Place
from rocm_ci.settings.shapes import Layers
from rocm_ci.settings.values import quoted
from rocm_ci.text import read_log

PROPOSING_EVENTS = ("pull_request", "merge_group")
WORKFLOWS = ".github/workflows"


def in_expression(label: str) -> str:
    """A label as a JSON string that can stand within the quotes of a workflow's expression."""
    return json.dumps(label, ensure_ascii=False).replace("'", "''").replace("}", r"\u007d")


class Occasion(NamedTuple):
    """What a run is for."""

    event: str = ""  # With none, `when` leaves nothing out.
    labels: Collection[str] = ()
    changed: Collection[str] | None = None  # Files, from the repository's root. None: they are not known.


class Choice(NamedTuple):
    left_out: tuple[LeftOut, ...]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Conditions:
    source: Source
    modes: Sequence[Mode]  # All of the config's, since inputs must not change which files `paths` cover.
    inputs: Inputs

    @cached_property
    def triggers(self) -> list[str]:
        """All that any `when` names."""
        return list(dict.fromkeys(one for own in self._owners() for one in own.get("when", ())))

    @property
    def labels(self) -> list[str]:
        return [one.removeprefix(LABEL) for one in self.triggers if one.startswith(LABEL)]

    @property
    def needs_changes(self) -> bool:
        return bool(self._paths or self._ignored)

    @property
    def can_leave_out(self) -> bool:
        return self.needs_changes or bool(self.triggers)

    def goes_by_paths(self, event: str | None) -> bool:
        """Whether the changed files choose the stages. They do for a local run that names no event."""
        return self.needs_changes and (not event or event in PROPOSING_EVENTS)

    def choose(self, occasion: Occasion) -> Choice:
        if self.inputs.tests:  # They were asked for by name, and may be in any stage.
            return Choice(())
        by_event, notes = dict(self._by_event(occasion)), []
        reasons = dict(by_event)
        if self.goes_by_paths(occasion.event) and (occasion.event or occasion.changed is not None):
            if doubt := self._doubt(occasion.changed):
                notes.append(f"`paths` and `ignore-paths` leave nothing out, since {doubt}.")
            else:
                reasons = dict(self._by_paths(occasion.changed or (), by_event)) | by_event
        left_out = []
        for mode in self.modes:
            name = mode.plan.mode
            for stage in reversed(mode.plan.stages):  # A stage needs only earlier ones.
                for need in () if (name, stage.name) in reasons else stage.needs:
                    reasons.pop((name, need), None)
            left_out += [
                LeftOut(
                    name,
                    stage.name,
                    why,
                    None if stage.holds_gpus else 0.0,
                    (name, stage.name) not in by_event,
                )
                for stage in mode.plan.stages
                if (why := reasons.get((name, stage.name)))
            ]
        return Choice(tuple(left_out), tuple(notes))

    def idle_keys(self) -> Iterator[str]:
        """A note for each pattern that matches no file, and each event or label that starts no workflow."""
        files = joined(ask_git(self._root, "ls-files", "-z").split("\0")) if self.needs_changes else ""
        for key in [*self._paths, *filter(None, [self._ignored])] if files.strip("\0") else ():
            if idle := [quoted(one.text) for one in key.patterns if not one.is_in(files)]:
                yield str(key.place.error(f"no file of the repository matches {' or '.join(idle)}."))
        texts = map(read_log, sorted((self._root / WORKFLOWS).glob("*.y*ml"))) if self.triggers else ()
        workflows = "\n".join(text for text in texts if "unit-tests.yml" in text).lower()
        words = set(re.findall(r"\w+", workflows))
        for trigger in self.triggers if workflows else ():
            label = trigger.removeprefix(LABEL)
            if label == trigger and trigger not in words:
                yield f"`when` names {trigger}, but no workflow that calls rocm-ci runs on that event."
            elif label != trigger and (
                "labeled" not in words
                or ("label.name" in workflows and in_expression(label.lower())[1:-1] not in workflows)
            ):
                yield (
                    f"`when` names the label {quoted(label)}, but adding it starts no run. Remove the "
                    "workflow, and `rocm-ci init` writes one that does."
                )

    def _owners(self) -> Iterator[Layers]:
        """What each mode and each stage sets itself."""
        for mode in self.modes:
            yield mode.settings
            yield from (placed.own for placed in mode.stages.values())

    @cached_property
    def _paths(self) -> list[Patterns]:
        found = (own.get("paths") for own in self._owners())
        return list({id(one): one for one in found if one}.values())

    @property
    def _ignored(self) -> Patterns | None:
        return self.source.top.settings.get("ignore-paths")

    @cached_property
    def _root(self) -> Path:
        return checkout_of(self.source.directory.resolve()) or Path.cwd()

    def _by_event(self, occasion: Occasion) -> Iterator[tuple[Place, str]]:
        met = {occasion.event, *(f"{LABEL}{label}".lower() for label in occasion.labels)}
        by_hand = self.inputs if occasion.event == "workflow_dispatch" else Inputs()

        def unmet(own: Layers, whose: str) -> str:
            when = own.get("when", ())
            if not when or met.intersection(map(str.lower, when)):
                return ""
            return f"{whose} `when` asks for {' or '.join(when)}"

        for mode in self.modes if occasion.event else ():
            of_mode = "" if by_hand.modes else unmet(mode.settings, "the mode's")
            for name, placed in mode.stages.items():
                if why := of_mode or ("" if by_hand.stages else unmet(placed.own, "the stage's")):
                    yield (mode.plan.mode, name), why

    def _doubt(self, changed: Collection[str] | None) -> str:
        """Why the changed files cannot tell what to leave out."""
        if not changed:
            return "the changed files are not known" if changed is None else "no file changed"
        settings = self._settings_files()
        for file in sorted(changed):
            if file.startswith(f"{WORKFLOWS}/") or file in settings:
                return f"{quoted(file)} changed, which says how the tests run"
        paths = joined(changed)
        covered = set[str]().union(*(key.matching(paths) for key in (*self._paths, self._ignored) if key))
        unknown = min(set(changed) - covered, default=None)
        return "" if unknown is None else f"{quoted(unknown)} changed, which neither of them covers"

    def _settings_files(self) -> set[str]:
        """The config and the rules, with what they link to, and the rules that a change may have deleted."""
        directory = self.source.directory
        files = [directory / mode.plan.known_issues for mode in self.modes if mode.plan.known_issues]
        files += [Path(self.source.path)] if self.source.path else []
        given = {mode.settings.get("known-issues") or DEFAULT_RULES for mode in self.modes}
        folders = (directory, Path(), *(file.parent for file in files))
        files += [folder / name for folder in folders for name in given]
        paths = {path for file in files for path in (file.absolute(), file.resolve())}
        paths |= {path.with_suffix(suffix) for path in paths for suffix in (".yml", ".yaml")}
        return {os.path.relpath(path, self._root) for path in paths}

    def _by_paths(self, changed: Collection[str], out: Collection[Place]) -> Iterator[tuple[Place, str]]:
        """`out` has the stages that `when` leaves out."""
        paths = joined(changed)
        # A submodule is one changed path, and any file in it may differ.
        submodules = [file for file in changed if (self._root / file).is_dir()]
        hits = {id(key): key.matching(paths) | set(filter(key.reach_into, submodules)) for key in self._paths}

        def matches(own: Layers) -> set[str] | None:
            return hits.get(id(own.get("paths")))

        stages = {
            (mode.plan.mode, name): (matches(mode.settings), matches(placed.own))
            for mode in self.modes
            for name, placed in mode.stages.items()
        }
        if not any(hits.values()):
            yield from ((place, "every changed file is in `ignore-paths`") for place in stages)
            return
        stages = {place: both for place, both in stages.items() if place not in out}
        claimed = set[str]().union(*(own or () for _, own in stages.values()))
        has_a_mode = {name for (_, name), (of_mode, own) in stages.items() if of_mode != set() and own}
        for (mode, name), (of_mode, own) in stages.items():
            # A stage whose own files changed must run somewhere.
            if of_mode == set() and (not own or name in has_a_mode):
                yield (mode, name), "no changed file is in the mode's `paths`"
            # A file that only the mode names may bear on any of its stages.
            elif own == set() and (of_mode or set()) <= claimed:
                yield (mode, name), "no changed file is in the stage's `paths`"
