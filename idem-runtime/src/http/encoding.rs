//! Content encodings: a replay must not be compressed in a way that the retry cannot read.

use axum::http::{
    HeaderMap, HeaderName,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING},
};

/// Whether the response has an encoding, and the request asked for each one that it has.
pub(super) fn was_negotiated(request: &HeaderMap, response: &HeaderMap) -> bool {
    let mut codings = list(response, &CONTENT_ENCODING)
        .filter(|coding| !coding.eq_ignore_ascii_case("identity"))
        .peekable();
    codings.peek().is_some() && codings.all(|coding| accepts(request, coding))
}

fn accepts(request: &HeaderMap, coding: &str) -> bool {
    let weight_of = |wanted: &str| {
        list(request, &ACCEPT_ENCODING).find_map(|item| {
            let (name, weight) = item.split_once(';').unwrap_or((item, "q=1"));
            let weight = weight.rsplit('=').next()?.trim().parse::<f32>().ok()?;
            name.trim().eq_ignore_ascii_case(wanted).then_some(weight)
        })
    };
    weight_of(coding).or_else(|| weight_of("*")).is_some_and(|weight| weight > 0.0)
}

/// The items of a comma-separated header, over all its lines.
pub(super) fn list<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a str> + use<'a> {
    let lines = headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(',')).map(str::trim)
}
