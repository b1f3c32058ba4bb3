"""Finds out whether a worker's only children were tools that open the driver and use no GPU."""

import os
import re
import resource
import signal
import subprocess
from functools import wraps
from typing import Any

# The tool, its arguments, and perhaps filters.
_QUERY = re.compile(
    r"(\S*/)?(rocminfo|rocm_agent_enumerator|rocm-smi|amd-smi|amdgpu-arch|offload-arch|clinfo)"
    r"( ([^;&|`\n]|>&)*)?(\| *(grep|head|tail|awk|sed|cut|sort|uniq|wc|tr)\b[^;&|`\n]*)*"
)


def _page_faults() -> int:
    """Those of all children that have ended. Every child adds some, however it was started."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


class ChildWatch:
    def __init__(self) -> None:
        self.queried = False
        self._explained = 0  # Page faults.

    def watch(self) -> None:
        wait = subprocess.Popen.wait

        @wraps(wait)
        def noting(process: Any, *args: Any, **options: Any) -> int:
            words, before = getattr(process, "args", ""), _page_faults()
            status = wait(process, *args, **options)
            if _QUERY.fullmatch(" ".join(map(str, words)) if isinstance(words, list | tuple) else str(words)):
                self.queried = True
                self._explained += _page_faults() - before
            return status

        setattr(subprocess.Popen, "wait", noting)  # noqa: B010 - It is a method.

    def begin_tests(self) -> None:
        """What has ended by now was no test's child."""
        self._explained = _page_faults()

    @property
    def had_others(self) -> bool:
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            uncounted = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
            return uncounted or _page_faults() != self._explained
        return True  # One is still there.
