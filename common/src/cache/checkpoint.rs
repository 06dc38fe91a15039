//! What a later daemon needs to go on where the watches of this one are.

use std::sync::Arc;

use super::View;
use crate::model::{Kind, Object, ObjectRef, Slice};

/// The kinds whose lists are saved. The others are small.
pub const SAVED_KINDS: [Kind; 2] = [Kind::Service, Kind::EndpointSlice];

/// A view, with what the index holds beside it of the [`SAVED_KINDS`].
pub struct Checkpoint {
    pub view: View,
    /// The resource version of each of those kinds. `None` if the rest is not the whole of them at any version.
    pub(crate) versions: Option<[u64; 2]>,
    /// Those whose Service does not exist.
    pub(crate) orphans: Vec<Arc<Slice>>,
    pub(crate) problems: Vec<(ObjectRef, Box<[String]>)>,
}

impl From<View> for Checkpoint {
    /// One from which no watch can resume.
    fn from(view: View) -> Self {
        Self { view, versions: None, orphans: Vec::new(), problems: Vec::new() }
    }
}

/// What a list of one kind would have given at a resource version.
pub struct SavedList {
    pub kind: Kind,
    pub version: u64,
    pub objects: Vec<Object>,
}
