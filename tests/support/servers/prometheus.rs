//! A real Prometheus, with the alerts of grafana/ loaded.

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::process::Process;
use crate::support::servers::server::free_port;
use crate::support::wait::wait_until;
use crate::support::workloads::orders::now_ms;

pub struct Prometheus {
    process: Process,
    url: String,
    started_ms: i64,
    _home: TempDir,
}

/// `prometheus` or `promtool`, in the repository's root.
pub fn program(name: &str) -> Command {
    let mut command = Command::new("python3");
    command.current_dir(env!("CARGO_MANIFEST_DIR"));
    command.args(["tests/stack/stack.py", name]);
    command
}

impl Prometheus {
    /// The targets need not listen yet.
    pub fn scraping(targets: &[String]) -> Self {
        let home = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).expect("a data folder");
        // JSON is YAML.
        let settings = json!({
            "global": {"scrape_interval": "500ms", "evaluation_interval": "1s"},
            "rule_files": [Path::new(env!("CARGO_MANIFEST_DIR")).join("grafana/alerts.yml")],
            "scrape_configs": [{"job_name": "weir", "static_configs": [{"targets": targets}]}],
        });
        let file = home.path().join("prometheus.yml");
        std::fs::write(&file, settings.to_string()).expect("the settings are written");
        let address = format!("127.0.0.1:{}", free_port());
        let mut command = program("prometheus");
        command.arg("--config.file").arg(file);
        command.arg("--storage.tsdb.path").arg(home.path());
        command.args(["--web.listen-address", &address]);
        Self {
            process: Process::spawn("prometheus", &mut command),
            url: format!("http://{address}/api/v1"),
            started_ms: now_ms(),
            _home: home,
        }
    }

    /// `None` while it is starting.
    #[track_caller]
    fn ask(&mut self, path: &str, parameters: &[(&str, &str)]) -> Option<Value> {
        self.process.assert_running();
        let request = crate::support::http_client().get(format!("{}/{path}", self.url));
        let answer = request.query_pairs(parameters.iter().copied()).call().ok();
        let mut answer = answer.filter(|it| it.status() != 503)?;
        let body = answer.body_mut().read_to_string().expect("a whole body");
        assert_eq!(answer.status(), 200, "{parameters:?}: {body}");
        Some(serde_json::from_str::<Value>(&body).expect("JSON")["data"].take())
    }

    #[track_caller]
    pub fn wait_for(&mut self, query: &str) {
        wait_until(query, || {
            let found = self.ask("query", &[("query", query)]);
            found.is_some_and(|it| it["result"] != json!([]))
        });
    }

    /// Every value that the query has had since the start.
    #[track_caller]
    pub fn values(&mut self, query: &str) -> Vec<f64> {
        let [start, end] = [self.started_ms, now_ms()].map(|it| (it as f64 / 1e3).to_string());
        let range = [("start", &*start), ("end", &end), ("step", "0.25")];
        let found = self.ask("query_range", &[&range[..], &[("query", query)]].concat());
        let found = found.expect("Prometheus is up");
        let series = found["result"].as_array().into_iter().flatten();
        let samples = series.filter_map(|it| it["values"].as_array()).flatten();
        samples
            .filter_map(|it| it[1].as_str()?.parse().ok())
            .collect()
    }

    /// What Grafana asks for a variable's `label_values(series, label)`.
    #[track_caller]
    pub fn label_values(&mut self, series: &str, label: &str) -> Vec<String> {
        let found = self.ask(&format!("label/{label}/values"), &[("match[]", series)]);
        serde_json::from_value(found.expect("Prometheus is up")).expect("a list")
    }
}
