"""Files as people type them, and what they are told when one is wrong."""

import codecs
from pathlib import Path

import pytest

from rocm_ci.settings import values
from support.configs import CONFIG, matrix, plans, refusal, stages

pytestmark = pytest.mark.usefixtures("in_empty_repository")

PLAIN = """\
env: {PLACE: "café"}
modes:
  old: {python: "3.10", runner: ["box"]}
build: |
  ./configure
  make
stages:
  unit: {pytest: "-k 'a b' tests", timeout: 90, exclude: ["x.py"], lazy: true}
"""
RETYPED = """\
# A comment.
---
x-limits: &limits
  timeout: 1m30s  # Another.
  lazy: no
env:
  PLACE: café
modes:
  - old:
      python: 3.10
      runner: box
build: [./configure, make]
stages:
  unit:
    lazy: Yes
    <<: *limits
    pytest: |
      -k "a b" \\
      # Where they are:
      tests
    exclude: x.py
    reruns:
...
"""


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + PLAIN.encode(),
        PLAIN.encode("utf-16"),
        PLAIN.encode("utf-16-be"),
        PLAIN.encode("cp1252"),
        PLAIN.replace("\n", "\r\n").encode(),
        PLAIN.replace("\n", "\r").encode(),
        PLAIN.replace("\n  ", "\n\xa0\xa0").encode(),
        PLAIN.replace("stages:", "\t\nstages:").encode() + b"\x1a",
        RETYPED.encode(),
    ],
)
def test_every_spelling_gives_the_same_plan(saved):
    assert matrix(saved) == matrix(PLAIN)


def test_a_file_in_no_known_encoding_is_refused_with_the_cure():
    message = refusal(b"image: \x81\x8d\n")
    assert message.startswith(f"{CONFIG}: ") and message.endswith("Save it as UTF-8.")


def test_an_anchor_may_be_used_again_and_a_tag_makes_text():
    text = "python: 3.10\nenv: {A: &v a, B: *v, C: &v c, D: *v, E: !!str null}"
    assert list(plans(text)["py3.10"].env.values()) == ["a", "a", "c", "c", "null"]


def test_unquoted_values_stay_as_typed():
    typed = [
        "on",
        "NO",
        "true",
        "010",
        "0x1F",
        "1_000",
        "1e3",
        "3.10",
        "12:30",
        "2026-01-02",
        "null",
        "~",
        "",
    ]
    plan = plans("python: 3.10\nenv:\n" + "".join(f"  V{i}: {text}\n" for i, text in enumerate(typed)))[
        "py3.10"
    ]
    assert (plan.python, list(plan.env.values())) == ("3.10", typed)


def test_a_list_of_arguments_has_one_in_each_item():
    assert stages("stages: {a: {pytest: [-m, not slow, my tests]}}")["a"].args == (
        "-m",
        "not slow",
        "my tests",
    )
    assert stages("stages: {a: {pytest: [-m slow]}}")["a"].args == ("-m", "slow")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("90s", 90),
        ("10m", 600),
        ("1.5 h", 5400),
        ("1h 30m", 5400),
        ("2 Minutes", 120),
        ("500ms", 0.5),
    ],
)
def test_durations(text, seconds):
    assert values.parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text", ["", "-1", "1h30", "10 parsecs", "1,5m", "1:30", "nan", "inf", "m", "1" * 59]
)
def test_ambiguous_durations_are_refused(text):
    with pytest.raises(ValueError, match="90, 90s, 10m"):
        values.parse_duration(text)


@pytest.mark.parametrize("text", ["0/4", "5/4", "1", "a/b", "1/0"])
def test_shards_count_from_one(text):
    assert values.parse_shard(" 4 / 4") == (4, 4)
    with pytest.raises(ValueError, match="such as 1/4"):
        values.parse_shard(text)


@pytest.mark.parametrize(
    ("text", "line", "cure"),
    [
        ("image: a\nrunnr: b", 2, "unknown key 'runnr'. Did you mean 'runner'?"),
        ("PYTEST_ARGS: x", 1, "Did you mean 'pytest-args'?"),
        ("zzz: 1", 1, "Choose from: runner, image"),
        (
            "stages:\n  a:\n    pytest: t\n    timout: 5",
            4,
            "stages.a: unknown key 'timout'. Did you mean 'timeout'?",
        ),
        ("stages:\n  a:\n    image: x", 3, "Move it to the top level, or into a mode."),
        ("sanitizer: address", 1, "Move it into a mode"),
        ("image: a\n\nimage: b", 3, "'image' is repeated from line 1"),
        ("env:\n  A: 1\n  A: 2", 3, "'A' is repeated from line 2"),
        ("modes:\n- a\n- a", 3, "'a' is repeated"),
        ("image: a\nmodes: {}", 2, "the matrix is empty"),
        ("modes: []", 1, "the matrix is empty"),
        ("modes:", 1, "the matrix is empty"),
        ("stages:", 1, "there is no stage"),
        ("modes:\n  m:\n    stages: {a: {skip: true}}\nstages: {a: {run: x}}", 3, "skips every stage"),
        ("reruns: many", 1, "a whole number from 0 to 100"),
        ("shards: 0", 1, "a whole number from 1 to 256"),
        ("timeout: 0", 1, "must be above 0"),
        ("lazy: maybe", 1, "true or false"),
        ("workers-per-card: 1.5", 1, "is no number of workers per card"),
        ("arch: MI300X", 1, "such as gfx942"),
        ("python: three", 1, "such as 3.12"),
        ("image: [a, b]", 1, "expected one value, but found a list"),
        ("env:\n  - A=1", 1, "Leave out the dashes"),
        ("env:\n  A B: 1", 2, "A variable's name"),
        ("runner: {group: g}", 1, "found a mapping"),
        ("just words", 1, "expected `key: value` pairs"),
        ("modes: {m: {sanitizer: adress}}", 1, "Did you mean 'address'?"),
        ("modes:\n  m:\n    stages:\n      multi_gpu: {args: -x}", 4, "Did you mean 'multi-gpu'?"),
        ("stages:\n  a: {timeout: 5}", 2, "scripts, bazel, but this has none"),
        ("stages:\n  a: {pytest: t, run: x}", 2, "this has pytest and run"),
        ('stages:\n  a: {run: ""}', 2, "Say what the stage runs"),
        ("stages:\n  a:\n    run: x\n    args: -x", 4, "means nothing to a `run` stage"),
        ("stages:\n  a: {pytest: t, gpus: most}", 2, "or all"),
        ('stages:\n  a:\n    pytest: -m "not slow', 3, "no closing quotation"),
        ("stages:\n  unit: {run: x}\n  b: {run: x, needs: unti}", 3, "Did you mean 'unit'?"),
        ("stages:\n  a: {run: x, needs: b}\n  b: {run: x}", 2, "move 'b' above this one"),
        ("build:\n  run: make\n  runner: cpu", 3, "both `run` and `wheels`"),
        ("build:\n  run: make\n  image: i", 3, "Add `runner`"),
        ("secrets:\n  secret1: A", 2, "Did you mean 'secret-1'?"),
        ("secrets:\n  secret-1:", 2, "say where the secret goes"),
        ("secrets:\n  secret-1: A\n  secret-2: A", 3, "another secret goes to 'A'"),
        ("known-issues: gone.yml", 1, "there is no file 'gone.yml'"),
        ("working-directory: gone", 1, "there is no folder 'gone'"),
        ("env:\n\tA: 1", 2, "Indent with spaces, not tabs"),
        ("```yaml\nimage: a\n```", 1, "Remove the ``` lines"),
        ("image: a\nbuild: echo a: b", 2, "put a value in quotes"),
        ("stages:\n  a:\n    run: x\n    junit: *xml", 4, "begins with * in quotes"),
        ("build: ! grep -r TODO", 1, "begins with ! in quotes"),
        ("image: !!python/name:os.system x", 1, "as a tag"),
        ("image: a\n---\nimage: b", 3, "a second document"),
        ("image: a\nbuild: \x07", 2, "control character"),
        ('build: "a\\0b"', 1, "no usable character"),
        ("x-a: &a [b]\nenv:\n  *a : c", 3, "a key must be text"),
        ("x-loop: &a [*a]", 1, "no anchor that is complete"),
    ],
)
def test_a_fault_names_the_file_the_line_and_the_cure(text, line, cure):
    message = refusal(text)
    assert message.startswith(f"{CONFIG}:{line}: ")
    assert cure in message


def test_a_fault_shows_even_in_a_mode_that_is_not_selected():
    assert "no such stage" in refusal("modes: {a: , b: {stages: {gone: {skip: true}}}}", modes="a")


def test_the_rules_are_checked_with_the_config():
    Path(".github/known-issues.yml").write_text("- name: fft\n  lgo: text\n")
    assert refusal().startswith(".github/known-issues.yml:2: ")


@pytest.mark.parametrize(
    ("inputs", "cure"),
    [
        ({"modes": "asn"}, "there is no mode 'asn'. Did you mean 'asan'?"),
        ({"stages": "single"}, "Did you mean 'single-gpu'?"),
        ({"shards": "many"}, "input shards: 'many' does not fit"),
        ({"runner": '["a", '}, "input runner: "),
        ({"config": "gone.yml"}, "gone.yml: there is no such config"),
        ({"config": ".github"}, ".github: cannot be read"),
        ({"shards": 52}, "260 jobs, past GitHub's limit of 256"),
    ],
)
def test_a_wrong_input_is_named(inputs, cure):
    assert cure in refusal(**inputs)
