"""GitHub's own validator of workflows and actions, with `OWNER/rocm-ci` and `$/` meaning this checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / ".tools/validator"
NODE_FOLDER = ROOT / ".tools/node"
# What they depend on is listed too, in place of a lock file.
PACKAGES = (
    "@actions/languageservice@0.3.61",
    "@actions/workflow-parser@0.3.61",
    "@actions/expressions@0.3.61",
    "cronstrue@2.61.0",
    "esbuild@0.28.2",
    "vscode-languageserver-textdocument@1.0.16",
    "vscode-languageserver-types@3.18.6",
    "vscode-uri@3.2.0",
    "yaml@2.9.1",
)
LIBRARY = FOLDER / "library.mjs"
LINTED = (".github/workflows/*.yml", "actions/*/action.yml", "examples/*/.github/workflows/*.yml")
MISSING = "GitHub's validator is not installed. `make tools` installs it, given npm or micromamba."
_ENTRY = f"""// {" ".join(PACKAGES)}
export {{ validate, registerLogger }} from "@actions/languageservice";
export {{ TextDocument }} from "vscode-languageserver-textdocument";
export {{ parse, stringify }} from "yaml";
"""
_REQUIRE = "import {createRequire} from 'node:module'; const require = createRequire(import.meta.url);"


def _path():
    return f"{NODE_FOLDER / 'bin'}{os.pathsep}{os.environ['PATH']}"


def has_node():
    """With npm, and new enough for the validator."""
    node, npm = (shutil.which(name, path=_path()) for name in ("node", "npm"))
    return bool(node and npm) and not subprocess.call(
        [node, "-e", "process.exit(parseInt(process.versions.node) < 20 ? 1 : 0)"]
    )


def is_installed():
    current = LIBRARY.exists() and (FOLDER / "entry.mjs").read_text() == _ENTRY
    return current and bool(shutil.which("node", path=_path()))


def install():
    """Bundles it, since node refuses the way in which it imports JSON."""
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    (FOLDER / "entry.mjs").write_text(_ENTRY)
    fetch = ["npm", "install", "--prefix=.", "--ignore-scripts", "--no-audit", "--no-fund", *PACKAGES]
    bundle = ["node_modules/.bin/esbuild", "entry.mjs", "--bundle", "--platform=node", "--format=esm"]
    bundle += ["--log-level=error", f"--banner:js={_REQUIRE}", f"--outfile={LIBRARY}"]
    env = {**os.environ, "PATH": _path()}
    if not has_node() or any(subprocess.call(command, cwd=FOLDER, env=env) for command in (fetch, bundle)):
        print("Could not install GitHub's validator: that takes node 20 or later, and npm.")


def faults(*files):
    """Each as `FILE:LINE: message`. Without the validator a test skips, or fails if tools are required."""
    if not is_installed():
        import pytest

        (pytest.fail if os.environ.get("ROCM_CI_REQUIRE_TOOLS") else pytest.skip)(MISSING)
    command = [shutil.which("node", path=_path()), Path(__file__).with_suffix(".mjs"), LIBRARY, ROOT, *files]
    done = subprocess.run(command, capture_output=True, text=True)
    return (done.stdout or done.stderr or "The validator died.").splitlines() if done.returncode else []


def main():
    if not is_installed():
        print(MISSING)
        return 1 if os.environ.get("ROCM_CI_REQUIRE_TOOLS") else 0
    files = [path for pattern in LINTED for path in sorted(ROOT.glob(pattern))]
    found = faults(*map(os.path.relpath, files))
    print("\n".join(found) or f"GitHub's validator accepts {len(files)} files.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
