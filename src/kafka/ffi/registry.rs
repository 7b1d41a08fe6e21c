//! Lists the clients that are alive, so that one thread can hand a new token or password to all.
//!
//! The `rdkafka` crate sets a token only from inside `poll`, which an admin client lacks and a
//! busy owner may not call in time, and it drops the SASL extensions that hosted brokers require.

use std::ffi::{CString, c_char};
use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;
use rdkafka::ClientContext;
use rdkafka::admin::AdminClient;
use rdkafka::bindings as sys;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};

use crate::kafka::auth::BearerToken;

/// What a client presents the next time that it connects, or that a broker asks again.
#[derive(Clone)]
pub enum Login {
    Password {
        user: CString,
        password: CString,
    },
    /// In the token's extensions, names and values alternate.
    Token(BearerToken, Vec<CString>),
}

#[derive(Default)]
pub struct ClientRegistry(Mutex<Clients>);

#[derive(Default)]
struct Clients {
    clients: Vec<Handle>,
    login: Option<Login>,
}

/// A pointer to a client, which is alive for as long as the pointer is in [`Clients`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle(*mut sys::rd_kafka_t);

// SAFETY: any thread may call librdkafka on a client.
unsafe impl Send for Handle {}

/// A client that is in the registry. It gives out no `&mut`, through which it could be swapped.
pub struct Registered<Client: NativeClient> {
    registry: Arc<ClientRegistry>,
    client: Client,
}

pub trait NativeClient {
    fn handle(&self) -> Handle;
}

impl<Context: ConsumerContext> NativeClient for BaseConsumer<Context> {
    fn handle(&self) -> Handle {
        Handle(self.client().native_ptr())
    }
}

impl<Context: ClientContext> NativeClient for AdminClient<Context> {
    fn handle(&self) -> Handle {
        Handle(self.inner().native_ptr())
    }
}

impl ClientRegistry {
    pub fn register<Client: NativeClient>(self: &Arc<Self>, client: Client) -> Registered<Client> {
        let mut entries = self.0.lock();
        entries.clients.push(client.handle());
        if let Some(login) = &entries.login {
            // SAFETY: the client is owned here.
            unsafe { hand_over(login, client.handle()) };
        }
        let registry = self.clone();
        Registered { registry, client }
    }

    /// Hands the login to every client, and keeps it for those that register later.
    pub fn set_login(&self, login: Login) {
        let mut entries = self.0.lock();
        for client in &entries.clients {
            // SAFETY: a client leaves the registry before it is destroyed, and the lock is held.
            unsafe { hand_over(&login, *client) };
        }
        entries.login = Some(login);
    }
}

/// Both calls refuse only what the caller checks and reports itself, such as an expired token.
///
/// # Safety
///
/// The client is alive.
unsafe fn hand_over(login: &Login, Handle(client): Handle) {
    match login {
        // SAFETY: librdkafka copies both strings, and gives up the error that it returns.
        Login::Password { user, password } => unsafe {
            let error =
                sys::rd_kafka_sasl_set_credentials(client, user.as_ptr(), password.as_ptr());
            if !error.is_null() {
                sys::rd_kafka_error_destroy(error);
            }
        },
        Login::Token(token, extensions) => {
            let mut extensions: Vec<_> = extensions.iter().map(|it| it.as_ptr()).collect();
            let mut refusal: [c_char; 256] = [0; 256];
            // SAFETY: librdkafka copies the strings, and both arrays have the sizes given.
            unsafe {
                sys::rd_kafka_oauthbearer_set_token(
                    client,
                    token.value.as_ptr(),
                    token.expires_ms,
                    token.principal.as_ptr(),
                    extensions.as_mut_ptr(),
                    extensions.len(),
                    refusal.as_mut_ptr(),
                    refusal.len(),
                );
            }
        }
    }
}

impl<Context: ConsumerContext> Registered<BaseConsumer<Context>> {
    pub fn set_nonempty_callback(&mut self, callback: impl Fn() + Send + Sync + 'static) {
        self.client.set_nonempty_callback(callback);
    }
}

impl<Client: NativeClient> Deref for Registered<Client> {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl<Client: NativeClient> Drop for Registered<Client> {
    fn drop(&mut self) {
        let own = self.client.handle();
        self.registry.0.lock().clients.retain(|it| *it != own);
    }
}
