//! Redis URLs, with the forms for Cluster and Sentinel that redis-rs does not have.

use redis::{
    Client, ConnectionInfo, ErrorKind, IntoConnectionInfo, RedisError, RedisResult, TlsMode,
    sentinel::{SentinelClient, SentinelClientBuilder, SentinelServerType},
};

const ACCEPT_EVICTION: &str = "idem_accept_eviction";

pub(super) struct Url {
    pub(super) target: Target,
    pub(super) accepts_eviction: bool,
}

pub(super) enum Target {
    Address(Client),
    Cluster { first: Client, others: Vec<Client> },
    Sentinels(SentinelClient),
}

/// `redis[s][+cluster|+sentinel]://[user:password@]host[,host…][/path][?query]`
struct Parts<'a> {
    scheme: &'a str,
    /// With its `@`, or empty.
    credentials: &'a str,
    hosts: &'a str,
    /// The path and the query.
    tail: &'a str,
}

pub(super) fn parse(url: &str) -> RedisResult<Url> {
    let (scheme, rest) = url
        .split_once("://")
        .ok_or_else(|| invalid("it must start with `redis://` or `rediss://`"))?;
    let (scheme, topology) = scheme.split_once('+').unwrap_or((scheme, ""));
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (credentials, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    #[cfg(feature = "redis")]
    if scheme == "rediss" {
        // rustls panics if it has no default provider and the build has two to choose from.
        #[allow(
            deprecated,
            reason = "it has no post-quantum key exchange, but sqlx builds it anyway"
        )]
        rustls::crypto::ring::default_provider().install_default().ok();
    }
    let parts = Parts { scheme, credentials, hosts, tail };
    let target = match topology {
        "" => Client::open(url).map(Target::Address),
        "cluster" => parts.cluster(),
        "sentinel" => parts.sentinel(),
        _ => Err(invalid("only `+cluster` and `+sentinel` may follow the scheme")),
    }?;
    Ok(Url { target, accepts_eviction: parts.accepts_eviction()? })
}

impl Parts<'_> {
    fn parameters(&self) -> RedisResult<Vec<(String, String)>> {
        let before_fragment = self.tail.split('#').next().unwrap_or_default();
        let (_, query) = before_fragment.split_once('?').unwrap_or_default();
        serde_urlencoded::from_str(query).map_err(|_| invalid("its query cannot be read"))
    }

    /// redis-rs ignores the parameters that it does not know.
    fn accepts_eviction(&self) -> RedisResult<bool> {
        let mut ours = self.parameters()?.into_iter().filter(|(name, _)| name.starts_with("idem_"));
        ours.try_fold(false, |_, (name, value)| {
            let value = value.parse().ok().filter(|_| name == ACCEPT_EVICTION);
            value.ok_or_else(|| {
                invalid(
                    "idem's only parameter is `idem_accept_eviction`, which is `true` or `false`",
                )
            })
        })
    }

    fn nodes(&self, tail: &str, default_port: &str) -> RedisResult<Vec<ConnectionInfo>> {
        let Self { scheme, credentials, .. } = self;
        let node = |host: &str| {
            let port = if host.ends_with(']') || !host.contains(':') { default_port } else { "" };
            format!("{scheme}://{credentials}{host}{port}{tail}").into_connection_info()
        };
        self.hosts.split(',').map(node).collect()
    }

    fn cluster(&self) -> RedisResult<Target> {
        let mut clients = self.nodes(self.tail, "")?.into_iter().map(Client::open);
        let first = clients.next().ok_or_else(|| invalid("name a node of the cluster"))??;
        Ok(Target::Cluster { first, others: clients.collect::<RedisResult<_>>()? })
    }

    /// The path is `/service` or `/service/database`. The credentials are the data nodes'.
    fn sentinel(&self) -> RedisResult<Target> {
        let (path, query) = self.tail.split_once('?').unwrap_or((self.tail, ""));
        let path = path.trim_matches('/');
        let (service, database) = path.split_once('/').unwrap_or((path, "0"));
        let sentinels = self.nodes(&format!("/{database}"), ":26379")?;
        let Some(data_nodes) =
            sentinels.first().map(ConnectionInfo::redis_settings).filter(|_| !service.is_empty())
        else {
            return Err(invalid(
                "name the monitored service, as in `redis+sentinel://host:26379/mymaster`",
            ));
        };
        let addresses = sentinels.iter().map(|sentinel| sentinel.addr().clone());
        let mut client =
            SentinelClientBuilder::new(addresses, service, SentinelServerType::Master)?
                .set_client_to_redis_db(data_nodes.db());
        if let Some(username) = data_nodes.username() {
            client = client.set_client_to_redis_username(username);
        }
        if let Some(password) = data_nodes.password() {
            client = client.set_client_to_redis_password(password);
        }
        if self.scheme == "rediss" {
            client = client
                .set_client_to_redis_tls_mode(TlsMode::Secure)
                .set_client_to_sentinel_tls_mode(TlsMode::Secure);
        }
        let unknown = || {
            invalid(
                "its only parameters are `sentinel_username`, `sentinel_password` and `idem_accept_eviction`",
            )
        };
        for (name, value) in
            serde_urlencoded::from_str::<Vec<(String, String)>>(query).map_err(|_| unknown())?
        {
            client = match name.as_str() {
                "sentinel_username" => client.set_client_to_sentinel_username(value),
                "sentinel_password" => client.set_client_to_sentinel_password(value),
                ACCEPT_EVICTION => client,
                _ => return Err(unknown()),
            };
        }
        Ok(Target::Sentinels(client.build()?))
    }
}

fn invalid(fix: &'static str) -> RedisError {
    (ErrorKind::InvalidClientConfig, fix).into()
}
