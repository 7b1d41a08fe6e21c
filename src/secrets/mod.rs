//! Secrets and certificates: where they come from, and how a rotated one is noticed.

mod pem;
mod source;
mod tls_fault;
mod watch;

pub use pem::{ClientIdentity, certificates, pem_of};
pub use source::{Contents, SecretSource, Sources};
pub use tls_fault::TlsFault;
pub use watch::watch;
