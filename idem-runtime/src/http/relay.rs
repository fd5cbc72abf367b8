//! Bodies made from what was read out of another body.

use std::{
    collections::VecDeque,
    pin::Pin,
    task::{Context, Poll, ready},
};

use axum::{BoxError, body::Body, http::HeaderMap};
use bytes::Bytes;
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::sync::mpsc;

/// A whole body.
#[derive(Clone)]
pub(crate) struct Buffered {
    pub(crate) bytes: Bytes,
    pub(crate) trailers: Option<Box<HeaderMap>>,
}

impl From<Buffered> for Body {
    fn from(Buffered { bytes, trailers }: Buffered) -> Self {
        match trailers {
            None => bytes.into(),
            Some(trailers) => {
                resumed([Frame::data(bytes), Frame::trailers(*trailers)].into(), Body::empty())
            }
        }
    }
}

pub(super) enum Piece {
    Frame(Frame<Bytes>),
    /// The last piece: whatever is left of the body.
    Rest(Body),
}

pub(super) fn failing(error: impl Into<BoxError>) -> Body {
    // Not `Body::from_stream`, whose extra wrapper hides a length limit's error from axum.
    Body::new(StreamBody::new(futures_util::stream::iter([Err::<Frame<Bytes>, _>(error.into())])))
}

/// The frames that were read, and then the rest.
pub(super) fn resumed(read: VecDeque<Frame<Bytes>>, rest: Body) -> Body {
    let (sender, body) = channel();
    for piece in read.into_iter().map(Piece::Frame).chain([Piece::Rest(rest)]) {
        sender.send(piece).ok();
    }
    body
}

/// Unbounded, so that a slow client does not hold up the recording. The response limit bounds it.
pub(super) fn channel() -> (mpsc::UnboundedSender<Piece>, Body) {
    let (sender, pieces) = mpsc::unbounded_channel();
    (sender, Body::new(Relay { pieces, rest: None, has_sent_since_pause: false }))
}

struct Relay {
    pieces: mpsc::UnboundedReceiver<Piece>,
    rest: Option<Body>,
    has_sent_since_pause: bool,
}

impl http_body::Body for Relay {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        loop {
            if let Some(rest) = &mut self.rest {
                return Pin::new(rest).poll_frame(context);
            }
            match ready!(self.pieces.poll_recv(context)) {
                Some(Piece::Frame(frame)) => {
                    self.has_sent_since_pause = true;
                    return Poll::Ready(Some(Ok(frame)));
                }
                Some(Piece::Rest(rest)) => self.rest = Some(rest),
                None => self.rest = Some(failing("the response's stream panicked")),
            }
            // hyper drops what it has not flushed when a body fails, and it flushes on a pause.
            if std::mem::take(&mut self.has_sent_since_pause) {
                context.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
    }
}
