"""Downloads and unpacks another run's artifacts, trusting neither their paths nor their sizes."""

import io
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rocm_ci.errors import UsageError
from rocm_ci.github.api import Api, ApiError

DOWNLOAD_LIMIT = 8 * 2**30
UNPACKED_LIMIT = 16 * 2**30
FILES_LIMIT = 500_000
DIRECTORY_LIMIT = 128 * 2**20  # Of the archive's list of files, which zipfile reads into memory whole.
DEPTH_LIMIT = 32
MEMBER_LIMIT = 2**20  # Of a file that is read into memory.

_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, RuntimeError, ValueError, OSError)


@dataclass(frozen=True)
class Artifact:
    id: int
    name: str
    expired: bool


def list_artifacts(api: Api, run_id: int) -> dict[str, Artifact]:
    found = api.pages(f"actions/runs/{run_id}/artifacts", "artifacts")
    return {item["name"]: Artifact(int(item["id"]), item["name"], item["expired"]) for item in found}


def unpack(api: Api, artifact: Artifact, target: Path) -> None:
    with _open(api, artifact) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        # zipfile never yields more than a member's stated size, so the stated sizes bound the whole.
        if len(members) > FILES_LIMIT or sum(member.file_size for member in members) > UNPACKED_LIMIT:
            raise _refusal(artifact, f"it unpacks to over {FILES_LIMIT:,} files or {UNPACKED_LIMIT:,} bytes")
        for member in members:
            path = PurePosixPath(member.filename)
            if path.is_absolute() or ".." in path.parts or len(path.parts) > DEPTH_LIMIT:
                raise _refusal(artifact, f"the path {member.filename[:200]!r} is too deep or leads outside")
        for member in members:  # Links become plain files.
            (target / member.filename).parent.mkdir(parents=True, exist_ok=True)
            with archive.open(member) as source, (target / member.filename).open("wb") as file:
                shutil.copyfileobj(source, file)


def read_members(api: Api, artifact: Artifact, *names: str) -> dict[str, bytes]:
    """Reads those of these small files that an archive holds, with nothing unpacked."""
    contents = {}
    with _open(api, artifact) as archive:
        for name in set(names).intersection(archive.namelist()):
            if archive.getinfo(name).file_size > MEMBER_LIMIT:
                raise _refusal(artifact, f"its {name} is over {MEMBER_LIMIT:,} bytes")
            with archive.open(name) as member:
                contents[name] = member.read(MEMBER_LIMIT)
    return contents


class _BoundedReads(io.FileIO):
    def read(self, size: int | None = -1, /) -> bytes:
        if size is not None and size > DIRECTORY_LIMIT:
            raise ValueError(f"its list of files is over {DIRECTORY_LIMIT:,} bytes")
        return super().read(size)


def _refusal(artifact: Artifact, reason: str) -> UsageError:
    return UsageError(f"The artifact {artifact.name} is refused: {reason}. Start a new run.")


def _expired(artifact: Artifact) -> UsageError:
    return UsageError(
        f"The artifact {artifact.name} has expired. Start a new run; to keep artifacts for longer, "
        "raise their retention in the repository's Actions settings."
    )


@contextmanager
def _open(api: Api, artifact: Artifact) -> Iterator[zipfile.ZipFile]:
    if artifact.expired:
        raise _expired(artifact)
    with tempfile.NamedTemporaryFile(suffix=".zip") as file:
        try:
            api.download(f"actions/artifacts/{artifact.id}/zip", Path(file.name), DOWNLOAD_LIMIT)
        except ApiError as error:
            if error.status == 410:
                raise _expired(artifact) from error
            raise
        try:
            with _BoundedReads(file.name) as source, zipfile.ZipFile(source) as archive:
                # Unlike deflate, bzip2 and LZMA are expanded without a bound on memory.
                if any(member.compress_type > zipfile.ZIP_DEFLATED for member in archive.infolist()):
                    raise _refusal(artifact, "it is not compressed as GitHub compresses")
                yield archive
        except _DAMAGE as error:
            raise _refusal(artifact, f"it cannot be unpacked ({error})") from error
