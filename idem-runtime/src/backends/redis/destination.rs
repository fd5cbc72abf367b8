//! A server's address, and the names that its certificate may have.

use std::{net::SocketAddr, sync::Arc};

use redis::{
    Client, ConnectionAddr, ConnectionInfo, RedisError, RedisFuture, RedisResult,
    io::AsyncDNSResolver,
};

use super::{
    connection::{self, Connection},
    slots::Address,
};

pub(super) struct Destination {
    pub(super) client: Client,
    /// Tried in turn if the certificate lacks the client's own host.
    other_names: Vec<String>,
}

impl Destination {
    pub(super) fn configured(client: Client) -> Self {
        Self { client, other_names: Vec::new() }
    }

    /// A cluster's node. Clusters announce IP addresses by default, and certificates have names.
    pub(super) fn announced(address: &Address, settings: &ConnectionInfo) -> RedisResult<Self> {
        let configured_name = match settings.addr() {
            ConnectionAddr::TcpTls { host, .. } => Some(host.clone()),
            _ => None,
        };
        Ok(Self {
            client: client_at(settings, &address.host, address.port)?,
            other_names: address.host_name.iter().cloned().chain(configured_name).collect(),
        })
    }

    pub(super) async fn open(&self) -> RedisResult<Arc<dyn Connection>> {
        let settings = self.client.get_connection_info();
        let mut outcome = connection::open(&self.client).await;
        let ConnectionAddr::TcpTls { host, port, .. } = settings.addr() else { return outcome };
        for name in &self.other_names {
            if !outcome.as_ref().is_err_and(is_about_certificate) {
                break;
            }
            let config = connection::config().set_dns_resolver(Always(host.clone()));
            outcome = connection::open_with(&client_at(settings, name, *port)?, &config).await;
        }
        outcome
    }
}

/// With the credentials and certificates of `settings`.
pub(super) fn client_at(settings: &ConnectionInfo, host: &str, port: u16) -> RedisResult<Client> {
    let mut target = settings.addr().clone();
    match &mut target {
        ConnectionAddr::TcpTls { host: its_host, port: its_port, .. } => {
            (*its_host, *its_port) = (host.to_owned(), port);
        }
        plain => *plain = ConnectionAddr::Tcp(host.to_owned(), port),
    }
    Client::open(settings.clone().set_addr(target))
}

/// redis-rs keeps only the text of a TLS library's error.
pub(super) fn is_about_certificate(error: &RedisError) -> bool {
    error.to_string().contains("certificate")
}

/// Leads every name to one host.
struct Always(String);

impl AsyncDNSResolver for Always {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _: &'b str,
        port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async move {
            Ok(Box::new(tokio::net::lookup_host((self.0.as_str(), port)).await?) as Box<_>)
        })
    }
}
