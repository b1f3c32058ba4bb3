"""Every key of `rocm-ci.yml`: the one source of its validation and of its JSON Schema."""

import json
from dataclasses import replace
from typing import Any

from rocm_ci.config.patterns import PATTERNS
from rocm_ci.frameworks.registry import FRAMEWORKS
from rocm_ci.settings import shapes, values
from rocm_ci.settings.shapes import ARGUMENTS, BOOLEAN, LIMIT, LINE, NAMES, SCRIPT, TEXTS, Key, Node, Shape
from rocm_ci.settings.values import MAX_JOBS, MAX_MINUTES

MAX_STAGES = 2048  # Of all modes together.
MAX_AXES = 8
MAX_NAME = 60
PYTHON_VERSION = r"3\.[0-9]{1,2}(?:\.[0-9]{1,3})?t?"
SECRET_SLOTS = {f"secret-{number}": f"ROCM_CI_SECRET_{number}" for number in range(1, 5)}
LABEL = "label:"  # Begins an entry of `when` that names a pull request's label.
EVENTS = (
    "pull_request", "merge_group", "push", "schedule", "workflow_dispatch", "repository_dispatch", "release",
    "pull_request_review", "issue_comment", "create", "deployment", "deployment_status", "registry_package",
)  # fmt: skip


def parse_event(text: str) -> str:
    if (name := text.strip().lower()) not in EVENTS:
        cure = values.suggest(text, [*EVENTS, f"{LABEL}NAME"])
        raise ValueError(f"{values.quoted(text)} is not an event on which rocm-ci runs. {cure}")
    return name


def _read_when(node: Node) -> tuple[str, ...]:
    triggers = []
    for item in node.items():
        # With a space after its colon, YAML reads `label: NAME` as a mapping.
        label = item.mapping(["label"]).get("label") if item.is_mapping else None
        for text in [LABEL + LINE.read(label)] if label else NAMES.read(item):
            kind, _, name = text.partition(":")
            is_label = kind.lower() == "label" and name.strip()
            triggers.append(
                LABEL + name.strip() if is_label else replace(item, value=text).parse(parse_event)
            )
    if not triggers:
        raise node.error(f"is empty. List events, such as schedule, or labels, as {LABEL}NAME.")
    return tuple(triggers)


_NAME = shapes.matching(
    rf"[^,\x00-\x1f]{{1,{MAX_NAME}}}", f"A name has 1 to {MAX_NAME} characters and no comma."
)
_VARIABLE = shapes.matching(values.NAME, "A variable's name has letters, digits and _.")
_PYTHON = shapes.matching(
    PYTHON_VERSION, "Write one version, such as 3.12; for several, use `modes`.", ("string", "number")
)
_ENV = Key(
    shapes.named(shapes.VALUE, _VARIABLE, shapes.MAX_ITEMS),
    "Variables. $NAME stands for another variable, and $$ for a dollar sign.",
)
_RUNNER = Key(NAMES, "The labels of the runner.")
_ALLOW_FAILURE = Key(BOOLEAN, "It runs and is reported, but never fails the check.")
_TRIGGER = {
    "anyOf": [
        {"enum": list(EVENTS)},
        {"type": "string", "pattern": f"^{LABEL}."},
        {"type": "object", "required": ["label"]},
    ]
}
CONDITION_KEYS = {
    "paths": Key(PATTERNS, "In a pull request or a merge queue, it runs only if one of these files changed."),
    "when": Key(
        Shape(_read_when, {"anyOf": [_TRIGGER, {"type": "array", "items": _TRIGGER, "minItems": 1}]}),
        "The events and labels for which it runs, such as `schedule` and `label:ci-slow`.",
    ),
}
_IMAGE = shapes.parsed(values.parse_image, {"type": "string"})


_FRAMEWORKS = FRAMEWORKS.values()
# A stage has these of its own; the top level and a mode set them for all stages at once.
STAGE_DEFAULTS = {
    "timeout": Key(LIMIT, "The time limit for one test. On a `run` stage: for the whole command."),
    "reruns": Key(shapes.count(0, 100), "Further attempts for a red test. One that then passes is flaky."),
    "workers": Key(shapes.count(1, 1024), "How many workers run at once. By default, one for each card."),
    "workers-per-card": Key(
        shapes.parsed(
            values.parse_workers_per_card,
            {
                "anyOf": [
                    {"type": "number", "exclusiveMinimum": 0},
                    {"type": "string", "examples": ["partitions", "auto"]},
                ]
            },
        ),
        "Workers on each card: a whole number, 0.5 for every second card, partitions or auto.",
    ),
    "arch": Key(
        shapes.matching(r"gfx[0-9a-f]{3,4}", "Write one architecture, such as gfx942."),
        "Use only GPUs of this architecture, and fail without them.",
    ),
    "min-gpus": Key(shapes.count(0, 1024), "Fail on a runner with fewer GPUs."),
    "too-few-gpus": Key(shapes.choice("fail", "skip"), "What a stage does on a runner with too few GPUs."),
    "pin": Key(shapes.choice("both", "rocr", "hip"), "Which visibility variables carry a worker's lease."),
    "isolate": Key(shapes.choice("worker", "file", "test"), "What gets a fresh process."),
    "import-timeout": Key(LIMIT, "The time limit for importing one test file."),
    "shorten-hangs": Key(
        BOOLEAN, "Shorten the limit for the cases of a test function once two of them have hung."
    ),
    "stop-hopeless": Key(
        BOOLEAN, "Stop a stage in which every test crashes, hangs or leaves its process unusable."
    ),
    "shards": Key(shapes.count(1, MAX_JOBS), "Spread a stage that lists its tests over this many runners."),
    **{name: key for one in _FRAMEWORKS for name, key in one.default_keys.items()},
}
# A stage refuses those of these that its framework does not have.
FRAMEWORK_KEYS = {
    **{one.name: one.key for one in _FRAMEWORKS},
    "args": Key(ARGUMENTS, "More arguments for its framework. A mode's are added to the stage's."),
    "exclude": Key(TEXTS, "Test ids, files, classes or Bazel targets to leave out. A mode's are added."),
    **{name: key for one in _FRAMEWORKS for name, key in one.own_keys.items()},
}
STAGE_KEYS = {
    **FRAMEWORK_KEYS,
    "env": _ENV,
    "needs": Key(NAMES, "Earlier stages. If one of them is red, this stage is not run."),
    "allow-empty": Key(BOOLEAN, "It is not an error when this stage runs no test."),
    "allow-failure": _ALLOW_FAILURE,
    "working-directory": Key(LINE, "The folder in which this stage runs, from the top-level one."),
    **CONDITION_KEYS,
    "own-job": Key(BOOLEAN, "Give this stage a job to itself."),
    "install": Key(SCRIPT, "With `own-job`: a shell script that runs after the mode's `install`."),
    "timeout-minutes": Key(shapes.count(1, MAX_MINUTES), "With `own-job`: the time limit for that job."),
    "runner": _RUNNER,
    "gpus": Key(
        shapes.parsed(values.parse_gpus, {"anyOf": [{"type": "integer", "minimum": 0}, {"const": "all"}]}),
        "GPUs for each worker: a number, 0 for a CPU stage, or all.",
    ),
    **STAGE_DEFAULTS,
}
BUILD_KEYS = {
    "run": Key(SCRIPT, "The shell script that builds the project."),
    "wheels": Key(TEXTS, "Glob patterns for the wheels that it makes, which are then installed."),
    "runner": Key(NAMES, "Build the wheels in a job of their own on this runner, for test jobs to share."),
    "image": Key(_IMAGE, "That job's image. By default, the mode's."),
    "container-options": Key(LINE, "That job's container options. By default, none."),
    "python": Key(_PYTHON, "That job's Python, when one build makes the wheels for every version."),
}
SECRET_KEYS = {
    "env": Key(_VARIABLE, "The variable that gets the secret, or the file's path if there is a file."),
    "file": Key(LINE, "The file that gets the secret, with mode 600. It is removed afterwards."),
}
_SECRET = shapes.shorthand(shapes.record(SECRET_KEYS), "env")
CACHE_KEYS = {
    "paths": Key(TEXTS, "Folders and files to keep between runs. ~ is the home folder."),
    "key-files": Key(TEXTS, "Glob patterns. When one of these files changes, the cache starts empty."),
}
# These reach `verdict.policy.FailPolicy` by name.
VERDICT_KEYS = {
    "fail-on": Key(shapes.choice("any", "new"), "With `new`, a failure that the base commit has too passes."),
    "try-base": Key(BOOLEAN, "Run failing tests on the base commit when it has no stored result."),
    "base-minutes": Key(
        shapes.count(1, MAX_MINUTES), "A job's time for building and trying the base commit."
    ),
    "max-new-skips": Key(shapes.count(0, 10_000_000), "More tests that passed before and now skip are red."),
}
# The top level has these, and a mode can override each.
JOB_KEYS = {
    "runner": _RUNNER,
    "image": Key(_IMAGE, "The container image, which may hold $VARIABLES. With none, jobs use no container."),
    "container-options": Key(LINE, "Options for `docker create`, in place of the usual ones for AMD GPUs."),
    "volumes": Key(TEXTS, "Container volumes, each as SOURCE:TARGET."),
    "timeout-minutes": Key(shapes.count(1, MAX_MINUTES), "The time limit for a whole job."),
    "fetch-depth": Key(shapes.count(0, 1_000_000), "How many commits to check out. 0 is all, with the tags."),
    "cache": Key(shapes.shorthand(shapes.record(CACHE_KEYS), "paths"), "What each mode keeps between runs."),
    "artifacts": Key(TEXTS, "Glob patterns for files to copy into the result folder, green or red."),
    "python": Key(_PYTHON, "The Python version."),
    "env": _ENV,
    "setup": Key(SCRIPT, "A shell script that runs first. What it exports reaches every later step."),
    "build": Key(shapes.shorthand(shapes.record(BUILD_KEYS), "run"), "How to build the project."),
    "install": Key(SCRIPT, "A shell script that installs the project and what its tests need."),
    "secrets": Key(
        shapes.named(_SECRET, shapes.choice(*SECRET_SLOTS), len(SECRET_SLOTS)),
        "Where each of the workflow's secret slots goes: a variable, or a file.",
    ),
    **{name: key for one in _FRAMEWORKS for name, key in one.job_keys.items()},
    "asan-suppressions": Key(LINE, "A suppression file for AddressSanitizer."),
    "lsan-suppressions": Key(LINE, "A suppression file for LeakSanitizer."),
    "require-instrumented": Key(BOOLEAN, "With `false`, code that lacks the sanitizer is only a warning."),
    "core-dumps": Key(BOOLEAN, "Let crashed processes and GPUs write core dumps."),
    "require-gpus": Key(BOOLEAN, "Fail on a runner without GPUs, instead of testing on the CPU."),
    "check-gpu-use": Key(BOOLEAN, "A stage that holds GPUs and never opens one is red."),
    "probe": Key(SCRIPT, "A command that runs a tiny kernel, and fails on a sick card."),
    "probe-timeout": Key(LIMIT, "The time limit for the probe."),
    "known-issues": Key(LINE, "The file of known-issue rules."),
    **VERDICT_KEYS,
    "flaky-is-red": Key(BOOLEAN, "A test that passed only on a later attempt fails the check."),
}
_SKIP_KEY = {"skip": Key(BOOLEAN, "Leave this stage out of this mode.")}
_MODE_ONLY = {
    "sanitizer": Key(shapes.choice("address", "none"), "Build and test with this sanitizer."),
    "allow-failure": _ALLOW_FAILURE,
    **CONDITION_KEYS,
}
_HOMES = {
    **dict.fromkeys(STAGE_KEYS, "Move it into a stage, under `stages`."),
    **dict.fromkeys(JOB_KEYS, "Move it to the top level, or into a mode."),
    **dict.fromkeys(_MODE_ONLY, "Move it into a mode, under `modes`."),
    **dict.fromkeys(_SKIP_KEY, "Move it under `stages` in a mode, or use `exclude` for single tests."),
    **dict.fromkeys(
        ("modes", "matrix", "stages", "ignore-paths", "max-parallel"), "Move it to the top level."
    ),
    "working-directory": "Move it to the top level, or into a stage.",
    **dict.fromkeys(
        ("allow-failure", *CONDITION_KEYS), "Move it into a mode, under `modes`, or into a stage."
    ),
    "paths-ignore": "Write `ignore-paths`, at the top level.",
    "key-files": "Move it under `cache`, beside `paths`.",
    "wheels": "Move it under `build`, beside `run`.",
    **{key: f"A stage takes its arguments in `{one.name}`." for one in _FRAMEWORKS for key in one.job_keys},
    "jobs": "It belongs in a workflow, and this file is rocm-ci's config.",
}
MODE_KEYS = {
    **JOB_KEYS,
    **STAGE_DEFAULTS,
    **_MODE_ONLY,
    "stages": Key(
        shapes.named(shapes.record(STAGE_KEYS | _SKIP_KEY, _HOMES), _NAME, MAX_STAGES),
        "Changes to single stages in this mode.",
    ),
}
_MODES = shapes.named(shapes.record(MODE_KEYS, _HOMES), _NAME, MAX_JOBS)
TOP_KEYS = {
    **JOB_KEYS,
    **STAGE_DEFAULTS,
    "working-directory": Key(LINE, "The folder in which commands run, and to which paths are relative."),
    "ignore-paths": Key(
        PATTERNS, "A pull request or merge queue that changes only these files runs nothing."
    ),
    "max-parallel": Key(shapes.count(1, MAX_JOBS), "How many jobs run at once. By default, all."),
    "modes": Key(
        shapes.or_names(_MODES),
        "The modes by name, each with what it overrides. By default each runs every stage.",
    ),
    "matrix": Key(
        shapes.named(shapes.mapping_or(_MODES, NAMES), _VARIABLE, MAX_AXES),
        "A mode for each combination: of `python` versions, of a variable's values, or of named settings. "
        "`exclude` lists names to leave out.",
    ),
    "stages": Key(
        replace(shapes.named(shapes.record(STAGE_KEYS, _HOMES), _NAME, MAX_STAGES), reads_empty=True),
        "The stages by name, in order. Each runs even if one before it failed.",
    ),
}
CONFIG = shapes.record(TOP_KEYS, _HOMES)


def json_schema() -> str:
    # Most keys are allowed in several places, and are spelled out only once.
    shared = {name: key.schema for name, key in (STAGE_KEYS | JOB_KEYS).items()}

    def refer(part: Any) -> Any:
        if isinstance(part, list):
            return [refer(item) for item in part]
        if not isinstance(part, dict):
            return part
        return {
            name: {"$ref": f"#/definitions/{name}"} if shared.get(name) == child else refer(child)
            for name, child in part.items()
        }

    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "rocm-ci.yml"}
    return json.dumps({**heading, **refer(CONFIG.schema), "definitions": shared}, indent=1)
