"""Stands in for GitHub's checkout, artifact and cache actions, over the folder $STAND_IN_STORE.

It keeps the rules of theirs that the workflow relies on. It tests our wiring, not their service.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

FORBIDDEN = re.compile(r'[":<>|*?\r\n]')


def upload_artifact(store, run, inputs):
    name, source = inputs["name"], Path(inputs["path"])
    if inputs.get("archive") == "false":  # One file, under its own name.
        (store / run / source.name).mkdir(parents=True)
        shutil.copy(source, store / run / source.name)
        with Path(os.environ["GITHUB_OUTPUT"]).open("a") as outputs:
            print(f"artifact-url=https://github.example/artifacts/{source.name}", file=outputs)
        return
    if FORBIDDEN.search(name) or re.search(r"[/\\]", name) or not name:
        sys.exit(f"the artifact name {name!r} is not valid")
    if fnmatchcase(name, os.environ.get("STAND_IN_LOSES", "")):
        return
    files = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]
    files = [path for path in files if not any(part.startswith(".") for part in path.parts)]
    if not files:
        sys.exit("no files were found" if inputs.get("if-no-files-found") == "error" else 0)
    (store / run / name).mkdir(parents=True)  # A name can be used once.
    for path in files:
        if FORBIDDEN.search(str(path)):
            sys.exit(f"the path {path} is not valid")
        (store / run / name / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / path, store / run / name / path)


def download_artifact(store, run, inputs):
    name, pattern = inputs.get("name"), inputs.get("pattern") or "*"
    run = inputs.get("run-id") or run
    found = [path for path in (store / run).glob("*") if fnmatchcase(path.name, name or pattern)]
    if name and not found:
        sys.exit(f"the artifact {name} was not found")
    flat = name or inputs.get("merge-multiple") == "true" or len(found) == 1
    for artifact in found:
        shutil.copytree(artifact, Path(inputs["path"], "" if flat else artifact.name), dirs_exist_ok=True)


def _cached(inputs):
    """Each path, with the name under which the store holds it."""
    return [(Path(path).expanduser(), path.replace("/", "%")) for path in inputs["path"].splitlines()]


def save(store, run, inputs):
    for path, name in _cached(inputs):
        shutil.copytree(path, store / "cache" / inputs["key"] / name)


def restore(store, run, inputs):
    stored = sorted(store.glob("cache/*"), key=os.path.getmtime, reverse=True)
    prefixes = [inputs["key"], *inputs["restore-keys"].splitlines()]
    found = next((path for prefix in prefixes for path in stored if path.name.startswith(prefix)), None)
    if found:
        with Path(os.environ["GITHUB_OUTPUT"]).open("a") as outputs:
            print(f"cache-matched-key={found.name}", file=outputs)
    for path, name in _cached(inputs) if found and inputs["lookup-only"] != "true" else ():
        shutil.copytree(found / name, path, dirs_exist_ok=True)


def checkout(store, run, inputs):
    """As the real one, it has history and tags only at depth 0, and unpacks an archive without git."""
    if inputs["persist-credentials"] != "false":
        sys.exit("the token would be left in the checkout")
    if not shutil.which("git"):
        shutil.unpack_archive(store / "origin.tar")
        return
    git, commit = ["git", "-c", "safe.directory=*"], inputs["ref"] or os.environ["GITHUB_SHA"]
    whole = inputs["fetch-depth"] == "0"
    fetch = ["fetch", "--quiet", "--tags" if whole else "--no-tags", store / "origin.bundle"]
    subprocess.run([*git, "init", "--quiet"], check=True)
    subprocess.run([*git, *fetch, "+refs/*:refs/origin/*"], check=True)
    subprocess.run([*git, "checkout", "--quiet", "--force", commit], check=True)
    if not whole:
        depth = f"--max-count={inputs['fetch-depth'] or 1}"
        kept = subprocess.check_output([*git, "rev-list", "--first-parent", depth, commit], text=True)
        Path(".git/shallow").write_text(f"{kept.split()[-1]}\n")


if __name__ == "__main__":
    action = globals()[sys.argv[1]]
    action(Path(os.environ["STAND_IN_STORE"]), os.environ["GITHUB_RUN_ID"], json.loads(os.environ["INPUTS"]))
