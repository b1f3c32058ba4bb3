"""The file that a process writes its output to. Unlike a pipe, it never blocks, and no orphan holds it up."""

import os
import tempfile

from rocm_ci.text import decode, join_cut, printable, read_descriptor

_RELAY_LIMIT = 2**20


class Output:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile("a+b", buffering=0, prefix="rocm-ci-")  # noqa: SIM115
        self._relayed = 0

    def fileno(self) -> int:
        return self._file.fileno()

    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def text(self, start: int = 0) -> str:
        return read_descriptor(self._file.fileno(), start)

    def new_lines(self, final: bool = False) -> str:
        """What was written since the last call. Only whole lines, so that secrets in them can be found."""
        start, size = self._relayed, self.size()
        if size - start > _RELAY_LIMIT:
            self._relayed = size - _RELAY_LIMIT // 2
            head = printable(decode(os.pread(self.fileno(), _RELAY_LIMIT // 4, start)))
            return join_cut(head, self._relayed - start - _RELAY_LIMIT // 4, self.new_lines(final))
        data = os.pread(self.fileno(), max(size - start, 0), start)
        data = data if final else data[: data.rfind(b"\n") + 1]
        self._relayed += len(data)
        return printable(decode(data)).removesuffix("\n")

    def close(self) -> None:
        self._file.close()
