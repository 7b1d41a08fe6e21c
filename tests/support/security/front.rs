//! TLS before a plain HTTP server. The test ClickHouse cannot serve HTTPS itself.

use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use openssl::ssl::{SslAcceptor, SslMethod, SslVerifyMode};

use super::{Authority, Holder};
use crate::support::network::wire::Protocol;

pub struct TlsFront {
    pub url: String,
    state: Arc<Mutex<State>>,
}

struct State {
    acceptor: SslAcceptor,
    connections: Vec<TcpStream>,
    /// The client certificate's name, a line break, and the request.
    requests: Vec<String>,
}

impl TlsFront {
    /// With `clients`, it requires a certificate from that CA.
    pub fn new(upstream_url: &str, own: &Holder, clients: Option<&Authority>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a port");
        let front = Self {
            url: format!("https://{}", listener.local_addr().expect("an address")),
            state: Arc::new(Mutex::new(State {
                acceptor: acceptor(own, clients),
                connections: Vec::new(),
                requests: Vec::new(),
            })),
        };
        let (state, upstream) = (front.state.clone(), upstream_url.replace("http://", ""));
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (state, upstream) = (state.clone(), upstream.clone());
                thread::spawn(move || {
                    let _ = relay(&client, &upstream, &state);
                    // Closing with bytes unread would reset the connection, and lose a TLS alert.
                    let _ = client.shutdown(Shutdown::Write);
                    let _ = io::copy(&mut &client, &mut io::sink());
                });
            }
        });
        front
    }

    /// Changes the certificates, and cuts the connections that were made with the old ones.
    pub fn change(&self, own: &Holder, clients: Option<&Authority>) {
        let mut state = lock(&self.state);
        state.acceptor = acceptor(own, clients);
        for connection in state.connections.drain(..) {
            let _ = connection.shutdown(Shutdown::Both);
        }
    }

    /// Those since the last call, each after a line with the name in its client certificate.
    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.state).requests)
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().expect("no thread has panicked")
}

fn acceptor(own: &Holder, clients: Option<&Authority>) -> SslAcceptor {
    let mut tls = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server()).expect("TLS");
    tls.set_certificate(&own.certificate)
        .expect("a certificate");
    tls.set_private_key(&own.key).expect("a key");
    if let Some(Authority(ca)) = clients {
        let store = tls.cert_store_mut();
        store.add_cert(ca.certificate.clone()).expect("a CA");
        tls.set_verify(SslVerifyMode::PEER | SslVerifyMode::FAIL_IF_NO_PEER_CERT);
    }
    tls.build()
}

fn relay(client: &TcpStream, upstream: &str, state: &Mutex<State>) -> io::Result<()> {
    client.set_nodelay(true)?;
    let acceptor = {
        let mut state = lock(state);
        state.connections.push(client.try_clone()?);
        state.acceptor.clone()
    };
    let client = (acceptor.accept(client)).map_err(|it| io::Error::other(it.to_string()))?;
    let certificate = client.ssl().peer_certificate();
    let name = certificate.map_or_else(String::new, |it| format!("{:?}", it.subject_name()));
    let mut client = BufReader::new(client);
    let mut server = BufReader::new(TcpStream::connect(upstream)?);
    loop {
        let (mut request, mut answer) = (Vec::new(), Vec::new());
        Protocol::Http.read(&mut client, &mut request)?;
        let seen = format!("{name}\n{}", String::from_utf8_lossy(&request));
        lock(state).requests.push(seen);
        server.get_mut().write_all(&request)?;
        Protocol::Http.read(&mut server, &mut answer)?;
        client.get_mut().write_all(&answer)?;
    }
}
