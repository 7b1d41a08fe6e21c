//! OAuth's client-credentials flow, which librdkafka has only when it is built with curl.

use std::io::Read;
use std::time::Duration;

use reqwest::blocking::Client;
use reqwest::header::{ACCEPT, CONTENT_TYPE};
use reqwest::redirect::Policy;
use reqwest::{Certificate, StatusCode};
use serde_json::Value;
use url::{Url, form_urlencoded};

use super::token::{BearerToken, now_ms};
use super::variable_of;
use crate::secrets::TlsFault;

pub const URL: &str = "sasl.oauthbearer.token.endpoint.url";
pub const CLIENT_ID: &str = "sasl.oauthbearer.client.id";
pub const CLIENT_SECRET: &str = "sasl.oauthbearer.client.secret";
pub const SCOPE: &str = "sasl.oauthbearer.scope";
pub const CA_LOCATION: &str = "https.ca.location";

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: u64 = 1 << 20;

/// A token endpoint. It holds a secret, so it has no `Debug`.
#[derive(Clone, PartialEq)]
pub struct Endpoint {
    pub url: Url,
    pub client_id: String,
    pub client_secret: String,
    pub scope: Option<String>,
    pub subject_claim: String,
    /// These CAs replace the system's.
    pub ca_pem: Option<String>,
}

impl Endpoint {
    /// This blocks, so it belongs on a thread of its own. An error names the setting to fix.
    pub fn fetch(&self) -> Result<BearerToken, String> {
        let origin = self.url.origin().ascii_serialization();
        let failure = |why: String| format!("no token for Kafka comes from {origin}: {why}");
        let (status, answer) = self.ask().map_err(|error| failure(unreachable(&error)))?;
        if !status.is_success() {
            return Err(failure(refusal(status, &answer)));
        }
        match self.token_in(&answer) {
            Some(token) if !token.is_expired() => Ok(token),
            Some(_) => Err(failure(
                "the one it gives has expired. Correct its clock or this machine's".into(),
            )),
            None => Err(failure(format!(
                "its answer has no access_token with an expiry. Check {}",
                variable_of(URL)
            ))),
        }
    }

    fn ask(&self) -> anyhow::Result<(StatusCode, Value)> {
        // A redirect would take the secret elsewhere.
        let mut client = Client::builder().timeout(TIMEOUT).redirect(Policy::none());
        if let Some(pem) = &self.ca_pem {
            client = client.tls_certs_only(Certificate::from_pem_bundle(pem.as_bytes())?);
        }
        let form = form_urlencoded::Serializer::new(String::new())
            .append_pair("grant_type", "client_credentials")
            .extend_pairs(self.scope.iter().map(|scope| ("scope", scope)))
            .finish();
        let request = (client.build()?.post(self.url.clone()))
            .basic_auth(&self.client_id, Some(&self.client_secret))
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .header(ACCEPT, "application/json");
        let answer = request.body(form).send();
        let answer = answer.map_err(reqwest::Error::without_url)?;
        let (status, mut body) = (answer.status(), Vec::new());
        answer.take(MAX_ANSWER_BYTES).read_to_end(&mut body)?;
        Ok((status, serde_json::from_slice(&body).unwrap_or_default()))
    }

    fn token_in(&self, answer: &Value) -> Option<BearerToken> {
        let value = answer["access_token"].as_str()?;
        let opaque = || {
            let life = &answer["expires_in"];
            let seconds = life.as_i64().or_else(|| life.as_str()?.parse().ok())?;
            let expires_ms = now_ms().saturating_add(seconds.saturating_mul(1000));
            BearerToken::new(value, &self.client_id, expires_ms)
        };
        BearerToken::from_jwt(value, &self.subject_claim).or_else(opaque)
    }
}

fn unreachable(error: &anyhow::Error) -> String {
    let (url, ca) = (variable_of(URL), variable_of(CA_LOCATION));
    match TlsFault::of(&format!("{error:#}")) {
        Some(TlsFault::Untrusted) => {
            format!("its TLS certificate is not from a CA that weir trusts. Put that CA in {ca}")
        }
        Some(TlsFault::WrongName) => {
            format!("its TLS certificate is for another host. Check {url}")
        }
        _ => format!("{}. Check {url}", error.root_cause()),
    }
}

/// Only a standard error code is repeated, because a description may quote the request.
fn refusal(status: StatusCode, answer: &Value) -> String {
    let credentials = || {
        format!(
            "{} and {}",
            variable_of(CLIENT_ID),
            variable_of(CLIENT_SECRET)
        )
    };
    let (code, settings) = match answer["error"].as_str() {
        Some(code @ "invalid_scope") => (code, variable_of(SCOPE)),
        Some(code @ ("invalid_client" | "unauthorized_client")) => (code, credentials()),
        _ if status == StatusCode::UNAUTHORIZED => ("", credentials()),
        _ => ("", variable_of(URL)),
    };
    let said = format!("{status} {code}");
    format!("it answers {}. Check {settings}", said.trim_end())
}
