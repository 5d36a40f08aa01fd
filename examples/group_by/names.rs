//! Matching the column names on the command line with the cells of a header.

use super::records::Record;

/// The columns that the options name.
pub struct Names<'a> {
    /// Each `--by`, which is one name or several with commas between them.
    pub keys: &'a [String],
    /// The column of each aggregate that has one.
    pub values: Vec<&'a str>,
}

impl Names<'_> {
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.values.is_empty()
    }

    /// The name of each key column.
    pub fn keys_in(&self, header: &Record) -> Vec<String> {
        self.keys.iter().flat_map(|list| split(list, header)).collect()
    }

    /// How many of the columns `header` lacks.
    pub fn missing_from(&self, header: &Record) -> usize {
        let keys = self.keys_in(header);
        let names = keys.iter().map(String::as_str).chain(self.values.iter().copied());
        names.filter(|name| columns_called(name, header).is_empty()).count()
    }
}

/// Splits a list at its commas, except where only pieces joined together name a column.
fn split(list: &str, header: &Record) -> Vec<String> {
    let pieces: Vec<_> = list.split(',').collect();
    // `splits[start]` is the best split of `pieces[start..]`, and how many pieces it leaves
    // unknown.
    let mut splits = vec![(0, Vec::new()); pieces.len() + 1];
    for start in (0..pieces.len()).rev() {
        let choices = (start + 1..=pieces.len()).filter_map(|end| {
            let name = pieces[start..end].join(",");
            let is_unknown = columns_called(&name, header).is_empty();
            let (unknown, rest) = &splits[end];
            (!is_unknown || end == start + 1)
                .then(|| (unknown + usize::from(is_unknown), [&[name], &rest[..]].concat()))
        });
        splits[start] = choices.min_by_key(|(unknown, _)| *unknown).expect("one piece is a choice");
    }
    splits.swap_remove(0).1
}

/// The columns called exactly `name` or, if there is none, so called but for case and padding.
pub fn columns_called(name: &str, header: &Record) -> Vec<usize> {
    let fold = |name: &[u8]| String::from_utf8_lossy(name).trim().to_lowercase();
    let find = |is_match: &dyn Fn(&[u8]) -> bool| {
        (0..header.len()).filter(|&column| is_match(&header[column])).collect()
    };
    let (exact, folded): (Vec<_>, _) =
        (find(&|cell| cell == name.as_bytes()), fold(name.as_bytes()));
    if exact.is_empty() { find(&|cell| fold(cell) == folded) } else { exact }
}
