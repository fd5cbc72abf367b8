//! `tx.step`, on each SQL store.

use idem_runtime::{Operation, RunState};
use idem_tests::{ledger::Ledger, millis, stores::Faulty};

use crate::shop::{Shop, assert_misuse, code};

/// Runs one expression with the run's `Tx`, of either database.
macro_rules! with_tx {
    ($ledger:expr, $op:expr, |$tx:ident| $body:expr) => {
        match $ledger {
            Ledger::Sqlite(..) => {
                let mut $tx = $op.tx::<sqlx::Sqlite>().unwrap();
                $body
            }
            Ledger::Postgres(_) => {
                let mut $tx = $op.tx::<sqlx::Postgres>().unwrap();
                $body
            }
        }
    };
}

/// Inserts a row for the operation, and gives its receipt.
macro_rules! insert {
    ($connection:expr, $operation:expr) => {{
        let receipt = fastrand::u32(..);
        let row: [i64; 2] = [$operation, receipt.into()];
        let insert = sqlx::query("INSERT INTO ledger VALUES ($1, $2)");
        insert.bind(row[0]).bind(row[1]).execute($connection).await.unwrap();
        receipt as usize
    }};
}

/// A step that inserts a row, and ends as `then` does.
async fn row(
    ledger: &Ledger,
    op: &Operation,
    number: i64,
    then: impl Future<Output = Result<(), &'static str>>,
) -> Result<usize, &'static str> {
    with_tx!(ledger, op, |tx| {
        tx.step(("row", number), async |db| {
            let receipt = insert!(db, number);
            then.await.map(|()| receipt)
        })
        .await
    })
}

async fn rows(ledger: &Ledger, op: &Operation, count: i64) -> Result<Vec<usize>, &'static str> {
    let mut receipts = Vec::new();
    for number in 0..count {
        receipts.push(row(ledger, op, number, async { Ok(()) }).await?);
    }
    Ok(receipts)
}

async fn receipts(ledger: &Ledger) -> Vec<usize> {
    let mut rows = ledger.rows().await;
    rows.sort_unstable();
    rows.into_iter().map(|(_, receipt)| receipt as usize).collect()
}

async fn its_sql_commits_with_its_result_and_the_rest_with_the_runs(ledger: Ledger) {
    let (shop, ledger) = (&Shop::on(ledger.store()), &ledger);
    let checkout = async |op: Operation| {
        let mut receipts = rows(ledger, &op, 3).await?;
        shop.step(&op, "charge").await?;
        receipts.push(with_tx!(ledger, op, |tx| insert!(tx.connection().await.unwrap(), 9)));
        Ok(receipts)
    };
    assert_eq!(code(shop.run(async |op| checkout(op).await.and(Err("no"))).await), "no");
    assert_eq!(ledger.count().await, 3);
    shop.crash(async |op| checkout(op).await.and(shop.stuck().await)).await;
    assert_eq!(shop.run(checkout).await.unwrap(), receipts(ledger).await);
    assert_eq!((ledger.count().await, shop.effects()), (4, "charge".to_owned()));
}

async fn an_error_a_drop_or_a_crash_inside_it_rolls_back(ledger: Ledger) {
    let (shop, ledger) = (&Shop::on(ledger.store()), &ledger);
    let failing = async |op| row(ledger, &op, 0, async { Err("no") }).await.map(|_| Vec::new());
    assert_eq!(code(shop.run(failing).await), "no");
    // Nothing can have happened, so the key is free.
    assert_eq!(shop.look().await, None);
    shop.crash(async |op| row(ledger, &op, 0, shop.stuck()).await.map(|_| Vec::new())).await;
    let third = shop.run(async |op| {
        tokio::select! {
            _ = row(ledger, &op, 0, shop.stuck()) => unreachable!(),
            () = shop.until_stuck() => rows(ledger, &op, 1).await,
        }
    });
    assert_eq!(third.await.unwrap(), receipts(ledger).await);
}

async fn a_result_that_cannot_be_stored_commits_nothing(ledger: Ledger) {
    let (shop, ledger) = (Shop::with(ledger.store(), |it| it.response_limit(100)), &ledger);
    let large = shop.run(async |op| {
        with_tx!(ledger, op, |tx| tx.step("row", async |db| Ok(vec![insert!(db, 0); 100])).await)
    });
    assert_eq!(code(large.await), "interrupted");
    assert_eq!(
        shop.run(async |op| rows(ledger, &op, 1).await).await.unwrap(),
        receipts(ledger).await
    );
}

async fn no_step_begins_inside_an_open_transaction(ledger: Ledger) {
    let (shop, ledger) = (&Shop::on(ledger.store()), &ledger);
    let after_connection = shop.run(async |op| {
        with_tx!(ledger, op, |tx| insert!(tx.connection().await.unwrap(), 0));
        shop.steps(&op, "a").await
    });
    assert_misuse(after_connection.await, "after the last step");
    let own_step_after_connection = shop.run(async |op| {
        with_tx!(ledger, op, |tx| {
            insert!(tx.connection().await.unwrap(), 0);
            tx.step("row", async |db| Ok(vec![insert!(db, 1)])).await
        })
    });
    assert_misuse(own_step_after_connection.await, "after the last step");
    let within = shop.run(async |op| {
        row(ledger, &op, 0, async { shop.step(&op, "a").await.map(drop) }).await.map(|_| Vec::new())
    });
    assert_misuse(within.await, "within `tx.step`");
    assert_eq!((ledger.count().await, shop.effects()), (0, String::new()));
    assert_eq!(shop.look().await, None);
}

async fn it_runs_beside_other_steps(ledger: Ledger) {
    let (shop, ledger) = (&Shop::on(ledger.store()), &ledger);
    let both = async |op: Operation| {
        let (_, rows) = tokio::try_join!(shop.steps(&op, "a b c"), rows(ledger, &op, 3))?;
        Ok(rows)
    };
    assert_eq!(code(shop.run(async |op| both(op).await.and(Err("no"))).await), "no");
    assert_eq!(shop.run(both).await.unwrap(), receipts(ledger).await);
    assert_eq!(shop.effects(), "a b c");
}

async fn it_is_one_commit_and_no_other_call(ledger: Ledger) {
    let network = Faulty::new(ledger.store());
    let shop = Shop::on(network.clone());
    let counted = shop.run(async |op| {
        network.take_calls();
        let receipts = rows(&ledger, &op, 3).await?;
        assert_eq!(network.take_calls(), []);
        Ok(receipts)
    });
    assert_eq!(counted.await.unwrap(), receipts(&ledger).await);
}

async fn without_a_key_it_is_a_plain_transaction(ledger: Ledger) {
    #[idem_runtime::idempotent(job = "buy", idem = shop.idem, key = || None::<u8>, fingerprint = || (), operation = op)]
    async fn unkeyed(shop: &Shop, ledger: &Ledger) -> anyhow::Result<()> {
        rows(ledger, &op, 2).await.unwrap();
        row(ledger, &op, 2, async { Err("no") }).await.map(drop).map_err(anyhow::Error::msg)
    }
    unkeyed(&Shop::on(ledger.store()), &ledger).await.unwrap_err();
    assert_eq!(ledger.count().await, 2);
}

macro_rules! suites {
    ($($suite:ident $attributes:tt;)*) => {$(
        mod $suite {
            idem_tests::each_test!($attributes super::Ledger::$suite().await =>
                its_sql_commits_with_its_result_and_the_rest_with_the_runs,
                an_error_a_drop_or_a_crash_inside_it_rolls_back,
                a_result_that_cannot_be_stored_commits_nothing,
                no_step_begins_inside_an_open_transaction,
                it_runs_beside_other_steps,
                it_is_one_commit_and_no_other_call,
                without_a_key_it_is_a_plain_transaction,
            );
        }
    )*};
}

suites! {
    sqlite [];
    postgres [ignore = "needs postgresql"];
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn postgres_steps_commit_at_every_isolation_level_while_the_lease_is_renewed() {
    for level in ["REPEATABLE READ", "SERIALIZABLE"] {
        let ledger = Ledger::postgres().await;
        let shop = Shop::with(ledger.store(), |builder| builder.lock_ttl(millis(1200)));
        let slow_insert = async |db: &mut sqlx::PgConnection, number: i64| {
            let set = sqlx::AssertSqlSafe(format!("SET TRANSACTION ISOLATION LEVEL {level}"));
            sqlx::raw_sql(set).execute(&mut *db).await.unwrap();
            let receipt = insert!(db, number);
            tokio::time::sleep(millis(700)).await;
            Ok::<_, &str>(receipt)
        };
        let isolated = shop.run(async |op| {
            let mut tx = op.tx::<sqlx::Postgres>().unwrap();
            Ok(vec![
                tx.step(0, async |db| slow_insert(db, 0).await).await?,
                tx.step(1, async |db| slow_insert(db, 1).await).await?,
                slow_insert(tx.connection().await.unwrap(), 2).await?,
            ])
        });
        assert_eq!(isolated.await.unwrap(), receipts(&ledger).await);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn a_postgres_holder_that_is_overtaken_inside_a_step_commits_nothing() {
    use idem_tests::stores::{Call, Fate};
    for finished in [0, 1] {
        let ledger = &Ledger::postgres().await;
        let network = Faulty::new(ledger.store());
        let holder = Shop::with(network.clone(), |builder| builder.lock_ttl(millis(1500)));
        let successor = holder.beside(ledger.store());
        let be_overtaken = async {
            network.decide(|call| if call == Call::Renew { Fate::Fail } else { Fate::Pass });
            successor.until_its_lease_ends().await;
            successor.run(async |op| rows(ledger, &op, 2).await.and(Err("no"))).await.unwrap_err();
            Ok(())
        };
        let late = holder.run(async |op| {
            rows(ledger, &op, finished).await?;
            row(ledger, &op, finished, be_overtaken).await.map(|receipt| vec![receipt])
        });
        assert_eq!(code(late.await), "interrupted");
        assert_eq!(successor.look().await.unwrap().0, RunState::Unfinished);
        let resumed = successor.run(async |op| rows(ledger, &op, 2).await).await;
        assert_eq!(resumed.unwrap(), receipts(ledger).await);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn a_postgres_step_that_swallows_a_failed_statement_is_not_recorded() {
    let ledger = &Ledger::postgres().await;
    let shop = Shop::on(ledger.store());
    let swallowing = shop.run(async |op| {
        let work = async |db: &mut sqlx::PgConnection| {
            let receipt = insert!(&mut *db, 0);
            sqlx::raw_sql("SELECT 1 / 0").execute(db).await.unwrap_err();
            Ok(vec![receipt])
        };
        op.tx::<sqlx::Postgres>().unwrap().step(("row", 0), work).await
    });
    assert_eq!(code(swallowing.await), "interrupted");
    assert_eq!(
        shop.run(async |op| rows(ledger, &op, 1).await).await.unwrap(),
        receipts(ledger).await
    );
}
