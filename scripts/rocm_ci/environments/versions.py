"""Tells which Python and which key packages a job tests with. It imports none of them."""

from collections.abc import Mapping
from dataclasses import dataclass

from rocm_ci.environments.steps import Steps
from rocm_ci.errors import UnsoundError

_KEY_PACKAGES = r"(?i)(pytest|numpy|triton|torch|torchvision|jax|jaxlib|tensorflow|vllm)$|.*(rocm|amd)"
_LIST = """
import importlib.metadata, importlib.util, platform, re
packages = {}
for package in importlib.metadata.distributions():
    name = package.metadata["Name"] or ""
    local = package.read_text("direct_url.json") and "conda" not in (package.read_text("INSTALLER") or "")
    if local or re.match(sys.argv[1], name):
        packages.setdefault(name, package.version)
answer = [platform.python_version(), packages, importlib.util.find_spec("pytest") is not None]
"""


@dataclass(frozen=True)
class Versions:
    python: str
    packages: dict[str, str]  # The well-known ones, and those installed from a file or a folder.
    has_pytest: bool

    def __str__(self) -> str:
        packages = (f"{name} {version}" for name, version in sorted(self.packages.items()))
        return "\n".join([f"Python {self.python}", *packages])


def read_versions(python: str, env: Mapping[str, str], steps: Steps) -> Versions:
    answer = steps.ask(python, _LIST, env, _KEY_PACKAGES)
    if answer is None:
        raise UnsoundError(f"{python} no longer starts. Check what `setup`, `install` and `env` do to it.")
    return Versions(*answer)


def no_pytest(python: str) -> UnsoundError:
    return UnsoundError(
        f"pytest is not installed for {python}. Install it with the project, as in "
        "`install: pip install pytest .`, or name a Python that has it with --python."
    )
