"""Install weir from a path, a git URL and a crate, and deliver records with each binary.

installs.py [ARGUMENT...]    the arguments go to `cargo install`, as in --profile test

It uses the servers that stack.py provides. The three builds share the dependencies in target/, and
git has only what is committed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
import uuid
from pathlib import Path

import install

CHECKOUT = install.HERE.parent.parent
LARGEST_CRATE = 10 << 20  # What crates.io takes.
GOOD_RECORDS = 1000


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, check=True).stdout.decode()


def from_path(folder: Path) -> list[str]:
    """Only the files that the image's build gets."""
    for line in (CHECKOUT / ".dockerignore").read_text().splitlines():
        if line.startswith("!"):
            source = CHECKOUT / line[1:]
            (shutil.copytree if source.is_dir() else shutil.copy)(source, folder / line[1:])
    return ["--path", str(folder)]


def from_git(_folder: Path) -> list[str]:
    commit = output_of("git", "rev-parse", "HEAD").strip()
    return ["--git", CHECKOUT.as_uri(), "--rev", commit, "weir"]


def from_crate(folder: Path) -> list[str]:
    output_of(
        "cargo", "package", "--locked", "--allow-dirty", "--no-verify", "--target-dir", folder
    )
    (crate,) = folder.glob("package/*.crate")
    if crate.stat().st_size > LARGEST_CRATE:
        sys.exit(f"{crate.name} has {crate.stat().st_size} bytes, which is too many to publish")
    with tarfile.open(crate) as archive:
        archive.extractall(folder)
    return ["--path", str(folder / crate.stem)]


def build(origin: list[str], root: str) -> None:
    """Cargo takes a build of weir from any source for a build from another, so none is kept."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--profile", default="release")
    known, others = parser.parse_known_args()
    shared = ["--locked", "--profile", known.profile, "--target-dir", str(install.TARGET)]
    forget = ["cargo", "clean", "--package", "weir", *shared]
    output_of(*forget)
    try:
        output_of("cargo", "install", "--root", root, *shared, *others, *origin)
    finally:
        output_of(*forget)


def sql(statement: str) -> str:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(os.environ["WEIR_CLICKHOUSE_URL"], statement.encode()) as answer:
        return str(answer.read().decode().strip())


def kafka_tool(name: str, *arguments: str, text: str = "") -> None:
    java = ["java", "-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "-cp"]
    tool = [f"{install.jars('kafka')}/*", f"org.apache.kafka.tools.{name}"]
    brokers = ["--bootstrap-server", os.environ["WEIR_KAFKA_BROKERS"]]
    subprocess.run([*java, *tool, *brokers, *arguments], input=text.encode(), check=True)


def deliver(root: Path, topic: str, name: str) -> None:
    """The bad record needs the dead-letter table, whose SQL must be inside the binary."""
    settings = {
        "WEIR_KAFKA_BROKERS": os.environ["WEIR_KAFKA_BROKERS"],
        "WEIR_CLICKHOUSE_URL": os.environ["WEIR_CLICKHOUSE_URL"],
        "WEIR_CLICKHOUSE_DATABASE": name,
        "WEIR_GROUP": name,
        "WEIR_TOPICS": topic,
        "WEIR_TABLE": "events",
        "WEIR_ON_ERROR": "dead-letter",
        "WEIR_STOP_AT_END": "true",
        "WEIR_HTTP_ADDR": "off",
        "WEIR_LOG": "error",
    }
    sql(f"CREATE DATABASE {name}")
    try:
        sql(f"CREATE TABLE {name}.events (id UInt64) ENGINE = MergeTree ORDER BY id")
        subprocess.run([root / "bin" / "weir"], cwd=root, env=settings, check=True, timeout=120)
        letters = f"(SELECT count() FROM {name}.weir_dead_letters)"
        found = sql(f"SELECT count(), uniqExact(id), {letters} FROM {name}.events").split()
    finally:
        sql(f"DROP DATABASE {name}")
    if found != [str(GOOD_RECORDS), str(GOOD_RECORDS), "1"]:
        sys.exit(f"{name} has these rows, ids and dead letters: {found}")


def main() -> None:
    topic = f"install{uuid.uuid4().hex[:12]}"
    records = "".join(f'{{"id":{number}}}\n' for number in [*range(GOOD_RECORDS), -1])
    kafka_tool("TopicCommand", "--create", "--topic", topic)
    try:
        kafka_tool("ConsoleProducer", "--topic", topic, text=records)
        for way in (from_path, from_git, from_crate):
            with tempfile.TemporaryDirectory(prefix="weir-install-") as root:
                # The source is gone by the time that the binary runs.
                with tempfile.TemporaryDirectory(prefix="weir-source-") as source:
                    build(way(Path(source)), root)
                deliver(Path(root), topic, f"{topic}_{way.__name__}")
            print(f"{way.__name__}: {GOOD_RECORDS} rows and 1 dead letter", flush=True)
    finally:
        kafka_tool("TopicCommand", "--delete", "--topic", topic)


if __name__ == "__main__":
    main()
