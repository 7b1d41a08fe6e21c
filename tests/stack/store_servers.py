"""Real stores for history files, each in the foreground and on loopback.

store_servers.py install          install SeaweedFS and Hadoop under target/
store_servers.py s3 DIR PORT PORT    S3 on the first port and SeaweedFS's filer on the second
store_servers.py hdfs DIR PORT PORT    WebHDFS on the first port and HDFS's RPC on the second

A server that is started again on its folder has its files again.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import database_servers
import install
import stack

SEAWEEDFS = ["seaweedfs=4.18"]
S3_USER = {
    "name": "weir",
    "credentials": [{"accessKey": "weir", "secretKey": "not-for-logs"}],
    "actions": ["Admin", "Read", "List", "Write"],
}


def weed() -> Path:
    return database_servers.programs("seaweedfs", SEAWEEDFS) / "weed"


def install_servers() -> None:
    install.check_system("curl")
    with ThreadPoolExecutor() as pool:
        for job in [pool.submit(weed), pool.submit(install.jars, "hadoop")]:
            job.result()


def serve_s3(home: Path, port: int, filer_port: int) -> None:
    (home / "users.json").write_text(json.dumps({"identities": [S3_USER]}))
    inner = ["master.port", "volume.port"]
    inner += [f"{name}.grpc" for name in [*inner, "filer.port", "s3.port"]]
    # The master knows itself by its address, so a second start needs the ports of the first.
    ports = home / "ports.json"
    if not ports.exists():
        ports.write_text(json.dumps(dict(zip(inner, stack.free_ports(len(inner)), strict=True))))
    settings = {
        **json.loads(ports.read_text()),
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": home,
        "master.telemetry": "false",
        "master.electionTimeout": "500ms",
        "master.heartbeatInterval": "50ms",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 100,
        "volume.minFreeSpace": 0,
        "filer.port": filer_port,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.port": port,
        "s3.port.iceberg": 0,
        "s3.config": "users.json",
        "s3.localSocket": "s3.sock",
    }
    program = str(weed())
    os.chdir(home)
    options = [f"-{name}={value}" for name, value in settings.items()]
    os.execv(program, [program, f"-logdir={home}", "server", *options])


def serve_hdfs(home: Path, port: int, rpc_port: int) -> None:
    """A NameNode and a DataNode in one process, which Hadoop's mini cluster binds to loopback."""
    settings = {
        "hdfs.minidfs.basedir": home / "data",
        "dfs.replication": 1,
        "dfs.blocksize": 1 << 20,
        "dfs.heartbeat.interval": 1,
        "dfs.namenode.safemode.extension": 0,
    }
    java = [
        "java",
        "-Xmx512m",
        "-XX:+UseSerialGC",
        "-XX:TieredStopAtLevel=1",
        "-cp",
        f"{install.jars('hadoop')}/*",
        "org.apache.hadoop.test.MiniDFSClusterManager",
    ]
    options = ["-httpport", str(port), "-nnport", str(rpc_port)]
    options += [] if (home / "data").exists() else ["-format"]
    options += [part for name, value in settings.items() for part in ("-D", f"{name}={value}")]
    os.chdir(home)
    # Whoever runs the NameNode is its superuser.
    os.execvpe("java", [*java, *options], {**os.environ, "HADOOP_USER_NAME": "weir"})


def main() -> None:
    match sys.argv[1:]:
        case ["install"]:
            install_servers()
        case ["s3" | "hdfs" as server, home, port, second_port]:
            serve = serve_s3 if server == "s3" else serve_hdfs
            serve(Path(home).resolve(), int(port), int(second_port))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
