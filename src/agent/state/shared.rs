//! How the tasks share the state: all may read it, one owns each part, and a task that waits is woken only by the
//! parts that it has read.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{RwLock, RwLockReadGuard};
use tokio::sync::watch;

use super::State;

/// A value that notes when it is read, and that only its `Owner` can change.
#[derive(Default)]
pub struct Part<T> {
    value: T,
    pub(super) signal: Signal,
}

#[derive(Default)]
pub(super) struct Signal {
    was_read: AtomicBool,
    changed: watch::Sender<()>,
}

impl<T> From<T> for Part<T> {
    fn from(value: T) -> Self {
        Self {
            value,
            signal: Signal::default(),
        }
    }
}

impl<T> Deref for Part<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.signal.was_read.store(true, Ordering::Relaxed);
        &self.value
    }
}

#[cfg(test)]
impl<T> std::ops::DerefMut for Part<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

#[derive(Clone)]
pub struct Shared(Arc<RwLock<State>>);

/// The parts that an answer was worked out from.
pub struct Sources(Vec<watch::Receiver<()>>);

impl Sources {
    /// Returns once one of them has changed since the answer.
    pub async fn changed(mut self) {
        if self.0.is_empty() {
            return std::future::pending().await;
        }
        let changes = self.0.iter_mut().map(|part| Box::pin(part.changed()));
        _ = futures::future::select_all(changes).await;
    }
}

impl Shared {
    pub(super) fn new(state: State) -> Self {
        Self(Arc::new(RwLock::new(state)))
    }

    pub(super) fn owner<T>(&self, part: fn(&mut State) -> &mut Part<T>) -> Owner<T> {
        Owner {
            shared: self.clone(),
            part,
        }
    }

    pub fn read(&self) -> RwLockReadGuard<'_, State> {
        self.0.read()
    }

    pub fn observe<T>(&self, ask: impl FnOnce(&State) -> T) -> (T, Sources) {
        // Exclusive, so that every read that is noted is this one's.
        let state = self.0.write();
        for signal in state.signals() {
            signal.was_read.store(false, Ordering::Relaxed);
        }
        let answer = ask(&state);
        let read = state
            .signals()
            .into_iter()
            .filter(|signal| signal.was_read.load(Ordering::Relaxed));
        let sources = read.map(|signal| signal.changed.subscribe()).collect();
        (answer, Sources(sources))
    }

    /// Waits until the state yields a value. `find` must go by the state alone, and not by a clock or a file.
    pub async fn next<T>(&self, mut find: impl FnMut(&State) -> Option<T>) -> T {
        loop {
            let sources = match self.observe(&mut find) {
                (Some(found), _) => return found,
                (None, sources) => sources,
            };
            sources.changed().await;
        }
    }

    pub async fn until(&self, holds: impl Fn(&State) -> bool) {
        self.next(|state| holds(state).then_some(())).await;
    }
}

/// The one right to change a part.
pub struct Owner<T> {
    shared: Shared,
    part: fn(&mut State) -> &mut Part<T>,
}

impl<T: Clone + PartialEq> Owner<T> {
    /// Decides by the state as it is and changes the part, in one step. No task is woken if the part stays the same.
    pub fn update<R>(&self, change: impl FnOnce(&State, &mut T) -> R) -> R {
        let mut state = self.shared.0.write();
        let mut draft = (self.part)(&mut state).value.clone();
        let result = change(&state, &mut draft);
        let part = (self.part)(&mut state);
        if part.value != draft {
            part.value = draft;
            part.signal.changed.send_replace(());
        }
        result
    }

    pub fn edit<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        self.update(|_, part| change(part))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn only_a_real_change_to_a_part_that_was_read_wakes_a_task() {
        let (shared, owners) = State::default().share();
        let wakes = |change: &dyn Fn()| {
            let (_, sources) =
                shared.observe(|state| state.pods.synced && state.hardware.discovered);
            change();
            sources.changed().now_or_never().is_some()
        };
        assert!(!wakes(&|| owners
            .hardware
            .edit(|part| part.discovered = true)));
        assert!(!wakes(&|| owners.pods.edit(|part| part.synced = false)));
        assert!(wakes(&|| owners.pods.edit(|part| part.synced = true)));
        assert!(wakes(&|| owners
            .hardware
            .edit(|part| part.discovered = false)));
    }
}
