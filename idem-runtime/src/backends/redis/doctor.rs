//! Checks each server's settings against what idem needs.

use std::collections::HashMap;

use redis::InfoDict;

use super::{
    connection::is_broken,
    fitness::{Flaw, Tolerance},
    primaries::{Primaries, Primary},
};
use crate::store::Finding;

const SLOTS: usize = 16_384;

pub(super) async fn findings(primaries: &Primaries<'_>, tolerance: &Tolerance) -> Vec<Finding> {
    let mut findings = vec![sharding(primaries)];
    for server in &primaries.servers {
        let name = server.name();
        match server.ask(&["INFO"]).await.and_then(|report| Ok(redis::from_redis_value(report)?)) {
            Ok(info) => {
                findings.extend(version(&name, &info));
findings.extend([eviction(&name, &info, tolerance), durability(server, &info).await]);
                findings.extend(memory(&name, &info).into_iter().chain(replication(&name, &info)));
            }
            Err(error) if is_broken(&error) => findings.push(Finding::error(
                "reachable",
                format!("{name} does not answer: {error}"),
                "start it, or open the network to the address that it announces",
            )),
            Err(error) => findings.push(eviction_risk(
tolerance,
                format!("{name} refuses `INFO`, so its settings are unknown: {error}"),
                "allow `+info`, or make sure yourself of `maxmemory-policy noeviction` and `appendonly yes` and add `idem_accept_eviction=true` to the URL",
            )),
        }
    }
    findings
}

fn sharding(Primaries { servers, shards }: &Primaries<'_>) -> Finding {
    match shards.iter().map(|shard| shard.slots.len()).sum() {
        0 => Finding::ok("sharding", "one server, or a proxy that looks like one, has every key"),
        SLOTS => Finding::ok(
            "sharding",
            format!("a cluster of {} primaries serves every slot", servers.len()),
        ),
        served => Finding::error(
            "sharding",
            format!("the cluster serves only {served} of its {SLOTS} slots"),
            "give the rest to a node, as with `redis-cli --cluster fix`",
        ),
    }
}

fn version(name: &str, info: &InfoDict) -> Option<Finding> {
    let flaw = Flaw::of_version(info)?;
    Some(Finding::error("version", format!("{name} is too old: {flaw}"), "upgrade it"))
}

fn eviction(name: &str, info: &InfoDict, tolerance: &Tolerance) -> Finding {
    const FIX: &str = "CONFIG SET maxmemory-policy noeviction, and the same in its configuration";
    match (info.get::<String>("maxmemory_policy").as_deref(), Flaw::of_memory(info)) {
        (Some("noeviction"), _) => Finding::ok("eviction", format!("{name} evicts nothing")),
        (Some(policy), None) => Finding::warning(
            "eviction",
            format!(
                "{name} has the policy `{policy}`, so it will be refused once it has `maxmemory`"
            ),
            FIX,
        ),
        (Some(policy), Some(_)) => eviction_risk(
            tolerance,
            format!(
                "{name} has the policy `{policy}`, so when it is full it drops records, and their requests run again"
            ),
            FIX,
        ),
        (None, _) => eviction_risk(
            tolerance,
            format!("{name} does not tell its policy"),
            "make sure yourself of `maxmemory-policy noeviction`, and add `idem_accept_eviction=true` to the URL",
        ),
    }
}

/// An error where the store refuses the server for it.
fn eviction_risk(tolerance: &Tolerance, detail: String, fix: &'static str) -> Finding {
    match tolerance.accepts_eviction() {
        true => Finding::warning("eviction", detail, fix),
        false => Finding::error("eviction", detail, fix),
    }
}

async fn durability(server: &Primary<'_>, info: &InfoDict) -> Finding {
    let setting = server.ask(&["CONFIG", "GET", "appendfsync"]).await.ok();
    let setting: Option<HashMap<String, String>> =
        setting.and_then(|reply| redis::from_redis_value(reply).ok());
    let sync = setting.as_ref().and_then(|setting| setting.get("appendfsync"));
    let (name, loss) = (server.name(), "so a crash loses records, and their requests run again");
    let detail = match (info.get::<u8>("aof_enabled"), sync.map(String::as_str)) {
        (Some(1), Some("always")) => {
            return Finding::ok("durability", format!("{name} syncs every write"));
        }
        (Some(1), Some(sync)) => format!("{name} has `appendfsync {sync}`, {loss}"),
        (Some(1), None) => {
            format!("{name} keeps an append-only file, and does not tell how often it is synced")
        }
        _ => format!("{name} keeps no append-only file, {loss}"),
    };
    Finding::warning("durability", detail, "set `appendonly yes` and `appendfsync always`")
}

fn memory(name: &str, info: &InfoDict) -> Option<Finding> {
    let percent =
        info.get::<u64>("used_memory")?.saturating_mul(100).checked_div(info.get("maxmemory")?)?;
    (percent >= 90).then(|| {
        Finding::warning(
            "memory",
            format!("{name} uses {percent}% of `maxmemory`, and takes no new key once it is full"),
            "raise `maxmemory`, or shorten `ttl`",
        )
    })
}

fn replication(name: &str, info: &InfoDict) -> Option<Finding> {
    (info.get::<String>("role")? != "master").then(|| {
        Finding::error(
            "primary",
            format!("{name} is a replica"),
            "use the primary's address, or a `redis+sentinel://` URL",
        )
    })
}
