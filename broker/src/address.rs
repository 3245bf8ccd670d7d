//! Which addresses a rule may reach, and the resolver that holds it to them.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::LazyLock,
};

use ipnet::IpNet;
use openchia_protocol::endpoint::Host;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};

/// The ranges that IANA marks as not globally reachable, multicast, and Azure's host address.
static SPECIAL: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 \
     192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24 224.0.0.0/3 \
     ::/3 2001::/23 2001:db8::/32 2002::/16 3fff::/20 4000::/2 8000::/1"
        .split(' ')
        .map(|range| range.parse().expect("the ranges are well formed"))
        .collect()
});

pub fn is_public(address: IpAddr) -> bool {
    let address = match address.to_canonical() {
        // NAT64 carries an IPv4 address, and it is that one which is reached.
        IpAddr::V6(six) if six.segments().starts_with(&[0x64, 0xff9b, 0, 0, 0, 0]) => {
            Ipv4Addr::from(six.to_bits() as u32).into()
        }
        other => other,
    };
    !SPECIAL.iter().any(|range| range.contains(&address))
}

/// Whether the host is on this machine or a private network, going by its spelling alone.
pub fn is_plainly_local(host: &Host) -> bool {
    host.name() == Some("localhost") || host.address().is_some_and(|address| !is_public(address))
}

#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "{0} has a loopback or private address: if that is meant, add it to openchia.egress.private_hosts in config.yaml"
)]
pub struct PrivateAddress(pub String);

/// Resolves once, and checks every answer. The client dials exactly what was checked.
pub async fn resolve_public(name: &str) -> Result<Vec<SocketAddr>, Box<dyn std::error::Error + Send + Sync>> {
    let addresses: Vec<_> = tokio::net::lookup_host((name, 0)).await?.collect();
    if addresses.iter().all(|address| is_public(address.ip())) {
        Ok(addresses)
    } else {
        Err(PrivateAddress(name.into()).into())
    }
}

pub struct GuardedResolver {
    pub may_be_private: Vec<Host>,
}

impl Resolve for GuardedResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let exempt = self.may_be_private.iter().any(|host| host.name() == Some(name.as_str()));
        Box::pin(async move {
            let addresses = match exempt {
                true => tokio::net::lookup_host((name.as_str(), 0)).await?.collect(),
                false => resolve_public(name.as_str()).await?,
            };
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::is_public;

    #[test]
    fn only_globally_reachable_addresses_are_public() {
        let private = "0.0.0.0 10.1.2.3 100.100.100.200 127.0.0.1 127.255.0.1 168.63.129.16 169.254.169.254 172.31.255.255 \
            192.168.0.1 198.19.0.1 224.0.0.1 255.255.255.255 :: ::1 ::7f00:1 ::ffff:127.0.0.1 ::ffff:10.0.0.1 64:ff9b::a00:1 \
            64:ff9b:1::1 2001::1 2002:7f00:1:: fc00::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1";
        let public = "1.1.1.1 100.128.0.1 172.32.0.1 223.255.255.255 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808";
        for (addresses, expected) in [(private, false), (public, true)] {
            for address in addresses.split_whitespace() {
                assert_eq!(is_public(address.parse().unwrap()), expected, "{address}");
            }
        }
    }
}
