"""Install PostgreSQL, MySQL and MongoDB, and run each in the foreground, on loopback."""

import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path

import install

POSTGRES = ["postgresql=18.6"]
MYSQL_AND_MONGODB = ["mysql-server=9.6.0", "mysql-client=9.6.0", "mongodb=8.3.7"]
MONGODB_DRIVER = ["pymongo==4.20.3"]


def check_micromamba() -> None:
    if shutil.which("micromamba") is None:
        sys.exit(
            "micromamba is missing. It installs the servers of these tests.\n"
            "It is one file: put it on PATH as https://mamba.readthedocs.io describes under\n"
            "Micromamba Installation, or run `conda install -c conda-forge micromamba`."
        )


def create_environment(folder: Path, packages: list[str]) -> None:
    check_micromamba()
    places = ["--root-prefix", str(install.TOOLS / "conda"), "--prefix", str(folder)]
    channel = ["--override-channels", "--channel", "conda-forge"]
    command = ["micromamba", "create", "--quiet", "--yes", *places, *channel, *packages]
    subprocess.run(command, check=True, umask=0o022)


def programs(name: str, packages: list[str]) -> Path:
    def create(folder: Path) -> None:
        create_environment(folder / "env", packages)

    return install.installed(name, f"{install.TOOLS} {packages}", create) / "env" / "bin"


def postgres_programs() -> Path:
    return programs("postgres", POSTGRES)


def mysql_and_mongodb_programs() -> Path:
    return programs("mysql-mongodb", MYSQL_AND_MONGODB)


def python_with_mongodb_driver() -> Path:
    return install.environment("pymongo", MONGODB_DRIVER) / "bin" / "python"


def leave_root(home: Path) -> Path:
    """Become `nobody`, who gets a PostgreSQL of its own because it may not reach the checkout."""
    create_environment(home / "env", POSTGRES)
    nobody = pwd.getpwnam("nobody")
    home.parent.chmod(0o711)
    os.chown(home, nobody.pw_uid, nobody.pw_gid)
    os.setgroups([])
    os.setgid(nobody.pw_gid)
    os.setuid(nobody.pw_uid)
    return home / "env" / "bin"


def serve_postgres(home: Path, port: int) -> None:
    # PostgreSQL does not run as root.
    folder = leave_root(home) if os.geteuid() == 0 else postgres_programs()
    os.chdir(home)
    cluster = ["--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale"]
    subprocess.run([folder / "initdb", *cluster, "--no-sync", "data"], check=True)
    settings = {
        "listen_addresses": "127.0.0.1",
        "port": port,
        "unix_socket_directories": "",
        "wal_level": "logical",
        "max_replication_slots": 40,
        "max_wal_senders": 40,
        "timezone": "UTC",
        "fsync": "off",
    }
    options = [f"--{name}={value}" for name, value in settings.items()]
    os.execv(folder / "postgres", [str(folder / "postgres"), "-D", "data", *options])


def serve_mysql(home: Path, port: int) -> None:
    command = [
        str(mysql_and_mongodb_programs() / "mysqld"),
        "--no-defaults",
        f"--datadir={home / 'data'}",
        "--performance-schema=OFF",
        "--innodb-flush-log-at-trx-commit=0",
        "--innodb-doublewrite=OFF",
        "--sync-binlog=0",
        *(["--user=root"] if os.geteuid() == 0 else []),
    ]
    subprocess.run([*command, "--initialize-insecure"], check=True)
    network = ["--bind-address=127.0.0.1", f"--port={port}", "--mysqlx=OFF"]
    socket = f"--socket={home / 'socket'}"
    os.execv(command[0], [*command, *network, socket, "--default-time-zone=+00:00"])


def serve_mongodb(home: Path, port: int) -> None:
    program = str(mysql_and_mongodb_programs() / "mongod")
    network = ["--bind_ip=127.0.0.1", f"--port={port}", "--nounixsocket"]
    storage = [f"--dbpath={home}", "--wiredTigerCacheSizeGB=0.25", "--oplogSize=200"]
    os.execv(program, [program, *network, *storage, "--replSet=weir", "--quiet"])
