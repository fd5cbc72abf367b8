//! A loco app with one idempotent route.

use std::path::Path;

use axum::{Extension, Router};
use idem_runtime::{Idempotency, idempotent};
use idem_sea_orm::Tx;
use loco_rs::{
    app::Hooks,
    boot::{BootResult, StartMode, create_app},
    config::Config,
    controller::AppRoutes,
    environment::Environment,
    prelude::*,
};
use sea_orm_migration::{MigrationTrait, MigratorTrait};

mod transfers {
    use sea_orm::entity::prelude::*;

    #[derive(Clone, Debug, DeriveEntityModel, serde::Serialize)]
    #[sea_orm(table_name = "transfers")]
    pub struct Model {
        #[sea_orm(primary_key, auto_increment = false)]
        pub id: String,
    }

    #[derive(Clone, Copy, Debug, DeriveRelation, EnumIter)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}

/// The app's authentication middleware would put it in the request.
#[derive(Clone)]
pub struct User {
    pub id: i64,
}

#[debug_handler]
#[idempotent(required, scope = |user| user.id)]
async fn create(
    _: State<AppContext>,
    user: Extension<User>,
    mut tx: Tx,
    Json(id): Json<String>,
) -> Result<Response> {
    let transfer = transfers::ActiveModel { id: Set(id) };
    format::json(transfer.insert(tx.connection().await?).await?)
}

pub struct App;

#[async_trait]
impl Hooks for App {
    fn routes(_: &AppContext) -> AppRoutes {
        AppRoutes::with_default_routes().add_route(Routes::new().add("/transfers", post(create)))
    }

    async fn after_routes(router: Router, ctx: &AppContext) -> Result<Router> {
        Ok(router.layer(Extension(Idempotency::new(idem_sea_orm::store(ctx.db.clone())))))
    }

    // The rest is what every loco app has.

    fn app_name() -> &'static str {
        "bank"
    }

    async fn boot(
        mode: StartMode,
        environment: &Environment,
        config: Config,
    ) -> Result<BootResult> {
        create_app::<Self, Migrator>(mode, environment, config).await
    }

    async fn connect_workers(_: &AppContext, _: &Queue) -> Result<()> {
        Ok(())
    }

    fn register_tasks(_: &mut task::Tasks) {}

    async fn truncate(_: &AppContext) -> Result<()> {
        Ok(())
    }

    async fn seed(_: &AppContext, _: &Path) -> Result<()> {
        Ok(())
    }
}

struct Migrator;

impl MigratorTrait for Migrator {
    fn migrations() -> Vec<Box<dyn MigrationTrait>> {
        Vec::new()
    }
}
