//! Exact decimal numbers of up to 38 digits.

use std::{fmt, io::Write, iter};

/// How many more places than its sum an average has, at most.
const AVERAGE_PLACES: u8 = 16;
const MAX_PLACES: u8 = 200;

/// `units` divided by ten to the power of `places`.
///
/// It has no padding, since each group holds one and more groups then fit in the memory limit.
#[derive(Clone, Copy)]
#[repr(Rust, packed)]
pub struct Decimal {
    units: i128,
    places: u8,
}

pub enum ParseError {
    NotANumber,
    TooManyDigits,
}

impl Decimal {
    /// Reads the likes of `-12.50`, `.5` and `1e3`, with `point` for the decimal point.
    pub fn parse(text: &[u8], point: u8) -> Result<Self, ParseError> {
        let (digits, exponent) = split_at_first(text, |byte| matches!(byte, b'e' | b'E'));
        let exponent = match exponent {
            Some(text) => str::from_utf8(text).ok().and_then(|text| text.parse::<i128>().ok()),
            None => Some(0),
        };
        let (sign, digits) = match digits {
            // A hyphen, or Unicode's minus sign.
            [b'-', digits @ ..] | [0xe2, 0x88, 0x92, digits @ ..] => (-1, digits),
            [b'+', digits @ ..] | digits => (1, digits),
        };
        let (whole, fraction) = split_at_first(digits, |byte| byte == point);
        let fraction = fraction.unwrap_or_default();
        let mut digits = whole.iter().chain(fraction);
        let is_number = whole.len() + fraction.len() > 0 && digits.clone().all(u8::is_ascii_digit);
        let exponent = exponent.filter(|_| is_number).ok_or(ParseError::NotANumber)?;
        let exponent = i16::try_from(exponent).map_err(|_| ParseError::TooManyDigits)?;

        let places = fraction.len() as i32 - i32::from(exponent);
        digits
            .try_fold(0i128, |n, digit| {
                n.checked_mul(10)?.checked_add(sign * i128::from(digit - b'0'))
            })
            .and_then(|units| shift(units, places.min(0).unsigned_abs()))
            .filter(|_| places <= MAX_PLACES.into())
            .map(|units| Self { units, places: places.max(0) as u8 })
            .ok_or(ParseError::TooManyDigits)
    }

    /// Gives the places, and then the units in as few bytes as hold them, highest first. Most
    /// numbers take two to four bytes, which keeps spill files small.
    pub fn pack(self, buffer: &mut [u8; 17]) -> &[u8] {
        let units = self.units;
        let sign_bits = if units < 0 { units.leading_ones() } else { units.leading_zeros() };
        let start = (sign_bits as usize - 1) / 8;
        buffer[1..].copy_from_slice(&units.to_be_bytes());
        buffer[start] = self.places;
        &buffer[start..]
    }

    /// Reads what [`pack`](Self::pack) gave. Returns `None` if there are too few bytes.
    pub fn unpack(bytes: &[u8]) -> Option<Self> {
        let [places, highest, ref rest @ ..] = *bytes else { return None };
        let highest = i128::from(highest.cast_signed());
        let units = rest.iter().fold(highest, |units, &byte| units << 8 | i128::from(byte));
        Some(Self { units, places })
    }

    /// Gives a sort key: bytes that compare as the numbers do, and by `rank` if those are equal.
    ///
    /// The key has a byte for the sign, one for the power of ten, the digits without trailing
    /// zeroes, and a zero byte. These are inverted for a negative number. The rank and the places follow.
    pub fn sort_key(self, rank: u64, key: &mut Vec<u8>) -> &[u8] {
        let units = self.units;
        key.clear();
        key.extend([u8::MAX, 0]);
        if units != 0 {
            write!(key, "{}", units.unsigned_abs()).expect("a vector takes any bytes");
            key[1] = (key.len() - 2) as u8 + (MAX_PLACES - self.places);
            while key.pop_if(|digit| *digit == b'0').is_some() {}
        }
        key.push(0);
        if units < 0 {
            key.iter_mut().for_each(|byte| *byte = !*byte);
        }
        key.extend(rank.to_be_bytes());
        key.push(self.places);
        key
    }

    /// Reads what [`sort_key`](Self::sort_key) gave.
    pub fn from_sort_key(key: &[u8]) -> Self {
        let (sign, inverted) = if key[0] == 0 { (-1, u8::MAX) } else { (1, 0) };
        let (digits, places) = (&key[2..key.len() - size_of::<u64>() - 2], key[key.len() - 1]);
        let len = (key[1] ^ inverted).saturating_sub(MAX_PLACES - places);
        let digits = digits.iter().map(|digit| (digit ^ inverted) - b'0').chain(iter::repeat(0));
        let units = digits.take(len.into()).fold(0, |n, digit| n * 10 + sign * i128::from(digit));
        Self { units, places }
    }

    fn units_at(self, places: u8) -> Option<i128> {
        shift(self.units, u32::from(places - self.places))
    }

    pub fn checked_add(self, other: Self) -> Option<Self> {
        let places = self.places.max(other.places);
        Some(Self { units: self.units_at(places)?.checked_add(other.units_at(places)?)?, places })
    }

    /// Divides, to as few places as are exact, or else rounds half away from zero.
    pub fn divide(self, count: u64) -> Self {
        let count = i128::from(count);
        let (mut units, mut rest, mut places) =
            (self.units / count, self.units % count, self.places);
        while rest != 0 && places < self.places + AVERAGE_PLACES && units.abs() < i128::MAX / 100 {
            (units, rest, places) = (units * 10 + rest * 10 / count, rest * 10 % count, places + 1);
        }
        Self { units: units + 2 * rest / count, places }
    }
}

fn split_at_first(text: &[u8], is_mark: impl Fn(u8) -> bool) -> (&[u8], Option<&[u8]>) {
    match text.iter().position(|&byte| is_mark(byte)) {
        Some(at) => (&text[..at], Some(&text[at + 1..])),
        None => (text, None),
    }
}

fn shift(units: i128, places: u32) -> Option<i128> {
    (0..places).try_fold(units, |units, _| units.checked_mul(10))
}

impl From<u64> for Decimal {
    fn from(count: u64) -> Self {
        Self { units: count.into(), places: 0 }
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (units, places) = (self.units, usize::from(self.places));
        let (sign, magnitude) = (if units < 0 { "-" } else { "" }, units.unsigned_abs());
        match 10u128.checked_pow(self.places.into()) {
            Some(1) => write!(f, "{units}"),
            Some(one) => write!(f, "{sign}{}.{:0places$}", magnitude / one, magnitude % one),
            None => write!(f, "{sign}0.{magnitude:0places$}"),
        }
    }
}
