"""Holds the workflows, the actions and their reference to each other, and to our safety rules."""

import re
from pathlib import Path

import pytest
import yaml

from rocm_ci.github import artifacts
from rocm_ci.github.step import NAMES
from rocm_ci.github.steps import STEPS
from support.act import OUTSIDE_ACTIONS
from support.project import ROOT


def load(text):
    return yaml.load(text, Loader=yaml.BaseLoader)  # It leaves the key `on` a string.


ACTIONS = {path.parent.name: load(path.read_text()) for path in ROOT.glob("actions/*/action.yml")}
WORKFLOWS = {path.name: load(path.read_text()) for path in ROOT.glob(".github/workflows/*.yml")}
CALLS = {
    name: flow["on"]["workflow_call"] for name, flow in WORKFLOWS.items() if "workflow_call" in flow["on"]
}
JOBS = WORKFLOWS["unit-tests.yml"]["jobs"]
EVERY_INPUT = Path(__file__).with_name("every_input.yml")


def callers():
    """Every workflow that we ship or show."""
    for path in [
        EVERY_INPUT,
        *ROOT.glob(".github/workflows/*.yml"),
        *ROOT.glob("examples/**/workflows/*.yml"),
    ]:
        yield pytest.param(path.read_text(), id=str(path.relative_to(ROOT)))
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        snippets = re.findall(r"^```yaml\n(# \.github/workflows/.*?)^```", page.read_text(), re.M | re.S)
        for number, snippet in enumerate(snippets):
            yield pytest.param(snippet, id=f"{page.name}-{number}")


def declared(uses):
    """The interface of one of our own actions or workflows."""
    target = uses.partition("@")[0]
    if ours := re.fullmatch(r"(?:\$|org/rocm-ci)/(actions|\.github/workflows)/(.+)", target):
        return (ACTIONS if ours[1] == "actions" else CALLS)[ours[2]]
    return None


@pytest.mark.parametrize("text", list(callers()))
def test_callers_use_only_what_is_declared(text):
    jobs = load(text)["jobs"]
    for job in jobs.values():
        for user in [job, *job.get("steps", [])]:
            if not (interface := declared(user.get("uses", ""))):
                continue
            inputs = interface.get("inputs", {})
            required = {name for name, about in inputs.items() if about.get("required") == "true"}
            assert required <= user.get("with", {}).keys() <= inputs.keys()
            assert user.get("secrets", {}).keys() <= interface.get("secrets", {}).keys()
            if "id" in user:
                used = re.findall(rf"steps\.{user['id']}\.outputs\.([\w-]+)", str(job))
                assert set(used) <= interface.get("outputs", {}).keys()


def test_outside_actions_are_pinned_and_get_inputs_that_they_have():
    steps = [step for flow in WORKFLOWS.values() for job in flow["jobs"].values() for step in job["steps"]]
    outside = [step for step in steps if not step.get("uses", "$/").startswith("$/")]
    assert outside
    for step in outside:
        action, pin = step["uses"].split("@")
        assert re.fullmatch("[0-9a-f]{40}", pin)
        assert step["with"].keys() <= set(OUTSIDE_ACTIONS[action][1])
        assert action != "actions/checkout" or step["with"]["persist-credentials"] == "false"
        cached = (str(artifacts.HISTORY_CACHE), str(artifacts.WHEELS_CACHE), "${{ matrix.job.cache-paths }}")
        assert "cache" not in action or step["with"]["path"] in cached


def test_the_workflows_inputs_are_the_tools_and_the_compatibility_caller_uses_them_all():
    call, caller = CALLS["unit-tests.yml"], load(EVERY_INPUT.read_text())["jobs"]
    assert call["inputs"].keys() == set(NAMES) == caller["gpu"]["with"].keys()
    assert call["secrets"].keys() == caller["gpu"]["secrets"].keys()
    assert call["outputs"].keys() == set(re.findall(r"outputs\.([\w-]+)", str(caller["later"])))
    assert not any("default" in about for about in call["inputs"].values())


def test_each_action_is_one_call_with_its_inputs_in_the_environment():
    assert ACTIONS.keys() == STEPS.keys()
    for name, action in ACTIONS.items():
        [step] = action["runs"]["steps"]
        assert step["run"].endswith(f'bootstrap.py" {name}') and "${{" not in step["run"]
        for output, about in action.get("outputs", {}).items():
            assert about["value"] == f"${{{{ steps.{step['id']}.outputs.{output} }}}}"


def test_the_projects_code_never_meets_a_write_token_and_the_rest_never_a_secret():
    assert "permissions" not in WORKFLOWS["unit-tests.yml"]
    for name, job in JOBS.items():
        used = {step["uses"].partition("@")[0] for step in job["steps"]}
        if used & {"$/actions/run", "$/actions/build"}:
            assert job["permissions"] == {"contents": "read"} and job["strategy"]["fail-fast"] == "false"
        else:
            assert (
                name in ("plan", "report") and "permissions" not in job and "secrets.secret" not in str(job)
            )
    assert "checkout" not in str(JOBS["report"]) + str(WORKFLOWS["publish.yml"])


def test_the_report_job_always_runs_and_hears_of_every_job():
    report, others = JOBS["report"], JOBS.keys() - {"report"}
    assert report["if"] == "always()" and set(report["needs"]) == others
    [step] = [step for step in report["steps"] if step.get("id") == "report"]
    heard = re.findall(r"(\w+)=\$\{\{ needs\.([\w-]+)\.result", step["with"]["job-results"])
    assert set(heard) == {(name.removesuffix("-with-login"), name) for name in others}


@pytest.mark.parametrize("wave", ["build", "test", "after"])
def test_a_job_with_a_login_differs_in_nothing_else(wave):
    plain, private = JOBS[wave], JOBS[f"{wave}-with-login"]
    assert plain["if"] == private["if"].replace("inputs.registry-username", "!inputs.registry-username")
    assert {**plain["container"], "credentials": private["container"]["credentials"]} == private["container"]
    assert {**private, **{key: plain[key] for key in ("if", "container", "name")}} == plain


def test_a_job_has_its_title_when_it_runs_and_words_of_its_own_when_it_is_skipped():
    names = [job["name"] for job in JOBS.values() if "strategy" in job]
    words = {re.fullmatch(r"\$\{\{ '([A-Z][a-z ]+)' && matrix\.job\.title \}\}", name)[1] for name in names}
    assert len(words) == len(names) == 6


def test_finishing_uploading_and_cleaning_outlast_a_failure():
    for name, job in JOBS.items():
        assert (job["steps"][-1]["uses"], job["steps"][-1]["if"]) == ("$/actions/clean", "always()")
        if "strategy" in job:
            assert job["steps"][0]["uses"] == "$/actions/setup", f"{name} would start its clock late"
            last = [step for step in job["steps"] if step["name"] in ("Finish", "Upload")]
            assert [step["if"].startswith("always()") for step in last] == [True, True]
