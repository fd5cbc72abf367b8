//! A queue's consumer whose jobs finish by themselves. Its arguments are those of `node`.
//!
//! Each effect is a line in the journal: the order, the effect, its provider key and the receipt of
//! the charge that it went on from.

use std::{fs::File, io::Write, sync::Arc};

use axum::{
    BoxError, Json, Router,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use idem_runtime::{Error, Idempotency, Step, idempotent, store::AnyStore};
use idem_tests::millis;
use tokio::{net::TcpListener, time::sleep};

#[derive(Clone)]
struct Biller {
    idem: Idempotency,
    journal: Arc<File>,
}

impl Biller {
    fn note(&self, line: &str) {
        (&*self.journal).write_all(format!("{line}\n").as_bytes()).unwrap();
    }
}

/// The receipt and the stock differ from run to run, so a run that left the recorded path would show.
#[idempotent(job = "bill", idem = biller.idem, key = |order| order, fingerprint = || (),
             resume = |order| order, operation = op)]
async fn bill(biller: &Biller, order: i64) -> Result<String, BoxError> {
    let act = async |effect: &str, step: Step, receipt: u32| {
        biller.note(&format!("{order} {effect} {} {receipt}", step.key()));
        sleep(millis(2)).await;
        Ok::<_, BoxError>(receipt)
    };
    let charge = async |step| {
        let receipt = act("charge", step, fastrand::u32(..)).await?;
        if fastrand::u8(..32) == 0 {
            Err(BoxError::from("the answer was lost"))
        } else {
            Ok(receipt)
        }
    };
    let receipt = op.step("charge", charge).await?;

    let reserve = async |_| if fastrand::bool() { Ok(()) } else { Err("out of stock") };
    let effect = if op.try_step("reserve", reserve).await.is_ok() { "ship" } else { "refund" };
    op.step(effect, |step| act(effect, step, receipt)).await?;
    op.step_at_most_once("mail", |step| act("mail", step, receipt)).await?;
    if op.is_unattended() {
        biller.note(&format!("{order} unattended - {receipt}"));
    }
    Ok(format!("{effect} {receipt}"))
}

/// Order 0 kills its process. Any other takes long enough to die with it, if they run together.
#[idempotent(job = "render", idem = biller.idem, key = |order| order, fingerprint = || (),
             resume = |order| order)]
async fn render(biller: &Biller, order: i64) -> Result<(), BoxError> {
    biller.note(&format!("{order} began"));
    if order == 0 {
        sleep(millis(100)).await;
        std::process::exit(1);
    }
    sleep(millis(500)).await;
    biller.note(&format!("{order} rendered"));
    Ok(())
}

/// A broker's delivery. A broker that hangs up drops the job.
async fn deliver_bill(State(biller): State<Biller>, Json(order): Json<i64>) -> Response {
    match bill(&biller, order).await.map_err(|error| error.downcast::<Error>()) {
        Ok(outcome) => outcome.into_response(),
        Err(Ok(refusal)) => refusal.into_response(),
        Err(Err(_)) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

async fn deliver_render(State(biller): State<Biller>, Json(order): Json<i64>) {
    render(&biller, order).await.unwrap();
}

#[tokio::main(worker_threads = 2)]
async fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [address, url, journal, lease, store_timeout] = &arguments[..] else {
        panic!("five arguments are needed")
    };
    let idem = Idempotency::builder(AnyStore::connect(url).await.unwrap())
        .lock_ttl(millis(lease.parse().unwrap()))
        .store_timeout(millis(store_timeout.parse().unwrap()))
        .build();
    let journal = Arc::new(File::options().create(true).append(true).open(journal).unwrap());
    let biller = Biller { idem: idem.clone(), journal };

    let listener = TcpListener::bind(address).await.unwrap();
    println!("http://{address}");
    let [billing, rendering, parking] = [(); 3].map(|()| biller.clone());
    let resumer = idem
        .resumer()
        .job("bill", async move |order| bill(&billing, order).await)
        .job("render", async move |order| render(&rendering, order).await)
        .on_parked(async move |record| parking.note(&format!("- {}", record.state.code())));
    tokio::spawn(resumer.run());
    let app =
        Router::new().route("/bill", post(deliver_bill)).route("/render", post(deliver_render));
    axum::serve(listener, app.with_state(biller)).await.unwrap();
}
