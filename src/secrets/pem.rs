//! Checks certificates and keys before a TLS library sees them. An error names the variable.

use openssl::pkey::PKey;
use openssl::x509::X509;

/// The certificates of a PEM file, of which there is at least one.
pub fn certificates(variable: &str, pem: &[u8]) -> Result<Vec<X509>, String> {
    let found = X509::stack_from_pem(pem).ok().filter(|it| !it.is_empty());
    found.ok_or_else(|| format!("{variable}: expected whole certificates in PEM form"))
}

/// The certificates alone, without the keys or remarks that their file may have had.
pub fn pem_of(variable: &str, certificates: &[X509]) -> Result<String, String> {
    let blocks: Result<Vec<_>, _> = certificates.iter().map(|it| it.to_pem()).collect();
    let blocks = blocks.map_err(|error| format!("{variable}: {error}"))?;
    Ok(String::from_utf8_lossy(&blocks.concat()).into_owned())
}

/// A client's certificate chain, and the key that belongs to it.
pub struct ClientIdentity {
    pub chain_pem: String,
    /// The key in PKCS#8 form, not encrypted.
    pub key_pem: String,
}

impl ClientIdentity {
    /// Each file comes with its variable. The key may be in PKCS#8 or the traditional form.
    pub fn new(
        (chain_variable, chain_pem): (&str, &[u8]),
        (key_variable, key_pem): (&str, &[u8]),
        (password_variable, password): (&str, Option<String>),
    ) -> Result<Self, String> {
        let chain = certificates(chain_variable, chain_pem)?;
        let mut is_encrypted = false;
        // Without a callback, OpenSSL would ask the terminal.
        let key = PKey::private_key_from_pem_callback(key_pem, |room| {
            is_encrypted = true;
            let password = password.as_deref().unwrap_or_default().as_bytes();
            let size = password.len().min(room.len());
            room[..size].copy_from_slice(&password[..size]);
            Ok(size)
        });
        let unreadable = || {
            if is_encrypted {
                format!("{key_variable} is encrypted, and {password_variable} does not open it")
            } else {
                format!("{key_variable}: expected a whole private key in PEM form")
            }
        };
        let key = key.map_err(|_| unreadable())?;
        let own = &chain[0];
        if !own.public_key().is_ok_and(|it| it.public_eq(&key)) {
            return Err(format!(
                "{key_variable} is not the key of the first certificate in {chain_variable}"
            ));
        }
        let pkcs8 = key.private_key_to_pem_pkcs8().map_err(|_| unreadable())?;
        Ok(Self {
            chain_pem: pem_of(chain_variable, &chain)?,
            key_pem: String::from_utf8_lossy(&pkcs8).into_owned(),
        })
    }
}
