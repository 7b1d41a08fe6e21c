//! A private Kafka or ClickHouse, for whoever kills it or measures it.

use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::clickhouse::ClickHouse;
use super::process::Process;
use super::wait::wait_until;

pub struct Server {
    pub process: Process,
    kind: &'static str,
    ports: [u16; 2],
    home: TempDir,
}

/// Below the range that the kernel hands out, so that nothing takes it during a restart.
pub fn free_port() -> u16 {
    std::iter::repeat_with(|| fastrand::u16(20_000..32_000))
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .expect("the search has no end")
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

    fn new(kind: &'static str) -> Self {
        let home = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).expect("a data folder");
        let ports = [free_port(), free_port()];
        let mut server = Self {
            process: spawn(kind, &home, ports),
            kind,
            ports,
            home,
        };
        server.wait_until_up();
        server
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
