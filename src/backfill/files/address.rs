//! Which store a path or URL names.
//!
//! A path is taken literally, as the stores' own tools take it. Only HTTP's is percent-encoded.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use url::Url;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'/')
    .remove(b'-')
    .remove(b'.')
    .remove(b'_')
    .remove(b'~');

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Service {
    S3,
    Google,
    Azure,
    Http,
    WebHdfs,
}

/// A bucket or a server.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Root {
    pub service: Service,
    pub scheme: String,
    pub authority: String,
}

/// The root, unless the address is local, and the path as it is written. No error quotes the
/// address, which may hold a secret.
pub fn parse(address: &str) -> Result<(Option<Root>, &str), String> {
    let is_scheme = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric());
    let Some((scheme, rest)) = address.split_once("://").filter(|(s, _)| is_scheme(s)) else {
        return Ok((None, address));
    };
    let scheme = scheme.to_ascii_lowercase();
    let service = match scheme.as_str() {
        "file" if rest.starts_with('/') => return Ok((None, rest)),
        "file" => return Err("a file URL has three slashes, as in file:///data/events".into()),
        "s3" | "s3a" => Service::S3,
        "gs" => Service::Google,
        "az" | "abfs" | "abfss" => Service::Azure,
        "http" | "https" => Service::Http,
        "webhdfs" | "swebhdfs" => Service::WebHdfs,
        "hdfs" => {
            return Err(
                "weir reads HDFS through WebHDFS: write webhdfs://namenode:9870/path, \
                        with the NameNode's HTTP port"
                    .into(),
            );
        }
        _ => {
            return Err(format!(
                "{scheme}:// is no store that weir reads: use a local path, s3, s3a, gs, az, \
                 abfs, abfss, http, https, webhdfs or swebhdfs"
            ));
        }
    };
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    if !is_authority(service, authority) {
        return Err(format!(
            "expected only a bucket or host after {scheme}://, with no wildcard; \
             credentials go in the environment"
        ));
    }
    let root = Root {
        service,
        scheme,
        authority: authority.to_owned(),
    };
    Ok((Some(root), path))
}

fn is_authority(service: Service, text: &str) -> bool {
    let is_made_of = |others: &str| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || others.contains(c);
        !text.is_empty() && text.chars().all(is_allowed)
    };
    match service {
        Service::S3 | Service::Google => is_made_of("-._"),
        Service::Azure => is_made_of("-._@$"),
        Service::Http | Service::WebHdfs => {
            is_made_of("-._:[]") && Url::parse(&format!("http://{text}")).is_ok()
        }
    }
}

pub fn percent_encoded(path: &str) -> String {
    utf8_percent_encode(path, ESCAPED).to_string()
}

impl Root {
    pub fn url(&self, key: &str) -> String {
        let (scheme, authority) = (&self.scheme, &self.authority);
        match self.service {
            Service::Http => format!("{scheme}://{authority}/{}", percent_encoded(key)),
            _ => format!("{scheme}://{authority}/{key}"),
        }
    }

    /// The key that a URL's path stands for.
    pub fn key(&self, path: &str) -> String {
        match self.service {
            Service::Http => percent_decode_str(path).decode_utf8_lossy().into_owned(),
            _ => path.to_owned(),
        }
    }
}
