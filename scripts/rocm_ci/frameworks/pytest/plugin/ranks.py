"""Starts a worker's ranks, as torchrun would, and tells the supervisor of each one's end.

It is a script. Its argument is JSON: the descriptor to write to, and each rank's command and descriptors.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

if __name__ == "__main__":
    endings, stack_signal, commands = json.loads(sys.argv[1])
    ranks: dict[int, tuple[int, subprocess.Popen[bytes]]] = {}
    for rank, (argv, descriptors) in enumerate(commands):
        env = {**os.environ, **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))}
        process = subprocess.Popen(argv, env=env, pass_fds=descriptors)
        ranks[process.pid] = rank, process
        for descriptor in descriptors:
            os.close(descriptor)

    def pass_on(number: int, _: object) -> None:
        for pid in ranks:
            with suppress(OSError):
                os.kill(pid, number)

    signal.signal(stack_signal, pass_on)
    while ranks:
        pid, status = os.wait()
        os.write(endings, b"%d %d\n" % (ranks.pop(pid)[0], os.waitstatus_to_exitcode(status)))
