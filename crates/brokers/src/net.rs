//! Opens TCP connections, with or without TLS.

use std::{io, net::SocketAddr, path::Path, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use futures::{StreamExt, stream::FuturesUnordered};
use native_tls::{Certificate, Identity, TlsConnector};
use openssl::{error::ErrorStack, pkey::PKey, x509::X509};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpStream, lookup_host},
};

use crate::{Settings, Tls};

pub trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

const CERTIFICATE_ADVICE: &str = "for a private CA, set `ca_file` to its certificate";
/// OpenSSL's `ERR_LIB_SSL` and `SSL_R_CERTIFICATE_VERIFY_FAILED`, which the `openssl` crate does not export.
const SSL_LIBRARY_CODE: i32 = 20;
const CERTIFICATE_VERIFY_FAILED_CODE: i32 = 134;
/// OpenSSL's `SSL_AD_REASON_OFFSET`, which it adds to the number of a received alert.
const ALERT_REASON_OFFSET: i32 = 1000;
/// The time after which a host's next address is also tried, as RFC 8305 recommends.
const CONNECTION_ATTEMPT_DELAY: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Dialer {
    tls: Option<(tokio_native_tls::TlsConnector, Option<String>)>,
    pub timeout: Duration,
}

impl Dialer {
    pub fn new(settings: &Settings) -> Result<Self> {
        Self::from_tls(settings.tls.as_ref().map(LoadedTls::load).transpose()?.as_ref(), settings.timeout)
    }

    pub fn from_tls(tls: Option<&LoadedTls>, timeout: Duration) -> Result<Self> {
        let tls = tls.map(|tls| anyhow::Ok((tls.build_connector()?.into(), tls.server_name.clone())));
        Ok(Self { tls: tls.transpose()?, timeout })
    }

    pub fn uses_tls(&self) -> bool {
        self.tls.is_some()
    }

    pub async fn dial(&self, address: &str) -> Result<Box<dyn Stream>> {
        let connect_future = async {
            let socket_addresses = lookup_host(address).await.context("cannot connect")?;
            let stream = connect_any(socket_addresses).await.context("cannot connect")?;
            stream.set_nodelay(true)?;
            let Some((connector, server_name)) = &self.tls else { return Ok(Box::new(stream) as Box<dyn Stream>) };
            let name = server_name.as_deref().unwrap_or(parse_host(address));
            match connector.connect(name, stream).await {
                Ok(stream) => Ok(Box::new(stream) as Box<dyn Stream>),
                Err(error) if is_certificate_error(&error) => {
                    Err(anyhow!("the server's certificate is not trusted for {name} ({error}); {CERTIFICATE_ADVICE}"))
                }
                Err(error) => Err(anyhow!(
                    "TLS failed ({error}); check that this port uses TLS, and set `cert_file` and `key_file` if the server requires a client certificate"
                )),
            }
        };
        tokio::time::timeout(self.timeout, connect_future)
            .await
            .map_err(|_| anyhow!("connecting timed out after {:?}", self.timeout))?
    }
}

/// Returns the first connection that one of `addresses` accepts. An address that discards packets delays the next one
/// by `CONNECTION_ATTEMPT_DELAY`.
async fn connect_any(addresses: impl IntoIterator<Item = SocketAddr>) -> io::Result<TcpStream> {
    let mut addresses = addresses.into_iter();
    let mut attempts = FuturesUnordered::new();
    let mut last_error = io::Error::other("the host name has no address");
    loop {
        attempts.extend(addresses.next().map(TcpStream::connect));
        match tokio::time::timeout(CONNECTION_ATTEMPT_DELAY, attempts.next()).await {
            Ok(Some(Ok(stream))) => return Ok(stream),
            Ok(Some(Err(error))) => last_error = error,
            Ok(None) => return Err(last_error),
            Err(_elapsed) => {}
        }
    }
}

fn is_certificate_error(error: &native_tls::Error) -> bool {
    let stack = std::error::Error::source(error).and_then(|source| source.downcast_ref::<ErrorStack>());
    let mut entries = stack.into_iter().flat_map(ErrorStack::errors);
    entries
        .any(|entry| entry.library_code() == SSL_LIBRARY_CODE && entry.reason_code() == CERTIFICATE_VERIFY_FAILED_CODE)
}

/// Returns the host of `address`, which has the form `HOST:PORT`.
pub fn parse_host(address: &str) -> &str {
    address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']'])
}

/// Returns whether `error`, from reading a stream, is the peer's TLS alert. In TLS 1.3 a server rejects a client
/// certificate after the client has completed its handshake.
pub fn is_tls_alert(error: &io::Error) -> bool {
    let tls_error = error.get_ref().and_then(|inner| inner.downcast_ref::<openssl::ssl::Error>());
    let mut entries = tls_error.and_then(openssl::ssl::Error::ssl_error).into_iter().flat_map(ErrorStack::errors);
    entries.any(|entry| entry.library_code() == SSL_LIBRARY_CODE && entry.reason_code() >= ALERT_REASON_OFFSET)
}

/// `Tls` with the contents of its files.
#[derive(Clone, Default)]
pub struct LoadedTls {
    authorities: Vec<Certificate>,
    identity: Option<Identity>,
    server_name: Option<String>,
    skip_verify: bool,
}

impl LoadedTls {
    /// Reads and validates the files of `tls`. Unlike building a `Dialer`, it does not load the system's certificates.
    pub fn load(tls: &Tls) -> Result<Self> {
        let authorities = tls.ca_file.as_deref().map(load_authorities).transpose()?.unwrap_or_default();
        let identity = tls.identity.as_ref().map(|(certificate, key)| load_identity(certificate, key)).transpose()?;
        Ok(Self { authorities, identity, server_name: tls.server_name.clone(), skip_verify: tls.skip_verify })
    }

    pub fn has_client_certificate(&self) -> bool {
        self.identity.is_some()
    }

    pub fn skips_verification(&self) -> bool {
        self.skip_verify
    }

    fn build_connector(&self) -> Result<TlsConnector> {
        let mut builder = TlsConnector::builder();
        builder.danger_accept_invalid_certs(self.skip_verify);
        for authority in &self.authorities {
            builder.add_root_certificate(authority.clone());
        }
        if let Some(identity) = &self.identity {
            builder.identity(identity.clone());
        }
        builder.build().context("OpenSSL rejects the certificate in `cert_file` or the key in `key_file`")
    }
}

fn read_file(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn load_authorities(path: &Path) -> Result<Vec<Certificate>> {
    let authorities = Certificate::stack_from_pem(&read_file(path)?).unwrap_or_default();
    ensure!(!authorities.is_empty(), "{} contains no PEM certificate; convert a JKS or DER file first", path.display());
    Ok(authorities)
}

fn load_identity(certificate_path: &Path, key_path: &Path) -> Result<Identity> {
    // An empty passphrase prevents OpenSSL from prompting on the terminal.
    let key = PKey::private_key_from_pem_passphrase(&read_file(key_path)?, b"")
        .map_err(|_| anyhow!("{} contains no unencrypted PEM private key", key_path.display()))?;
    let chain = read_file(certificate_path)?;
    let certificate =
        X509::from_pem(&chain).map_err(|_| anyhow!("{} contains no PEM certificate", certificate_path.display()))?;
    ensure!(
        certificate.public_key()?.public_eq(&key),
        "the certificate in `cert_file` does not match the key in `key_file`"
    );
    Identity::from_pkcs8(&chain, &key.private_key_to_pem_pkcs8()?)
        .map_err(|_| anyhow!("{} contains an invalid PEM certificate", certificate_path.display()))
}

#[cfg(test)]
mod tests {
    use openssl::{asn1::Asn1Time, hash::MessageDigest, rsa::Rsa};
    use tokio::io::AsyncWriteExt;

    use super::*;

    fn build_self_signed_acceptor() -> Result<tokio_native_tls::TlsAcceptor> {
        let key = PKey::from_rsa(Rsa::generate(2048)?)?;
        let mut builder = X509::builder()?;
        builder.set_pubkey(&key)?;
        builder.set_not_before(&*Asn1Time::days_from_now(0)?)?;
        builder.set_not_after(&*Asn1Time::days_from_now(1)?)?;
        builder.sign(&key, MessageDigest::sha256())?;
        let identity = Identity::from_pkcs8(&builder.build().to_pem()?, &key.private_key_to_pem_pkcs8()?)?;
        Ok(native_tls::TlsAcceptor::new(identity)?.into())
    }

    #[tokio::test]
    async fn address_that_discards_packets_or_refuses_is_skipped() {
        let bind_socket = || {
            let socket = tokio::net::TcpSocket::new_v4().unwrap();
            socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
            let address = socket.local_addr().unwrap();
            (socket, address)
        };
        // Linux discards a SYN while the listener's backlog is full.
        let (full_socket, full_address) = bind_socket();
        let _full_listener = full_socket.listen(0).unwrap();
        let _queued_stream = TcpStream::connect(full_address).await.unwrap();
        let (_refusing_socket, refusing_address) = bind_socket();
        let (open_socket, open_address) = bind_socket();
        let _open_listener = open_socket.listen(1).unwrap();

        let stream = connect_any([full_address, refusing_address, open_address]).await.unwrap();
        assert_eq!(stream.peer_addr().unwrap(), open_address);
        assert_eq!(connect_any([refusing_address]).await.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    }

    #[tokio::test]
    async fn only_failed_verification_is_a_certificate_error() {
        let connector = tokio_native_tls::TlsConnector::from(LoadedTls::default().build_connector().unwrap());
        let acceptor = build_self_signed_acceptor().unwrap();
        let (client, server) = tokio::io::duplex(1 << 16);
        let (result, _) = tokio::join!(connector.connect("localhost", client), acceptor.accept(server));
        assert!(is_certificate_error(&result.unwrap_err()));

        let (client, mut server) = tokio::io::duplex(1 << 16);
        server.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
        assert!(!is_certificate_error(&connector.connect("localhost", client).await.unwrap_err()));
    }
}
