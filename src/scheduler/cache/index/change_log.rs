use std::collections::VecDeque;

/// The latest changes, from which an index catches up. One that has missed more is cheaper to make again.
pub struct ChangeLog<T> {
    latest: VecDeque<T>,
    /// How many changes there have been.
    end: usize,
}

impl<T> Default for ChangeLog<T> {
    fn default() -> Self {
        Self {
            latest: VecDeque::new(),
            end: 0,
        }
    }
}

impl<T> ChangeLog<T> {
    pub fn push(&mut self, change: T, kept: usize) {
        self.latest.push_back(change);
        self.end += 1;
        self.latest.drain(..self.latest.len().saturating_sub(kept));
    }

    pub fn end(&self) -> usize {
        self.end
    }

    /// The changes after an earlier `end`, if all of them are still kept.
    pub fn since(&self, position: usize) -> Option<impl ExactSizeIterator<Item = &T>> {
        let first = self.latest.len().checked_sub(self.end - position)?;
        Some(self.latest.range(first..))
    }
}
