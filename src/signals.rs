//! How a process is asked to stop.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{oneshot, watch};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Asked {
    Nothing,
    /// SIGTERM: finish the work in hand.
    Leave,
    /// Ctrl-C, and the supervisor's end or, without one, a second SIGTERM.
    Stop,
}

pub(crate) struct Signals(watch::Receiver<Asked>);

impl Signals {
    /// A supervised process also stops when its standard input closes, which covers a supervisor that was killed.
    pub(crate) fn listen(supervised: bool) -> io::Result<Self> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let (input_closed, orphaned) = oneshot::channel();
        if supervised {
            std::thread::spawn(move || input_closed.send(io::copy(&mut io::stdin(), &mut io::sink())));
        }
        let (asked, receiver) = watch::channel(Asked::Nothing);
        tokio::spawn(async move {
            let terminated_twice = async |terminate: &mut Signal| {
                terminate.recv().await;
                asked.send_replace(Asked::Leave);
                // A service manager may signal a whole tree, so a supervised process can hear twice of one wish.
                while terminate.recv().await.is_some() && supervised {}
            };
            tokio::select! {
                () = terminated_twice(&mut terminate) => {}
                _ = interrupt.recv() => {}
                _ = orphaned, if supervised => {}
            }
            asked.send_replace(Asked::Stop);
        });
        Ok(Self(receiver))
    }

    /// Resolves once the process should take no new work.
    pub(crate) fn leave(&self) -> impl Future<Output = ()> + use<> {
        self.at_least(Asked::Leave)
    }

    /// Resolves once it should exit whatever it is doing.
    pub(crate) fn stop(&self) -> impl Future<Output = ()> + use<> {
        self.at_least(Asked::Stop)
    }

    fn at_least(&self, level: Asked) -> impl Future<Output = ()> + use<> {
        let mut asked = self.0.clone();
        async move { drop(asked.wait_for(|asked| *asked >= level).await) }
    }
}
