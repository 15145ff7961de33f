//! TLS for the HTTP client. ureq's own cannot pin a certificate, which a BMC's self-signed one needs.

use std::io::{self, Read, Write};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    CertificateError, ClientConfig, ClientConnection, DigitallySignedStruct, OtherError, RootCertStore,
    SignatureScheme, StreamOwned,
};
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport, TransportAdapter,
};

use super::{Error, files};
use crate::config::{Fingerprint, RedfishSettings};

pub fn fingerprint(certificate: &[u8]) -> Fingerprint {
    let digest = ring::digest::digest(&ring::digest::SHA256, certificate);
    Fingerprint(std::array::from_fn(|index| digest.as_ref()[index]))
}

/// ring is small, and cross-builds with a C compiler alone.
#[allow(deprecated, reason = "only because it lacks post-quantum key exchange, which we do not require")]
pub fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Accepts a pinned certificate whatever its names and dates, or one that an authority has signed for
/// this host.
#[derive(Debug)]
struct Verifier {
    pinned: Vec<Fingerprint>,
    authorities: RootCertStore,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let fingerprint = fingerprint(certificate);
        let is_signed = || {
            let (parsed, all) = (ParsedCertificate::try_from(certificate)?, self.algorithms.all);
            verify_server_cert_signed_by_trust_anchor(&parsed, &self.authorities, intermediates, now, all)?;
            verify_server_name(&parsed, name)
        };
        let why = if self.pinned.contains(&fingerprint) {
            return Ok(ServerCertVerified::assertion());
        } else if self.pinned.is_empty() {
            "cannot be checked without EnergyRedfishFingerprint or EnergyRedfishCA".into()
        } else if self.authorities.is_empty() {
            "is not the one in EnergyRedfishFingerprint".into()
        } else {
            match is_signed() {
                Ok(()) => return Ok(ServerCertVerified::assertion()),
                Err(error) => format!("does not fit EnergyRedfishCA ({})", mismatch(&error)),
            }
        };
        Err(CertificateError::Other(OtherError(Arc::new(Error::Untrusted { fingerprint, why }))).into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = public_key(certificate)?;
        let key = webpki::RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
        let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = schemes.flat_map(|(_, algorithms)| algorithms.iter());
        if algorithms.any(|&algorithm| key.verify_signature(algorithm, message, signed.signature()).is_ok()) {
            Ok(HandshakeSignatureValid::assertion())
        } else {
            Err(CertificateError::BadSignature.into())
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let key = public_key(certificate)?;
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

/// Only webpki's parser for authorities takes the X.509 version 1 certificates that some BMCs have.
fn public_key(
    certificate: &CertificateDer<'_>,
) -> Result<SubjectPublicKeyInfoDer<'static>, CertificateError> {
    let anchor = webpki::anchor_from_trusted_cert(certificate).map_err(|_| CertificateError::BadEncoding)?;
    // It leaves out the header of the DER sequence.
    let content = &*anchor.subject_public_key_info;
    let header = match u16::try_from(content.len()).map_err(|_| CertificateError::BadEncoding)?.to_be_bytes()
    {
        [0, length @ ..0x80] => vec![0x30, length],
        [0, length] => vec![0x30, 0x81, length],
        [high, low] => vec![0x30, 0x82, high, low],
    };
    Ok([&header, content].concat().into())
}

fn mismatch(error: &rustls::Error) -> &'static str {
    use CertificateError::*;
    match error {
        rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => {
            "it does not name the host of EnergyRedfishURL"
        }
        rustls::Error::InvalidCertificate(
            Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. },
        ) => "it is not valid at this date",
        _ => "no authority there has signed it as a server's",
    }
}

/// The failure of TLS in `error`, if that is what it is.
pub fn failure(error: &io::Error) -> Option<Error> {
    let error = error.get_ref()?.downcast_ref::<rustls::Error>()?;
    if let rustls::Error::InvalidCertificate(CertificateError::Other(OtherError(other))) = error {
        if let Some(Error::Untrusted { fingerprint, why }) = other.downcast_ref() {
            return Some(Error::Untrusted { fingerprint: *fingerprint, why: why.clone() });
        }
    }
    Some(Error::Tls(error.to_string()))
}

#[derive(Debug)]
pub struct TlsConnector(Arc<ClientConfig>);

impl TlsConnector {
    pub fn new(settings: &RedfishSettings) -> Result<Self, Error> {
        let listed = settings.authorities.as_deref().map(files::authorities).transpose()?.unwrap_or_default();
        // The file of authorities may hold the BMC's own certificate.
        let pinned = listed.iter().map(|certificate| fingerprint(certificate)).chain(settings.fingerprint);
        let provider = provider();
        let mut verifier = Verifier {
            pinned: pinned.collect(),
            authorities: RootCertStore::empty(),
            algorithms: provider.signature_verification_algorithms,
        };
        verifier.authorities.add_parsable_certificates(listed);
        let mut config = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .map_err(|error| Error::Tls(error.to_string()))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        config.resumption = Resumption::disabled();
        Ok(Self(config.into()))
    }
}

impl<Tcp: Transport> Connector<Tcp> for TlsConnector {
    type Out = TlsTransport;

    fn connect(
        &self,
        details: &ConnectionDetails,
        tcp: Option<Tcp>,
    ) -> Result<Option<Self::Out>, ureq::Error> {
        let host = details.uri.host().unwrap_or_default().trim_matches(['[', ']']);
        let name = ServerName::try_from(host.to_owned()).map_err(|_| ureq::Error::HostNotFound)?;
        let mut connection = ClientConnection::new(self.0.clone(), name).map_err(io::Error::other)?;
        let tcp: Box<dyn Transport> = Box::new(tcp.ok_or(ureq::Error::ConnectionFailed)?);
        let mut socket = TransportAdapter::new(tcp, details.current_time.clone());
        socket.set_timeout(details.timeout);
        connection.complete_io(&mut socket)?;
        let buffers =
            LazyBuffers::new(details.config.input_buffer_size(), details.config.output_buffer_size());
        Ok(Some(TlsTransport { buffers, stream: StreamOwned::new(connection, socket) }))
    }
}

pub struct TlsTransport {
    buffers: LazyBuffers,
    stream: StreamOwned<ClientConnection, TransportAdapter>,
}

impl std::fmt::Debug for TlsTransport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("TlsTransport")
    }
}

impl Transport for TlsTransport {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        self.stream.sock.set_timeout(timeout);
        self.stream.write_all(&self.buffers.output()[..amount])?;
        Ok(self.stream.flush()?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        self.stream.sock.set_timeout(timeout);
        let count = match self.stream.read(self.buffers.input_append_buf()) {
            // Many servers close without TLS's notice. A reply that was cut short is not valid JSON.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => 0,
            count => count?,
        };
        self.buffers.input_appended(count);
        Ok(count > 0)
    }

    fn is_open(&mut self) -> bool {
        self.stream.sock.get_mut().is_open()
    }

    fn is_tls(&self) -> bool {
        true
    }
}
