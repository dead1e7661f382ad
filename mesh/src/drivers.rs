//! Runs quinn's tasks so that a timer wakes one thread.
//!
//! After each timer, a link's task wakes itself to send what has become due. tokio takes that for a busy task that
//! yields, and rouses another thread to steal it. Here the task is polled once more on the spot instead.

use std::future::poll_fn;
use std::io;
use std::net::UdpSocket;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Instant;

use quinn::{AsyncTimer, AsyncUdpSocket, Runtime, TokioRuntime};

/// A task that is still awake after this many really is busy, and yields.
const POLLS_IN_A_ROW: usize = 2;

const ASLEEP: u8 = 0;
const RUNNING: u8 = 1;
const WOKEN: u8 = 2;

type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

#[derive(Debug)]
pub(crate) struct Drivers;

impl Runtime for Drivers {
    fn spawn(&self, task: Task) {
        tokio::spawn(drive(task));
    }

    fn new_timer(&self, deadline: Instant) -> Pin<Box<dyn AsyncTimer>> {
        TokioRuntime.new_timer(deadline)
    }

    fn wrap_udp_socket(&self, socket: UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        TokioRuntime.wrap_udp_socket(socket)
    }
}

/// Passes a wake-up on to tokio only if the task is asleep.
struct Bell {
    state: AtomicU8,
    /// A tokio task keeps one waker for life.
    tokio: Waker,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(WOKEN, Ordering::AcqRel) == ASLEEP {
            self.tokio.wake_by_ref();
        }
    }
}

async fn drive(mut task: Task) {
    let tokio = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
    let bell = Arc::new(Bell { state: AtomicU8::new(WOKEN), tokio });
    let waker = Waker::from(Arc::clone(&bell));
    poll_fn(|_| {
        for _ in 0..POLLS_IN_A_ROW {
            // A swap, so that the poll sees whatever the wake-ups so far were about.
            bell.state.swap(RUNNING, Ordering::AcqRel);
            let poll = task.as_mut().poll(&mut Context::from_waker(&waker));
            if poll.is_ready()
                || bell.state.compare_exchange(RUNNING, ASLEEP, Ordering::AcqRel, Ordering::Acquire).is_ok()
            {
                return poll;
            }
        }
        bell.tokio.wake_by_ref();
        Poll::Pending
    })
    .await;
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::sync::atomic::AtomicUsize;
    use std::sync::mpsc;

    use super::*;

    #[derive(Default)]
    struct Count(AtomicUsize);

    impl Wake for Count {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Drives a task that wakes itself so many times, and then wakes it from outside. Gives its polls, and how often
    /// tokio was woken before and after that.
    fn wake_ups(mut own: usize) -> [usize; 3] {
        let ((polled, wakers), count) = (mpsc::channel(), Arc::new(Count::default()));
        let task = poll_fn(move |context| {
            polled.send(context.waker().clone()).unwrap();
            if own > 0 {
                own -= 1;
                context.waker().wake_by_ref();
            }
            Poll::Pending
        });
        let tokio = Waker::from(Arc::clone(&count));
        assert!(pin!(drive(Box::pin(task))).poll(&mut Context::from_waker(&tokio)).is_pending());
        let before = count.0.load(Ordering::Relaxed);
        [wakers.try_iter().map(Waker::wake).count(), before, count.0.load(Ordering::Relaxed)]
    }

    #[test]
    fn only_a_busy_task_yields_and_no_wake_up_is_lost() {
        assert_eq!([0, 1, 100].map(wake_ups), [[1, 0, 1], [2, 0, 1], [POLLS_IN_A_ROW, 1, 1]]);
    }
}
