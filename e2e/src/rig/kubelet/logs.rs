//! The one HTTPS page that `kubectl logs` needs.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::Result;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;

use super::{Kubelet, lock};

pub const PORT: u16 = 20250;

pub fn serve(kubelet: Arc<Kubelet>, address: Ipv4Addr) -> Result<impl Future<Output = ()> + use<>> {
    let identity = rcgen::generate_simple_self_signed([address.to_string()])?;
    let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
    #[allow(
        deprecated,
        reason = "its successor needs a second crypto library, for a page on loopback"
    )]
    let config = ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key)?;
    let tls = TlsAcceptor::from(Arc::new(config));
    let listener = std::net::TcpListener::bind((address, PORT))?;
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    Ok(async move {
        while let Ok((stream, _)) = listener.accept().await {
            _ = tokio::time::timeout(
                std::time::Duration::from_secs(5),
                answer(&kubelet, &tls, stream),
            )
            .await;
        }
    })
}

async fn answer(kubelet: &Kubelet, tls: &TlsAcceptor, stream: TcpStream) -> Result<()> {
    let mut stream = BufReader::new(tls.accept(stream).await?);
    let mut head = String::new();
    while stream.read_line(&mut head).await? > "\r\n".len() {}
    let container = head
        .strip_prefix("GET /containerLogs/")
        .and_then(|rest| rest.split([' ', '?']).next());
    let log = container.and_then(|container| lock(&kubelet.logs).get(container).cloned());
    let (status, body) = log.map_or(
        (
            "400 Bad Request",
            "a simulated node has only the logs of started containers".into(),
        ),
        |log| ("200 OK", log),
    );
    stream
        .write_all(
            format!(
                "HTTP/1.1 {status}\r\ncontent-length: {}\r\nconnection: close\r\n\r\n{body}",
                body.len()
            )
            .as_bytes(),
        )
        .await?;
    Ok(stream.shutdown().await?)
}
