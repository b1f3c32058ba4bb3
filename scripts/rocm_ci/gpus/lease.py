"""Keeps a process inside its lease: the environment that pins it, and the check that it stayed."""

from collections.abc import Mapping

from rocm_ci.gpus.slots import Lease
from rocm_ci.gpus.topology import Host
from rocm_ci.gpus.visibility import HIP, ROCR, VARIABLES, hip_variable

# Left alone, the first JAX process takes three quarters of a card's memory.
_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def lease_environment(host: Host, lease: Lease, env: Mapping[str, str]) -> dict[str, str]:
    """`env`, changed so that a process sees the lease's GPUs and no others."""
    if not (lease.devices or host.reachable):
        return dict(env)
    return {
        **(_SHARING if lease.shared else {}),
        # Some runtimes abort when the other two variables disagree with HIP's, so they go.
        **{name: value for name, value in env.items() if name not in VARIABLES},
        ROCR: ",".join(map(str, lease.devices)),
        HIP: ",".join(map(str, range(len(lease.devices)))),
    }


def escape(lease: Lease, visible: Mapping[str, str | None]) -> str | None:
    """Why a process with these visibility variables is outside its lease. Seeing less of it is allowed."""
    if not (lease.devices or lease.fenced):
        return None
    own = [str(device) for device in lease.devices]
    held = f"its lease is {ROCR}={','.join(own)}" if own else "its lease holds no GPU"
    rocr, name = visible.get(ROCR), hip_variable(visible)
    hip = _tokens(visible[name] or "") if name else None
    if rocr is None:
        # Without ROCR's filter, HIP's numbers are the machine's.
        return None if hip is not None and set(hip) <= set(own) else f"{ROCR} was unset, but {held}"
    left = _tokens(rocr)
    if not set(left) <= set(own):
        return f"{ROCR} was set to {rocr!r}, but {held}"
    if name and left and not set(hip or ()) <= {str(position) for position in range(len(left))}:
        return f"{name} was set to {visible[name]!r}, but it counts from 0 within the lease, and {held}"
    return None


def _tokens(setting: str) -> list[str]:
    tokens = [token.strip() for token in setting.split(",") if token.strip()]
    return tokens[: tokens.index("-1")] if "-1" in tokens else tokens
