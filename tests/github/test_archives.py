import io
import random
import resource
import stat
import subprocess
import sys
import zipfile

import pytest

from rocm_ci.errors import FatalError, UsageError
from rocm_ci.github import api as archives
from support.fake_github import REPOSITORY, TOKEN, Answer, zipped


@pytest.fixture
def artifact(github, api):
    def make(content):
        (github.store / "1").mkdir(parents=True, exist_ok=True)
        (github.store / "1/a.zip").write_bytes(content)
        return archives.list_artifacts(api, 1)["a"]

    return make


def test_unpacks(api, artifact, tmp_path):
    archives.unpack(api, artifact(zipped({"logs/é b.log": "text", "empty/": ""})), tmp_path / "out")
    assert (tmp_path / "out/logs/é b.log").read_text() == "text"


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "ABSOLUTE", "a/" * 40 + "deep"])
def test_refuses_a_bad_path_before_it_writes_anything(api, artifact, tmp_path, name):
    name = name.replace("ABSOLUTE", str(tmp_path / "escaped"))
    with pytest.raises(UsageError, match="too deep or leads outside"):
        archives.unpack(api, artifact(zipped({"fine": "", name: "x"})), tmp_path / "out")
    assert not (tmp_path / "out").exists() and not (tmp_path / "escaped").exists()


def test_a_link_becomes_a_plain_file(api, artifact, tmp_path):
    link = zipfile.ZipInfo("link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    archives.unpack(api, artifact(zipped({link: str(tmp_path)})), tmp_path / "out")
    assert not (tmp_path / "out/link").is_symlink()


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("DOWNLOAD_LIMIT", "over the limit"),
        ("UNPACKED_LIMIT", "unpacks to over"),
        ("FILES_LIMIT", "unpacks to over"),
        ("DIRECTORY_LIMIT", "list of files"),
    ],
)
def test_each_limit_is_a_clear_refusal(api, artifact, tmp_path, monkeypatch, limit, message):
    monkeypatch.setattr(archives, limit, 100)
    with pytest.raises(FatalError, match=message):
        archives.unpack(api, artifact(zipped({str(number): "xx" for number in range(101)})), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_refuses_a_compression_that_cannot_be_bounded(api, artifact):
    with pytest.raises(UsageError, match="not compressed as"):
        archives.read_members(api, artifact(zipped({"a": "x"}, zipfile.ZIP_BZIP2)), "a")


def test_a_huge_member_is_refused_within_little_memory(artifact):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:  # noqa: SIM117
        with archive.open("a", "w") as member:
            for _ in range(300):
                member.write(bytes(2**20))
    artifact(buffer.getvalue())
    script = f"""
from rocm_ci.github import api, api as archives
archives.read_members(api.Api({REPOSITORY!r}, {TOKEN!r}), archives.Artifact(0, "a", False), "a")
"""

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (256 * 2**20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    done = subprocess.run([sys.executable, "-c", script], preexec_fn=cap, capture_output=True, text=True)
    assert "its a is over 1,048,576 bytes" in done.stderr


def test_expiry_is_named_whether_listed_or_found_on_download(github, api, artifact, tmp_path):
    fresh = artifact(zipped({"a": ""}))
    github.expired.add("a")
    for expired in (fresh, archives.list_artifacts(api, 1)["a"]):
        with pytest.raises(UsageError, match="has expired"):
            archives.unpack(api, expired, tmp_path / "out")


def test_a_download_that_breaks_off_is_named(github, api, artifact, tmp_path):
    listed = artifact(b"")

    def short(method, path):
        raise Answer(200, b"PK", {"Content-Length": 1000})

    github.before = short
    with pytest.raises(FatalError, match="broke off"):
        archives.unpack(api, listed, tmp_path / "out")


def test_a_damaged_archive_unpacks_or_is_refused(api, artifact, tmp_path):
    whole, dice, refused = zipped({"a/b": "text " * 50, "c": "more"}), random.Random(1), 0
    for number in range(60):
        damaged = bytearray(whole)
        for _ in range(3):
            damaged[dice.randrange(len(damaged))] = dice.randrange(256)
        try:
            archives.unpack(api, artifact(damaged), tmp_path / str(number))
        except UsageError:
            refused += 1
    assert refused > 20
