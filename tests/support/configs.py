"""Resolves a config in a temporary folder, without starting a process."""

import textwrap
from pathlib import Path

import pytest

from rocm_ci.config.matrix import load_matrix
from rocm_ci.config.source import Inputs
from rocm_ci.errors import UsageError

CONFIG = Path(".github/rocm-ci.yml")


def matrix(text=None, **inputs):
    if text is not None:
        CONFIG.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
    return load_matrix(Inputs.from_strings({name.replace("_", "-"): value for name, value in inputs.items()}))


def plans(text=None, **inputs):
    """Each mode's plan, for configs with one job a mode."""
    return {job.plan.mode: job.plan for job in matrix(text, **inputs).jobs}


def stages(text=None, **inputs):
    """The stages of the first job."""
    return {stage.name: stage for stage in matrix(text, **inputs).jobs[0].plan.stages}


def titles(text=None, **inputs):
    return [job.plan.job_id().title for job in matrix(text, **inputs).jobs]


def refusal(text=None, **inputs):
    with pytest.raises(UsageError) as raised:
        matrix(text, **inputs)
    return str(raised.value)
