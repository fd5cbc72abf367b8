//! tokio-postgres logs a statement's parameters, and one of idem's may be a response.

use std::{error::Error, fmt};

use bytes::BytesMut;
use deadpool_postgres::tokio_postgres::types::{IsNull, ToSql, Type, to_sql_checked};

/// A `text` or `bytea` parameter that prints only its size.
pub(crate) struct Unlogged<'a>(pub(crate) &'a [u8]);

impl fmt::Debug for Unlogged<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "<{} bytes>", self.0.len())
    }
}

impl ToSql for Unlogged<'_> {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Send + Sync>> {
        out.extend_from_slice(self.0);
        Ok(IsNull::No)
    }

    fn accepts(kind: &Type) -> bool {
        matches!(*kind, Type::TEXT | Type::BYTEA)
    }

    to_sql_checked!();
}
