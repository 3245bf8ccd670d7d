//! The network as the program sees it: every name is loopback, and the worker answers there.

mod dns;
mod http;
mod tls;

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use openchia_protocol::wire::{Handle, MAX_STREAMS};
pub use tls::CertificateAuthority;
use tokio::{
    net::{TcpListener, TcpSocket, UdpSocket},
    sync::Semaphore,
};

/// Further connections wait in the listener's queue.
const MAX_CONNECTIONS: usize = 2 * MAX_STREAMS;

const TLS_HANDSHAKE: u8 = 22;

pub struct Network {
    resolver: std::net::UdpSocket,
    plain: Vec<TcpListener>,
    secure: Vec<TcpListener>,
    authority: CertificateAuthority,
}

fn listen(address: IpAddr, port: u16) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // Accepted sockets inherit it. Without it, a head and a body sent apart stall for 40 ms.
    socket.set_nodelay(true)?;
    socket.bind(SocketAddr::new(address, port))?;
    socket.listen(4096)
}

impl Network {
    pub fn bind(tls_ports: &[u16], authority: CertificateAuthority, has_own_hosts: bool) -> io::Result<Self> {
        let resolver = std::net::UdpSocket::bind((Ipv4Addr::LOCALHOST, 53))?;
        resolver.set_nonblocking(true)?;
        let on = |ports: &[u16]| {
            // An engine's /etc/hosts may give `localhost` as ::1, where its kernel has IPv6.
            let v6 = ports
                .iter()
                .filter(|_| !has_own_hosts)
                .filter_map(|port| listen(Ipv6Addr::LOCALHOST.into(), *port).ok());
            ports
                .iter()
                .map(|port| listen(Ipv4Addr::LOCALHOST.into(), *port))
                .chain(v6.map(Ok))
                .collect::<io::Result<_>>()
        };
        Ok(Self { resolver, plain: on(&[80])?, secure: on(tls_ports)?, authority })
    }

    pub fn serve(self, link: Handle) -> io::Result<()> {
        tokio::spawn(dns::serve(UdpSocket::from_std(self.resolver)?));
        let (authority, room) = (Arc::new(self.authority), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
        let secure = self.secure.into_iter().map(|listener| (listener, Some(authority.clone())));
        for (listener, authority) in secure.chain(self.plain.into_iter().map(|listener| (listener, None))) {
            tokio::spawn(accept(listener, authority, room.clone(), link.clone()));
        }
        Ok(())
    }
}

async fn accept(
    listener: TcpListener,
    authority: Option<Arc<CertificateAuthority>>,
    room: Arc<Semaphore>,
    link: Handle,
) {
    while let Ok(place) = room.clone().acquire_owned().await {
        let Ok((socket, _)) = listener.accept().await else {
            // Out of descriptors or memory: trying again at once would spin.
            tokio::time::sleep(Duration::from_millis(10)).await;
            continue;
        };
        let (authority, link) = (authority.clone(), link.clone());
        tokio::spawn(async move {
            let _place = place;
            // Plain HTTP on a rule's port is passed on too, so that it gets an answer and a record.
            let mut first = [TLS_HANDSHAKE];
            if authority.is_some() {
                let _ = socket.peek(&mut first).await;
            }
            let Some(authority) = authority.filter(|_| first == [TLS_HANDSHAKE]) else {
                return http::serve(socket, false, false, link).await;
            };
            if let Ok(socket) = authority.accept(socket).await {
                let http2 = socket.get_ref().1.alpn_protocol() == Some(b"h2");
                http::serve(socket, true, http2, link).await;
            }
        });
    }
}
