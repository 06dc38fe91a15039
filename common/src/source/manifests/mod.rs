//! Kubernetes objects from files.

mod file;
mod folder;

pub use file::{Manifest, ManifestError};
pub use folder::ManifestFolder;
