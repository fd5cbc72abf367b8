//! Background tasks, deadlines and pauses.

use std::{future::poll_fn, pin::Pin, task::Poll, time::Duration};

use tokio::{runtime::Handle, time::Instant};

/// Spawns if there is a runtime. A destructor may run without one, and must not panic then.
pub(crate) fn spawn(task: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(task);
    }
}

/// A timeout that reads no clock and sets no timer for a future that is ready at once.
pub(crate) async fn within<F: Future + Unpin>(
    deadline: impl FnOnce() -> Instant,
    mut future: F,
) -> Option<F::Output> {
    match if_ready(&mut future).await {
        // Boxed, so that the timer does not enlarge every future that may need one.
        None => Box::pin(tokio::time::timeout_at(deadline(), future)).await.ok(),
        ready => ready,
    }
}

/// Polls `future` once.
pub(crate) fn if_ready<F: Future + Unpin>(
    future: &mut F,
) -> impl Future<Output = Option<F::Output>> {
    poll_fn(|context| match Pin::new(&mut *future).poll(context) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => Poll::Ready(None),
    })
}

/// Lets whatever is polled beside the caller have a turn first.
pub(crate) async fn yield_once() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// Up to a quarter longer, so that instances do not keep in step.
pub(crate) fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(rand::random_range(1.0..1.25))
}

/// Pauses that double up to a limit.
pub(crate) struct Backoff {
    next: Duration,
    longest: Duration,
}

impl Backoff {
    pub(crate) const fn from_millis(first: u64, longest: u64) -> Self {
        Self { next: Duration::from_millis(first), longest: Duration::from_millis(longest) }
    }

    pub(crate) fn pause(&mut self) -> Duration {
        let pause = self.next;
        self.next = (pause * 2).min(self.longest);
        pause
    }
}
