//! The settings of a service that only matter over HTTP.

use std::{
    net::IpAddr,
    sync::{Arc, LazyLock},
};

use axum::{
    http::{HeaderName, request::Parts},
    response::IntoResponse,
};
use serde::Serialize;

use super::{
    caller::Trust,
    provided::{FromHead, StandIn, standing_in},
    wire::{Wire, problem, stripe},
};
use crate::{
    model::Error,
    service::{Builder, Service},
};

#[derive(Clone, Default)]
pub(super) struct Settings {
    pub(super) wire: Wire,
    pub(super) trust: Trust,
    pub(super) fingerprint_also: Option<FromHead<StandIn>>,
}

impl Service {
    pub(super) fn http(&self) -> &Settings {
        static DEFAULT: LazyLock<Settings> = LazyLock::new(Settings::default);
        self.door_settings.get::<Settings>().unwrap_or_else(|| &DEFAULT)
    }
}

/// The setters that only matter over HTTP.
macro_rules! http_setters {
    () => {
        /// Whether a request without a key is refused with `key_missing`. Off by default.
        pub fn required(mut self, required: bool) -> Self {
            self.options_mut().required = Some(required);
            self
        }

        /// The header that holds the key. `Idempotency-Key` by default.
        pub fn header(mut self, name: axum::http::HeaderName) -> Self {
            self.options_mut().header = Some(name);
            self
        }

        /// Whether a caller has one key space, so that the same key on another method or path is
        /// `key_reused`. Off by default.
        pub fn across_routes(mut self, across_routes: bool) -> Self {
            self.options_mut().across_routes = Some(across_routes);
            self
        }

        /// Which responses are results, to be stored and committed. Any other is a failure. 2xx
        /// and 3xx by default.
        pub fn store_status(
            mut self,
            is_result: impl Fn(axum::http::StatusCode) -> bool + Send + Sync + 'static,
        ) -> Self {
            self.options_mut().store_status = Some(std::sync::Arc::new(is_result));
            self
        }

        /// Whether a retry may have another query, as a URL that is signed again does. Off by
        /// default.
        pub fn ignore_query(mut self, ignore: bool) -> Self {
            self.options_mut().ignore_query = Some(ignore);
            self
        }

        /// Whether server-sent events are recorded and replayed like any other stream. On by
        /// default. With `false` they pass through and the key is released, for a feed that has no
        /// effect and no end.
        pub fn store_events(mut self, store: bool) -> Self {
            self.options_mut().store_events = Some(store);
            self
        }

        /// Whether `Set-Cookie` is stored and replayed. Off by default, since it puts sessions in
        /// the store.
        pub fn store_set_cookie(mut self, store: bool) -> Self {
            self.options_mut().store_set_cookie = Some(store);
            self
        }

        /// Response headers that are not stored, such as a request id. They add to those named
        /// before, also on the builder.
        pub fn omit_headers(
            mut self,
            names: impl IntoIterator<Item = axum::http::HeaderName>,
        ) -> Self {
            self.options_mut().omit_headers.extend(names);
            self
        }
    };
}

pub(super) use http_setters;

/// Settings for HTTP.
impl Builder {
    fn http(&mut self) -> &mut Settings {
        self.door_settings.get_or_insert_default()
    }

    http_setters!();

    /// A value from the request's head, such as an API version, that must match as well as the
    /// body. It counts for every handler and layer, beside their own. Keep it stable across deploys.
    pub fn fingerprint_also<V: Serialize>(
        mut self,
        value: impl Fn(&Parts) -> V + Send + Sync + 'static,
    ) -> Self {
        self.http().fingerprint_also = Some(standing_in(value));
        self
    }

    /// Whether a failure is stored and replayed too, so that a retry after a 500 does not repeat
    /// the effect. Off by default, and on under [`stripe`](Self::stripe) and [`ietf`](Self::ietf).
    ///
    /// It applies to every status that is not a result, whatever `store_status` is. The transaction
    /// still rolls back. [`Treat`](crate::Treat) overrules it, and an operation that fails after
    /// a step is resumed instead.
    pub fn replay_failures(mut self, replay: bool) -> Self {
        self.http().wire.replays_failures = Some(replay);
        self
    }

    /// Which addresses are proxies whose `X-Forwarded-For` is believed, where keys are scoped by
    /// the client's address. None by default.
    pub fn trusted_proxies(
        mut self,
        is_trusted: impl Fn(IpAddr) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.http().trust.proxies = Some(Arc::new(is_trusted));
        self
    }

    /// Says that this service's `Authorization` headers are long-lived random API keys, one for each
    /// caller. The header is then the scope of a request that has no `scope` and no
    /// [`Principal`](crate::Principal).
    ///
    /// It does not fit tokens that are refreshed, passwords, or a gateway's own credential.
    pub fn scope_by_authorization(mut self) -> Self {
        self.http().trust.authorization = true;
        self
    }

    /// Says that callers whom nothing else names are anonymous, whatever headers they send. Their
    /// address is then their scope, and their cookies must be unchanged for a replay.
    pub fn scope_by_address(mut self) -> Self {
        self.http().trust.address = true;
        self
    }

    /// The header that is `true` on a replay. `Idempotent-Replay` by default.
    pub fn replay_header(mut self, name: HeaderName) -> Self {
        self.http().wire.style.replay_header = name;
        self
    }

    /// Replaces the rendering of errors. `Retry-After` is added where it applies and is missing.
    ///
    /// With [`replay_header`](Self::replay_header) and [`header`](Self::header), this fits any
    /// convention:
    ///
    /// ```
    /// # use {axum::{Json, http::HeaderName}, idem_runtime::{Idempotency, MemoryStore}};
    /// let idem = Idempotency::builder(MemoryStore::new())
    ///     .replay_header(HeaderName::from_static("x-idempotent-replay"))
    ///     .render_errors(|error| (error.status(), Json(serde_json::json!({ "error": error.code() }))))
    ///     .build();
    /// ```
    pub fn render_errors<R: IntoResponse>(
        mut self,
        render: impl Fn(&Error) -> R + Send + Sync + 'static,
    ) -> Self {
        self.http().wire.style.render = Arc::new(move |error| render(error).into_response());
        self
    }

    /// Renders errors for some requests, chosen by their head. `None` leaves an error to the usual
    /// rendering, a preset or [`render_errors`](Self::render_errors).
    ///
    /// ```
    /// use axum::response::Html;
    /// use idem_runtime::{Idempotency, MemoryStore};
    ///
    /// let idem = Idempotency::builder(MemoryStore::new())
    ///     .render_errors_with_head(|error, head| {
    ///         let wants_html = head.headers.get("accept")?.to_str().ok()?.contains("text/html");
    ///         wants_html.then(|| (error.status(), Html(format!("<p>{error}</p>"))))
    ///     })
    ///     .build();
    /// ```
    pub fn render_errors_with_head<R: IntoResponse>(
        mut self,
        render: impl Fn(&Error, &Parts) -> Option<R> + Send + Sync + 'static,
    ) -> Self {
        self.http().wire.render_with_head =
            Some(Arc::new(move |error, head| render(error, head).map(R::into_response)));
        self
    }

    /// Follows the IETF's draft-ietf-httpapi-idempotency-key-header.
    ///
    /// - Where a key is `required`, a missing one is 400.
    /// - Errors link to `documentation_url`, the page on which the service publishes its rules.
    /// - A retry gets the first outcome, success or error, unless `store_status` or
    ///   [`Treat`](crate::Treat) says otherwise. An error still rolls its transaction back.
    ///
    /// # Panics
    ///
    /// If `documentation_url` is not a URL.
    #[track_caller]
    pub fn ietf(mut self, documentation_url: &str) -> Self {
        self.http().wire.style = problem::ietf(documentation_url);
        self
    }

    /// Answers as Stripe's API does, so that its client libraries retry and raise correctly.
    ///
    /// That is its `error` object and statuses, `Idempotent-Replayed`, `Stripe-Should-Retry`, and
    /// [`across_routes`](Self::across_routes).
    ///
    /// Like Stripe, it replays failures: its clients retry a 500, which may have followed the effect.
    /// [`Treat`](crate::Treat) overrules that for one response, and
    /// [`replay_failures(false)`](Self::replay_failures) for all.
    ///
    /// ```
    /// use idem_runtime::{Idempotency, MemoryStore};
    ///
    /// let idem = Idempotency::builder(MemoryStore::new()).stripe().build();
    /// ```
    pub fn stripe(mut self) -> Self {
        self.http().wire.style = stripe::style();
        self.across_routes(true)
    }
}
