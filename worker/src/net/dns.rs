//! Resolves every name to loopback, so that a refused host is a recorded request and not a lookup error.

use std::net::Ipv4Addr;

use simple_dns::{CLASS, Packet, PacketFlag, QTYPE, ResourceRecord, TYPE, rdata::RData};
use tokio::net::UdpSocket;

pub async fn serve(socket: UdpSocket) {
    let mut query = [0; 1500];
    loop {
        if let Ok((length, client)) = socket.recv_from(&mut query).await
            && let Some(reply) = answer(&query[..length])
        {
            let _ = socket.send_to(&reply, client).await;
        }
    }
}

fn answer(query: &[u8]) -> Option<Vec<u8>> {
    let query = Packet::parse(query).ok().filter(|packet| !packet.has_flags(PacketFlag::RESPONSE))?;
    let question = query.questions.first()?.clone();
    let mut reply = Packet::new_reply(query.id());
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE | PacketFlag::AUTHORITATIVE_ANSWER);
    if question.qtype == QTYPE::TYPE(TYPE::A) {
        reply.answers.push(ResourceRecord::new(
            question.qname.clone(),
            CLASS::IN,
            3600,
            RData::A(Ipv4Addr::LOCALHOST.into()),
        ));
    }
    reply.questions.push(question);
    reply.build_bytes_vec_compressed().ok()
}
