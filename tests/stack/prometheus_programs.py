"""Unpack Debian's Prometheus and promtool under target/, so that no service is installed.

conda-forge's build has no promtool.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import install

PINNED = "prometheus=2.42.0+ds-5+deb12u1"
PROGRAMS = ("prometheus", "promtool")


def download(folder: Path, package: str, options: list[str]) -> bool:
    command = ["apt-get", *options, "download", package]
    return subprocess.run(command, cwd=folder, capture_output=True, check=False).returncode == 0


def download_by_fresh_lists(folder: Path) -> None:
    """The lists go into a folder of their own, which takes no root."""
    with tempfile.TemporaryDirectory() as lists:
        options = ["-o", f"Dir::State::lists={lists}", "-o", f"Dir::Cache={lists}"]
        subprocess.run(["apt-get", *options, "-qq", "update"], check=True)
        if download(folder, PINNED, options):
            return
        print(f"apt has no {PINNED}, so the tests use the version that it has", file=sys.stderr)
        # Later releases have promtool in a package of its own.
        for package in PROGRAMS:
            download(folder, package, options)


def fill(folder: Path) -> None:
    if shutil.which("apt-get") and not download(folder, PINNED, []):
        download_by_fresh_lists(folder)
    for archive in folder.glob("*.deb"):
        subprocess.run(["dpkg-deb", "--extract", str(archive), str(folder)], check=True)
        archive.unlink()
    for name in PROGRAMS:
        program = folder / "usr" / "bin" / name
        if not program.exists():
            program.parent.mkdir(parents=True, exist_ok=True)
            missing = f"{name} is missing, and apt cannot supply it. Put it on PATH."
            program.symlink_to(shutil.which(name) or sys.exit(missing))


def programs() -> Path:
    return install.installed("prometheus", PINNED, fill) / "usr" / "bin"
