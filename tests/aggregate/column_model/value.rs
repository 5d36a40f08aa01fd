//! One value of any type, which the model owns.

use std::sync::Arc;

use memctx::aggregate::columns::{Column, Scalar, Type};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Value {
    Null,
    Bool(bool),
    Int(i128),
    UInt(u128),
    /// The bits of an `f64`.
    Float(u64),
    Bytes(Arc<[u8]>),
    List(Vec<Value>),
}

impl Value {
    pub fn float(number: f64) -> Self {
        Self::Float(number.to_bits())
    }

    /// The integer of a type that has the lowest of `bits`.
    pub fn integer(data_type: &Type, bits: u128) -> Self {
        let (width, is_signed) = integer_kind(data_type).expect("the type is an integer");
        let unused = 128 - width;
        match is_signed {
            true => Self::Int((bits << unused) as i128 >> unused),
            false => Self::UInt(bits << unused >> unused),
        }
    }

    /// Copies a row of a column. An opaque column must hold a `Vec<Value>`.
    pub fn read(column: &Column<'_>, row: usize) -> Self {
        match column.get(row) {
            Scalar::Null => Self::Null,
            Scalar::Bool(value) => Self::Bool(value),
            Scalar::Int(number) => Self::Int(number),
            Scalar::UInt(number) => Self::UInt(number),
            Scalar::Float(number) => Self::float(number),
            Scalar::Bytes(bytes) => Self::Bytes(bytes.into()),
            Scalar::List(items) => Self::List(Self::read_all(&items)),
            _ => {
                let (values, rows) = column.as_opaque::<Vec<Self>>().expect("it holds values");
                values[rows][row].clone()
            }
        }
    }

    pub fn read_all(column: &Column<'_>) -> Vec<Self> {
        (0..column.len()).map(|row| Self::read(column, row)).collect()
    }

    /// A value of a type that is not NULL, for rows that the operator must not look at.
    pub fn junk(data_type: &Type) -> Self {
        match data_type {
            Type::Bool => Self::Bool(true),
            Type::F32 | Type::F64 => Self::float(f64::NAN),
            Type::Bytes => Self::Bytes(b"junk"[..].into()),
            Type::List(item_type) => Self::List(vec![Self::junk(item_type)]),
            Type::Opaque => Self::UInt(u128::MAX),
            _ => Self::integer(data_type, u128::MAX / 3),
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    /// The same value for all NaNs, whose bits Rust does not promise to keep.
    pub fn with_one_nan(&self) -> Self {
        match self {
            Self::Float(_) if self.as_f64().is_nan() => Self::float(f64::NAN),
            Self::List(items) => Self::List(items.iter().map(Self::with_one_nan).collect()),
            _ => self.clone(),
        }
    }

    /// The same value for all that are equal as keys.
    pub fn as_key(&self) -> Self {
        match self {
            Self::Float(_) if self.as_f64() == 0.0 => Self::float(0.0),
            _ => self.with_one_nan(),
        }
    }

    pub fn as_f64(&self) -> f64 {
        match *self {
            Self::Int(number) => number as f64,
            Self::UInt(number) => number as f64,
            Self::Float(bits) => f64::from_bits(bits),
            _ => panic!("{self:?} is not a number"),
        }
    }

    /// An integer in two's complement.
    pub fn as_bits(&self) -> u128 {
        match *self {
            Self::Int(number) => number as u128,
            Self::UInt(number) => number,
            _ => panic!("{self:?} is not an integer"),
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        if let Self::Bytes(bytes) = self { bytes } else { panic!("{self:?} is not a string") }
    }

    /// At least the bytes that an operator needs to keep the value.
    pub fn size(&self) -> usize {
        match self {
            Self::Bytes(bytes) => 4 + bytes.len(),
            _ => 17,
        }
    }
}

/// How many bits an integer type has, and whether it is signed.
pub fn integer_kind(data_type: &Type) -> Option<(u32, bool)> {
    let at = INTEGERS.iter().position(|integer| integer == data_type)?;
    Some((8 << (at / 2), at % 2 == 0))
}

/// From the narrowest to the widest, each signed type before the unsigned one.
pub const INTEGERS: &[Type] = {
    use Type::*;
    &[I8, U8, I16, U16, I32, U32, I64, U64, I128, U128]
};
