"""Every snippet, link, generated table and quoted message in the manual holds."""

import ast
import json
import re
import shlex
import subprocess
import sys
from typing import get_args

import pytest
import yaml

from rocm_ci.cli.main import parse
from rocm_ci.config import keys
from rocm_ci.config.rules import load_rules
from rocm_ci.errors import ProblemCode
from support import reference, validator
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
    assert languages <= {"yaml", "sh", "json", "text", "python"}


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_generated_tables_are_current(page):
    assert page.read_text() == reference.regenerated(page.read_text()), "run: make docs"


def test_every_generated_table_stands_once():
    marked = [found[2] for page in PAGES for found in reference.GENERATED.finditer(page.read_text())]
    assert sorted(marked) == sorted(reference.TABLES)
    assert reference.DEFAULTS.keys() <= {*keys.TOP_KEYS, *keys.STAGE_KEYS}


def test_every_quoted_message_is_in_the_source():
    def text_of(node):
        if isinstance(node, ast.JoinedStr):
            return "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
        return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""

    trees = (ast.parse(path.read_text()) for path in ROOT.glob("scripts/rocm_ci/**/*.py"))
    source = "\n".join({text_of(node) for tree in trees for node in ast.walk(tree)})
    quotes = re.findall(r"(?m)^> (.*)", (ROOT / "docs/troubleshooting.md").read_text())
    assert quotes
    assert [one for one in quotes if not re.search(".*".join(map(re.escape, one.split("…"))), source)] == []


def shows(shown, output):
    """Whether this is the output, where `...` stands for any text."""
    parts = (re.escape(part.strip()) for part in shown.split("..."))
    return re.fullmatch(".*".join(parts), output.strip(), re.DOTALL)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the tutorial's config has no mode for this Python")
def test_the_tutorial_prints_what_it_and_the_readme_show(project, tmp_path):
    author = {f"GIT_{who}_{what}": "a" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    env = project.environment({**author, "XDG_CACHE_HOME": tmp_path / "cache", "PIP_NO_INDEX": 1})
    env["ROCR_VISIBLE_DEVICES"] = "0"  # One worker starts sooner than four.
    outputs = []
    for language, text in FENCE.findall((ROOT / "docs/first-run.md").read_text()):
        if language == "python":
            project.write({re.match(r"# (\S+)", text)[1]: text})
        elif language == "sh":
            env |= dict(re.findall(r"(?m)^export (\w+)=(\S+)", text))
            done = subprocess.run(
                ["bash", "-ec", f"exec 2>&1 </dev/null\n{text}"],
                cwd=project.path,
                env=env,
                capture_output=True,
                text=True,
            )
            assert done.returncode == ("# exits with 1" in text), done.stdout
            outputs.append(done.stdout)
        else:
            assert shows(text, outputs[-1]), outputs[-1]
    [red] = [text for language, text in FENCE.findall(PAGES[0].read_text()) if language == "text"]
    assert any(shows(f"...{red}", output) for output in outputs)


def test_every_problem_code_is_in_the_manual():
    table = (ROOT / "docs/results.md").read_text().partition("### Problem codes")[2].partition("\n## ")[0]
    assert set(re.findall(r"`([a-z-]+)`(?=, `| \|)", table)) == set(get_args(ProblemCode))
