//! Accepts, as kubectl does, an API server that presents the kubeconfig's own certificate authority.
//!
//! rustls alone refuses a certificate that could also sign others.

use std::sync::Arc;

use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime},
};

#[derive(Debug)]
pub struct OwnAuthority {
    usual: Arc<WebPkiServerVerifier>,
    roots: Vec<CertificateDer<'static>>,
}

impl OwnAuthority {
    pub fn new(roots: &[Vec<u8>], provider: Arc<CryptoProvider>) -> Option<Self> {
        let (roots, mut store) = (Vec::from_iter(roots.iter().cloned().map(Into::into)), RootCertStore::empty());
        store.add_parsable_certificates(roots.clone());
        Some(Self { usual: WebPkiServerVerifier::builder_with_provider(store.into(), provider).build().ok()?, roots })
    }
}

impl ServerCertVerifier for OwnAuthority {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        match self.usual.verify_server_cert(presented, chain, name, ocsp, now) {
            // Its dates are checked first, and have errors of their own.
            Err(Error::InvalidCertificate(CertificateError::Other(_))) if self.roots.contains(presented) => {
                verify_server_name(&presented.try_into()?, name).map(|()| ServerCertVerified::assertion())
            }
            verdict => verdict,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
