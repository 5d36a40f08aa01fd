"""The virtual environment that has the peers."""

import importlib.metadata
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
WORK = ROOT / "target" / "compare-aggregation"
PEER_PACKAGES = [
    "chdb==4.4.0",
    "chdb-core==26.11.1",
    "duckdb==2.0.1",
    "datafusion==55.0.0",
    "polars==2.2.0",
]
PACKAGES = [*PEER_PACKAGES, "tpchgen-cli==4.0.0", "pyarrow", "matplotlib"]


def is_installed(requirement: str) -> bool:
    name, _, version = requirement.partition("==")
    try:
        return version in ("", importlib.metadata.version(name))
    except importlib.metadata.PackageNotFoundError:
        return False


def enter_venv() -> None:
    """Starts the script again in the environment, and installs any package that is missing."""
    home = WORK / "venv"
    python = home / "bin" / "python"
    if Path(sys.prefix).resolve() != home.resolve():
        if not (home / "bin" / "pip").exists():
            venv.create(home, with_pip=True)
        os.execv(python, [str(python), *sys.argv])
    if not all(map(is_installed, PACKAGES)):
        subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
        importlib.invalidate_caches()
