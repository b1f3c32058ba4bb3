"""Whatever the file holds, the result is a sound matrix or a refusal that names the file."""

import json
import os
import random
import re
import runpy

import jsonschema
import msgspec
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from rocm_ci.config import keys
from rocm_ci.config.keys import json_schema
from rocm_ci.config.source import INPUTS
from rocm_ci.errors import UsageError
from rocm_ci.plan import JobPlan
from rocm_ci.settings import yamlfile
from support.configs import CONFIG, matrix

pytestmark = pytest.mark.usefixtures("in_empty_repository")

ROUNDS = int(os.environ.get("ROCM_CI_FUZZ_ROUNDS", "600"))
SEED = """\
x-limits: &limits {timeout: 10m, reruns: 2}
runner: [self-hosted, gfx942]
env: {FLAG: on, MORE: "$FLAG x"}
secrets: {secret-1: TOKEN, secret-2: {file: key.pem}}
build: {run: make, wheels: dist/*.whl, runner: cpu}
modes:
  py3.12:
  asan:
    python: 3.11
    env: {MORE: $MORE y}
    stages:
      unit: {args: -m fast, exclude: [a.py]}
stages:
  unit:
    <<: *limits
    pytest: -m "not slow" tests
    shards: 2
  native:
    run: |
      ctest
    needs: unit
  targets: {bazel: -- //... -//x, gpus: all}
"""
KEYS = sorted({*keys.TOP_KEYS, *keys.MODE_KEYS, *keys.STAGE_KEYS, *keys.BUILD_KEYS, "skip", "file", "unit"})
ODD_VALUES = [
    *(
        "",
        "~",
        "[]",
        "{}",
        "[[]]",
        "[{}]",
        '""',
        '" "',
        "*limits",
        "[*limits, a]",
        "-1",
        "0",
        "1",
        "999",
        "all",
    ),
    *("1e9", "true", '"["', '"\\0"', '"\\ud800"', "é", "²", "a/b", "..", "x" * 300, "{run: x}", "[a, [b]]"),
]
SYMBOLS = [*(bytes([byte]) for byte in b" \t\n\r-:,[]{}#&*!|>'\"%@`?\\\x00\xff\x85"), b"<<: ", b"---\n"]


def _mutate(chance):
    text = SEED
    for _ in range(chance.randint(1, 2)):
        pattern, choices = chance.choice(
            [
                (r"[\w-]+(?=: )", KEYS),
                (r"(?<=: )[^\n,{}\[\]]+|\{[^{}]*\}|\[.*?\]", ODD_VALUES),
                (r"(?m)^.*\n", [""]),
            ]
        )
        found = chance.choice(list(re.finditer(pattern, text)))
        text = text[: found.start()] + chance.choice(choices) + text[found.end() :]
    data = text.encode()
    while chance.random() < 0.3:
        at = chance.randrange(len(data))
        data = data[:at] + chance.choice(SYMBOLS) + data[at + chance.randrange(3) :]
    return data


def _check(found):
    assert 0 < len(found.jobs) <= 256
    assert len({job.plan.job_id().artifact for job in found.jobs}) == len(found.jobs)
    for job in found.jobs:
        assert job.runner
        assert job.build in {None, *(build.key for build in found.builds)}
        assert msgspec.convert(job.plan.to_json(), JobPlan) == job.plan
        # Every stage of the mode is in exactly one job, or in one full set of shards.
        for name in job.plan.mode_stages:
            holders = [
                j.plan for j in found.jobs if j.plan.mode == job.plan.mode and name in j.plan.job_id().stages
            ]
            size = len(holders)
            assert size
            assert [plan.shard for plan in holders] == (
                [(n + 1, size) for n in range(size)] if size != 1 else [None]
            )


@pytest.mark.parametrize("libyaml", [True, pytest.param(False, marks=pytest.mark.full)])
def test_damaged_configs(libyaml, monkeypatch):
    if not libyaml:
        monkeypatch.delattr(yaml, "CSafeLoader", raising=False)
        monkeypatch.setattr(yamlfile, "_Loader", runpy.run_path(yamlfile.__file__)["_Loader"])
    chance, accepted = random.Random(ROUNDS), 0
    for _ in range(ROUNDS):
        data = _mutate(chance)
        try:
            _check(matrix(data))
            accepted += 1
        except UsageError as error:
            assert re.match(rf"{CONFIG}:\d+: |\S*x{{300}}", str(error)), data
    assert ROUNDS / 20 < accepted < ROUNDS


@given(st.dictionaries(st.sampled_from(list(INPUTS)), st.sampled_from(ODD_VALUES) | st.text(), max_size=3))
def test_odd_inputs(inputs):
    try:
        _check(matrix(SEED, **inputs))
    except UsageError as error:
        assert "\n" not in str(error)


def _typed(node):
    if node.is_mapping:
        return {key: _typed(child) for key, child in node.mapping().items()}
    return [_typed(item) for item in node.items()] if node.is_list else node.text()


_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\x00"), max_size=8)


@given(
    st.recursive(
        _TEXT, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_TEXT, inner, max_size=3)
    ),
    st.booleans(),
)
def test_the_reader_gives_back_what_pyyaml_wrote(data, flow):
    assert _typed(yamlfile.parse(yaml.safe_dump({"k": data}, default_flow_style=flow), "f")) == {"k": data}


def test_the_schema_and_the_reader_agree_on_every_key_in_every_place():
    validator = jsonschema.Draft7Validator(json.loads(json_schema()))
    places = ["%s", "modes: {m: {%s}}", "stages: {s: {%s}}", "modes: {m: {stages: {s: {%s}}}}", "build: {%s}"]
    for key in KEYS:
        for place in places:
            verdicts = []
            for value in ("1", "true", "gfx942", "3.12", "address", "file", "push", "{}"):
                text = place % f"{key}: {value}"
                try:
                    keys.CONFIG.read(yamlfile.parse(text, "f"))
                    verdicts.append((validator.is_valid(yaml.safe_load(text)), True))
                except UsageError:
                    verdicts.append((validator.is_valid(yaml.safe_load(text)), False))
            # Either both know the key here and share a value for it, or neither knows it.
            assert (True, True) in verdicts or set(verdicts) == {(False, False)}, (key, place)
