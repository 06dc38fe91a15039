//! Our nftables tables as bytes: `rule`, `element` and `declare` encode, `transaction` writes and `read` reads back.

mod declare;
pub mod element;
pub mod inherited;
pub mod monitor;
pub mod read;
pub mod rule;
pub mod sets;
pub mod tag;
pub mod timeout;
pub mod transaction;

use std::io;

use netlink_sys::protocols::NETLINK_NETFILTER;
use portolan_common::model::Family;

use crate::error::Error;
use crate::kernel::netlink::Netlink;

pub const TABLE: &str = "portolan";
/// The table's comment. A table with another one is replaced whole, and loses its affinity entries. So it changes only
/// if a set does. Further sets need no change: a release that does not know them leaves them alone.
pub const LAYOUT: &str = "Portolan's Services, layout 1";
/// Asked for, and granted in full to root. A larger load is split into several transactions.
const MAX_TRANSACTION: usize = 64 << 20;
/// Ahead of kube-proxy's rules at -100, which it leaves behind with backends that go stale.
pub const TRANSLATE_PRIORITY: i32 = -101;
/// Ahead of network plugins' chains at 100. Among equals the last one loaded comes first, and translates alone.
pub const SOURCE_PRIORITY: i32 = 99;

/// A socket, and the most bytes that it takes in one transaction.
pub fn open() -> Result<(Netlink, usize), Error> {
    let open = || {
        let netlink = Netlink::open(NETLINK_NETFILTER)?;
        let room = netlink.reserve(MAX_TRANSACTION)?;
        io::Result::Ok((netlink, room))
    };
    open().map_err(Error::when("cannot open a netfilter netlink socket"))
}

/// Whether the kernel holds a table of Service rules that some run of Portolan wrote.
pub fn has_rules() -> bool {
    let Ok((mut netlink, _)) = open() else { return false };
    Family::ALL.into_iter().any(|family| holds_rules(&mut netlink, family))
}

fn holds_rules(netlink: &mut Netlink, family: Family) -> bool {
    matches!(read::table_is_ours(netlink, family), Ok(Some(_))) && !read::is_flushed(netlink, family).unwrap_or(false)
}
