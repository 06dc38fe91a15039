//! Writes to one table, which the kernel applies all at once or not at all.

use std::collections::BTreeMap;

use netlink_packet_core::{DefaultNla, NLM_F_APPEND, NLM_F_CREATE};
use netlink_packet_netfilter::nftables::{
    ChainAttribute, ChainMessage, DataAttribute, Hook, ListAttribute, NfTablesMessage, RuleAttribute, RuleMessage,
    SetAttribute, SetElementAttribute, SetElementList, SetElementMessage, SetMessage, TableAttribute, TableFlags,
    TableMessage, Verdict,
};
use netlink_packet_netfilter::none::ControlMessage;
use netlink_packet_netfilter::{NetfilterHeader, NetfilterMessage, NetfilterMessageInner, NetfilterProtoFamily};
use parking_lot::Mutex;
use portolan_common::model::Family;

use super::element::{Edit, Key, Value, affinity_chain_name};
use super::rule::{Chain, verdict};
use super::sets::Set;
use super::{declare, timeout};
use crate::error::Error;
use crate::kernel::netlink::{Netlink, Outgoing, netfilter_message};

/// The length of an attribute has 16 bits, and the longest element takes 72 bytes.
const ELEMENTS_PER_MESSAGE: usize = 512;
/// Upper bounds: a deletion with an addition, a chain with its rule, and the headers of two messages for each set.
pub const BYTES_PER_EDIT: usize = 128;
pub const BYTES_PER_CHAIN: usize = 1024;
pub const OVERHEAD: usize = 8192;

/// How many this process has made, to any table. It is locked during each, so that it agrees with the kernel's count.
pub static COMMITS: Mutex<u32> = Mutex::new(0);

pub struct Transaction {
    family: Family,
    table: String,
    outgoing: Outgoing,
    /// What each message does, to name the one that the kernel refuses.
    purposes: Vec<String>,
}

impl Transaction {
    pub fn new(family: Family, table: &str) -> Self {
        let mut outgoing = Outgoing::default();
        outgoing.push(&control(ControlMessage::BatchBegin), 0);
        Self { family, table: table.to_owned(), outgoing, purposes: vec!["begin a transaction".into()] }
    }

    pub fn family(&self) -> Family {
        self.family
    }

    pub fn bytes(&self) -> usize {
        self.outgoing.len()
    }

    /// Nothing is created if it exists. An `owned` table goes when the socket that made it is closed.
    pub fn add_table(&mut self, comment: &str, owned: bool) {
        let attributes = vec![
            TableAttribute::Name(self.table.clone()),
            TableAttribute::Flags(if owned { TableFlags::Owner } else { TableFlags::empty() }),
            TableAttribute::UserData(declare::comment(comment)),
        ];
        self.push(NfTablesMessage::NewTable(TableMessage { attributes }), NLM_F_CREATE, "create the table".into());
    }

    /// A table with maps can refuse packets as it goes: see [`remove_table`].
    pub fn delete_table(&mut self) {
        let attributes = vec![TableAttribute::Name(self.table.clone())];
        self.push(NfTablesMessage::DeleteTable(TableMessage { attributes }), 0, "delete the table".into());
    }

    /// Those that exist keep their elements.
    pub fn add_sets(&mut self) {
        Set::all().for_each(|set| self.add_set(set));
    }

    pub fn add_set(&mut self, set: Set) {
        let mut attributes = declare::attributes(set, self.family);
        // Any number will do that no other set of the transaction has.
        attributes.extend([SetAttribute::Table(self.table.clone()), SetAttribute::Id(self.purposes.len() as u32)]);
        self.push(NfTablesMessage::NewSet(SetMessage { attributes }), NLM_F_CREATE, format!("create set {set}"));
    }

    pub fn flush_set(&mut self, set: Set) {
        let attributes = vec![SetElementList::Table(self.table.clone()), SetElementList::Set(set.to_string())];
        self.push(NfTablesMessage::DeleteSetElement(SetElementMessage { attributes }), 0, format!("empty set {set}"));
    }

    /// For a set that no [`Key`] stands for.
    pub fn add_keys(&mut self, set: Set, keys: impl Iterator<Item = Vec<u8>>) {
        let element = |key| ListAttribute::Element(vec![SetElementAttribute::Key(DataAttribute::Value(key))]);
        self.elements(set, true, keys.map(element));
    }

    pub fn add_timeout(&mut self, name: &str, policy: timeout::Policy) {
        let mut attributes = timeout::identity(&self.table, name);
        attributes.push(timeout::contents(self.family, policy));
        self.push(NfTablesMessage::NewObject(attributes), NLM_F_CREATE, "create a conntrack timeout policy".into());
    }

    /// Its flows go on with the timeouts of the sysctls.
    pub fn delete_timeout(&mut self, name: &str) {
        let attributes = timeout::identity(&self.table, name);
        self.push(NfTablesMessage::DeleteObject(attributes), 0, format!("delete the timeout policy {name:?}"));
    }

    pub fn delete_all_rules(&mut self) {
        let attributes = vec![RuleAttribute::Table(self.table.clone())];
        self.push(NfTablesMessage::DeleteRule(RuleMessage { attributes }), 0, "delete the old rules".into());
    }

    /// One rule of a chain, or all of them.
    pub fn delete_rules(&mut self, chain: &str, handle: Option<u64>) {
        let mut attributes = vec![RuleAttribute::Table(self.table.clone()), RuleAttribute::Chain(chain.into())];
        attributes.extend(handle.map(RuleAttribute::Handle));
        self.push(NfTablesMessage::DeleteRule(RuleMessage { attributes }), 0, format!("delete from chain {chain:?}"));
    }

    /// Creates those that are missing, and appends their rules.
    pub fn add_chains(&mut self, chains: Vec<Chain>) {
        for Chain { name, hook, .. } in &chains {
            let mut attributes = vec![ChainAttribute::Table(self.table.clone()), ChainAttribute::Name(name.clone())];
            if let Some(hook) = hook {
                attributes.extend([
                    ChainAttribute::Hook(vec![Hook::Number(hook.at.into()), Hook::Priority(hook.priority as u32)]),
                    ChainAttribute::Type(if hook.nat { "nat" } else { "filter" }.into()),
                    ChainAttribute::Policy(libc::NF_ACCEPT as u32),
                ]);
            }
            let purpose = format!("create chain {name}");
            self.push(NfTablesMessage::NewChain(ChainMessage { attributes }), NLM_F_CREATE, purpose);
        }
        for Chain { name, rules, .. } in chains {
            for (number, rule) in (1..).zip(rules) {
                let purpose = format!("add rule {number} of chain {name}{}", rule.summary());
                let attributes = vec![
                    RuleAttribute::Table(self.table.clone()),
                    RuleAttribute::Chain(name.clone()),
                    RuleAttribute::Expressions(rule.expressions.into_iter().map(Into::into).collect()),
                ];
                self.push(NfTablesMessage::NewRule(RuleMessage { attributes }), NLM_F_CREATE | NLM_F_APPEND, purpose);
            }
        }
    }

    pub fn delete_chain(&mut self, name: &str) {
        let attributes = vec![ChainAttribute::Table(self.table.clone()), ChainAttribute::Name(name.into())];
        self.push(NfTablesMessage::DeleteChain(ChainMessage { attributes }), 0, format!("delete chain {name:?}"));
    }

    /// `affinity_chain` makes the chain for an affinity timeout, in seconds.
    pub fn edit(&mut self, edits: &[Edit], affinity_chain: impl Fn(u32) -> Chain) {
        let mut by_set: BTreeMap<Option<Set>, Vec<&Edit>> = BTreeMap::new();
        for edit in edits {
            by_set.entry(edit.key().set()).or_default().push(edit);
        }
        // Elements jump to chains, so those come first and go last.
        let chain_edits = by_set.remove(&None).unwrap_or_default();
        for edit in &chain_edits {
            if let Edit::Add(Key::AffinityChain(seconds), _) = edit {
                self.add_chains(vec![affinity_chain(*seconds)]);
            }
        }
        for (set, edits) in by_set.into_iter().filter_map(|(set, edits)| Some((set?, edits))) {
            let gone = edits.iter().filter(|edit| !matches!(edit, Edit::Add(..)));
            self.elements(set, false, gone.map(|edit| element(edit.key(), Value::None)));
            let new = edits.iter().filter_map(|edit| match edit {
                Edit::Add(key, value) | Edit::Replace(key, value) => Some(element(*key, *value)),
                Edit::Delete(_) => None,
            });
            self.elements(set, true, new);
        }
        for edit in chain_edits {
            if let Edit::Delete(Key::AffinityChain(seconds)) = edit {
                self.delete_chain(&affinity_chain_name(*seconds));
            }
        }
    }

    pub fn commit(mut self, netlink: &mut Netlink) -> Result<(), Error> {
        self.outgoing.push(&control(ControlMessage::BatchEnd), 0);
        let mut commits = COMMITS.lock();
        self.check(netlink).map(|()| *commits = commits.wrapping_add(1))
    }

    /// Has the kernel try everything and then undo it, which is what it does with a transaction that lacks its end.
    pub fn check(self, netlink: &mut Netlink) -> Result<(), Error> {
        let Self { family, table, outgoing, purposes } = self;
        netlink.send_all(outgoing).map_err(|refusal| {
            let purpose = refusal.index.filter(|index| *index > 0).and_then(|index| purposes.get(index));
            let purpose = purpose.map_or("commit", String::as_str);
            Error { action: format!("nftables cannot {purpose} in {family} table {table}"), cause: refusal.cause }
        })
    }

    fn elements(&mut self, set: Set, add: bool, elements: impl Iterator<Item = ListAttribute<SetElementAttribute>>) {
        let mut elements = elements.peekable();
        while elements.peek().is_some() {
            let message = SetElementMessage {
                attributes: vec![
                    SetElementList::Table(self.table.clone()),
                    SetElementList::Set(set.to_string()),
                    SetElementList::Elements(elements.by_ref().take(ELEMENTS_PER_MESSAGE).collect()),
                ],
            };
            if add {
                self.push(NfTablesMessage::NewSetElement(message), NLM_F_CREATE, format!("add to set {set}"));
            } else {
                self.push(NfTablesMessage::DeleteSetElement(message), 0, format!("delete from set {set}"));
            }
        }
    }

    fn push(&mut self, message: NfTablesMessage, flags: u16, purpose: String) {
        self.outgoing.push(&netfilter_message(Some(self.family), message), flags);
        self.purposes.push(purpose);
    }
}

/// The rules go in a commit of their own. The kernel empties a deleted table's maps before it stops running its rules,
/// which would find no Service there, and refuse what another proxy serves.
pub fn remove_table(netlink: &mut Netlink, family: Family, table: &str) -> Result<(), Error> {
    [Transaction::delete_all_rules, Transaction::delete_table].into_iter().try_for_each(|step| {
        let mut transaction = Transaction::new(family, table);
        step(&mut transaction);
        transaction.commit(netlink)
    })
}

fn control(message: ControlMessage) -> NetfilterMessage {
    let header = NetfilterHeader::new(NetfilterProtoFamily::Unspec, 0, libc::NFNL_SUBSYS_NFTABLES as u16);
    NetfilterMessage::new(header, NetfilterMessageInner::None(message))
}

pub fn element(key: Key, value: Value) -> ListAttribute<SetElementAttribute> {
    const NFTA_DATA_VALUE: u16 = 1;
    let (key, end) = key.encode();
    let value = match value {
        Value::AffinityChain(seconds) => Some(verdict(Verdict::Jump, Some(&affinity_chain_name(seconds)))),
        value => value.encode().map(DataAttribute::Value),
    };
    let end = end.map(|end| SetElementAttribute::KeyEnd(vec![DefaultNla::new(NFTA_DATA_VALUE, end)]));
    let key = SetElementAttribute::Key(DataAttribute::Value(key));
    ListAttribute::Element(std::iter::once(key).chain(end).chain(value.map(SetElementAttribute::Data)).collect())
}
