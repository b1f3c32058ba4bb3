"""Past a limit comes a clear refusal, under a cap on memory and CPU time."""

import resource

import pytest

from support.configs import matrix

pytestmark = pytest.mark.usefixtures("in_empty_repository")


def _cap():
    resource.setrlimit(resource.RLIMIT_AS, (400 * 2**20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (15, 15))


def _doubling(first, template):
    return f"x-0: &a0 {first}\n" + "".join(
        f"x-{n}: &a{n} {template % ', '.join([f'*a{n - 1}'] * 9)}\n" for n in range(1, 15)
    )


TOO_MUCH = {
    "size": ("#" * 2**21, "limit of 1024 KiB"),
    "nesting": ("x-a: " + "[" * 500_000, "limit of 40 levels"),
    "nesting by alias": (
        "x-0: &a0 a\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(100)),
        "limit of 40 levels",
    ),
    "aliases": (_doubling("a", "[%s]"), "with its aliases expanded"),
    "merges": (_doubling("{a: b}", "{<<: [%s]}"), "with its aliases expanded"),
    "long aliases": (f"x-a: &a {'a' * 500_000}\nx-b: [{'*a,' * 100}]", "with its aliases expanded"),
    "one value": (f"pytest-args: {'a' * 900_000}", "limit of 100,000 characters"),
    "variables": (
        f"env: {{A: {'a' * 90_000}}}\nmodes: {{m: {{env: {{A: {'$A' * 40_000}}}}}}}",
        "past 100,000 characters",
    ),
    "modes": ("modes:\n" + "".join(f"  m{n}:\n" for n in range(257)), "limit of 256"),
    "matrix": ("modes: [a, b]\nshards: 129", "258 jobs, past GitHub's limit of 256"),
    "stages in all": (
        f"modes: {list(range(200))}\nstages:\n" + "".join(f"  s{n}: {{run: x}}\n" for n in range(60)),
        "limit of 2,048",
    ),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_too_much_is_refused(project, case):
    text, reason = TOO_MUCH[case]
    run = project.write({".github/rocm-ci.yml": text}).cli("plan", preexec_fn=_cap)
    assert (run.code, run.stdout) == (2, "")
    assert run.stderr.startswith("rocm-ci: .github/rocm-ci.yml")
    assert reason in run.stderr


def test_an_endless_file_is_refused(project):
    run = project.cli("plan", "--config", "/dev/zero", preexec_fn=_cap)
    assert (run.code, "limit of 1024 KiB" in run.stderr) == (2, True)


def test_the_limits_are_above_real_use():
    excluded = [f"tests/test_{n}.py::Test::test_{n}" for n in range(2000)]
    jobs = matrix(
        f"modes: {list(range(16))}\nstages: {{a: {{pytest: , shards: 16, exclude: {excluded}}}}}"
    ).jobs
    assert (len(jobs), len(jobs[-1].plan.stages[0].exclude)) == (256, 2000)
