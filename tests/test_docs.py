"""Every snippet and link in the manual holds."""

import json
import re
import shlex
import subprocess
from typing import get_args

import pytest
import yaml

from rocm_ci.cli.main import COMMANDS, parse
from rocm_ci.config.rules import load_rules
from rocm_ci.errors import ProblemCode
from support import validator
from support.project import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def snippets(*languages):
    return [
        pytest.param(found[2], id=f"{page.name}:{page.read_text().count(chr(10), 0, found.start()) + 1}")
        for page in PAGES
        for found in FENCE.finditer(page.read_text())
        if found[1] in languages
    ]


def test_every_snippet_is_of_a_kind_that_is_checked():
    languages = {found[1] for page in PAGES for found in FENCE.finditer(page.read_text())}
    assert languages <= {"yaml", "sh", "json", "text"}


@pytest.mark.parametrize("text", snippets("yaml"))
def test_yaml(text, project, tool, monkeypatch, capsys):
    name = re.match(r"# (\.github/\S+)", text)[1]
    path = project.write({name: text}).path / name
    monkeypatch.chdir(project.path)
    if name.endswith("known-issues.yml"):
        assert load_rules(path)
    elif name.endswith("rocm-ci.yml"):
        if rules := yaml.safe_load(text).get("known-issues"):
            project.write({rules: "- {name: a, log: b}"})
        args = parse(["plan", "--json"])
        assert args.command_main(args) == 0
        assert json.loads(capsys.readouterr().out)
    else:
        assert validator.faults(path) == []
        # As local calls, actionlint checks their inputs, secrets and outputs too.
        subprocess.check_call(["git", "init", "-q"])
        (project.path / "actions").symlink_to(ROOT / "actions")
        for workflow in ("unit-tests.yml", "publish.yml", "explain.yml"):
            (project.path / f".github/workflows/ours-{workflow}").symlink_to(
                ROOT / ".github/workflows" / workflow
            )
        local = re.sub(r"org/rocm-ci/(\S+)@v1", r"./\1", text).replace(
            "./.github/workflows/", "./.github/workflows/ours-"
        )
        path.write_text(local)
        command = [
            tool("actionlint"),
            "-config-file",
            ROOT / ".github/actionlint.yaml",
            "-ignore",
            "label .* is unknown",
            path,
        ]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout


def test_githubs_validator_can_fail(project):
    call = "on: push\njobs:\n  a:\n    uses: org/rocm-ci/.github/workflows/"
    steps = "on: push\njobs:\n  a:\n    runs-on: x\n    steps:\n      - "
    wrong_id = "{id: one, shell: sh, run: 'echo ${{ steps.two.outputs.x }}'}"
    action = "name: a\ndescription: b\nruns:\n  using: composite\n  steps:\n    - "
    cases = {
        "input.yml": (call + "unit-tests.yml@v1\n    with: {imagee: x}", "imagee is not defined"),
        "required.yml": (call + "publish.yml@v1", "workflow is required"),
        "absent.yml": (call + "absent.yml@v1", "Unable to find"),
        "step.yml": (steps + wrong_id, "invalid: two"),
        "theirs.yml": (steps + "{uses: org/rocm-ci/actions/plan@v1, with: {nope: x}}", "input 'nope'"),
        "ours.yml": (steps + "{uses: $/actions/clean, with: {nope: x}}", "input 'nope'"),
        "key/action.yml": (action + "{run: x, shell: sh, timeout-minutes: 1}", "timeout-minutes"),
        "step/action.yml": (action + wrong_id, "invalid: two"),
        "input/action.yml": (action + "{shell: sh, run: 'echo ${{ inputs.nope }}'}", "invalid: nope"),
    }
    project.write({name: text for name, (text, _) in cases.items()})
    found = validator.faults(*(project.path / name for name in cases))
    for name, (_, words) in cases.items():
        assert any(line.startswith(f"{project.path / name}:") and words in line for line in found), name


@pytest.mark.parametrize("text", snippets("sh"))
def test_shell(text):
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)
    for line in text.replace("\\\n", " ").splitlines():
        words = [word for word in shlex.split(line, comments=True) if not re.match(r"[A-Z_]+=", word)]
        if words[:1] == ["rocm-ci"]:
            assert parse(words[1:]).command_main
        elif words[:1] == ["make"]:
            assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()
        assert all((ROOT / word).exists() for word in words if word.startswith("benchmarks/"))


@pytest.mark.parametrize("text", snippets("json"))
def test_json(text):
    assert json.loads(text)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings}


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def test_every_command_and_every_flag_of_test_is_in_the_manual(capsys):
    manual = (ROOT / "docs/commands.md").read_text()
    with pytest.raises(SystemExit):
        parse(["test", "--help"])
    flags = set(re.findall(r"--[a-z-]+[a-z]\b", capsys.readouterr().out.partition("\n\n")[0]))
    assert [
        name for name in [*flags, *(f"rocm-ci {command}" for command in COMMANDS)] if name not in manual
    ] == []


def test_every_problem_code_is_in_the_manual():
    table = (ROOT / "docs/results.md").read_text().partition("### Problem codes")[2].partition("\n## ")[0]
    assert set(re.findall(r"`([a-z-]+)`(?=, `| \|)", table)) == set(get_args(ProblemCode))
