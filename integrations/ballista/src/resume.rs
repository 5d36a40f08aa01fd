//! Carries on with a transfer that has broken.

use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use futures::{Stream, StreamExt, stream};

/// Gives the rows of the stream that `open` makes. After an error it waits for `pause`, opens
/// another, and skips the rows that it has given. Each stream must have the same rows in the same
/// order.
pub(crate) fn resuming<S>(
    open: impl Fn() -> S,
    retries: u8,
    pause: Duration,
) -> impl Stream<Item = Result<RecordBatch>>
where
    S: Stream<Item = Result<RecordBatch>> + Unpin,
{
    let transfer = Transfer { batches: open(), open, retries, pause, read: 0, given: 0 };
    stream::try_unfold(transfer, |mut transfer| async move {
        Ok(transfer.next_batch().await?.map(|batch| (batch, transfer)))
    })
}

struct Transfer<O, S> {
    open: O,
    batches: S,
    /// How many are left.
    retries: u8,
    pause: Duration,
    /// The rows that have come from `batches`.
    read: usize,
    given: usize,
}

impl<O: Fn() -> S, S: Stream<Item = Result<RecordBatch>> + Unpin> Transfer<O, S> {
    async fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        loop {
            match self.batches.next().await.transpose() {
                Ok(Some(batch)) => {
                    self.read += batch.num_rows();
                    let new = self.read.saturating_sub(self.given);
                    if new > 0 {
                        self.given = self.read;
                        return Ok(Some(batch.slice(batch.num_rows() - new, new)));
                    }
                }
                Err(error) if self.retries > 0 => {
                    log::warn!("a block of a shuffle will be fetched again: {error}");
                    tokio::time::sleep(self.pause).await;
                    (self.batches, self.read, self.retries) = ((self.open)(), 0, self.retries - 1);
                }
                end => return end,
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;
    use std::sync::Arc;

    use datafusion::arrow::array::{AsArray, UInt8Array};
    use datafusion::arrow::datatypes::UInt8Type;
    use datafusion::common::exec_err;
    use futures::TryStreamExt;

    use super::*;

    /// Each try is a list of batches whose rows are letters. The word `!` is an error.
    async fn read(tries: &[&str], retries: u8) -> Result<String> {
        let batch = |word: &str| {
            if word == "!" {
                return exec_err!("broken");
            }
            let letters = Arc::new(UInt8Array::from_iter_values(word.bytes()));
            Ok(RecordBatch::try_from_iter([("letter", letters as _)])?)
        };
        let tries = RefCell::new(tries.iter());
        let open = || stream::iter(tries.borrow_mut().next().unwrap().split(' ').map(batch));
        let batches: Vec<_> = resuming(open, retries, Duration::ZERO).try_collect().await?;
        let letters =
            batches.iter().flat_map(|it| it.column(0).as_primitive::<UInt8Type>().values());
        Ok(letters.copied().map(char::from).collect())
    }

    #[tokio::test]
    async fn each_row_is_given_once_until_the_retries_run_out() {
        let tries = ["!", "ab c !", "a !", "ab cde f"];
        assert_eq!(read(&tries, 3).await.unwrap(), "abcdef");
        assert!(read(&tries, 2).await.unwrap_err().to_string().contains("broken"));
    }
}
