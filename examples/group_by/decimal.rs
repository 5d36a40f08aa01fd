//! Exact decimal numbers of up to 38 digits, and an aggregate that sums them.

use std::{cmp::Ordering, fmt};

use memctx::{
    OutOfMemory,
    aggregate::{Aggregate, Error, Fixed, Sink},
    allocator_api2::alloc::Allocator,
};

/// How many more places than its sum an average has, at most.
const AVERAGE_PLACES: u8 = 16;
const MAX_PLACES: i32 = 200;

/// `units` divided by ten to the power of `places`.
#[derive(Clone, Copy)]
#[repr(Rust, packed(8))]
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
            .filter(|_| places <= MAX_PLACES)
            .map(|units| Self { units, places: places.max(0) as u8 })
            .ok_or(ParseError::TooManyDigits)
    }

    fn units_at(self, places: u8) -> Option<i128> {
        shift(self.units, u32::from(places - self.places))
    }

    fn checked_add(self, other: Self) -> Option<Self> {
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

impl PartialOrd for Decimal {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        let places = self.places.max(other.places);
        // A number that overflows with more places is the further from zero.
        Some(match (self.units_at(places), other.units_at(places)) {
            (Some(a), Some(b)) => a.cmp(&b),
            (None, _) => { self.units }.cmp(&0),
            (_, None) => 0.cmp(&{ other.units }),
        })
    }
}

impl PartialEq for Decimal {
    fn eq(&self, other: &Self) -> bool {
        self.partial_cmp(other) == Some(Ordering::Equal)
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

impl Fixed for Decimal {
    const SIZE: usize = <(i128, u8)>::SIZE;

    fn encode(&self, out: &mut impl FnMut(&[u8])) {
        (self.units, self.places).encode(out);
    }

    fn decode(bytes: &[u8]) -> Self {
        let (units, places) = Fixed::decode(bytes);
        Self { units, places }
    }
}

/// The sum of decimals, or `None` if it overflowed, and how many there were.
pub struct Total;

type SumAndCount = (Option<Decimal>, u64);
/// Units, places and count, for the many totals that are small.
type Short = (i32, u8, u8);

impl Total {
    fn add((sum, count): &mut SumAndCount, (more, more_count): SumAndCount) {
        *sum = sum.zip(more).and_then(|(sum, more)| sum.checked_add(more));
        *count += more_count;
    }

    fn write((sum, count): SumAndCount, out: &mut impl Sink) {
        let short =
            |sum: Decimal| Some((sum.units.try_into().ok()?, sum.places, count.try_into().ok()?));
        match sum.and_then::<Short, _>(short) {
            Some(short) => out.write_fixed(short),
            None => out.write_fixed((sum, count)),
        }
    }

    fn read(piece: &[u8]) -> SumAndCount {
        if piece.len() != Short::SIZE {
            return Fixed::decode(piece);
        }
        let (units, places, count) = Short::decode(piece);
        (Some(Decimal { units: units.into(), places }), count.into())
    }
}

impl Aggregate for Total {
    type Input<'r> = Decimal;
    type State<A: Allocator + Copy> = SumAndCount;
    type Output<'s> = SumAndCount;

    fn init<A: Allocator + Copy>(&self, _: A) -> Result<SumAndCount, OutOfMemory> {
        Ok((Some(0.into()), 0))
    }

    fn update<A: Allocator + Copy>(&self, total: &mut SumAndCount, value: Decimal) {
        Self::add(total, (Some(value), 1));
    }

    fn save<A: Allocator + Copy>(&self, total: &SumAndCount, out: &mut impl Sink) {
        Self::write(*total, out);
    }

    fn merge<A: Allocator + Copy>(&self, total: &mut SumAndCount, piece: &[u8]) {
        Self::add(total, Self::read(piece));
    }

    fn output<A: Allocator + Copy>(&self, total: &SumAndCount) -> Result<SumAndCount, Error> {
        Ok(*total)
    }

    fn has_save_input(&self) -> bool {
        true
    }

    fn save_input(&self, value: Decimal, out: &mut impl Sink) {
        Self::write((Some(value), 1), out);
    }
}
