//! Forwards the method names that `columns` still uses.

use super::{
    Error, Stats,
    codec::Codec,
    engine::Engine,
    operator::{Engines, Operator},
    partitions::{ParsedRecord, Records},
    table::{GroupTable, Tables},
};

impl<T: GroupTable> Engine<Tables<T>> {
    #[inline]
    pub(super) fn take(
        &mut self,
        most: usize,
    ) -> Option<(&T::Spec, &mut T, std::ops::Range<usize>)> {
        self.take_groups(most)
    }
}

impl<T: GroupTable> Operator<T> {
    #[inline]
    pub(super) fn run<R>(
        &mut self,
        work: impl FnOnce(&mut Engines<Tables<T>>, &crate::SpillFlag, &mut Stats) -> Result<R, Error>,
    ) -> Result<R, Error> {
        self.run_guarded(work)
    }
}

impl<'a> Records<'a> {
    #[inline(always)]
    pub(super) fn take_piece(&mut self) {
        self.note_piece_merged();
    }

    #[inline(always)]
    pub(super) fn take<C: Codec>(&mut self, record: &ParsedRecord<'a, C>) {
        self.skip_record(record);
    }
}
