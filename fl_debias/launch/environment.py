"""The environment that keeps Flower and Ray on this machine."""

import atexit
import os
import secrets
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path


def confined(home: Path) -> dict[str, str]:
    """Variables that stop telemetry, and keep Ray to loopback and to this user."""
    home.mkdir(parents=True, exist_ok=True)
    # Unless it finds this file in HOME, Ray asks cloud metadata addresses where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    variables = {
        "HOME": str(home),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        "PYTHONUSERBASE": sysconfig.get_config_var("userbase"),
        "MPLCONFIGDIR": os.environ.get("MPLCONFIGDIR", str(home / "matplotlib")),
        "RAY_USAGE_STATS_ENABLED": "0",
        "FLWR_TELEMETRY_ENABLED": "0",
        "FLWR_DISABLE_UPDATE_CHECK": "1",
    }
    if not os.environ.get("RAY_ADDRESS"):
        variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    elif (token := Path.home() / ".ray" / "auth_token").is_file():  # Ray would look in the new HOME
        variables["RAY_AUTH_TOKEN_PATH"] = os.environ.get("RAY_AUTH_TOKEN_PATH", str(token))
    return variables


def flower_environment(scratch: Path) -> dict[str, str]:
    """For the processes that the launcher starts. They write only under `scratch`."""

    def extended(name: str, *first: str, separator: str = os.pathsep) -> str:
        return separator.join(filter(None, (*first, os.environ.get(name))))

    defaults = {
        # glibc would hand each batch's buffers back to the system, and fault them in again.
        "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
        "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
        "OMP_NUM_THREADS": "1",
    }
    if not os.environ.get("RAY_ADDRESS"):  # a cluster is found through its own folder
        defaults["RAY_TMPDIR"] = str(scratch)
    return {
        **defaults,
        **os.environ,
        **confined(scratch / "home"),
        "PATH": extended("PATH", sysconfig.get_path("scripts"), str(Path(sys.argv[0]).parent)),
        "no_proxy": extended("no_proxy", "127.0.0.1", "localhost", separator=","),
        "FLWR_HOME": str(scratch / "flwr"),
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.1",
        "FL_DEBIAS_CONFINED": "1",
        "PYTHONUNBUFFERED": "1",
    }


def confine_foreign_simulation() -> None:
    """Under a plain `flwr run` no launcher has set the environment, so set it before Ray starts."""
    if Path(sys.argv[0]).name == "flwr-simulation" and "FL_DEBIAS_CONFINED" not in os.environ:
        home = Path(tempfile.mkdtemp(prefix="fl-debias-"))
        atexit.register(shutil.rmtree, home, ignore_errors=True)
        os.environ.setdefault("FLWR_HOME", str(Path.home() / ".flwr"))
        os.environ.update(confined(home), FL_DEBIAS_CONFINED="1")
