//! The retention policy, against an injected clock.
