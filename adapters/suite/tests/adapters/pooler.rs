//! PgBouncer in transaction mode, in a version that cannot keep a prepared statement.

use futures_util::future::join_all;
use idem_adapter_suite::{Bench, doing};
use idem_tests::servers::{PgBouncer, Postgres};

async fn it_works_behind_a_transaction_pooler(bench: Bench) {
    let server = Postgres::shared();
    let pooler = PgBouncer::with(server, PgBouncer::FOR_SQLX_POOLS);
    let rig =
        bench.on((bench.client.store)(server.through(pooler.port, &bench.direct_url), 4).await);
    for is_replay in [false, true] {
        for reply in
            join_all((0..20).map(|key| rig.send(&doing(&key.to_string(), &["sql: INSERT"])))).await
        {
            assert!(reply.status == 201 && reply.is_replay() == is_replay, "{reply:?}");
        }
    }
    assert_eq!(bench.rows().await, 20);
}

// SeaORM and diesel name every statement that they prepare, so no service of theirs runs there.
on_every_client!(@each [sqlx_08, tokio_postgres] [it_works_behind_a_transaction_pooler]);
