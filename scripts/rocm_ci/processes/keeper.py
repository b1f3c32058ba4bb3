"""A small process that stands between the supervisor and one command, and outlives neither.

It adopts the command's orphans, so that no descendant can hide, not even in a session of its own.
It kills them all when the command ends or when its control socket closes, which is also what
happens when the supervisor is killed. It runs as a script, and imports little to start quickly.

On the socket it reads the command, and writes two lines: the command's pid, then its status.

It also pauses a command whose output has passed its limit, until the supervisor has caught up or kills it.
The supervisor's own rounds are too slow for that: a loop can print a gigabyte in a second.
"""

import _socket
import ctypes
import marshal
import os
import resource
import select
import signal
import sys
import time

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61
_ADDR_NO_RANDOMIZE = 0x40000
_FASTEST_OUTPUT = 4 * 2**20  # Bytes in a millisecond.


def descendants(root: int) -> list[int]:
    """The processes below one, parents before their children."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):  # noqa: PTH208 - pathlib is slow to import.
        try:
            with open(f"/proc/{name}/stat", "rb") as stat:  # noqa: PTH123
                parent = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        children.setdefault(parent, []).append(int(name))
    found = children.pop(root, [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _become(argv: list[str], env: dict[str, str], core_dumps: bool, supervisor: int) -> None:
    try:
        os.setpgid(0, 0)  # The leader of a session could not call `setpgrp`, as some tests do.
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        _prctl(_PR_SET_PTRACER, supervisor)  # Lets py-spy take stacks where Yama would refuse.
        # With vm.mmap_rnd_bits=32, libraries land in older runtimes' shadow memory.
        if "ASAN_OPTIONS" in env:
            ctypes.CDLL(None).personality(_ADDR_NO_RANDOMIZE)
        _, most = resource.getrlimit(resource.RLIMIT_CORE)
        resource.setrlimit(resource.RLIMIT_CORE, (most if core_dumps else 0, most))
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would keep that.
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(argv[0], argv, env)
    except (OSError, ValueError) as error:
        os.write(2, os.fsencode(f"cannot run {argv[0]}: {getattr(error, 'strerror', error)}\n"))
    finally:
        os._exit(127)


def _signal_all(number: int) -> None:
    for pid in descendants(os.getpid()):
        try:
            os.kill(pid, number)
        except OSError:
            continue


class _Brake:
    """Pauses the command while one of its output files holds more of one test than the limit.

    On its line the supervisor says where the present test's output begins. A process that captures its own
    output sends the files, with a name under which they replace earlier ones.
    """

    def __init__(self, line: int, limit: int, command: int) -> None:
        self.line = _socket.socket(fileno=line)
        self._limit, self._command = limit, command
        self._start = 0
        self._captures: dict[bytes, list[int]] = {}
        self._paused = False

    def hear(self) -> bool:
        """Takes in one message. Returns whether more can come."""
        text, attached, _, _ = self.line.recvmsg(64, _socket.CMSG_SPACE(8))
        if attached:
            for file in self._captures.get(text, ()):
                os.close(file)
            self._captures[text] = list(memoryview(attached[0][2]).cast("i"))
        elif text.isdigit():
            self._start = int(text)
        return bool(text)

    def look(self) -> int:
        """Pauses or resumes the command. Returns the milliseconds until the next look is due."""
        own = os.fstat(1)
        captures = (os.fstat(file) for files in self._captures.values() for file in files)
        sizes = [one.st_size for one in captures if not os.path.samestat(one, own)]
        room = self._limit - max([own.st_size - self._start, *sizes])
        if self._paused != (room < 0):
            self._paused = room < 0
            number = signal.SIGSTOP if self._paused else signal.SIGCONT
            try:  # noqa: SIM105 - contextlib is slow to import.
                os.killpg(self._command, number)  # At once, since finding the others takes a while.
            except OSError:
                pass
            _signal_all(number)
        return 50 if self._paused else max(room // _FASTEST_OUTPUT, 3)


class _Keeper:
    def __init__(self, control: int, command: int) -> None:
        self._control = control
        self._command = command
        self._running = True
        self._tell(command)

    def wait(self, wake: int, brake: _Brake | None) -> None:
        poll = select.poll()
        for descriptor in (self._control, wake, *([brake.line.fileno()] if brake else [])):
            poll.register(descriptor, select.POLLIN)
        while self._reap() and self._running:
            ready = dict(poll.poll(brake.look() if brake else None))
            if self._control in ready:
                return
            if wake in ready and any(number != signal.SIGCHLD for number in os.read(wake, 4096)):
                return
            if brake and brake.line.fileno() in ready and not brake.hear():
                poll.unregister(brake.line)  # A fixture's server lives on after its output is closed.

    def end_all(self) -> None:
        pause = 0.002
        while self._reap():
            _signal_all(signal.SIGKILL)
            time.sleep(pause)
            pause = min(pause * 2, 1)

    def _reap(self) -> bool:
        """Reaps the children that have ended, and says whether any is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._command:
                self._running = False
                self._tell(os.waitstatus_to_exitcode(status))

    def _tell(self, number: int) -> None:
        try:
            os.write(self._control, b"%d\n" % number)
        except OSError:
            return  # The supervisor is gone, and the cleaning up must go on.


def _main(control: int) -> None:
    with open(control, "rb", closefd=False) as request:
        argv, env, core_dumps, passed, limit, lines = marshal.load(request)
    for descriptor in (control, *lines):
        os.set_inheritable(descriptor, False)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    wake, waker = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    supervisor = os.getppid()
    command = os.fork()
    if command == 0:
        _become(argv, env, core_dumps, supervisor)
    for descriptor in passed:
        os.close(descriptor)
    keeper = _Keeper(control, command)
    keeper.wait(wake, _Brake(lines[0], limit, command) if lines else None)
    keeper.end_all()
    os._exit(0)


if __name__ == "__main__":
    _main(int(sys.argv[1]))
