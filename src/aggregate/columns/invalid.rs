//! What can be wrong with a query or a batch.

use std::fmt;

use super::data_type::Type;

/// What is wrong with a query or a batch of columns. Columns are numbered from zero.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Invalid {
    /// The query names a column that its input does not have.
    #[non_exhaustive]
    NoSuchColumn {
        /// The column number that the query gives.
        column: usize,
    },
    /// The query uses a column for something that its type cannot do, as in a sum of text.
    #[non_exhaustive]
    Unsupported {
        /// The column's number.
        column: usize,
        /// The column's type.
        found: Type,
        /// What the column is used for, such as `sum`.
        purpose: &'static str,
    },
    /// A batch has more or fewer columns than the query's input.
    #[non_exhaustive]
    ColumnCount {
        /// The number of columns in the query's input.
        expected: usize,
        /// The number of columns in the batch.
        found: usize,
    },
    /// A column is not as long as the first.
    #[non_exhaustive]
    Length {
        /// The column's number.
        column: usize,
        /// The number of rows in the first column.
        expected: usize,
        /// The number of rows in this column.
        found: usize,
    },
    /// A column does not have the type that the query gave it.
    #[non_exhaustive]
    Type {
        /// The column's number.
        column: usize,
        /// The type in the query.
        expected: Type,
        /// The type in the batch.
        found: Type,
    },
    /// A bitmap has fewer bits than its column has rows.
    #[non_exhaustive]
    Bitmap {
        /// The column's number.
        column: usize,
    },
    /// A column's offsets decrease, or its offsets or string views point outside their data.
    #[non_exhaustive]
    Offsets {
        /// The column's number.
        column: usize,
    },
    /// A dictionary column has a code that is not the index of a value in its dictionary.
    #[non_exhaustive]
    Codes {
        /// The column's number.
        column: usize,
    },
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoSuchColumn { column } => write!(f, "the input has no column {column}"),
            Self::Unsupported { column, found, purpose } => {
                write!(
                    f,
                    "column {column} has the type {found:?}, which cannot be used for {purpose}"
                )
            }
            Self::ColumnCount { expected, found } => {
                write!(f, "the batch has {found} columns, and should have {expected}")
            }
            Self::Length { column, expected, found } => {
                write!(f, "column {column} has {found} rows, and should have {expected}")
            }
            Self::Type { column, expected, found } => {
                write!(f, "column {column} has the type {found:?}, and should have {expected:?}")
            }
            Self::Bitmap { column } => write!(f, "column {column} has a bitmap that is too short"),
            Self::Offsets { column } => write!(
                f,
                "column {column} has offsets or views that go backwards or point outside their data"
            ),
            Self::Codes { column } => {
                write!(f, "column {column} has a code that is not in its dictionary")
            }
        }
    }
}

impl std::error::Error for Invalid {}
