//! What is known of objects that are watched beside the cache, and only while a setting needs them.

/// The default is what is known before the first list has succeeded or failed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Watched<T> {
    /// As last listed, with the changes since.
    pub known: Option<T>,
    /// Why they are missing, or may be out of date.
    pub fault: Option<String>,
}

impl<T> Default for Watched<T> {
    fn default() -> Self {
        Self { known: None, fault: None }
    }
}

impl<T> Watched<T> {
    pub fn current(known: T) -> Self {
        Self { known: Some(known), fault: None }
    }

    /// Whether the first list is still under way.
    pub fn is_awaited(&self) -> bool {
        self.known.is_none() && self.fault.is_none()
    }
}
