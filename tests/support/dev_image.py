"""An image shaped like `rocm/dev-ubuntu-24.04`: a compiler, pip, an old setuptools, no git and no venv.

It is made once from Debian's packages, and kept in .tools/. Containers of the private daemon have no network,
so the image's package source is a folder inside it, which holds git and what git needs.
"""

import shutil
import subprocess

import pytest

from support.project import ROOT

ARCHIVE = ROOT / ".tools/dev-image.tar"
PACKAGES = "python3 python3-pip python3-dev python3-setuptools gcc libc6-dev"

_LOCAL_SOURCE = """
chroot "$1" apt-get -qq install --yes --download-only --no-install-recommends git ca-certificates
mkdir "$1/srv/packages"
mv "$1"/var/cache/apt/archives/*.deb "$1/srv/packages"
(cd "$1/srv/packages" && dpkg-scanpackages . > Packages)
rm -f "$1"/etc/apt/sources.list.d/*
echo 'deb [trusted=yes] file:/srv/packages ./' > "$1/etc/apt/sources.list"
rm -f "$1"/usr/lib/python3*/EXTERNALLY-MANAGED
"""


def archive():
    if not ARCHIVE.exists():
        if not shutil.which("apt-get"):
            pytest.skip("the image is made on Debian")
        if not (shutil.which("mmdebstrap") and shutil.which("dpkg-scanpackages")):
            script = "apt-get -qq update && apt-get -qqy install --no-install-recommends mmdebstrap dpkg-dev"
            subprocess.run(script, shell=True, check=True)
        draft = ARCHIVE.with_name("dev-image-draft.tar")
        options = ["--variant=apt", f"--include={PACKAGES}", f"--customize-hook=set -e{_LOCAL_SOURCE}"]
        subprocess.run(["mmdebstrap", "--quiet", *options, "bookworm", draft], check=True)
        draft.replace(ARCHIVE)
    return ARCHIVE
