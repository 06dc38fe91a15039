//! Turns the settings of CoreDNS and kube-proxy into a Portolan configuration that behaves like them.
//!
//! `input` finds the texts, `corefile` reads a Corefile's syntax and `dns` its meaning, and `kube_proxy` does both for
//! a KubeProxyConfiguration. They write to a `draft`, which takes only valid settings, and a note for all the rest.
//! `check` finds Portolan's own configuration in the same kinds of input.

mod check;
mod corefile;
mod dns;
mod draft;
mod imported;
mod input;
mod kube_proxy;
mod note;

pub use crate::check::{Checked, check};
use crate::draft::Draft;
pub use crate::imported::Imported;
pub use crate::input::Input;
pub use crate::note::{Error, Fate, Note, Place};

/// Fails only for input that cannot be read. A setting that we lack is a note.
pub fn import(corefile: Option<&Input>, kube_proxy: Option<&Input>) -> Result<Imported, Error> {
    let mut draft = Draft::default();
    if let Some(input) = corefile {
        dns::import(input, &mut draft)?;
    }
    if let Some(input) = kube_proxy {
        kube_proxy::import(input, &mut draft)?;
    }
    draft.finish()
}
