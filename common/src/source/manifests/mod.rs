//! Kubernetes objects from files.

mod allowance;
mod file;
mod folder;
mod json;
#[cfg(test)]
mod tests;

pub use file::{Manifest, ManifestError};
pub use folder::ManifestFolder;
