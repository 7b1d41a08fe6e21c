//! `weir health`, and other requests to the weir that runs at `WEIR_HTTP_ADDR`.

use std::io::Read;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use reqwest::blocking::Client;
use reqwest::redirect::Policy;

use crate::commands::Exit;
use crate::commands::output::say;
use crate::config::{BadSetting, Listen};

const TIMEOUT: Duration = Duration::from_secs(3);
const MAX_ANSWER_BYTES: u64 = 64 << 20;
pub const NO_PORT: &str = "WEIR_HTTP_ADDR names no port to ask";

/// A container's image may have no HTTP client, so its probe runs this.
pub fn health(listen: Option<Listen>) -> Result<Exit> {
    let address = address(listen).ok_or_else(|| BadSetting(NO_PORT.into()))?;
    get(address, "/healthz")
        .map_err(|error| anyhow!("no healthy weir is at {address} ({error})"))?;
    say("ok")?;
    Ok(Exit::Success)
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

/// Returns the body of a successful answer. The error is short enough to go inside a sentence.
pub fn get(address: SocketAddr, route: &str) -> Result<Vec<u8>> {
    let send = || -> Result<Vec<u8>> {
        let client = Client::builder()
            .no_proxy()
            .redirect(Policy::none())
            .build()?;
        let request = client.get(format!("http://{address}{route}"));
        let answer = request.timeout(TIMEOUT).send()?;
        ensure!(
            answer.status().is_success(),
            "HTTP status {}",
            answer.status()
        );
        let mut body = Vec::new();
        answer.take(MAX_ANSWER_BYTES).read_to_end(&mut body)?;
        Ok(body)
    };
    send().map_err(|error| anyhow!("{}", error.root_cause()))
}
