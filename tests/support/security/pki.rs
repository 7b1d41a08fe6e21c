use openssl::asn1::Asn1Time;
use openssl::bn::BigNum;
use openssl::ec::{EcGroup, EcKey};
use openssl::error::ErrorStack;
use openssl::hash::MessageDigest;
use openssl::nid::Nid;
use openssl::pkey::{PKey, Private};
use openssl::symm::Cipher;
use openssl::x509::extension::{BasicConstraints, SubjectAlternativeName};
use openssl::x509::{X509, X509Builder, X509Name};

const DAY: i64 = 24 * 3600;

/// A certificate and its key.
pub struct Holder {
    pub certificate: X509,
    pub key: PKey<Private>,
}

pub struct Authority(pub Holder);

impl Authority {
    pub fn new(name: &str) -> Self {
        let is_ca =
            |it: &mut X509Builder| it.append_extension(BasicConstraints::new().ca().build()?);
        Self(issue(name, None, DAY, is_ca).expect("a CA"))
    }

    pub fn pem(&self) -> Vec<u8> {
        self.0.certificate_pem()
    }

    pub fn client(&self, name: &str) -> Holder {
        issue(name, Some(&self.0), DAY, |_| Ok(())).expect("a certificate")
    }

    pub fn server(&self, address: &str) -> Holder {
        self.server_for(address, DAY)
    }

    pub fn expired_server(&self, address: &str) -> Holder {
        self.server_for(address, -60)
    }

    fn server_for(&self, address: &str, seconds: i64) -> Holder {
        let name = |it: &mut X509Builder| {
            let context = it.x509v3_context(None, None);
            let extension = SubjectAlternativeName::new().ip(address).build(&context)?;
            it.append_extension(extension)
        };
        issue("server", Some(&self.0), seconds, name).expect("a certificate")
    }
}

impl Holder {
    pub fn certificate_pem(&self) -> Vec<u8> {
        self.certificate.to_pem().expect("PEM")
    }

    pub fn pkcs8_key(&self) -> Vec<u8> {
        self.key.private_key_to_pem_pkcs8().expect("PEM")
    }

    pub fn traditional_key(&self) -> Vec<u8> {
        let key = self.key.ec_key().expect("an EC key");
        key.private_key_to_pem().expect("PEM")
    }

    pub fn encrypted_key(&self, password: &str) -> Vec<u8> {
        (self.key)
            .private_key_to_pem_pkcs8_passphrase(Cipher::aes_128_cbc(), password.as_bytes())
            .expect("PEM")
    }
}

fn issue(
    common_name: &str,
    issuer: Option<&Holder>,
    seconds: i64,
    extend: impl FnOnce(&mut X509Builder) -> Result<(), ErrorStack>,
) -> Result<Holder, ErrorStack> {
    let curve = EcGroup::from_curve_name(Nid::X9_62_PRIME256V1)?;
    let key = PKey::from_ec_key(EcKey::generate(&curve)?)?;
    let mut name = X509Name::builder()?;
    name.append_entry_by_nid(Nid::COMMONNAME, common_name)?;
    let name = name.build();
    let now = jiff::Timestamp::now().as_second();
    let mut builder = X509::builder()?;
    builder.set_version(2)?;
    builder.set_serial_number(&*BigNum::from_u32(fastrand::u32(1..))?.to_asn1_integer()?)?;
    builder.set_subject_name(&name)?;
    builder.set_issuer_name(issuer.map_or(&name, |it| it.certificate.subject_name()))?;
    builder.set_not_before(&*Asn1Time::from_unix(now - DAY)?)?;
    builder.set_not_after(&*Asn1Time::from_unix(now + seconds)?)?;
    builder.set_pubkey(&key)?;
    extend(&mut builder)?;
    builder.sign(issuer.map_or(&key, |it| &it.key), MessageDigest::sha256())?;
    let certificate = builder.build();
    Ok(Holder { certificate, key })
}
