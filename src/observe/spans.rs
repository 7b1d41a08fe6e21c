//! Spans over OTLP, as the standard `OTEL_` variables direct.
//!
//! A platform often sets those for every container, so a value that weir cannot use gets a warning
//! and does not stop the data.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use opentelemetry::trace::{Span as _, SpanBuilder, SpanKind, TracerProvider};
use opentelemetry::{Key, KeyValue};
use opentelemetry_otlp::{Protocol, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{SdkTracerProvider, Span, SpanData, SpanExporter};
use url::Url;

/// With the waits for the last batch and for the group, it stays within 30 s.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping it sends the spans that are still queued.
pub struct Spans(Option<SdkTracerProvider>);

#[derive(Debug, PartialEq)]
struct Collector {
    url: Url,
    protocol: Protocol,
}

impl Spans {
    /// Starts a thread and a client only if an endpoint is set.
    pub fn from_environment() -> Self {
        let collector = Collector::named_by(|name| std::env::var(name).ok());
        let provider = collector.and_then(|it| it.map(Collector::connect).transpose());
        Self(provider.unwrap_or_else(|cause| {
            tracing::warn!("weir sends no spans: {cause}");
            None
        }))
    }

    /// Gives `None` if the span would not be sent. It ends when it is dropped.
    pub fn start(&self, name: String, time: SystemTime) -> Option<Span> {
        let builder = SpanBuilder::from_name(name).with_kind(SpanKind::Consumer);
        let span = builder
            .with_start_time(time)
            .start(&self.0.as_ref()?.tracer("weir"));
        span.is_recording().then_some(span)
    }
}

impl Drop for Spans {
    fn drop(&mut self) {
        if let Some(provider) = &self.0
            && provider.shutdown_with_timeout(FLUSH_TIMEOUT).is_err()
        {
            tracing::warn!("the collector has not taken the last spans in time");
        }
    }
}

impl Collector {
    /// An endpoint may hold a secret, so no error repeats it.
    fn named_by(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, String> {
        let get = |name: &str| variable(name).filter(|value| !value.trim().is_empty());
        let word = |name: &str| get(name).map(|value| value.trim().to_lowercase());
        let first_set = |names: [&'static str; 2]| names.into_iter().find(|it| get(it).is_some());
        const OWN_ENDPOINT: &str = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT";
        let endpoint = first_set([OWN_ENDPOINT, "OTEL_EXPORTER_OTLP_ENDPOINT"]);
        let is_disabled = word("OTEL_SDK_DISABLED").is_some_and(|it| it == "true");
        let Some(endpoint) = endpoint.filter(|_| !is_disabled) else {
            return Ok(None);
        };
        match word("OTEL_TRACES_EXPORTER").as_deref() {
            Some("none") => return Ok(None),
            Some(list) if !list.split(',').any(|it| it.trim() == "otlp") => {
                return Err(format!(
                    "OTEL_TRACES_EXPORTER is {list:?}. Set it to otlp, the only one that weir has"
                ));
            }
            _ => {}
        }
        let chosen = first_set([
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL",
            "OTEL_EXPORTER_OTLP_PROTOCOL",
        ]);
        let protocol = match chosen.and_then(|name| Some((name, word(name)?))) {
            Some((_, value)) if value == "http/json" => Protocol::HttpJson,
            Some((name, value)) if value != "http/protobuf" => {
                return Err(format!(
                    "{name} is {value:?}, and weir speaks OTLP only over HTTP. Set it to \
                     http/protobuf or http/json, and give {endpoint} the collector's HTTP port, \
                     which is usually 4318"
                ));
            }
            _ => Protocol::HttpBinary,
        };
        let mut url = get(endpoint)
            .and_then(|text| Url::parse(text.trim()).ok())
            .filter(|url| ["http", "https"].contains(&url.scheme()))
            .ok_or(format!(
                "{endpoint} is not a URL. Write it as http://collector:4318"
            ))?;
        if endpoint != OWN_ENDPOINT {
            url.set_path(&format!("{}/v1/traces", url.path().trim_end_matches('/')));
        }
        Ok(Some(Self { url, protocol }))
    }

    /// The SDK reads the variables for headers, time-outs, the sampler and the queue itself.
    fn connect(self) -> Result<SdkTracerProvider, String> {
        let origin = self.url.origin().ascii_serialization();
        let inner = (opentelemetry_otlp::SpanExporter::builder().with_http())
            .with_endpoint(self.url.as_str())
            .with_protocol(self.protocol)
            .build()
            .map_err(|_| format!("no HTTP client for {origin} could be made"))?;
        tracing::info!("sending a span for each batch to {origin}");
        let exporter = Watched {
            inner,
            origin,
            is_failing: AtomicBool::new(false),
        };
        let builder = SdkTracerProvider::builder().with_resource(resource());
        Ok(builder.with_batch_exporter(exporter).build())
    }
}

fn resource() -> Resource {
    let from_environment = Resource::builder().build();
    let name = std::env::var("OTEL_SERVICE_NAME").ok();
    let name = name.filter(|it| !it.is_empty()).or_else(|| {
        let found = from_environment.get(&Key::new("service.name"))?.to_string();
        (!found.starts_with("unknown_service")).then_some(found)
    });
    let given = from_environment.iter();
    Resource::builder_empty()
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attributes(given.map(|(key, value)| KeyValue::new(key.clone(), value.clone())))
        .with_service_name(name.unwrap_or("weir".into()))
        .build()
}

/// Logs when the collector stops taking spans, and when it takes them again.
#[derive(Debug)]
struct Watched {
    inner: opentelemetry_otlp::SpanExporter,
    origin: String,
    is_failing: AtomicBool,
}

impl SpanExporter for Watched {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let (result, origin) = (self.inner.export(batch).await, &self.origin);
        let was_failing = self.is_failing.swap(result.is_err(), Ordering::Relaxed);
        match (&result, was_failing) {
            (Err(_), false) => tracing::warn!(
                "the collector at {origin} does not take spans, so they are dropped. Check that \
                 it runs, that this is its OTLP/HTTP port, and OTEL_EXPORTER_OTLP_HEADERS"
            ),
            (Ok(()), true) => tracing::info!("the collector at {origin} takes spans again"),
            _ => {}
        }
        result
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each assignment is written less its `OTEL_`.
    fn collector(assignments: &str) -> Result<Option<(String, Protocol)>, String> {
        let value = |name: &str| {
            let mut pairs = assignments.split(' ').filter_map(|it| it.split_once('='));
            let found = pairs.find(|it| name.strip_prefix("OTEL_") == Some(it.0));
            found.map(|it| it.1.to_owned())
        };
        Ok(Collector::named_by(value)?.map(|it| (it.url.into(), it.protocol)))
    }

    const BASE: &str = "EXPORTER_OTLP_ENDPOINT=http://a:1/b/";

    #[test]
    fn the_variables_for_traces_win_over_the_general_ones() {
        let general = ("http://a:1/b/v1/traces".into(), Protocol::HttpBinary);
        assert_eq!(collector(BASE), Ok(Some(general)));
        let both = format!(
            "{BASE} EXPORTER_OTLP_TRACES_ENDPOINT=https://c/d EXPORTER_OTLP_PROTOCOL=grpc \
             EXPORTER_OTLP_TRACES_PROTOCOL=http/json TRACES_EXPORTER=console,otlp"
        );
        let own = ("https://c/d".into(), Protocol::HttpJson);
        assert_eq!(collector(&both), Ok(Some(own)));
    }

    #[test]
    fn nothing_is_sent_unless_an_endpoint_is_set_and_wanted() {
        for assignments in [
            "EXPORTER_OTLP_ENDPOINT= TRACES_EXPORTER=otlp EXPORTER_OTLP_PROTOCOL=grpc",
            &format!("{BASE} SDK_DISABLED=TRUE EXPORTER_OTLP_PROTOCOL=grpc"),
            &format!("{BASE} TRACES_EXPORTER=none"),
        ] {
            assert_eq!(collector(assignments), Ok(None), "{assignments}");
        }
    }

    #[test]
    fn what_weir_cannot_use_is_named_with_its_cure() {
        for (assignments, cure) in [
            (format!("EXPORTER_OTLP_PROTOCOL=grpc {BASE}"), "4318"),
            (format!("TRACES_EXPORTER=zipkin {BASE}"), "to otlp"),
            ("EXPORTER_OTLP_ENDPOINT=me:secret@a:1".into(), "http://"),
        ] {
            let error = collector(&assignments).unwrap_err();
            let (name, _) = assignments.split_once('=').unwrap();
            assert!(error.starts_with(&format!("OTEL_{name} ")), "{error}");
            assert!(error.contains(cure) && !error.contains("secret"), "{error}");
        }
    }
}
