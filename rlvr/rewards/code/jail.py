"""The command that starts Python under bubblewrap, with a view of its libraries and nothing else."""

import os
import platform
import shutil
import sys
from pathlib import Path

from rlvr.errors import UserError
from rlvr.rewards.code.syscalls import ARCHITECTURES

OPT_OUT = "code.sandbox=unsafe_none would run the model's code with your rights, files and network."
_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534", "--cap-drop", "ALL"),
    *("--hostname", "sandbox", "--chdir", "/", "--new-session", "--die-with-parent"),
    "--as-pid-1",  # bubblewrap does not wait for an init of its own, which would be left as a zombie
)


def interpreter() -> Path:
    """The one behind any virtual environment."""
    return Path(getattr(sys, "_base_executable", sys.executable)).resolve()


def bubblewrap() -> list[str]:
    """There is no /proc, /dev, /tmp or home, and nowhere to write."""
    if sys.platform != "linux" or platform.machine() not in ARCHITECTURES:
        raise UserError(f"The sandbox for code tests needs Linux on {' or '.join(ARCHITECTURES)}. {OPT_OUT}")
    if (program := shutil.which("bwrap")) is None:
        raise UserError(
            "Code tests run under bubblewrap, and there is no bwrap on the PATH. Install it with "
            f"`apt install bubblewrap` or from conda-forge. {OPT_OUT}"
        )
    homes = {Path("/"), Path("/usr"), Path(sys.base_prefix), Path(sys.base_prefix).resolve()}
    libraries = sorted(home / name for home in homes for name in ("lib", "lib64") if (home / name).is_dir())
    command = [program, *_ISOLATION]
    for path in map(str, (*libraries, interpreter(), "/etc/ld.so.cache")):
        command += ["--ro-bind-try", path, path]
    standard = Path(os.__file__).parent.name
    for packages in (library / standard / "site-packages" for library in libraries):
        if packages.is_dir() and not packages.is_symlink():  # they may be the user's own
            command += ["--tmpfs", str(packages), "--remount-ro", str(packages)]
    return [*command, "--remount-ro", "/"]
