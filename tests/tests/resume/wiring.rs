//! A resume that does not reach its handler, and a request that only pretends to be one.

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use axum::{
    Extension, Router,
    extract::Request,
    http::StatusCode,
    middleware::{self, Next},
    response::IntoResponse,
    routing,
};
use idem_runtime::{Resumer, RunState, idempotent};
use idem_tests::{logs::Logs, seconds, stores::Backend};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::{sleep, timeout};

use crate::shop::{ALWAYS, DOORS, Door, Instance, Shop, request};

fn behind_a_login(router: Router) -> Router {
    router.layer(middleware::from_fn(async |request: Request, next: Next| {
        match request.headers().contains_key("authorization") {
            true => next.run(request).await,
            false => StatusCode::UNAUTHORIZED.into_response(),
        }
    }))
}

#[tokio::test(start_paused = true)]
async fn a_resume_that_goes_astray_is_logged_and_counted_and_costs_no_attempt() {
    type Wiring = fn(&Instance) -> Resumer;
    let table: [(Door, Wiring, &str); 5] = [
        (Door::Job, |it| it.idem.resumer().routes(it.router()), "give it `routes` or `job`"),
        (Door::Handler, |it| it.idem.resumer(), "give it `routes` or `job`"),
        (Door::Handler, |it| it.idem.resumer().routes(Router::new()), "answered 404"),
        (Door::Handler, |it| it.idem.resumer().routes(behind_a_login(it.router())), "answered 401"),
        (
            Door::Job,
            |it| it.idem.resumer().job("bill", async |_: serde_json::Value| ()),
            "without calling",
        ),
    ];
    for (door, wiring, problem) in table {
        let recorder = PrometheusBuilder::new().build_recorder();
        let (page, _guard) = (recorder.handle(), metrics::set_default_local_recorder(&recorder));
        let (logs, shop) = (Logs::capture(), Shop::in_memory());
        shop.fail(door, "book", 1).await;
        let miswired = tokio::spawn(wiring(&shop.instance()).run());
        sleep(seconds(120)).await;
        assert_eq!(shop.record(door, "book").await.unwrap().attempts, Some(0));
        let text = logs.text();
        assert_eq!(text.matches("wired wrongly").count(), 1, "{text}");
        assert!(text.contains(problem), "{text}");
        let page = page.render();
        assert!(page.contains("idem_miswired_operations 1\n"), "{page}");
        miswired.abort();
        shop.start();
        shop.assert_finished(door, "book").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_rolling_deploy_in_which_one_instance_knows_the_way_strands_nothing() {
    for door in DOORS {
        let (shop, items) = (Shop::in_memory(), ["a", "b", "c", "d", "e", "f"]);
        for _ in 0..3 {
            tokio::spawn(shop.instance().idem.resumer().routes(Router::new()).run());
        }
        shop.start();
        for item in items {
            shop.fail(door, item, 1).await;
            sleep(seconds(1)).await;
        }
        sleep(seconds(1200)).await;
        for item in items {
            shop.assert_finished(door, item).await;
            assert_eq!(shop.runs(item).len(), 2);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_resume_runs_no_other_handler_that_has_come_to_its_path() {
    type Runs = Extension<Arc<AtomicU32>>;
    #[idempotent(scope = shared)]
    async fn without_resume(Extension(runs): Runs) {
        runs.fetch_add(1, SeqCst);
    }
    #[idempotent(scope = shared, resume(extract(runs)))]
    async fn with_resume(Extension(runs): Runs) {
        runs.fetch_add(1, SeqCst);
    }
    for router in [
        Router::new().route("/checkout", routing::post(without_resume)),
        Router::new().route("/{anything}", routing::post(with_resume)),
    ] {
        let (shop, runs) = (Shop::in_memory(), Arc::new(AtomicU32::new(0)));
        shop.fail(Door::Handler, "book", 1).await;
        let router = router.layer(Extension(Arc::clone(&runs)));
        tokio::spawn(shop.operator().resumer().routes(router).run());
        sleep(seconds(60)).await;
        assert_eq!(runs.load(SeqCst), 0);
        assert_eq!(shop.record(Door::Handler, "book").await.unwrap().attempts, Some(0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_looks_like_a_resume_meets_the_extractor() {
    let shop = Shop::in_memory();
    shop.fail(Door::Handler, "book", ALWAYS).await;
    let router = shop.instance().router();
    request("book").without("authorization").send(&router).await.assert_ran(401);
    assert_eq!(shop.runs("book").len(), 1);
    request("book").without("idempotency-key").send(&router).await.assert_error(422, "key_missing");
}

#[tokio::test(start_paused = true)]
async fn each_service_on_a_store_resumes_only_its_own() {
    let shop = Shop::in_memory();
    shop.fail(Door::Job, "book", 1).await;
    shop.clone().with(|builder| builder.key_prefix("other")).start();
    sleep(seconds(60)).await;
    assert_eq!(shop.state(Door::Job, "book").await, RunState::Unfinished);
    shop.start();
    shop.assert_finished(Door::Job, "book").await;
}

#[tokio::test(start_paused = true)]
async fn a_store_that_cannot_tell_what_is_due_refuses_before_the_work() {
    for backend in [Backend::required_only(), Backend::cache_lock()] {
        let (logs, shop) = (Logs::capture(), Shop::on(backend.store.clone(), |builder| builder));
        let instance = shop.instance();
        timeout(seconds(5), instance.resumer().run()).await.unwrap();
        assert!(logs.text().contains("cannot ask the store what is due"));
        request("book").send(&instance.router()).await.assert_error(500, "not_configured");
        assert!(shop.runs("book").is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn gauges_count_what_is_due_and_what_is_parked() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let (page, _guard) = (recorder.handle(), metrics::set_default_local_recorder(&recorder));
    let shop = Shop::in_memory();
    shop.fail(Door::Job, "old", ALWAYS).await;
    let resumer = tokio::spawn(shop.instance().resumer().give_up_after(seconds(1)).run());
    shop.wait_for(Door::Job, "old", RunState::Parked).await;
    resumer.abort();
    shop.fail(Door::Job, "new", 1).await;
    shop.fail(Door::Handler, "newer", 1).await;
    // It has served nothing, as a worker that only resumes has not.
    let counting = shop.clone().with(|builder| builder.count_unfinished(seconds(10))).instance();
    tokio::spawn(counting.idem.resumer().run());
    sleep(seconds(30)).await;
    let page = page.render();
    for line in ["idem_due_operations 2\n", "idem_parked_operations 1\n"] {
        assert!(page.contains(line), "{page}");
    }
}
