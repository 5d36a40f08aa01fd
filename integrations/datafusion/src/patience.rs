//! How long an operator waits for memory that others hold.

use std::time::Duration;

/// Holders that have freed nothing in this time are probably waiting too, or have been paused.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// How long a holder that has been asked for memory gets to answer, before anything else is tried.
pub(crate) const TICK: Duration = Duration::from_millis(50);

/// The time that an operator has waited since it last got further.
#[derive(Default)]
pub(crate) struct Patience {
    waited: Duration,
}

impl Patience {
    /// Counts a wait that is about to begin. False if it is time to give up instead.
    pub(crate) fn allows(&mut self, wait: Duration) -> bool {
        self.waited += wait;
        self.waited <= LONGEST_WAIT
    }

    /// How long to pause before the next try, or `None` if it is time to give up. The pauses grow.
    pub(crate) fn next_pause(&mut self) -> Option<Duration> {
        let pause = self.waited.clamp(Duration::from_millis(1), TICK);
        self.allows(pause).then_some(pause)
    }
}
