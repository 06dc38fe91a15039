//! A backend that is dead while the cluster calls it ready costs no connection, and a live one is left alone.

// Everything here is test code, which clippy sees only inside a #[test] function.
#![allow(clippy::unwrap_used)]

mod dead;
mod in_vm;
mod innocent;
mod lists;
mod reports;
mod scene;
mod stuck;

/// A module for each of `tests`, with a test for nftables mode and one for userspace mode.
macro_rules! in_both_modes {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn nftables() {
                portolan_lab::sealed(|lab| super::$test(lab, "nftables"));
            }

            #[test]
            fn userspace() {
                portolan_lab::sealed(|lab| super::$test(lab, "userspace"));
            }
        }
    )*};
}
pub(crate) use in_both_modes;
