//! The name of a context or an account.

use std::{borrow::Cow, ops::Deref, sync::Arc};

use crate::meter;

/// A name that can be cloned into an error without allocating.
#[derive(Clone)]
pub(crate) enum Name {
    Static(&'static str),
    // `Arc<String>` is a thin pointer, unlike `Arc<str>`, which keeps the enum to two words.
    Owned(Arc<String>),
}

impl Name {
    #[inline]
    pub(crate) fn new(name: impl Into<Cow<'static, str>>) -> Self {
        match name.into() {
            Cow::Borrowed(name) => Self::Static(name),
            Cow::Owned(name) => Self::Owned(meter::pause(|| Arc::new(name))),
        }
    }
}

impl Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        match self {
            Self::Static(name) => name,
            Self::Owned(name) => name,
        }
    }
}
