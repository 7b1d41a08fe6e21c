//! A private Kafka or ClickHouse, for whoever kills it or measures it.

use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};

use tempfile::TempDir;

use crate::support::clients::clickhouse::ClickHouse;
use crate::support::process::Process;
use crate::support::wait::wait_until;

pub struct Server {
    pub process: Process,
    kind: &'static str,
    ports: [u16; 2],
    home: TempDir,
}

/// Below the range that the kernel hands out, and never the same twice, so that nothing takes it
/// before its server starts or during a restart.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(20_000..30_000).into());
    std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed))
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .expect("the search has no end")
}

fn new_home() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).expect("a data folder")
}

fn spawn(kind: &'static str, home: &TempDir, ports: [u16; 2]) -> Process {
    let mut command = Command::new("python3");
    command
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stack/stack.py"))
        .arg(kind)
        .arg(home.path())
        .args(ports.map(|port| port.to_string()));
    Process::spawn(kind, &mut command)
}

impl Server {
    pub fn kafka() -> Self {
        Self::new("kafka")
    }

    pub fn clickhouse() -> Self {
        Self::new("clickhouse")
    }

    /// ClickHouse servers that all know the cluster `pair`, whose two shards are the last two.
    pub fn cluster<const COUNT: usize>() -> [Self; COUNT] {
        let ports = [(); COUNT].map(|()| [free_port(), free_port()]);
        let shards = ports[COUNT - 2..].iter().map(|[_, port]| {
            format!("<shard><replica><host>127.0.0.1</host><port>{port}</port></replica></shard>")
        });
        let config = format!(
            "<clickhouse><remote_servers><pair>{}</pair></remote_servers>\
             <macros><cluster>pair</cluster></macros></clickhouse>",
            shards.collect::<String>()
        );
        let mut servers = ports.map(|ports| {
            let home = new_home();
            let folder = home.path().join("config.d");
            std::fs::create_dir(&folder).expect("a folder");
            std::fs::write(folder.join("cluster.xml"), &config).expect("a file");
            Self::begin("clickhouse", home, ports)
        });
        servers.iter_mut().for_each(Self::wait_until_up);
        servers
    }

    fn new(kind: &'static str) -> Self {
        Self::prepared(kind, |_, _| {})
    }

    /// `prepare` gets the server's folder and ports before it starts, to add to its configuration.
    pub fn prepared(kind: &'static str, prepare: impl FnOnce(&Path, [u16; 2])) -> Self {
        let (home, ports) = (new_home(), [free_port(), free_port()]);
        prepare(home.path(), ports);
        let mut server = Self::begin(kind, home, ports);
        server.wait_until_up();
        server
    }

    fn begin(kind: &'static str, home: TempDir, ports: [u16; 2]) -> Self {
        Self {
            process: spawn(kind, &home, ports),
            kind,
            ports,
            home,
        }
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.ports[0])
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address())
    }

    /// kill -9.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// Starts a killed server on the same data and ports.
    pub fn restart(&mut self) {
        self.process = spawn(self.kind, &self.home, self.ports);
        self.wait_until_up();
    }

    fn wait_until_up(&mut self) {
        wait_until(self.kind, || {
            self.process.assert_running();
            match self.kind {
                "kafka" => TcpStream::connect(self.address()).is_ok(),
                _ => ClickHouse::new(&self.url(), "system")
                    .try_bytes("SELECT 1")
                    .is_ok(),
            }
        });
    }
}
