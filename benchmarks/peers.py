"""Sets up the environment that the peers run in: `python -m benchmarks.peers`."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from benchmarks import ROOT

FOLDER = ROOT / ".venv-peers"
PYTHON = FOLDER / "bin/python"
REQUIREMENTS = Path(__file__).with_name("peers.txt")
ANNBATCH = ("annbatch==0.3.1", "zarrs==0.2.3")
# Light packages whose own requirements are welcome. pip skips them if the project's environment has them.
WITH_DEPENDENCIES = (
    "aiohttp",
    "google-crc32c",
    "lightning-utilities",
    "pillow",
    "pyarrow",
    "pydantic",
    "python-dateutil",
    "requests",
)


def set_up() -> Path:
    """The peers' interpreter, installed first if it is missing or out of date."""
    packages = sysconfig.get_path("purelib")
    stamp, wanted = FOLDER / "installed.txt", f"{packages}\n{REQUIREMENTS.read_text()}"
    if stamp.exists() and stamp.read_text() == wanted:
        return PYTHON
    print(f"Installing the peers into {FOLDER}", flush=True)
    if not PYTHON.exists():
        subprocess.run([sys.executable, "-m", "venv", FOLDER], check=True, timeout=300)
    Path(sysconfig.get_path("purelib", "venv", {"base": str(FOLDER)}), "host.pth").write_text(packages + "\n")
    install = [PYTHON, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*install, "--no-warn-conflicts", *WITH_DEPENDENCIES], check=True, timeout=900)
    subprocess.run([*install, "--no-deps", "--requirement", REQUIREMENTS], check=True, timeout=900)
    stamp.write_text(wanted)
    return PYTHON


def set_up_annbatch() -> Path | None:
    """It needs Python 3.12, and so has an environment of its own. None if there is no such Python."""
    folder = FOLDER / "annbatch"
    if not (stamp := folder / "installed.txt").exists() or stamp.read_text() != " ".join(ANNBATCH):
        if not (newer := sys.executable if sys.version_info >= (3, 12) else shutil.which("python3.12")):
            print("  annbatch is left out: it needs python3.12 on PATH.", flush=True)
            return None
        subprocess.run([newer, "-m", "venv", folder], check=True, timeout=300)
        subprocess.run(
            [folder / "bin/python", "-m", "pip", "install", "--quiet", *ANNBATCH], check=True, timeout=900
        )
        stamp.write_text(" ".join(ANNBATCH))
    return folder / "bin/python"


def versions() -> dict[str, str]:
    """Those of the peers themselves: the first paragraph of the requirements."""
    lines = REQUIREMENTS.read_text().partition("\n\n")[0].splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


if __name__ == "__main__":
    print(set_up())
