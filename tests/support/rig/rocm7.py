"""Unpacks ROCm 7 and hipcc from Debian's experimental suite into .tools/rocm7, and installs JAX for it.

They need a newer libc than most machines have, so they come with a whole /usr and a Python of their own.
Nothing on the machine changes. The suite moves, so a failure is only noted, and the tests then skip.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import requires
from pathlib import Path

FOLDER = Path(__file__).parents[3] / ".tools/rocm7"
USR, VENV, JAX = FOLDER / "usr", FOLDER / "venv", FOLDER / "jax"
JAX_LIBRARIES = JAX / "stand-ins"  # Unless these are in LD_LIBRARY_PATH, JAX falls back to the CPU.

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_ROCM = ("hipcc", "libamdhip64-dev", "libhsa-runtime64-1", "rocminfo")
_BUILDING = ("gcc", "g++", "make", "cmake", "python3-dev")
_SYSTEM = ("bash", "dash", "coreutils", "sed", "grep", "util-linux", "mount", "libc-bin", "git")
_JAX = ("jax==0.12.0", "jax-rocm7-plugin==0.12.0", "jax-rocm7-pjrt==0.12.0")
# What JAX's plugin imports from the libraries of ROCm that USR lacks.
_LACKING_SYMBOL = re.compile(
    r"_ZNK?13hipblaslt|amdgpu_|amdsmi_|drm|hipblas|hipfft|miopen|nccl|roc|.*@AMDROCM"
)
_LACKING_LIBRARY = re.compile(r"\[(lib(?:roc|rccl|hipblas|hipfft|MIOpen|amd_smi)\S*)\]")


def obstacle(part):
    """Why USR, VENV or JAX cannot be used, if it cannot."""
    note = part.with_suffix(".status")
    return note.read_text() if note.exists() else "it is not installed; `make test-full` does that"


def _output(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _mirror():
    """Where this machine's apt gets Debian itself. Ubuntu's does not."""
    if given := os.environ.get("ROCM_CI_DEBIAN_MIRROR"):
        return given
    sources = _output("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    if found := re.search(r"^\S+/debian/?$", sources, re.MULTILINE):
        return found[0]
    raise OSError("this machine's apt has no mirror of Debian. Name one in ROCM_CI_DEBIAN_MIRROR")


def _unpack_debian():
    with tempfile.TemporaryDirectory(dir=FOLDER) as name:
        work = Path(name)
        for folder in ("lists/partial", "archives/partial"):
            (work / folder).mkdir(parents=True)
        (work / "status").touch()  # As if nothing were installed, so that every dependency is fetched.
        source = f"deb [signed-by={_KEYRING}] {_mirror()}"
        (work / "sources.list").write_text(f"{source} sid main\n{source} experimental main\n")
        places = {
            "Etc::SourceList": work / "sources.list",
            "Etc::SourceParts": "-",
            "State::Lists": work / "lists",
            "State::status": work / "status",
            "Cache": work,
        }
        apt = ["apt-get", "-qq", *(f"-oDir::{key}={place}" for key, place in places.items())]
        _output(*apt, "update")
        options = ["--target-release", "experimental", "--download-only", "--no-install-recommends"]
        _output(*apt, "install", *options, *_ROCM, *_BUILDING, *_SYSTEM)
        if not list(work.glob("archives/libamdhip64-7_*")):
            raise OSError("Debian's experimental suite no longer has HIP 7")
        for package in work.glob("archives/*.deb"):
            _output("dpkg", "--extract", package, work / "root")
        (work / "root/usr").rename(USR)
    for link, program in {"cc": "gcc", "c++": "g++"}.items():  # The packages' scripts would make these.
        (USR / "bin" / link).symlink_to(program)


def _python_version():
    return (USR / "bin/python3").resolve().name.removeprefix("python")


def _pip(target, *packages):
    options = ["--python-version", _python_version(), "--only-binary", ":all:", "--no-compile"]
    options.append("--ignore-requires-python")  # pip would compare with the Python that runs it.
    _output(sys.executable, "-m", "pip", "install", *options, "--target", target, *packages)


def _compile(*folders):
    """The rig mounts them read-only, so each start would compile them anew."""
    libraries = USR / "lib/x86_64-linux-gnu"
    python = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, USR / "bin/python3", "-I"]
    _output(*python, "-m", "compileall", "-q", *folders)


def _make_venv():
    """The rig mounts it over the tests' own, so that `sys.executable` serves there too."""
    needed = [line for line in requires("rocm-ci") if "extra ==" not in line]
    packages = VENV / f"lib/python{_python_version()}/site-packages"
    _pip(packages, "pytest", *needed)
    _compile(packages, USR / f"lib/python{_python_version()}")
    (VENV / "pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = false\n")
    (packages / "bin").rename(VENV / "bin")
    for name in ("python", "python3"):
        (VENV / "bin" / name).symlink_to("/usr/bin/python3")


def _install_jax():
    _pip(JAX, *_JAX)
    _stand_in_for_libraries(JAX / "jax_plugins/xla_rocm7/xla_rocm_plugin.so")


def _stand_in_for_libraries(plugin):
    """Builds one library, under each name that the plugin lacks, whose functions all just fail."""
    imported = _output("nm", "--dynamic", "--undefined-only", "--format=just-symbols", plugin).split()
    symbols = [symbol.partition("@") for symbol in imported if _LACKING_SYMBOL.match(symbol)]
    versions = {version: "" for _, _, version in symbols if version}
    for name, _, version in symbols:
        if version:
            versions[version] += f"{name}; "
    JAX_LIBRARIES.mkdir()
    source, script, library = (JAX_LIBRARIES / f"all.{suffix}" for suffix in ("c", "map", "so"))
    source.write_text("".join(f"int {name}(void) {{ return 1; }}\n" for name, _, _ in symbols))
    script.write_text("".join(f"{version} {{ {names} }};\n" for version, names in versions.items()))
    _output("cc", "-shared", "-fPIC", f"-Wl,--version-script={script}", source, "-o", library)
    for name in _LACKING_LIBRARY.findall(_output("readelf", "--dynamic", plugin)):
        (JAX_LIBRARIES / name).symlink_to(library.name)


def main():
    FOLDER.mkdir(parents=True, exist_ok=True)
    reason = ""
    for part, install in {USR: _unpack_debian, VENV: _make_venv, JAX: _install_jax}.items():
        if not obstacle(part):
            continue
        shutil.rmtree(part, ignore_errors=True)
        try:
            if not reason:  # Each part needs those before it.
                install()
        except (OSError, subprocess.CalledProcessError) as error:
            reason = f"installing its {part.name} failed: {getattr(error, 'stderr', None) or error}".strip()
            print(f"Tests on ROCm 7 will skip, since {reason}")
        part.with_suffix(".status").write_text(reason)


if __name__ == "__main__":
    main()
