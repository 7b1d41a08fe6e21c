//! Bearer tokens for SASL OAUTHBEARER.

use std::ffi::CString;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use serde_json::Value;

use super::variable_of;

pub const EXTENSIONS: &str = "sasl.oauthbearer.extensions";
/// librdkafka counts microseconds in 64 bits.
const LATEST_MS: i64 = i64::MAX / 2000;

/// A token is a secret, so it has no `Debug`.
#[derive(Clone)]
pub struct BearerToken {
    pub value: CString,
    pub principal: CString,
    pub expires_ms: i64,
}

pub fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

impl BearerToken {
    /// Returns `None` for a value that SASL cannot carry.
    pub fn new(value: &str, principal: &str, expires_ms: i64) -> Option<Self> {
        let is_plain = !value.is_empty() && value.bytes().all(|it| it.is_ascii_graphic());
        Some(Self {
            value: CString::new(value).ok().filter(|_| is_plain)?,
            principal: CString::new(principal.replace(char::is_control, " ")).ok()?,
            expires_ms: expires_ms.clamp(0, LATEST_MS),
        })
    }

    /// Returns `None` unless it is a JWT with an expiry. The broker verifies the signature.
    pub fn from_jwt(value: &str, subject_claim: &str) -> Option<Self> {
        let [_, claims, _] = value.split('.').collect::<Vec<_>>()[..] else {
            return None;
        };
        let claims = URL_SAFE_NO_PAD.decode(claims.trim_end_matches('=')).ok()?;
        let claims: Value = serde_json::from_slice(&claims).ok()?;
        // The broker finds the principal in the token itself; the client only names it in logs.
        let principal = claims[subject_claim].as_str().unwrap_or("weir");
        Self::new(value, principal, (claims["exp"].as_f64()? * 1000.0) as i64)
    }

    pub fn is_expired(&self) -> bool {
        self.expires_ms <= now_ms()
    }
}

/// Parses SASL extensions by the rules of RFC 7628. Names and values alternate in the result.
pub fn extensions(list: &str) -> Result<Vec<CString>, String> {
    let pair = |entry: &str| {
        let (name, value) = entry.trim().split_once('=')?;
        let is_name = !name.is_empty() && name.bytes().all(|it| it.is_ascii_alphabetic());
        let is_value = value.bytes().all(|it| it.is_ascii_graphic() || it == b' ');
        let pair = [CString::new(name).ok()?, CString::new(value).ok()?];
        (is_name && name != "auth" && is_value).then_some(pair)
    };
    let entries = list.split(',').filter(|it| !it.trim().is_empty());
    match entries.map(pair).collect::<Option<Vec<_>>>() {
        Some(pairs) => Ok(pairs.concat()),
        None => Err(format!(
            "{}: expected name=value with commas, and only letters in a name",
            variable_of(EXTENSIONS)
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn jwt(claims: &str) -> String {
        format!("e30.{}.c2ln", URL_SAFE_NO_PAD.encode(claims))
    }

    #[test]
    fn a_jwt_gives_its_expiry_and_principal() {
        let token =
            BearerToken::from_jwt(&jwt(r#"{"exp":1700000000.5,"azp":"app"}"#), "azp").unwrap();
        assert_eq!(
            (token.expires_ms, &*token.principal),
            (1_700_000_000_500, c"app")
        );
        assert!(token.is_expired());
        let lasting = BearerToken::from_jwt(&jwt(r#"{"exp":1e30}"#), "sub").unwrap();
        assert!(!lasting.is_expired() && lasting.expires_ms.checked_mul(1000).is_some());
        let whole = jwt(r#"{"exp":1}"#);
        for bad in [
            &jwt("{}"),
            &jwt("[1]"),
            &whole[..12],
            &format!("{whole}\u{1}"),
            "",
        ] {
            assert!(BearerToken::from_jwt(bad, "sub").is_none(), "{bad}");
        }
    }

    #[test]
    fn extensions_are_checked_before_librdkafka_refuses_them() {
        assert_eq!(
            extensions("a=1, b=x=y").unwrap(),
            [c"a", c"1", c"b", c"x=y"].map(CString::from)
        );
        for bad in ["a", "a_b=1", "auth=1", "=1", "a=\u{1}"] {
            assert!(extensions(bad).is_err(), "{bad}");
        }
    }
}
