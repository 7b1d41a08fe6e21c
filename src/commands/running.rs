//! Asking the weir that runs at `WEIR_HTTP_ADDR`.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, anyhow};

use super::Outcome;
use super::output::say;
use crate::config::{BadSetting, Listen};

const TIMEOUT: Duration = Duration::from_secs(3);
const LARGEST_ANSWER: u64 = 64 << 20;
pub const NO_PORT: &str = "WEIR_HTTP_ADDR names no port to ask";

/// `weir health`, for an image that has no HTTP client.
pub fn health(listen: Option<Listen>) -> Result<Outcome> {
    let address = address(listen).ok_or_else(|| BadSetting(NO_PORT.into()))?;
    get(address, "/healthz")
        .map_err(|error| anyhow!("no healthy weir is at {address} ({error})"))?;
    say("ok")?;
    Ok(Outcome::Fine)
}

pub fn address(listen: Option<Listen>) -> Option<SocketAddr> {
    let mut address = match listen.unwrap_or(Listen::On(Listen::DEFAULT)) {
        Listen::On(address) if address.port() != 0 => address,
        _ => return None,
    };
    if address.ip().is_unspecified() {
        address.set_ip(match address {
            SocketAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
            SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
        });
    }
    Some(address)
}

/// An error status is an error.
pub fn get(address: SocketAddr, route: &str) -> Result<Vec<u8>, ureq::Error> {
    let client = ureq::Agent::config_builder()
        .proxy(None)
        .max_redirects(0)
        .timeout_global(Some(TIMEOUT))
        .build()
        .new_agent();
    let mut answer = client.get(format!("http://{address}{route}")).call()?;
    let body = answer.body_mut().with_config();
    body.limit(LARGEST_ANSWER).read_to_vec()
}
