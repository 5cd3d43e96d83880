//! A deadline for what a client is doing, which costs no system call and no task.

use std::pin::Pin;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

/// A cancel that reaches a shard between two steps of a statement does nothing, so the timer goes off again.
const REPEAT: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Timer {
    /// When it was started, and when it next goes off.
    span: Option<(Instant, Instant)>,
    has_expired: bool,
    /// Kept between uses, since moving a deadline later is much cheaper than making one.
    sleep: Option<Pin<Box<Sleep>>>,
}

impl Timer {
    /// Does nothing if it is running already.
    #[inline]
    pub fn start(&mut self, limit: Option<Duration>) {
        if let (Some(limit), None) = (limit, self.span) {
            let now = Instant::now();
            self.span = Some((now, now + limit));
        }
    }

    /// Returns whether it went off.
    #[inline]
    pub fn stop(&mut self) -> bool {
        self.span = None;
        std::mem::take(&mut self.has_expired)
    }

    /// `None` unless it is running.
    #[inline]
    pub fn elapsed(&self) -> Option<Duration> {
        self.span.map(|(started, _)| started.elapsed())
    }

    /// Whether it goes off now. If not, the task is woken when it does.
    #[inline]
    pub fn poll_expired(&mut self, cx: &mut Context<'_>) -> bool {
        let Some((_, deadline)) = &mut self.span else { return false };
        let sleep = self.sleep.get_or_insert_with(|| Box::pin(sleep_until(*deadline)));
        let mut expires = false;
        loop {
            if sleep.deadline() != *deadline {
                sleep.as_mut().reset(*deadline);
            }
            if sleep.as_mut().poll(cx).is_pending() {
                self.has_expired |= expires;
                return expires;
            }
            (*deadline, expires) = (Instant::now() + REPEAT, true);
        }
    }
}
