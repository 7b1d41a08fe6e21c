//! Recognizes the cause of a TLS failure.

/// Why a TLS connection failed. The Kafka and HTTP clients give only OpenSSL's message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsFault {
    /// The server's certificate has another name.
    WrongName,
    /// The server's certificate has expired, or is not valid yet.
    OutOfDate,
    /// The server's certificate fails for another reason, or for one that is not given.
    Untrusted,
    /// The server wants a client certificate, or another one.
    ClientRefused,
    /// The server does not speak TLS on this port.
    NotTls,
}

impl TlsFault {
    pub fn of(message: &str) -> Option<Self> {
        const SIGNS: &[(&str, TlsFault)] = &[
            ("hostname mismatch", TlsFault::WrongName),
            ("ip address mismatch", TlsFault::WrongName),
            ("certificate has expired", TlsFault::OutOfDate),
            ("certificate is not yet valid", TlsFault::OutOfDate),
            ("certificate verify failed", TlsFault::Untrusted),
            ("alert certificate", TlsFault::ClientRefused),
            ("alert bad certificate", TlsFault::ClientRefused),
            ("alert unsupported certificate", TlsFault::ClientRefused),
            ("alert unknown ca", TlsFault::ClientRefused),
            ("wrong version number", TlsFault::NotTls),
            ("packet length too long", TlsFault::NotTls),
        ];
        let message = message.to_ascii_lowercase();
        let sign = SIGNS.iter().find(|(words, _)| message.contains(words));
        sign.map(|(_, fault)| *fault)
    }
}
