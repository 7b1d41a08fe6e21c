//! A private S3 or HDFS server, which keeps its files when it is killed.

use std::process::Command;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tempfile::{NamedTempFile, TempDir};

use crate::support::process::Process;
use crate::support::servers::server::free_port;
use crate::support::wait_until;

#[derive(Clone, Copy)]
pub enum Service {
    S3,
    Hdfs,
}

pub const SECRET: &str = "not-for-logs";
/// As a signature of S3 wants it.
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'.')
    .remove(b'_');

pub struct Store {
    process: Process,
    service: Service,
    ports: [u16; 2],
    home: TempDir,
}

fn spawn(service: Service, home: &TempDir, ports: [u16; 2]) -> Process {
    let name = match service {
        Service::S3 => "s3",
        Service::Hdfs => "hdfs",
    };
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/stack/store_servers.py");
    let mut command = Command::new("python3");
    command.args([script, name]).arg(home.path());
    Process::spawn(name, command.args(ports.map(|port| port.to_string())))
}

impl Store {
    /// With a bucket or directory `history` that only the user `weir` may read.
    pub fn start(service: Service) -> Self {
        let home = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let ports = [free_port(), free_port()];
        let mut store = Self {
            process: spawn(service, &home, ports),
            service,
            ports,
            home,
        };
        wait_until("the store to take a request", || {
            store.process.assert_running();
            store.try_put("", "op=MKDIRS&permission=700", b"")
        });
        store
    }

    pub fn url(&self, path: &str) -> String {
        match self.service {
            Service::S3 => format!("s3://history/{path}"),
            Service::Hdfs => format!("webhdfs://127.0.0.1:{}/history/{path}", self.ports[0]),
        }
    }

    /// What weir needs in order to read it.
    pub fn settings(&self) -> Vec<(&'static str, String)> {
        match self.service {
            Service::S3 => vec![
                ("AWS_ENDPOINT_URL", self.endpoint()),
                ("AWS_ACCESS_KEY_ID", "weir".into()),
                ("AWS_SECRET_ACCESS_KEY", SECRET.into()),
            ],
            Service::Hdfs => vec![("HADOOP_USER_NAME", "weir".into())],
        }
    }

    pub fn put(&self, path: &str, content: &[u8]) {
        let path = utf8_percent_encode(path, ESCAPED).to_string();
        let path = format!("/{path}");
        // The place for the data comes up after the place for the names.
        wait_until(&format!("the store to take {path}"), || {
            self.try_put(&path, "op=CREATE&overwrite=true", content)
        });
    }

    /// kill -9.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    pub fn restart(&mut self) {
        self.process = spawn(self.service, &self.home, self.ports);
    }

    fn endpoint(&self) -> String {
        format!("http://127.0.0.1:{}", self.ports[0])
    }

    fn try_put(&self, path: &str, hdfs_query: &str, content: &[u8]) -> bool {
        let body = NamedTempFile::new().unwrap();
        std::fs::write(&body, content).unwrap();
        let mut curl = Command::new("curl");
        curl.args(["--fail", "--location", "--noproxy", "*", "--request", "PUT"])
            .args(["--header", "Content-Type: application/octet-stream"])
            .arg("--data-binary")
            .arg(format!("@{}", body.path().display()));
        let endpoint = self.endpoint();
        match self.service {
            Service::S3 => curl
                .args(["--aws-sigv4", "aws:amz:us-east-1:s3"])
                .args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"])
                .args(["--user", &format!("weir:{SECRET}")])
                .arg(format!("{endpoint}/history{path}")),
            Service::Hdfs => curl.arg(format!(
                "{endpoint}/webhdfs/v1/history{path}?{hdfs_query}&user.name=weir"
            )),
        };
        curl.output().expect("curl is installed").status.success()
    }
}
