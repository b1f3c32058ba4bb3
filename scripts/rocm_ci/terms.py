"""The names and patterns that the worker and the supervisor both go by. It needs no pytest."""

import re
from collections.abc import Mapping

MULTI_GPU_MARK = "multiaccelerator"
# Begins the name of a group that rocm-ci makes, and not the suite. Such groups may differ between listings.
OUR_GROUP = "rocm-ci: "

ROCR = "ROCR_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
CUDA = "CUDA_VISIBLE_DEVICES"
VISIBILITY = (ROCR, HIP, CUDA, "GPU_DEVICE_ORDINAL")

THROWN_IN_SET_UP = r"thrown in (?:SetUp\(\)|the test fixture's constructor)"  # In GoogleTest's words.

_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")
# The parts of a case's parameters that may differ from process to process, as a time or a folder does.
NUMBERS_IN_PARAMETERS = re.compile(
    r"(?:(?:(?<=[-\[])-)?[0-9a-fx.]*[0-9](?:e[-+][0-9])?[0-9a-f]*|\b[a-f]{4}\b|\btmp\w{8}\b)(?=.*\]$)"
)


def without_addresses(test_id: str) -> str:
    """An id without objects' addresses, which differ from process to process."""
    return _ADDRESS.sub("0x", test_id) if "0x" in test_id else test_id


def with_changes(env: Mapping[str, str], changes: Mapping[str, str | None]) -> dict[str, str]:
    """An environment with these variables set, or removed where the value is None."""
    return {name: value for name, value in {**env, **changes}.items() if value is not None}
