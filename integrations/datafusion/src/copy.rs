//! Copies of arrays that keep as little as possible of the originals alive.

use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, AsArray, make_array};
use datafusion::arrow::datatypes::DataType;
use datafusion::common::scalar::copy_array_data;

/// String views share their text with the array that they were taken from. This gives them their
/// own.
pub(crate) fn without_unused_text(array: ArrayRef) -> ArrayRef {
    match array.data_type() {
        DataType::Utf8View => Arc::new(array.as_string_view().gc()),
        DataType::BinaryView => Arc::new(array.as_binary_view().gc()),
        _ => array,
    }
}

/// Copies all but the values of dictionaries, and the text of views inside nested types.
pub(crate) fn deep(array: &ArrayRef) -> ArrayRef {
    without_unused_text(make_array(copy_array_data(&array.to_data())))
}
