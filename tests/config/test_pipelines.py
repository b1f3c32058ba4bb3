"""The keys that real pipelines need: products of modes, variables, caches, and notices for idle keys."""

import json

import pytest

from rocm_ci.github.entries import settings_digest
from support.configs import matrix, plans, refusal

pytestmark = pytest.mark.usefixtures("in_empty_repository")

PRODUCT = """
image: rocm/dev:$ROCM
matrix:
  ROCM: [6.4, 7.0]
  python: [3.10, 3.12]
  kernels: {ck: {}, triton: {env: {TRITON: "1"}, stages: {unit: {args: -x}}}}
  exclude: rocm6.4-*-triton
modes:
  rocm7.0-py3.10-triton: {allow-failure: true, stages: {unit: {args: -q}}}
  asan: {python: 3.12, env: {ROCM: 7.1}}
stages: {unit: {pytest: tests}}
"""


def test_a_product_of_modes():
    made = {job.plan.mode: job.plan for job in matrix(PRODUCT).with_images_from({}).jobs}
    assert {mode: (plan.image, plan.python) for mode, plan in made.items()} == {
        "rocm6.4-py3.10-ck": ("rocm/dev:6.4", "3.10"),
        "rocm6.4-py3.12-ck": ("rocm/dev:6.4", "3.12"),
        "rocm7.0-py3.10-ck": ("rocm/dev:7.0", "3.10"),
        "rocm7.0-py3.10-triton": ("rocm/dev:7.0", "3.10"),
        "rocm7.0-py3.12-ck": ("rocm/dev:7.0", "3.12"),
        "rocm7.0-py3.12-triton": ("rocm/dev:7.0", "3.12"),
        "asan": ("rocm/dev:7.1", "3.12"),
    }
    changed = made["rocm7.0-py3.10-triton"]
    assert (changed.env, changed.allow_failure) == ({"ROCM": "7.0", "TRITON": "1"}, True)
    assert changed.stages[0].args == ("tests", "-x", "-q")


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        ("matrix: {image: [a, b]}", "write a mapping from names to settings"),
        ("matrix: {python: [3.11, latest]}", "is no Python version"),
        ("matrix: {A: []}", "has no values"),
        ("matrix: {A: [1], exclude: [a2]}", "names no mode"),
        ("matrix: {A: [1], exclude: [a1]}", "the matrix is empty"),
        ("matrix: {" + ", ".join(f"{axis}: [1, 2, 3, 4]" for axis in "ABCDE") + "}", "Use fewer values"),
        ('image: "ci:${{ github.sha }}"', "$GITHUB_SHA"),
        ("cache: [$CCACHE_DIR]", "with no variable"),
        ("cache: [build/*.o]", "no pattern"),
        ("cache: [../outside]", "inside the repository"),
        ("cache: {key-files: a.lock}", "Add `paths`"),
        ("artifacts: /var/log/*", "from the working directory"),
        ("artifacts: logs/**.txt", "only between slashes"),
    ],
)
def test_a_wrong_value_is_refused_with_its_line_and_cure(text, cure):
    assert refusal(text).startswith(".github/rocm-ci.yml:1: ") and cure in refusal(text)


def test_an_images_variables_are_filled_in_or_refused(project):
    project.write({"ci.yml": "env: {TAG: v$BUILD}\nmodes: {a: {image: 'ci:$GITHUB_SHA-${TAG}'}}"})
    done = project.cli("plan", "--config", "ci.yml", "--json", env={"GITHUB_SHA": "abc", "BUILD": 7})
    assert json.loads(done.stdout)["jobs"][0]["image"] == "ci:abc-v7"
    done = project.cli("plan", "--config", "ci.yml", env={"GITHUB_SHA": "abc"})
    assert done.code == 2 and "needs $BUILD, which is not set" in done.stderr


@pytest.mark.parametrize(
    "text", ["A=$A x=1\r\n# No\n\nB='b'", "A: $A x=1\nB: b", '{"A": "$A x=1", "B": "b"}']
)
def test_the_env_input_lies_between_the_top_level_and_a_mode(text):
    made = plans("env: {A: top, C: c}\nmodes: {one: {}, two: {env: {B: mode}}}", env=text)
    assert made["one"].env == {"A": "top x=1", "B": "b", "C": "c"} and made["two"].env["B"] == "mode"
    assert "input env: 'A B' sets no variable" in refusal(env="A B")


def test_cached_paths_are_from_the_repositorys_root(tmp_path):
    (tmp_path / "python").mkdir()
    config = "working-directory: python\ncache: [build/, ../deps, $HOME/.ccache, /opt/x]"
    assert matrix(config).jobs[0].cache.paths == (
        "python/build",
        "deps",
        "~/.ccache",
        "/opt/x",
    )


@pytest.mark.parametrize(
    ("text", "inputs", "named"),
    [
        ("stages:\n  a: {run: x, workers: 2, shards: 2}", {}, ["2: stages.a.workers", "2: stages.a.shards"]),
        ("shards: 2\ntimeout: 5\nstages: {a: {run: x}}", {}, ["1: shards", "2: timeout"]),
        ("stages: {a: {run: x}}", {"pytest_args": "-x"}, ["inputs: pytest-args"]),
        ("stages: {a: {pytest: '', gpus: all, workers: 2}}", {}, ["stages.a.workers"]),
        ("stages: {a: {pytest: '', gpus: 0, arch: gfx942}}", {}, ["stages.a.arch"]),
        ("modes: {a: {bazel-args: -s, asan-suppressions: f}}", {}, ["a.asan-suppressions", "a.bazel-args"]),
        ("stages: {a: {scripts: x, import-timeout: 5}}", {}, ["a.import-timeout"]),
        ("stages: {a: {gtest: x, wait-for-gpu: no}}", {}, ["a.wait-for-gpu"]),
        ("stages: {a: {pytest: '', gpus: 0, wait-for-gpu: no}}", {}, ["a.wait-for-gpu"]),
        ("stages: {a: {scripts: x, shorten-hangs: no}}", {}, ["a.shorten-hangs"]),
        ("stages: {a: {ctest: x, isolate: test, lazy: yes, shorten-hangs: no}}", {}, ["isolate", "lazy"]),
        ("stages: {a: {bazel: x, workers-per-card: auto, workers: 2}}", {}, ["a.workers-per-card"]),
        ("stages: {a: {bazel: x, remote: yes, workers: 2, reruns: 1}}", {}, ["a.workers"]),
        ("asan-suppressions: f\nmodes: [asan]\nstages: {a: {bazel: x}}", {}, ["asan-suppressions"]),
        ("import-timeout: 5\nstages: {a: {gtest: x}, b: {scripts: x}}", {}, []),
        ("shards: 2\nworkers: 2\ntimeout: 5\nstages: {a: {run: x}, b: {pytest: ''}}", {}, []),
        ("asan-suppressions: f\nmodes: [py3.12, asan]", {"modes": "py3.12"}, []),
    ],
)
def test_a_key_with_no_effect_gives_a_notice(text, inputs, named):
    places = [notice.partition(": has no effect")[0] for notice in matrix(text, **inputs).notes]
    assert len(places) == len(named) and all(map(str.endswith, places, named))


def test_the_note_names_the_frameworks_that_heed_the_key():
    [note] = matrix("stages: {a: {scripts: x, import-timeout: 5}}").notes
    assert note.endswith(
        "has no effect here, since it is for a pytest, GoogleTest, Catch2, CTest or lit stage."
    )


EVERY_SHARED_KEY = """
modes: {py3.12: {pytest-args: -m a, bazel-args: -s, stages: {s: {env: {A: b}}}}}
timeout: 5
reruns: 2
workers: 3
workers-per-card: auto
arch: gfx942
min-gpus: 2
too-few-gpus: skip
pin: hip
lazy: true
isolate: file
import-timeout: 9
shorten-hangs: false
stop-hopeless: false
shards: 2
"""
BAZEL_KEYS = "wrapper: w, wrapper-adds-verb: yes, startup: -a, ignore-file: f, ignore-command: c, remote: yes"


@pytest.mark.parametrize(
    ("stage", "digest"),
    [
        ("pytest: -m b, args: -x, exclude: e, ranks: 2", "7daf5765d451c2a8"),
        ("run: x, junit: j, gpus: all, allow-failure: yes", "ce0476cf4120fa42"),
        ("gtest: [x, y], args: -a, exclude: e, allow-empty: yes", "adb9d4d3d5f9eaf9"),
        ("ctest: x, args: -L a, exclude: e, working-directory: d", "a0057209ba147260"),
        ("scripts: x, args: -a, exclude: e", "73aada08f392b66e"),
        (f"bazel: //..., args: -a, exclude: e, {BAZEL_KEYS}", "b6c8769ea01fa970"),
    ],
)
def test_every_key_of_a_released_config_is_stored_as_it_was(stage, digest):
    """Even one that the framework ignores. The values are the first release's."""
    assert settings_digest(plans(f"{EVERY_SHARED_KEY}stages: {{s: {{{stage}}}}}")["py3.12"]) == digest


def test_a_released_config_keeps_the_digest_that_earlier_runs_stored():
    """`rerun-of` compares them. The value is the first release's."""
    config = "modes: [py3.12]\nstages: {a: {pytest: t}, b: {run: x}, c: {bazel: //...}}"
    assert settings_digest(plans(config)["py3.12"]) == "a3fc3865e10421b5"
