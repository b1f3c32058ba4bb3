"""Lets a worker go on to its next test without asking, in a way that can be taken back."""

import os


class Permits:
    """Bytes in a pipe. Worker and supervisor both read it, and the kernel gives each byte to only one."""

    def __init__(self) -> None:
        self.reading_end, self._writing_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._out = False

    def grant(self, number: int) -> None:
        if number:
            os.write(self._writing_end, bytes(number))
            self._out = True

    def recall(self) -> int:
        """Returns how many the worker had not taken."""
        if not self._out:
            return 0
        self._out = False
        try:
            return len(os.read(self.reading_end, 65536))
        except BlockingIOError:
            return 0

    def close(self) -> None:
        os.close(self.reading_end)
        os.close(self._writing_end)
