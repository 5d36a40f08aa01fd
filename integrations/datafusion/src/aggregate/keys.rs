//! Keys, and the byte strings that stand for values whose type the engine lacks.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayData, ArrayRef, AsArray};
use datafusion::arrow::datatypes::DataType;
use datafusion::arrow::row::{RowConverter, Rows, SortField};
use datafusion::common::Result;
use memctx::aggregate::columns::{Array, Type};

use super::layout;

/// Writes values of any types as one byte string for each row, in Arrow's row format.
#[derive(Debug)]
pub(super) struct Encoding {
    converter: RowConverter,
    types: Vec<DataType>,
}

impl Encoding {
    /// `None` if the format lacks one of the types.
    pub(super) fn new(types: Vec<DataType>) -> Option<Self> {
        let fields = types.iter().cloned().map(SortField::new).collect();
        Some(Self { converter: RowConverter::new(fields).ok()?, types })
    }

    pub(super) fn encode(&self, arrays: &[ArrayRef]) -> Result<Rows> {
        Ok(self.converter.convert_columns(&self.with_own_types(arrays)?)?)
    }

    pub(super) fn decode<'a>(&self, rows: impl Iterator<Item = &'a [u8]>) -> Result<Vec<ArrayRef>> {
        let parser = self.converter.parser();
        // The format gives a dictionary back as its values.
        self.with_own_types(&self.converter.convert_rows(rows.map(|row| parser.parse(row)))?)
    }

    fn with_own_types(&self, arrays: &[ArrayRef]) -> Result<Vec<ArrayRef>> {
        arrays.iter().zip(&self.types).map(|(array, to)| layout::cast(array, to)).collect()
    }
}

/// One column of the `GROUP BY`.
#[derive(Debug)]
pub(super) struct Key {
    data_type: DataType,
    /// Present if the engine has no type for the key, as for a struct or a list.
    encoding: Option<Encoding>,
}

impl Key {
    /// `None` if values of this type cannot be compared.
    pub(super) fn new(data_type: &DataType) -> Option<Self> {
        let encoding = match layout::flat_type(data_type) {
            Some(_) => None,
            None => Some(Encoding::new(vec![data_type.clone()])?),
        };
        Some(Self { data_type: data_type.clone(), encoding })
    }

    pub(super) fn engine_type(&self) -> Type {
        layout::bitwise_type(&self.data_type).unwrap_or(Type::Bytes)
    }

    /// The array that the engine groups by, for these values of the key.
    pub(super) fn encode(&self, values: &ArrayRef) -> Result<ArrayData> {
        // The two zeroes are one key. DataFusion 55 has only this name for the function that sees
        // to it.
        #[allow(deprecated)]
        let values = datafusion::common::utils::normalize_float_zero(values);
        let Some(encoding) = &self.encoding else { return Ok(values.to_data()) };
        Ok(encoding.encode(&[values])?.try_into_binary()?.into())
    }

    pub(super) fn decode(&self, keys: Array) -> Result<ArrayRef> {
        let Some(encoding) = &self.encoding else { return layout::to_arrow(keys, &self.data_type) };
        let rows = layout::to_arrow(keys, &DataType::LargeBinary)?;
        Ok(Arc::clone(&encoding.decode(rows.as_binary::<i64>().iter().flatten())?[0]))
    }
}
