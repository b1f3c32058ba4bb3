"""How the ROCm runtime reads its visibility variables. The filters stack, and each renumbers from 0."""

from collections.abc import Mapping, Sequence

from rocm_ci.gpus.sysroot import is_number

ROCR = "ROCR_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
CUDA = "CUDA_VISIBLE_DEVICES"
VARIABLES = (ROCR, HIP, CUDA, "GPU_DEVICE_ORDINAL")


def hip_variable(environ: Mapping[str, str | None]) -> str | None:
    """The variable that HIP obeys, if any."""
    return next((name for name in (HIP, CUDA) if environ.get(name) is not None), None)


def visible(uuids: Sequence[str], environ: Mapping[str, str]) -> list[int]:
    """Which of the GPUs with these UUIDs a HIP program sees, in its order."""
    left = _rocr(environ[ROCR], uuids) if ROCR in environ else list(range(len(uuids)))
    if name := hip_variable(environ):
        return [left[position] for position in _hip(environ[name], [uuids[index] for index in left])]
    return left


def _rocr(setting: str, uuids: Sequence[str]) -> list[int]:
    """The GPUs that ROCr's variable selects. An invalid, repeated or ambiguous token ends the list."""
    chosen: list[int] = []
    for token in setting.split(","):
        matches = _matches(token.strip(), uuids)
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen


def _hip(setting: str, uuids: Sequence[str]) -> list[int]:
    """The GPUs that HIP's variable selects.

    An invalid token ends the list, even for a space; a repeat is skipped; a UUID takes its first match.
    """
    chosen: list[int] = []
    for token in setting.split(","):
        matches = _matches(token, uuids)
        if not matches:
            break
        if matches[0] not in chosen:
            chosen.append(matches[0])
    return chosen


def _matches(token: str, uuids: Sequence[str]) -> list[int]:
    if is_number(token):
        return [int(token)] if int(token) < len(uuids) else []
    if len(token) <= len("GPU-"):
        return []
    return [index for index, uuid in enumerate(uuids) if uuid.lower().startswith(token.lower())]
