//! Tells whether the kernel holds rules that an earlier daemon wrote since the host started.
//!
//! A host that saves its ruleset loads a copy of ours at boot, of any age. So each table has an empty chain that is
//! named for the boot in which it was written.

use std::fs;

use portolan_common::model::Family;

use super::rule::Chain;
use super::{holds_rules, monitor, open, read};
use crate::kernel::netlink::Netlink;

const PREFIX: &str = "written_in_boot_";

/// `None` if the kernel does not say which boot this is.
pub fn boot_chain() -> Option<Chain> {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    Some(Chain::new(format!("{PREFIX}{}", String::from_iter(id.chars().filter(char::is_ascii_alphanumeric))), []))
}

/// It stands in while a table is being filled, so that one which a crash leaves half full is of no boot.
pub fn unfinished_chain() -> Chain {
    Chain::new(format!("{PREFIX}unfinished"), [])
}

#[derive(Default)]
pub struct InheritedRules {
    netlink: Option<Netlink>,
    /// The last answer, and the kernel's count of commits before it.
    known: Option<(bool, u32)>,
}

impl InheritedRules {
    pub fn exist(&mut self) -> bool {
        self.read_if_changed(|netlink| Family::ALL.into_iter().any(|family| are_of_this_boot(netlink, family)))
    }

    fn read_if_changed(&mut self, read: impl FnOnce(&mut Netlink) -> bool) -> bool {
        self.netlink = self.netlink.take().or_else(|| Some(open().ok()?.0));
        let Some(netlink) = &mut self.netlink else { return false };
        let commits = monitor::commits(netlink);
        let unchanged = self.known.filter(|(_, then)| Some(*then) == commits);
        let answer = unchanged.map_or_else(|| read(netlink), |(answer, _)| answer);
        self.known = commits.map(|commits| (answer, commits));
        answer
    }
}

/// Earlier releases name no boot, and get the benefit of the doubt.
fn are_of_this_boot(netlink: &mut Netlink, family: Family) -> bool {
    let is_of_another = |name: &String| name.starts_with(PREFIX) && boot_chain().is_some_and(|now| now.name != *name);
    holds_rules(netlink, family) && !read::chains(netlink, family).unwrap_or_default().iter().any(is_of_another)
}

#[cfg(test)]
mod tests {
    use portolan_lab::sealed;

    use super::*;

    #[test]
    fn the_tables_are_read_again_only_after_a_commit_in_lab() {
        sealed(|lab| {
            let (host, mut rules) = (lab.gateway(), InheritedRules::default());
            assert!(host.enter(|| rules.read_if_changed(|_| true)));
            assert!(host.enter(|| rules.read_if_changed(|_| panic!("nothing has changed"))));
            host.run("nft", &["add table ip other"]);
            assert!(!host.enter(|| rules.exist()));
        });
    }
}
