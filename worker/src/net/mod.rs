//! The network as the program sees it: every name is loopback, and the worker answers there.

mod dns;
mod http;
mod tls;

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use openchia_protocol::wire::{Handle, MAX_STREAMS};
pub use tls::Authority;
use tokio::{
    net::{TcpListener, TcpSocket, UdpSocket},
    sync::Semaphore,
};

/// Further connections wait in the listener's queue.
const MAX_CONNECTIONS: usize = 2 * MAX_STREAMS;

const TLS_HANDSHAKE: u8 = 22;

pub struct Network {
    resolver: std::net::UdpSocket,
    plain: TcpListener,
    secure: Vec<TcpListener>,
    authority: Authority,
}

fn listen(port: u16) -> io::Result<TcpListener> {
    let socket = TcpSocket::new_v4()?;
    // Accepted sockets inherit it. Without it, a head and a body sent apart stall for 40 ms.
    socket.set_nodelay(true)?;
    socket.bind(SocketAddr::from((Ipv4Addr::LOCALHOST, port)))?;
    socket.listen(4096)
}

impl Network {
    pub fn bind(tls_ports: &[u16], authority: Authority) -> io::Result<Self> {
        let resolver = std::net::UdpSocket::bind((Ipv4Addr::LOCALHOST, 53))?;
        resolver.set_nonblocking(true)?;
        let secure = tls_ports.iter().copied().map(listen).collect::<io::Result<_>>()?;
        Ok(Self { resolver, plain: listen(80)?, secure, authority })
    }

    pub fn serve(self, link: Handle) -> io::Result<()> {
        tokio::spawn(dns::serve(UdpSocket::from_std(self.resolver)?));
        let (authority, room) = (Arc::new(self.authority), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
        let secure = self.secure.into_iter().map(|listener| (listener, Some(authority.clone())));
        for (listener, authority) in secure.chain([(self.plain, None)]) {
            tokio::spawn(accept(listener, authority, room.clone(), link.clone()));
        }
        Ok(())
    }
}

async fn accept(listener: TcpListener, authority: Option<Arc<Authority>>, room: Arc<Semaphore>, link: Handle) {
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
