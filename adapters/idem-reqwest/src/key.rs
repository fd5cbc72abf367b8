//! A key as the value of its header.

use http::HeaderValue;
use rand::{RngExt, rand_core::UnwrapErr, rngs::SysRng};

/// From the system: a generator in memory would give each machine restored from one snapshot the
/// same keys, and one call the response to another.
pub(crate) fn random() -> HeaderValue {
    let uuid = uuid::Builder::from_random_bytes(UnwrapErr(SysRng).random()).into_uuid();
    HeaderValue::try_from(uuid.to_string()).expect("a UUID is a valid header value")
}

/// Makes it a structured-field string (RFC 9651), unless it is one. Only ASCII can be one, so any
/// other key is left for the service to judge.
pub(crate) fn quote(key: &mut HeaderValue) {
    let Some(text) = key.to_str().ok().map(str::trim).filter(|text| !text.starts_with('"')) else {
        return;
    };
    let escaped = text.replace('\\', r"\\").replace('"', r#"\""#);
    let mut quoted =
        HeaderValue::try_from(format!("\"{escaped}\"")).expect("it gained only visible ASCII");
    quoted.set_sensitive(key.is_sensitive());
    *key = quoted;
}
