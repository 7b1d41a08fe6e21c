"""Run ClickHouse in the foreground, listening on loopback.

The chdb-core wheel is ClickHouse Inc.'s build of the engine. It has no server entry point,
but clickhouse-local, which it does have, can open the HTTP and TCP listeners.
"""

import importlib.util
import os
import signal
import sys
from pathlib import Path

# The embedded engine's pools are too small for the Kafka table engine.
POOL_SIZES = {
    "background_pool_size": 16,
    "background_schedule_pool_size": 32,
    "background_message_broker_schedule_pool_size": 16,
    "background_distributed_schedule_pool_size": 4,
    "background_buffer_flush_schedule_pool_size": 4,
}

# `reader_writer` may insert but not alter, for the tests of missing privileges.
USERS = """<clickhouse>
  <profiles><default/></profiles>
  <quotas><default/></quotas>
  <users>
    <default>
      <no_password/><profile>default</profile><quota>default</quota>
      <networks><ip>127.0.0.1</ip></networks>
    </default>
    <reader_writer>
      <password>not-for-logs</password><profile>default</profile><quota>default</quota>
      <networks><ip>127.0.0.1</ip></networks>
      <grants><query>GRANT SELECT, INSERT ON *.*</query></grants>
    </reader_writer>
  </users>
</clickhouse>
"""

# For the Kafka table engine, which the benchmark and the fault runs compare with weir. By
# default it waits a second whenever its queue is full, and 45 s for a member that was killed.
KAFKA_ENGINE = """<kafka><consumer>
  <fetch_queue_backoff_ms>10</fetch_queue_backoff_ms>
  <session_timeout_ms>6000</session_timeout_ms>
  <heartbeat_interval_ms>500</heartbeat_interval_ms>
</consumer></kafka>"""

# The listeners close when the last statement ends, so it never does.
LISTEN_FOR_EVER = (
    "SYSTEM START LISTEN HTTP; SYSTEM START LISTEN TCP; "
    "SELECT sleepEachRow(1) FROM system.numbers SETTINGS max_block_size = 1 FORMAT Null"
)


def configuration(http_port: int, tcp_port: int) -> str:
    pools = "".join(f"<{name}>{size}</{name}>" for name, size in POOL_SIZES.items())
    shard = f"<shard><replica><host>127.0.0.1</host><port>{tcp_port}</port></replica></shard>"
    return (
        "<clickhouse><listen_host>127.0.0.1</listen_host>"
        f"<http_port>{http_port}</http_port><tcp_port>{tcp_port}</tcp_port>"
        "<users_config>users.xml</users_config>"
        "<query_log><database>system</database><table>query_log</table></query_log>"
        # A cluster for the tests of Distributed tables.
        f"<remote_servers><itself_twice>{shard}{shard}</itself_twice></remote_servers>"
        f"{pools}{KAFKA_ENGINE}</clickhouse>"
    )


def serve(wheel: Path, home: Path, http_port: int, tcp_port: int) -> None:
    home.mkdir(parents=True, exist_ok=True)
    (home / "config.xml").write_text(configuration(http_port, tcp_port))
    (home / "users.xml").write_text(USERS)
    # `import chdb` would start and stop an engine, after which the Kafka table engine stays off.
    spec = importlib.util.spec_from_file_location("_chdb", wheel / "chdb" / "_chdb.abi3.so")
    if spec is None or spec.loader is None:
        sys.exit(f"{wheel} holds no ClickHouse; delete it and run again")
    engine = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(engine)
    os.chdir(home)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(engine.query(LISTEN_FOR_EVER, "TSV", path="data").error_message() or 0)
