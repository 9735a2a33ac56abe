//! The signals that a wrapper process forwards to its child.

use std::io;

use futures::future::select_all;
use rustix::process::Signal;
use tokio::signal::unix::{self, SignalKind};

const FORWARDED_SIGNALS: [Signal; 7] =
    [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2, Signal::WINCH];

pub struct SignalListener(Vec<(Signal, unix::Signal)>);

impl SignalListener {
    /// Installs handlers for `FORWARDED_SIGNALS`, which then no longer terminate this process. Under `nohup`, SIGHUP
    /// stays ignored in this process and its children.
    pub fn install() -> io::Result<Self> {
        let ignored_mask =
            procfs::process::Process::myself().and_then(|process| process.status()).map_or(0, |status| status.sigign);
        let handled_signals =
            FORWARDED_SIGNALS.into_iter().filter(|signal| *signal != Signal::HUP || ignored_mask & 1 == 0);
        let streams = handled_signals.map(|signal| Ok((signal, unix::signal(SignalKind::from_raw(signal.as_raw()))?)));
        streams.collect::<io::Result<_>>().map(Self)
    }

    pub async fn next(&mut self) -> Signal {
        let receivers = self.0.iter_mut().map(|(signal, stream)| {
            Box::pin(async move {
                stream.recv().await;
                *signal
            })
        });
        select_all(receivers).await.0
    }
}
