"""Makes the manual's reference tables and the config's schema from the code. `make docs` runs it."""

import argparse
import importlib
import re
from collections import defaultdict
from functools import partial
from pathlib import Path

import yaml

from rocm_ci.cli.main import COMMANDS
from rocm_ci.config import keys
from rocm_ci.config.modes import DEFAULT_RUNNER
from rocm_ci.frameworks.registry import FRAMEWORKS
from rocm_ci.runner.framework import Guarantee

ROOT = Path(__file__).parents[2]
GENERATED = re.compile(r"(<!-- generated:(\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
# The table of keys has no defaults: the code applies each where it uses the key.
DEFAULTS = {
    "runner": f"`{DEFAULT_RUNNER[0]}`",
    "timeout-minutes": "360",
    "python": "the image's",
    "require-gpus": "on in the workflow",
    "check-gpu-use": "on",
    "require-instrumented": "on in a mode that the config lists",
    "probe-timeout": "60 s",
    "known-issues": "`.github/known-issues.yml`",
    "fail-on": "`any`",
    "try-base": "on",
    "base-minutes": "60",
    "max-new-skips": "no limit",
    "timeout": "600 s, except for `run` and `bazel`",
    "reruns": "0",
    "workers-per-card": "1",
    "too-few-gpus": "`fail`",
    "pin": "`both`",
    "isolate": "`worker`",
    "import-timeout": "`timeout`, and at least 15 s",
    "shorten-hangs": "on",
    "wait-for-gpu": "on",
    "stop-hopeless": "on",
    "gpus": "1, or `ranks`",
}
IN_A_STAGE = {"runner": "the top level's", "timeout-minutes": "the mode's"}


def table(headings, rows):
    def line(cells):
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    return "\n".join([line(headings), "|---" * len(headings) + "|", *map(line, rows)])


def names(words):
    return ", ".join(f"`{word}`" for word in words)


def config_keys():
    def without(these, *others):
        return {name: key for name, key in these.items() if all(one.get(name) is not key for one in others)}

    def meaning(name, key, defaults):
        choices = key.schema.get("enum")
        default = defaults.get(name)
        parts = [key.description, choices and f"One of {names(choices)}.", default and f"Default: {default}."]
        return " ".join(filter(None, parts))

    shared = keys.JOB_KEYS, keys.STAGE_DEFAULTS
    places = [
        ("At the top level", without(keys.TOP_KEYS, *shared), {}),
        ("At the top level or in a mode", keys.JOB_KEYS, DEFAULTS),
        ("At the top level, in a mode or in a stage", keys.STAGE_DEFAULTS, DEFAULTS),
        ("In a stage", without(keys.STAGE_KEYS, keys.STAGE_DEFAULTS), DEFAULTS | IN_A_STAGE),
        ("In a mode", without(keys.MODE_KEYS, *shared), {}),
        ("In a mode's change to a stage", keys._SKIP_KEY, {}),
        ("In `build`", keys.BUILD_KEYS, {}),
    ]
    return "\n\n".join(
        f"### {place}\n\n"
        + table(["Key", "Meaning"], [[f"`{name}`", meaning(name, key, known)] for name, key in own.items()])
        for place, own, known in places
    )


def workflow(name):
    # YAML reads the key `on` as true.
    call = yaml.safe_load((ROOT / ".github/workflows" / name).read_text())[True]["workflow_call"]
    tables = []
    for part in ("inputs", "secrets", "outputs"):
        alike = defaultdict(list)
        for key, one in call.get(part, {}).items():
            alike["Required. " * one.get("required", False) + one["description"]].append(key)
        if alike:
            rows = [[names(words), about] for about, words in alike.items()]
            tables.append(table([part[:-1].title(), "Meaning"], rows))
    return "\n\n".join(tables)


def actions():
    rows = []
    for path in sorted(ROOT.glob("actions/*/action.yml")):
        action = yaml.safe_load(path.read_text())
        interface = [names(action.get(part, {})) for part in ("inputs", "outputs")]
        rows.append([f"`{path.parent.name}`", action["description"], *interface])
    return table(["Action", "Purpose", "Inputs", "Outputs"], rows)


def arguments(command):
    parser = argparse.ArgumentParser(add_help=False)
    getattr(importlib.import_module(f"rocm_ci.{COMMANDS[command][0]}"), f"{command}_flags")(parser)
    return parser._actions


def commands():
    def usage(command):
        words = [
            {"?": "[{}]", "*": "[-- {}]", "+": "{}..."}.get(one.nargs, "{}").format(one.metavar or "STEP")
            for one in arguments(command)
            if not one.option_strings
        ]
        return f"`{' '.join(['rocm-ci', command, *words])}`"

    return table(["Command", "Use it to"], [[usage(name), about] for name, (_, about) in COMMANDS.items()])


def flags():
    """A flag that means the same to several commands stands once."""
    users = defaultdict(list)
    for command in (name for name in COMMANDS if name != "github"):
        for one in (one for one in arguments(command) if one.option_strings):
            value = one.metavar or "|".join(one.choices or ())
            # The default of -j is this machine's number of CPUs.
            default = "one for each CPU" if one.dest == "jobs" else one.default
            users[f"{one.option_strings[0]} {value}".strip(), one.help % {"default": default}].append(command)
    groups = defaultdict(list)
    for (flag, about), those in users.items():
        groups[names(those)].append(f"- `{flag}`: {about}")
    return "\n\n".join(f"### {those}\n\n" + "\n".join(lines) for those, lines in groups.items())


def frameworks():
    everyone = FRAMEWORKS.values()
    shared = {key for one in everyone for key in (*one.heeds, *one.default_keys)}

    def claim(one, guarantee):
        return (
            "no" if guarantee not in one.guarantees else "yes, by target" if one.traits.has_targets else "yes"
        )

    def ignored(one):
        return names(sorted(shared - one.keys - keys.FRAMEWORK_KEYS.keys())) or "none"

    rows = [
        ["A test's id", *(one.ids for one in everyone)],
        *([guarantee.value, *(claim(one, guarantee) for one in everyone)] for guarantee in Guarantee),
        ["Keys that it ignores", *map(ignored, everyone)],
    ]
    return table(["Key", *(f"`{one.name}`" for one in everyone)], rows)


TABLES = {
    "keys": config_keys,
    **{name: partial(workflow, name) for name in ("unit-tests.yml", "publish.yml", "explain.yml")},
    "actions": actions,
    "commands": commands,
    "flags": flags,
    "frameworks": frameworks,
}


def regenerated(text):
    return GENERATED.sub(lambda found: f"{found[1]}{TABLES[found[2]]()}\n\n{found[3]}", text)


if __name__ == "__main__":
    for page in ROOT.glob("docs/*.md"):
        page.write_text(regenerated(page.read_text()))
    (ROOT / "docs/rocm-ci.schema.json").write_text(keys.json_schema() + "\n")
