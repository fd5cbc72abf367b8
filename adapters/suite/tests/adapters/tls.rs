//! diesel's pool and the store's own connections choose TLS apart from each other.

use deadpool_postgres::tokio_postgres;
use diesel_async::{
    AsyncPgConnection,
    pooled_connection::{AsyncDieselConnectionManager as Manager, ManagerConfig, deadpool::Pool},
};
use idem_tests::servers::Postgres;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use tokio_postgres_rustls::MakeRustlsConnect;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs postgresql"]
async fn diesel_refuses_a_store_in_plain_text_beside_a_pool_with_tls() {
    let (server, root) = Postgres::start_with_tls();
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(root).unwrap()).unwrap();
    #[allow(deprecated, reason = "rustls deprecates each way to choose ring, which the build has")]
    let tls = ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    let (tls, url) = (MakeRustlsConnect::new(tls), server.database());

    // Without a TLS feature, sqlx treats `prefer` as `disable`.
    for (pool_mode, store_mode, is_refused) in [
        ("require", "disable", true),
        ("require", "prefer", false),
        ("disable", "disable", false),
        ("disable", "prefer", false),
    ] {
        let (mut settings, tls) = (ManagerConfig::default(), tls.clone());
        settings.custom_setup = Box::new(move |url| {
            let connecting = tokio_postgres::connect(url, tls.clone());
            Box::pin(async {
                let (client, connection) = connecting.await.unwrap();
                AsyncPgConnection::try_from_client_and_connection(client, connection).await
            })
        });
        let manager = Manager::new_with_config(format!("{url}?sslmode={pool_mode}"), settings);
        let pool = Pool::builder(manager).max_size(1).build().unwrap();
        let store = idem_diesel::store(pool, &format!("{url}?sslmode={store_mode}")).await;
        let names_the_fix =
            store.err().map(|error| error.to_string().contains("feature `postgres`"));
        assert_eq!(names_the_fix, is_refused.then_some(true), "{pool_mode}, {store_mode}");
    }
}
