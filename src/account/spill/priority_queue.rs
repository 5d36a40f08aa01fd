//! A binary max-priority queue whose items can be removed from any position. It allocates only in
//! `make_room_for`.

/// A priority key, and the number that identifies the item.
pub(super) type Item = (usize, usize);

/// Each method that moves items calls `placed` with the number and the new index of every item
/// moved. The caller needs that index to remove the item later.
#[derive(Default)]
pub(super) struct PriorityQueue(Vec<Item>);

impl PriorityQueue {
    /// Makes sure that the queue can hold `len` items without allocating.
    pub(super) fn make_room_for(&mut self, len: usize) {
        self.0.reserve(len.saturating_sub(self.0.len()));
    }

    pub(super) fn top(&self) -> Option<Item> {
        self.0.first().copied()
    }

    /// Adds an item, for which there must be room. This takes about two steps on average, unless
    /// the keys come in rising order.
    pub(super) fn push(&mut self, item: Item, placed: impl FnMut(usize, usize)) {
        debug_assert!(self.0.len() < self.0.capacity());
        self.0.push(item);
        self.sift(self.0.len() - 1, placed);
    }

    pub(super) fn remove(&mut self, index: usize, placed: impl FnMut(usize, usize)) {
        self.0.swap_remove(index);
        if index < self.0.len() {
            self.sift(index, placed);
        }
    }

    /// Removes an item in constant time, for a caller that takes them all in any order.
    pub(super) fn pop_any(&mut self) -> Option<Item> {
        self.0.pop()
    }

    /// Moves the item at `index` up or down to where it belongs.
    fn sift(&mut self, mut index: usize, mut placed: impl FnMut(usize, usize)) {
        let items = &mut self.0;
        let item = items[index];
        loop {
            let parent = index.checked_sub(1).map(|before| before / 2);
            let children = (2 * index + 1..items.len()).take(2);
            let next = parent.filter(|&parent| items[parent].0 < item.0).or_else(|| {
                children
                    .max_by_key(|&child| items[child].0)
                    .filter(|&child| items[child].0 > item.0)
            });
            let Some(next) = next else { break };
            items[index] = items[next];
            placed(items[index].1, index);
            index = next;
        }
        items[index] = item;
        placed(item.1, index);
    }
}

#[cfg(test)]
mod tests {
    use super::PriorityQueue;

    #[test]
    fn items_come_out_largest_first_after_removals_from_anywhere() {
        let key = |number: usize| number * 7919 % 101;
        let (mut queue, mut places) = (PriorityQueue::default(), [0; 300]);
        queue.make_room_for(300);
        for number in 0..300 {
            queue.push((key(number), number), |number, index| places[number] = index);
        }
        for number in (0..300).step_by(3) {
            queue.remove(places[number], |number, index| places[number] = index);
        }
        let mut expected: Vec<_> = (0..300).filter(|number| number % 3 != 0).map(key).collect();
        expected.sort_unstable();
        while let Some((top, number)) = queue.top() {
            assert_eq!((Some(top), top), (expected.pop(), key(number)));
            queue.remove(0, |_, _| {});
        }
        assert!(expected.is_empty());
    }
}
