"""How the ROCm runtime reads its visibility variables. The filters stack, and each renumbers from 0."""

import re
from collections.abc import Mapping, Sequence

from rocm_ci.terms import CUDA, HIP, ROCR

# ROCr reads a number as C does. The groups are its sign, and its digits in base 16, 8 or 10.
_C_NUMBER = re.compile(r"([+-]?)(?:0X([0-9A-F]{1,20})|(0[0-7]{0,20})|([1-9][0-9]{0,20}))")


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
    """The GPUs that ROCr's variable selects.

    An invalid, repeated or ambiguous token ends the list, and an empty one stops the runtime from starting.
    """
    chosen: list[int] = []
    for token in map(str.strip, setting.upper().removesuffix(",").split(",")[: len(uuids)]):
        if not token:
            return []
        number = _c_number(token)
        matches = _named(token, [uuid.upper() for uuid in uuids]) if number is None else [number]
        if token == "GPU-" or len(matches) != 1 or matches[0] in chosen or not 0 <= matches[0] < len(uuids):
            break
        chosen += matches
    return chosen


def _c_number(token: str) -> int | None:
    if not (match := _C_NUMBER.fullmatch(token)):
        return None
    sign, hexadecimal, octal, decimal = match.groups()
    return int(sign + (hexadecimal or octal or decimal), 16 if hexadecimal else 8 if octal else 10)


def _hip(setting: str, uuids: Sequence[str]) -> list[int]:
    """The GPUs that HIP's variable selects.

    An invalid token ends the list, even for a space, a leading zero or a UUID's case. A repeat is skipped,
    and a UUID takes its first match.
    """
    numbers = [str(index) for index in range(len(uuids))]
    chosen: list[int] = []
    for token in setting.split(","):
        matches = [int(token)] if token in numbers else _named(token, uuids)
        if not matches:
            break
        if matches[0] not in chosen:
            chosen.append(matches[0])
    return chosen


def _named(token: str, uuids: Sequence[str]) -> list[int]:
    return [index for index, uuid in enumerate(uuids) if token.startswith("GPU-") and uuid.startswith(token)]
