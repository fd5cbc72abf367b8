//! Mistaken calls, records that are no request's own, and stores that cannot list.

use axum::http::{HeaderName, Response};
use idem_runtime::{
    Contents, Filter, Idempotency, MemoryStore, RecordId, RunState, Scope, SqliteStore,
};
use idem_tests::{
    logs::Logs,
    office::{Office, ROUTE, SECRET, id, logged},
    stores::{ModelStore, RequiredOnly, Site},
};

use crate::{raw, refusal};

#[tokio::test]
async fn a_mistaken_settlement_changes_nothing() {
    let office = Office::on(MemoryStore::new());
    office.send("k", "a,fax-fails").await;
    let (idem, k, before) = (&office.idem, &id("k"), office.look("k").await.steps);
    let head = |status| Response::builder().status(status);
    assert_eq!(refusal(idem.settle_step(&id("other"), "fax", &1).await), "NotFound");
    assert_eq!(refusal(idem.settle_step(&id(""), "fax", &1).await), "KeyInvalid");
    assert_eq!(refusal(idem.settle_step(k, "Fax", &1).await), "NoSuchStep");
    assert_eq!(refusal(idem.settle_step(k, "fax", &"x".repeat(1 << 20)).await), "Invalid");
    assert_eq!(refusal(idem.settle_job(k, &1).await), "Invalid");
    for response in [head(101).body(""), head(200).header("content-length", "9").body("")] {
        assert_eq!(refusal(idem.settle_response(k, response.unwrap()).await), "Invalid");
    }
    assert_eq!(office.look("k").await.steps, before);
    let Contents::Steps(steps) = idem.contents(k).await.unwrap() else { panic!() };
    assert_eq!(steps, [("a".to_owned(), format!("\"a {SECRET}\"").into())]);
}

#[tokio::test]
async fn a_result_that_could_not_be_stored_can_be_given_but_not_undone() {
    let idem = Idempotency::builder(MemoryStore::new()).response_limit(9).build();
    let (job, id) = (idem.job("scan"), RecordId::job(Scope::shared(), "scan", "k"));
    let run = async || {
        let scan = async |_| Ok::<_, ()>("x".repeat(10));
        let work = async |op: idem_runtime::Operation| {
            op.step(("page", 1), scan)
                .await
                .and_then(|page| if page.len() < 9 { Ok(page) } else { Err(()) })
        };
        job.run("k", &(), work).await
    };
    run().await.unwrap_err();
    assert_eq!(refusal(idem.settle_step_not_done(&id, "page:1").await), "Invalid");
    idem.settle_step(&id, "page:1", "short").await.unwrap();
    assert_eq!(run().await.unwrap().value, "short");
}

#[tokio::test]
async fn an_earlier_releases_entry_is_no_record_to_forget_or_settle_and_is_erased() {
    let site = Site::sqlite();
    let store = SqliteStore::connect(&site.url).await.unwrap();
    let fixture = include_str!("../../fixtures/steps/sqlite.sql");
    sqlx::raw_sql(fixture).execute(store.pool()).await.unwrap();
    let (office, rows) = (Office::on(store), raw::rows(&site).await);
    let [own] = &office.list(Filter::new()).await[..] else { panic!() };
    let others = rows.iter().filter(|(key, _)| *key != own.storage_key.to_string());
    let others = Vec::from_iter(others.map(|(key, _)| key.parse::<RecordId>().unwrap()));
    assert!(!others.is_empty());
    for id in &others {
        assert_eq!(office.idem.lookup(id).await.unwrap(), None);
        assert!(!office.idem.forget(id).await.unwrap());
        assert_eq!(refusal(office.idem.settle_job(id, &1).await), "NotFound");
    }
    assert_eq!(raw::rows(&site).await, rows);
    assert_eq!(office.idem.erase(own.scope()).await.unwrap().records, 1);
    assert_eq!(raw::rows(&site).await, []);
}

#[tokio::test]
async fn a_damaged_record_is_listed_and_can_be_erased() {
    let site = Site::sqlite();
    let office = Office::on(site.store().await);
    office.send("k", "a,fax-fails").await;
    raw::sql(&site, "UPDATE idem_records SET data = x'09' WHERE lease_ends_at IS NOT NULL").await;
    let [record] = &office.list(Filter::new().state(RunState::InDoubt)).await[..] else { panic!() };
    assert_eq!(record.state, RunState::Unreadable);
    assert_eq!(refusal(office.idem.settle_step_not_done(&record.id(), "fax").await), "Store");
    assert_eq!(office.idem.erase(record.scope()).await.unwrap().records, 1);
    assert_eq!(raw::rows(&site).await, []);
}

#[tokio::test]
async fn a_store_of_the_first_release_serves_plain_runs_and_says_what_it_cannot_do() {
    let office = Office::on(RequiredOnly(ModelStore::default()));
    let error = office.idem.list(Filter::new()).next_page().await.unwrap_err();
    assert_eq!(error.to_string(), "this store does not implement `Store::list`");
    assert_eq!(refusal(office.idem.erase(Scope::new(1)).await), "Unsupported");
    office.send("spent", "secret").await;
    let settled = office.idem.settle_response(&id("spent"), Response::new("")).await;
    assert_eq!(refusal(settled), "Unsupported");

    let first = office.send("plain", "").await;
    office.send("plain", "").await.assert_replays(first.assert_ran(201));
    office.send("failed", "fail").await.assert_ran(502);
    office.send("failed", "").await.assert_ran(201);
    assert!(office.idem.forget(&id("plain")).await.unwrap());
    office.send("plain", "").await.assert_ran(201);
    office.take_effects();
    office.send("steps", "a").await.assert_error(500, "not_configured");
    assert_eq!(office.take_effects(), "run");
}

#[tokio::test]
async fn a_records_name_is_never_replayed() {
    let (store, own_header) = (MemoryStore::new(), HeaderName::from_static("x-again"));
    let builder = || Idempotency::builder(store.clone());
    let plain = Office::new(builder());
    for (key, writer) in [("a", builder().stripe()), ("b", builder().replay_header(own_header))] {
        let writer = Office::new(writer.across_routes(false));
        let first = writer.send(key, "").await;
        assert_eq!(writer.look(key).await.route.as_deref(), Some(ROUTE));
        let replay = plain.send(key, "").await;
        replay.assert_replays(&first);
        assert!(!format!("{:?}", replay.headers).contains(ROUTE), "{replay:?}");
    }
}

#[tokio::test]
async fn every_change_is_logged_without_its_contents() {
    let (logs, office) = (Logs::capture(), Office::on(MemoryStore::new()));
    let mut records = Vec::new();
    for key in ["a", "b", "c", "d"] {
        office.send(key, "fax-fails").await;
        records.push(logged(&office.look(key).await));
    }
    office.idem.settle_step(&id("a"), "fax", SECRET).await.unwrap();
    office.idem.settle_step_not_done(&id("b"), "fax").await.unwrap();
    office.idem.settle_response(&id("c"), Response::new(SECRET)).await.unwrap();
    office.idem.forget(&id("d")).await.unwrap();
    office.idem.erase(Scope::new(1)).await.unwrap();
    let text = logs.text();
    let changes = ["as done", "as not done", "with a result", "was forgotten", "was erased"];
    for (change, record) in changes.iter().zip(records.iter().cycle()) {
        assert!(text.contains(&format!("{change} record={record}")), "{change}: {text}");
    }
    assert!(!text.contains(SECRET) && !text.contains(&Scope::new(1).to_string()), "{text}");
}
