//! A mock of an OAuth token endpoint.

use std::io::{self, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use serde_json::json;

use crate::support::network::wire::Protocol;

/// Unsigned, as the broker's unsecured validator takes it.
pub fn jwt(subject: &str, seconds: i64) -> String {
    let now = jiff::Timestamp::now().as_second();
    let claims = json!({"sub": subject, "iat": now - 3600, "exp": now + seconds});
    let parts = [json!({"alg": "none"}), claims].map(|it| URL_SAFE_NO_PAD.encode(it.to_string()));
    format!("{}.", parts.join("."))
}

pub struct Issuer {
    pub url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    authorization: String,
    tokens: Vec<String>,
}

impl Issuer {
    /// Gives tokens for `subject` and the scope `read events`, each good for `seconds`.
    pub fn new(subject: &'static str, seconds: i64) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a port");
        let issuer = Self {
            url: format!("http://{}", listener.local_addr().expect("an address")),
            state: Arc::default(),
        };
        let state = issuer.state.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let _ = answer(&client, &state, jwt(subject, seconds));
            }
        });
        issuer
    }

    /// From now on, only this client gets tokens.
    pub fn admit(&self, id: &str, secret: &str) {
        let basic = STANDARD.encode(format!("{id}:{secret}"));
        self.state.lock().expect("a lock").authorization = format!("Basic {basic}\r\n");
    }

    pub fn tokens(&self) -> Vec<String> {
        self.state.lock().expect("a lock").tokens.clone()
    }
}

fn answer(mut client: &TcpStream, state: &Mutex<State>, token: String) -> io::Result<()> {
    let mut request = Vec::new();
    Protocol::Http.read(&mut BufReader::new(client), &mut request)?;
    let request = String::from_utf8_lossy(&request);
    let mut state = state.lock().expect("a lock");
    let (status, body) = if !request.contains(&state.authorization) {
        // As a careless server would.
        (
            401,
            json!({"error": "invalid_client", "error_description": request}),
        )
    } else if !request.ends_with("\ngrant_type=client_credentials&scope=read+events") {
        (400, json!({"error": "invalid_scope"}))
    } else {
        state.tokens.push(token.clone());
        (200, json!({"access_token": token, "token_type": "Bearer"}))
    };
    let (body, headers) = (body.to_string(), "Connection: close\r\nContent-Length:");
    write!(
        client,
        "HTTP/1.1 {status} -\r\n{headers} {}\r\n\r\n{body}",
        body.len()
    )
}
