"""Real PostgreSQL, MySQL, MongoDB and Kafka Connect on loopback, for the tests in tests/cdc.

sources.py install                install the servers under target/
sources.py with COMMAND...        run COMMAND against servers that last as long as it does
sources.py ask SERVER DATABASE    inside `with`: run the statements on stdin, print their rows
sources.py serve SERVER DIR PORT  run one server in the foreground

Kafka Connect uses the broker at WEIR_KAFKA_BROKERS, which stack.py provides.
CDC_SERVERS=postgres,connect has `with` start only those.
"""

import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import connect_server
import database_servers
import install
import stack

SERVERS = {
    "postgres": database_servers.serve_postgres,
    "mysql": database_servers.serve_mysql,
    "mongodb": database_servers.serve_mongodb,
    "connect": connect_server.serve,
}


def port_variable(server: str) -> str:
    return f"CDC_{server.upper()}_PORT"


def install_servers() -> None:
    def install_databases() -> None:
        database_servers.postgres_programs()
        database_servers.mysql_and_mongodb_programs()

    def install_connect() -> None:
        for name in connect_server.JARS:
            install.jars(name)
        database_servers.python_with_mongodb_driver()

    install.check_system()
    database_servers.check_micromamba()
    with ThreadPoolExecutor() as pool:
        for job in [pool.submit(install_databases), pool.submit(install_connect)]:
            job.result()


def client(server: str, database: str) -> list[str]:
    """The command that reads statements, prints bare rows, and fails at the first error."""
    port = os.environ[port_variable(server)]
    address = ["--host=127.0.0.1", f"--port={port}"]
    if server == "postgres":
        psql = str(database_servers.postgres_programs() / "psql")
        return [psql, *address, "-XqAt", "--set=ON_ERROR_STOP=1", database, "postgres"]
    if server == "mysql":
        mysql = str(database_servers.mysql_and_mongodb_programs() / "mysql")
        session = ["--user=root", "--default-character-set=utf8mb4"]
        return [mysql, "--no-defaults", *address, *session, "-BNr", database]
    python = str(database_servers.python_with_mongodb_driver())
    return [python, str(install.HERE / "mongodb_client.py"), port, database]


def answer(server: str, database: str, statement: str) -> str:
    """What the server says to the statement; nothing if it fails."""
    command = client(server, database)
    return subprocess.run(
        command, input=statement, capture_output=True, text=True, check=False
    ).stdout


def start(home: Path, server: str, port: int) -> subprocess.Popen[bytes]:
    (home / server).mkdir()
    command = [sys.executable, __file__, "serve", server, str(home / server), str(port)]
    with (home / f"{server}.log").open("w") as log:
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )


def stop(server: str, process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        # SIGQUIT ends PostgreSQL at once too, but lets it free its shared memory.
        os.killpg(process.pid, signal.SIGQUIT if server == "postgres" else signal.SIGKILL)
    process.wait()


def wait_until_answering(server: str, port: int) -> None:
    if server in ("postgres", "mysql"):
        stack.wait_for(server, lambda: answer(server, server, "SELECT 1") == "1\n")
    elif server == "mongodb":
        elect_mongodb(port)
    else:
        stack.wait_for("Kafka Connect", lambda: connect_server.is_ready(port))


def elect_mongodb(port: int) -> None:
    member = f'{{"_id": 0, "host": "127.0.0.1:{port}"}}'
    answer("mongodb", "admin", f'{{"replSetInitiate": {{"_id": "weir", "members": [{member}]}}}}')
    stack.wait_for(
        "MongoDB to elect itself",
        lambda: '"isWritablePrimary": true' in answer("mongodb", "admin", '{"hello": 1}'),
    )


def run_with_servers(command: list[str]) -> int:
    if "WEIR_KAFKA_BROKERS" not in os.environ:
        sys.exit("WEIR_KAFKA_BROKERS is not set: run `make up` and export target/stack/env")
    install_servers()
    signal.signal(signal.SIGTERM, lambda _number, _frame: sys.exit(143))
    wanted = os.environ.get("CDC_SERVERS", ",".join(SERVERS)).split(",")
    if not SERVERS.keys() >= set(wanted):
        sys.exit(f"CDC_SERVERS: expected some of {','.join(SERVERS)}")
    ports = dict(zip(wanted, stack.free_ports(len(wanted)), strict=True))
    os.environ.update({port_variable(server): str(port) for server, port in ports.items()})
    with ExitStack() as cleanup:
        # Outside the checkout, which PostgreSQL's user may be unable to enter.
        home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="weir-sources-")))
        processes = {}
        for server, port in ports.items():
            processes[server] = start(home, server, port)
            cleanup.callback(stop, server, processes[server])
        for server, port in ports.items():
            stack.wait_until_listening(home / f"{server}.log", processes[server], port)
            wait_until_answering(server, port)
        print(f"The sources' logs are in {home} while they run", file=sys.stderr)
        return subprocess.run(command, check=False).returncode


def main() -> None:
    match sys.argv[1:]:
        case ["install"]:
            install_servers()
        case ["with", *command] if command:
            sys.exit(run_with_servers(command))
        case ["ask", "postgres" | "mysql" | "mongodb" as server, database]:
            command = client(server, database)
            os.execv(command[0], command)
        case ["serve", server, home, port] if server in SERVERS:
            SERVERS[server](Path(home), int(port))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
