//! Decimal numbers of up to 38 digits. They are exact unless a fraction needs more.

use std::{fmt, iter};

/// The digits that an `i128` and a `u64` always hold.
const DIGITS: i32 = 38;
const U64_DIGITS: usize = 19;

/// The largest exponent that a number may be written with. A 64-bit float's is at most 324.
const MAX_EXPONENT: i32 = 999;

/// The most places that a number may have, with its exponent counted in.
const MAX_PLACES: i32 = 2 * MAX_EXPONENT;

/// A number with more places than this is printed with an exponent.
const MAX_PRINTED_PLACES: i16 = 200;

/// How many more places than its sum an average has, at most.
const AVERAGE_PLACES: i16 = 16;

/// The bytes of a packed number: two for the places, and at most 16 for the units.
pub const PACKED_BYTES: usize = 18;

/// `units` divided by ten to the power of `places`. The places of `1e300` are negative.
#[derive(Clone, Copy)]
pub struct Decimal {
    units: i128,
    places: i16,
    is_rounded: bool,
}

pub enum ParseError {
    NotANumber,
    TooManyDigits,
}

impl Decimal {
    /// Reads the likes of `-12.50`, `.5` and `1e3`, with `point` for the decimal point.
    #[inline]
    pub fn parse(text: &[u8], point: u8) -> Result<Self, ParseError> {
        let (sign, text) = match text {
            // A hyphen, or Unicode's minus sign.
            [b'-', rest @ ..] | [0xe2, 0x88, 0x92, rest @ ..] => (-1, rest),
            [b'+', rest @ ..] | rest => (1, rest),
        };
        let (whole, rest) = split_digits(text);
        let (fraction, rest) = rest.strip_prefix(&[point]).map_or((&[][..], rest), split_digits);
        // Nearly every number is short and has no exponent, and needs no check for overflow.
        if rest.is_empty() && (1..=U64_DIGITS).contains(&(whole.len() + fraction.len())) {
            let append = |units: u64, digit: &u8| units * 10 + u64::from(digit - b'0');
            let units = fraction.iter().fold(whole.iter().fold(0, append), append);
            let (units, places) = (sign * i128::from(units), fraction.len() as i16);
            return Ok(Self { units, places, is_rounded: false });
        }
        Self::from_digits(sign, whole, fraction, rest)
    }

    /// Makes a number of the digits before and after its point, and of the text that follows them.
    #[inline(never)]
    fn from_digits(
        sign: i128,
        whole: &[u8],
        fraction: &[u8],
        rest: &[u8],
    ) -> Result<Self, ParseError> {
        let exponent = match rest {
            _ if whole.is_empty() && fraction.is_empty() => None,
            [] => Some(0),
            [b'e' | b'E', text @ ..] => {
                str::from_utf8(text).ok().and_then(|text| text.parse().ok())
            }
            _ => None,
        };
        let exponent: i128 = exponent.ok_or(ParseError::NotANumber)?;

        let append = |units: i128, digit: &u8| {
            units.checked_mul(10)?.checked_add(sign * i128::from(digit - b'0'))
        };
        let mut units = whole.iter().try_fold(0, append).ok_or(ParseError::TooManyDigits)?;
        let kept = fraction
            .iter()
            .take_while(|digit| append(units, digit).map(|more| units = more).is_some());
        let dropped = &fraction[kept.count()..];
        if dropped.first().is_some_and(|&digit| digit >= b'5') {
            units = units.saturating_add(sign);
        }
        let places = ((fraction.len() - dropped.len()) as i128).saturating_sub(exponent);
        if exponent.unsigned_abs() > MAX_EXPONENT as u128 || places > MAX_PLACES.into() {
            return Err(ParseError::TooManyDigits);
        }
        let is_rounded = dropped.iter().any(|&digit| digit != b'0');
        Ok(Self { units, places: places as i16, is_rounded })
    }

    /// Whether digits were lost in reading this number, or in adding it up.
    pub fn is_rounded(self) -> bool {
        self.is_rounded
    }

    /// Whether a sum that includes this number could overflow, given fewer than 2^63 rows.
    pub fn is_huge(self) -> bool {
        self.places < 0 || u64::try_from(self.units.unsigned_abs()).is_err()
    }

    /// The units, and the places with the mark of rounding as their lowest bit.
    pub fn to_parts(self) -> (i128, i16) {
        (self.units, self.places << 1 | i16::from(self.is_rounded))
    }

    pub fn from_parts(units: i128, scale: i16) -> Self {
        Self { units, places: scale >> 1, is_rounded: scale & 1 == 1 }
    }

    /// Gives the places and the mark of rounding, and then the units in as few bytes as hold them,
    /// highest first. Most numbers take three to five bytes, which keeps spill files small.
    pub fn pack(self, buffer: &mut [u8; PACKED_BYTES]) -> &[u8] {
        let (units, scale) = self.to_parts();
        let sign_bits = if units < 0 { units.leading_ones() } else { units.leading_zeros() };
        let start = (sign_bits as usize - 1) / 8;
        buffer[2..].copy_from_slice(&units.to_be_bytes());
        buffer[start..start + 2].copy_from_slice(&scale.to_be_bytes());
        &buffer[start..]
    }

    /// Reads what [`pack`](Self::pack) gave. Returns `None` if there are too few bytes.
    #[inline]
    pub fn unpack(bytes: &[u8]) -> Option<Self> {
        let [high, low, highest, ref rest @ ..] = *bytes else { return None };
        let highest = i128::from(highest.cast_signed());
        let units = rest.iter().fold(highest, |units, &byte| units << 8 | i128::from(byte));
        Some(Self::from_parts(units, i16::from_be_bytes([high, low])))
    }

    /// Appends a sort key: bytes that compare as the numbers do, and by `rank` if those are equal.
    ///
    /// The key has two bytes for the sign and the power of ten, the digits without trailing zeroes,
    /// and a zero byte. These are inverted for a negative number. The rank and the places follow.
    pub fn write_sort_key(self, rank: u64, key: &mut Vec<u8>) {
        let (units, start) = (self.units, key.len());
        key.extend(ZERO_POWER.to_be_bytes());
        if units != 0 {
            key.extend_from_slice(itoa::Buffer::new().format(units.unsigned_abs()).as_bytes());
            let power =
                ((key.len() - start - 2) as u16 + POWER_BIAS).wrapping_sub_signed(self.places);
            key[start..start + 2].copy_from_slice(&power.to_be_bytes());
            while key.pop_if(|digit| *digit == b'0').is_some() {}
        }
        key.push(0);
        if units < 0 {
            key[start..].iter_mut().for_each(|byte| *byte = !*byte);
        }
        key.extend(rank.to_be_bytes());
        key.extend(self.places.to_be_bytes());
    }

    /// Reads what [`write_sort_key`](Self::write_sort_key) appended.
    pub fn from_sort_key(key: &[u8]) -> Self {
        let [high, low, ref middle @ .., places_high, places_low] = *key else {
            unreachable!("a sort key has a power and places");
        };
        let places = i16::from_be_bytes([places_high, places_low]);
        let is_negative = u16::from_be_bytes([high, low]) < ZERO_POWER;
        let (sign, inverted) = if is_negative { (-1, u8::MAX) } else { (1, 0) };
        let power = u16::from_be_bytes([high ^ inverted, low ^ inverted]);
        let len = power.wrapping_add_signed(places).saturating_sub(POWER_BIAS);
        let digits = &middle[..middle.len() - size_of::<u64>() - 1];
        let digits = digits.iter().map(|digit| (digit ^ inverted) - b'0').chain(iter::repeat(0));
        let units = digits.take(len.into()).fold(0, |n, digit| n * 10 + sign * i128::from(digit));
        Self { units, places, is_rounded: false }
    }

    /// Adds, and rounds away the last places if the sum needs more than 38 digits. Returns `None`
    /// if that would lose whole digits, unless one of the numbers was written without them.
    #[inline]
    pub fn checked_add(self, other: Self) -> Option<Self> {
        match self.units.checked_add(other.units) {
            Some(units) if self.places == other.places => {
                Some(Self { units, is_rounded: self.is_rounded || other.is_rounded, ..self })
            }
            _ => self.add_with_common_places(other),
        }
    }

    #[inline(never)]
    fn add_with_common_places(self, other: Self) -> Option<Self> {
        let add_at = |places| {
            let (a, b) = (self.with_places(places)?, other.with_places(places)?);
            let is_rounded = a.is_rounded || b.is_rounded;
            Some(Self { units: a.units.checked_add(b.units)?, places, is_rounded })
        };
        let exact = self.places.max(other.places);
        add_at(exact).or_else(|| {
            let most = exact.min(self.most_places()).min(other.most_places());
            (self.places.min(other.places).min(0)..=most).rev().find_map(add_at)
        })
    }

    /// The most places that the number could be given, or one more.
    fn most_places(self) -> i16 {
        let magnitude = self.units.unsigned_abs().checked_ilog10();
        magnitude.map_or(i16::MAX, |magnitude| self.places + (DIGITS - magnitude as i32) as i16)
    }

    /// The number with other places, rounded half away from zero. `None` if it does not fit.
    fn with_places(self, places: i16) -> Option<Self> {
        let Self { units, is_rounded, .. } = self;
        if places == self.places || units == 0 {
            return Some(Self { places, ..self });
        }
        let factor = 10i128.checked_pow(places.abs_diff(self.places).into());
        if places > self.places {
            return Some(Self { units: units.checked_mul(factor?)?, places, is_rounded });
        }
        let (quotient, rest) = factor.map_or((0, units), |factor| (units / factor, units % factor));
        let carry = factor.map_or(0, |factor| rest / (factor / 2));
        Some(Self { units: quotient + carry, places, is_rounded: is_rounded || rest != 0 })
    }

    /// Divides, to as few places as are exact, or else rounds half away from zero.
    pub fn divide(self, count: u64) -> Self {
        let (count, most_places) = (i128::from(count), self.places.max(0) + AVERAGE_PLACES);
        let (mut units, mut rest, mut places) =
            (self.units / count, self.units % count, self.places);
        while rest != 0 && places < most_places && units.abs() < i128::MAX / 100 {
            (units, rest, places) = (units * 10 + rest * 10 / count, rest * 10 % count, places + 1);
        }
        Self { units: units + 2 * rest / count, places, ..self }
    }
}

/// The first two bytes of the sort key of zero. Those of positive numbers are greater, and the
/// inverted ones of negative numbers are less.
const ZERO_POWER: u16 = 0x8000;

/// What is added to a power of ten in a sort key, so that the least is still above [`ZERO_POWER`].
const POWER_BIAS: u16 = ZERO_POWER + MAX_PLACES as u16;

#[inline]
fn split_digits(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().take_while(|byte| byte.is_ascii_digit()).count())
}

impl From<u64> for Decimal {
    fn from(count: u64) -> Self {
        Self { units: count.into(), places: 0, is_rounded: false }
    }
}

impl fmt::Display for Decimal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let whole = if self.places < 0 { self.with_places(0) } else { None };
        let Self { mut units, mut places, is_rounded } = whole.unwrap_or(*self);
        // The trailing zeroes of a rounded number were not in the input.
        while is_rounded && places > 0 && units % 10 == 0 {
            (units, places) = (units / 10, places - 1);
        }
        if !(0..=MAX_PRINTED_PLACES).contains(&places) {
            let scientific = format!("{units:e}");
            let (digits, power) = scientific.split_once('e').ok_or(fmt::Error)?;
            return write!(
                f,
                "{digits}e{}",
                power.parse::<i16>().map_err(|_| fmt::Error)? - places
            );
        }
        let (sign, magnitude) = (if units < 0 { "-" } else { "" }, units.unsigned_abs());
        let width = places as usize;
        match 10u128.checked_pow(places as u32) {
            Some(1) => write!(f, "{units}"),
            Some(one) => write!(f, "{sign}{}.{:0width$}", magnitude / one, magnitude % one),
            None => write!(f, "{sign}0.{magnitude:0width$}"),
        }
    }
}
