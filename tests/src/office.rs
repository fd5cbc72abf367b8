//! A service whose requests can be left in every state that an operator has to deal with.

use std::sync::{Arc, Mutex};

use axum::{
    Extension, Json, Router,
    http::{HeaderMap, Method, StatusCode},
    response::{IntoResponse, Response},
    routing,
};
use futures_util::future::try_join_all;
use idem_runtime::{
    Builder, Filter, Idempotency, Operation, RecordId, RecordInfo, Scope, Treat, idempotent,
    store::Store,
};
use tokio::task::JoinHandle;

use crate::{Reply, client::Outgoing, post, rig::Probe, seconds};

/// Every response, header and step has it.
pub const SECRET: &str = "card-4242424242424242";
pub const ROUTE: &str = "/orders/{id}";

#[derive(Clone)]
pub struct Office {
    pub idem: Idempotency,
    pub probe: Probe,
    effects: Arc<Mutex<Vec<String>>>,
}

/// A request of user 1's.
pub fn request(key: &str) -> Outgoing {
    post("/orders/7").key(key).header("x-user", "1").json("100")
}

pub fn id(key: &str) -> RecordId {
    RecordId::route(Scope::new(1), Method::POST, "/orders/7", key)
}

fn user(headers: &HeaderMap) -> u64 {
    headers["x-user"].to_str().unwrap().parse().unwrap()
}

#[idempotent(scope = |headers| user(headers))]
async fn order(
    Extension(office): Extension<Office>,
    op: Operation,
    headers: HeaderMap,
    Json(_amount): Json<u64>,
) -> Result<Response, StatusCode> {
    act(office, op, headers).await
}

#[idempotent(scope = shared)]
async fn shared(
    Extension(office): Extension<Office>,
    op: Operation,
    headers: HeaderMap,
) -> Result<Response, StatusCode> {
    act(office, op, headers).await
}

/// Follows the acts in `x-act`, and answers with its steps' results. A plain name is a step. `fax`
/// is at most once, and can fail or hold inside. `3*20` is three steps of 20 KB each.
async fn act(office: Office, op: Operation, headers: HeaderMap) -> Result<Response, StatusCode> {
    let (mut results, mut treat) = (vec![office.effect("run")], None);
    let acts = headers.get("x-act").map_or("", |acts| acts.to_str().unwrap());
    for act in acts.split(',').filter(|act| !act.is_empty()) {
        let fax = async |_| {
            let sent = office.effect("fax");
            if act == "fax-holds" {
                office.hold().await;
            }
            if act == "fax-fails" { Err(StatusCode::BAD_GATEWAY) } else { Ok(sent) }
        };
        match act {
            "hold" => office.hold().await,
            "fail" => return Err(StatusCode::BAD_GATEWAY),
            "secret" => treat = Some(Treat::AsSecret),
            "large" => results.push("x".repeat(1 << 20)),
            "charge-holds" => {
                let charge = async |_| {
                    let charged = office.effect("charge");
                    office.hold().await;
                    Ok::<_, StatusCode>(charged)
                };
                results.push(op.step("charge", charge).await?);
            }
            _ if act.contains('*') => {
                let [count, size] =
                    [0, 1].map(|at| act.split('*').nth(at).unwrap().parse::<usize>().unwrap());
                let page = async |_| {
                    office.effect("page");
                    Ok::<_, StatusCode>("x".repeat(size * 1000))
                };
                try_join_all((0..count).map(|number| op.step(("page", number as u64), page)))
                    .await?;
            }
            _ if act.starts_with("fax") => results.push(op.step_at_most_once("fax", fax).await?),
            _ => {
                results.push(op.step(act, async |_| Ok::<_, StatusCode>(office.effect(act))).await?)
            }
        }
    }
    Ok((StatusCode::CREATED, treat, [("x-card", SECRET)], Json(results)).into_response())
}

impl Office {
    pub fn on(store: impl Store) -> Self {
        Self::new(Idempotency::builder(store))
    }

    pub fn new(builder: Builder) -> Self {
        let idem = builder.store_timeout(seconds(30)).build();
        Self { idem, probe: Probe::default(), effects: Arc::default() }
    }

    /// Another instance, whose effects are noted together with this one's.
    pub fn beside(&self, builder: Builder) -> Self {
        Self { effects: Arc::clone(&self.effects), ..Self::new(builder) }
    }

    pub fn app(&self) -> Router {
        self.serving(Router::new().route(ROUTE, routing::post(order)))
    }

    /// The same acts with no body, and one scope for all.
    pub fn shared_at(&self, path: &str) -> Router {
        self.serving(Router::new().route(path, routing::post(shared)))
    }

    fn serving(&self, routes: Router) -> Router {
        routes.layer(Extension(self.clone())).layer(Extension(self.idem.clone()))
    }

    async fn hold(&self) {
        self.probe.run();
        self.probe.hold().await;
    }

    fn effect(&self, name: &str) -> String {
        tracing::info!(effect = name);
        self.effects.lock().unwrap().push(name.to_owned());
        format!("{name} {SECRET}")
    }

    /// The effects since this was last asked. Each run of the handler starts with `run`.
    pub fn take_effects(&self) -> String {
        std::mem::take(&mut *self.effects.lock().unwrap()).join(" ")
    }

    pub async fn send(&self, key: &str, acts: &str) -> Reply {
        request(key).acting(acts).send(&self.app()).await
    }

    /// Returns while one of the acts holds the request.
    pub async fn held(&self, key: &str, acts: &str) -> JoinHandle<Reply> {
        self.probe.started(request(key).acting(acts).send(&self.app())).await
    }

    pub async fn look(&self, key: &str) -> RecordInfo {
        self.idem.lookup(&id(key)).await.unwrap().expect("the key has a record")
    }

    pub async fn list(&self, filter: Filter) -> Vec<RecordInfo> {
        let (mut listing, mut records) = (self.idem.list(filter), Vec::new());
        while let Some(page) = listing.next_page().await.unwrap() {
            records.extend(page);
        }
        records
    }
}

/// The 64 digits by which the logs know a record.
pub fn logged(record: &RecordInfo) -> String {
    record.storage_key.to_string().rsplit(':').next().unwrap().to_owned()
}
