//! A watch channel with one writer: its writing end cannot be cloned.

use std::future::pending;

use tokio::sync::watch;

#[derive(Default)]
pub struct Publisher<T>(watch::Sender<T>);

impl<T> Publisher<T> {
    pub fn new(value: T) -> Self {
        Self(watch::Sender::new(value))
    }

    pub fn subscribe(&self) -> Subscriber<T> {
        Subscriber(self.0.subscribe())
    }

    pub fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        read(&self.0.borrow())
    }

    /// Wakes the subscribers, whatever `edit` does.
    pub fn update(&self, edit: impl FnOnce(&mut T)) {
        self.0.send_modify(edit);
    }

    /// Sets one field. Says whether that changed it, and wakes the subscribers only then.
    pub fn set_field<F: PartialEq>(&self, field: impl FnOnce(&mut T) -> &mut F, value: F) -> bool {
        self.0.send_if_modified(|state| {
            let field = field(state);
            std::mem::replace(field, value) != *field
        })
    }

    /// [`Self::set_field`], for the whole value.
    pub fn set(&self, value: T) -> bool
    where
        T: PartialEq,
    {
        self.set_field(|state| state, value)
    }
}

/// Once the publisher has gone, its last value stays, and a wait for another never ends.
pub struct Subscriber<T>(watch::Receiver<T>);

impl<T> Clone for Subscriber<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Subscriber<T> {
    pub fn read<R>(&self, read: impl FnOnce(&T) -> R) -> R {
        read(&self.0.borrow())
    }

    /// Waits for a value that neither this nor [`Self::latest`] has seen yet.
    pub async fn changed(&mut self) {
        if self.0.changed().await.is_err() {
            pending().await
        }
    }

    pub async fn wait_for(&self, wanted: impl FnMut(&T) -> bool) {
        if self.0.clone().wait_for(wanted).await.is_err() {
            pending().await
        }
    }
}

impl<T: Clone> Subscriber<T> {
    pub fn get(&self) -> T {
        self.read(T::clone)
    }

    /// [`Self::get`], after which [`Self::changed`] waits for a later value.
    pub fn latest(&mut self) -> T {
        self.0.borrow_and_update().clone()
    }
}
