//! The standard traits of a string. Comparing, hashing and formatting behave as they do for `str`.
#![forbid(unsafe_code)]

use std::{
    borrow::Borrow,
    cmp::Ordering,
    fmt,
    hash::{Hash, Hasher},
    ops::{AddAssign, Deref, DerefMut},
};

use allocator_api2::alloc::Allocator;

use super::String;
use crate::account::or_panic;

impl<A: Allocator> fmt::Write for String<A> {
    #[inline]
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.try_push_str(text).map_err(|_| fmt::Error)
    }

    #[inline]
    fn write_char(&mut self, character: char) -> fmt::Result {
        self.try_push(character).map_err(|_| fmt::Error)
    }
}

impl<A: Allocator + Clone> Clone for String<A> {
    #[track_caller]
    fn clone(&self) -> Self {
        or_panic(self.try_clone())
    }
}

impl<A: Allocator> Extend<char> for String<A> {
    #[inline]
    #[track_caller]
    fn extend<I: IntoIterator<Item = char>>(&mut self, items: I) {
        or_panic(self.try_extend(items));
    }
}

impl<'a, A: Allocator> Extend<&'a str> for String<A> {
    #[inline]
    #[track_caller]
    fn extend<I: IntoIterator<Item = &'a str>>(&mut self, items: I) {
        or_panic(self.try_extend(items));
    }
}

impl<A: Allocator> AddAssign<&str> for String<A> {
    #[inline]
    #[track_caller]
    fn add_assign(&mut self, text: &str) {
        self.push_str(text);
    }
}

impl<A: Allocator> Deref for String<A> {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        self.as_str()
    }
}

impl<A: Allocator> DerefMut for String<A> {
    #[inline]
    fn deref_mut(&mut self) -> &mut str {
        self.as_mut_str()
    }
}

impl<A: Allocator> AsRef<str> for String<A> {
    #[inline]
    fn as_ref(&self) -> &str {
        self
    }
}

impl<A: Allocator> AsRef<[u8]> for String<A> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl<A: Allocator> Borrow<str> for String<A> {
    #[inline]
    fn borrow(&self) -> &str {
        self
    }
}

impl<A: Allocator> fmt::Display for String<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.as_str(), f)
    }
}

impl<A: Allocator> fmt::Debug for String<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.as_str(), f)
    }
}

impl<A: Allocator> Hash for String<A> {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.as_str().hash(hasher);
    }
}

impl<A: Allocator, B: Allocator> PartialEq<String<B>> for String<A> {
    #[inline]
    fn eq(&self, other: &String<B>) -> bool {
        self.as_str() == other.as_str()
    }
}

impl<A: Allocator> Eq for String<A> {}

impl<A: Allocator, B: Allocator> PartialOrd<String<B>> for String<A> {
    #[inline]
    fn partial_cmp(&self, other: &String<B>) -> Option<Ordering> {
        Some(self.as_str().cmp(other.as_str()))
    }
}

impl<A: Allocator> Ord for String<A> {
    #[inline]
    fn cmp(&self, other: &Self) -> Ordering {
        self.as_str().cmp(other.as_str())
    }
}

// The standard string types can be compared with a `String` for equality, but not for order. Each
// of them has exactly one `PartialOrd` implementation. A second would break type inference, as in
// `text < other.into()`, in every crate that links this one.
macro_rules! equal_both_ways {
    ($($text:ty),*) => {$(
        impl<A: Allocator> PartialEq<$text> for String<A> {
            #[inline]
            fn eq(&self, other: &$text) -> bool {
                self.as_bytes() == other.as_bytes()
            }
        }

        impl<A: Allocator> PartialEq<String<A>> for $text {
            #[inline]
            fn eq(&self, other: &String<A>) -> bool {
                self.as_bytes() == other.as_bytes()
            }
        }
    )*};
}

equal_both_ways!(str, &str, std::string::String);

#[cfg(feature = "serde")]
impl<A: Allocator> serde::Serialize for String<A> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }
}
