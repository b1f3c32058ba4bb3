"""Git, for the tests that need commits."""

import subprocess


def git(folder, *words):
    settings = ("user.name=A. Developer", "user.email=dev@example.com", "protocol.file.allow=always")
    command = ["git", *(word for setting in settings for word in ("-c", setting)), *map(str, words)]
    return subprocess.check_output(command, cwd=folder, text=True).strip()


def commit(project, files, subject="Change"):
    """Writes and commits the files, in a new repository if need be, and returns the commit."""
    if not (project.path / ".git").exists():
        git(project.path, "init", "-q", "-b", "main")
        (project.path / ".git/info/exclude").write_text(
            "__pycache__\n.pytest_cache\n/out*\nrocm-ci-re*\nbuild\n"
        )
    project.write(files)
    git(project.path, "add", "-A")
    git(project.path, "commit", "-q", "--allow-empty", "-m", subject)
    return git(project.path, "rev-parse", "HEAD")


def install_fake_package(folder, name, version):
    """Its module has VERSION. Put the folder on PYTHONPATH."""
    info = folder / f"{name}.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (folder / f"{name}.py").write_text(f"VERSION = {version!r}\n")
