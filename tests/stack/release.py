"""Build weir as it was at an earlier commit, and print the path of the binary.

release.py COMMIT

The binary is kept under target/releases, so each commit is built once.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import install

CHECKOUT = install.HERE.parent.parent
RELEASES = install.TARGET / "releases"


def git(*arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *arguments], cwd=CHECKOUT, capture_output=True, check=False)


def resolve(commit: str) -> str:
    if shutil.which("git") is None:
        sys.exit(f"git is missing, and commit {commit} has to be read from the history.")
    found = git("rev-parse", "--verify", "--short=12", f"{commit}^{{commit}}")
    if found.returncode == 0:
        return found.stdout.decode().strip()
    if git("rev-parse", "--is-shallow-repository").stdout.strip() == b"true":
        sys.exit(f"This clone is shallow and lacks commit {commit}. Run: git fetch --unshallow")
    sys.exit(f"There is no commit {commit} here. Use a git clone with the project's history.")


def unpack(commit: str, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    archive = git("archive", commit)
    archive.check_returncode()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)


def rename_package(folder: Path, name: str) -> None:
    """Cargo would take two packages of one name for the same, and mix up their build products."""
    for file, addition in (("Cargo.toml", '\n[lib]\nname = "weir"\n'), ("Cargo.lock", "")):
        text = (folder / file).read_text()
        (folder / file).write_text(text.replace('name = "weir"', f'name = "{name}"', 1) + addition)


def build(commit: str, binary: Path) -> None:
    """The build shares target/ with the checkout, to reuse the dependencies compiled there."""
    source, name = binary.parent / "source", f"weir-{commit}"
    unpack(commit, source)
    rename_package(source, name)
    command = ["cargo", "build", "--locked", "--profile", "test", f"--target-dir={install.TARGET}"]
    # Asking for examples gives the dependencies the features that they have in `cargo test`.
    command += ["--bins", "--examples"]
    # The tests give this binary few records, so optimizing it would only cost time.
    for setting in ("opt-level=0", "incremental=false"):
        command += ["--config", f"profile.test.package.{name}.{setting}"]
    if subprocess.run(command, cwd=source, check=False).returncode != 0:
        sys.exit(f"Commit {commit} did not build.")
    (install.TARGET / "debug" / name).rename(binary)
    shutil.rmtree(source)


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    commit = resolve(sys.argv[1])
    binary = RELEASES / commit / "weir"
    if not binary.exists():
        build(commit, binary)
    print(binary)


if __name__ == "__main__":
    main()
