"""The shipped hosts as folders, for tests that change or damage one."""

from rocm_ci.gpus.sysroot import host_files


def write_host(name, folder):
    """Writes a shipped host as a folder for `ROCM_CI_SYSROOT`, and returns the folder."""
    for path, text in host_files(name).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder
