//! Picks out of an upstream's reply the records that answer its question. It has no say in other names.

use foldhash::HashSet;

use crate::wire::message::{Message, Question, Record};
use crate::wire::{CLASS_IN, Name, Section, Type, name};

/// Longer than any resolver follows.
const MAX_LINKS: usize = 32;

/// The records to pass on, in the order in which they are written.
pub struct Relevant<'a> {
    /// CNAMEs come before the records that they lead to, as glibc needs.
    pub answers: Vec<&'a Record>,
    pub authorities: Vec<&'a Record>,
    pub additionals: Vec<&'a Record>,
    pub end: End,
    /// The SOA of the last name's zone. Only that zone can say that the name has no such record.
    pub last_zone: Option<&'a Record>,
}

/// Where the chain of CNAMEs ends, which may be at the name that was asked.
pub enum End {
    /// At records of the type that was asked.
    Answered,
    /// At a name for which the reply holds nothing, or in a circle.
    Unanswered,
    /// At a cluster name, in lower case.
    InCluster(Box<[u8]>),
}

impl<'a> Relevant<'a> {
    pub fn of(message: &'a Message, question: &Question, is_cluster_name: impl Fn(&[u8]) -> bool) -> Self {
        let section = |section| message.section(section).filter(|record| record.class == CLASS_IN);
        let (mut names, mut answers) = (vec![Name::lower(&question.name)], Vec::<&Record>::new());
        let end = loop {
            let name = &names[names.len() - 1];
            let owned = section(Section::Answer).filter(|record| record.owner.eq_ignore_ascii_case(name));
            // A DNAME explains the CNAMEs below it, and is given with the first of them.
            answers.extend(section(Section::Answer).filter(|record| {
                message.covered_type(record) == Type::DNAME
                    && names.iter().position(|name| is_below(name, &record.owner)) == Some(names.len() - 1)
            }));
            let is_answer = |record: &&Record| question.kind.asks_for(record.kind);
            let is_answered = owned.clone().any(|record| is_answer(&record));
            let alias = owned.clone().find(|record| record.kind == Type::CNAME);
            // A name should not have both, but some servers flatten a CNAME and leave it in.
            let alias = alias.filter(|_| !is_answered);
            answers.extend(owned.clone().filter(is_answer).chain(alias));
            let signed = if alias.is_some() { Type::CNAME } else { question.kind };
            let is_signature = |record: &&Record| record.kind == Type::RRSIG && message.covered_type(record) == signed;
            answers.extend(owned.filter(is_signature).filter(|record| !is_answer(record)));

            let Some(target) = alias.and_then(|alias| message.target(alias)).map(|target| Name::lower(&target)) else {
                break if is_answered { End::Answered } else { End::Unanswered };
            };
            if is_cluster_name(&target) {
                let end = End::InCluster(target[..].into());
                return Self { answers, authorities: Vec::new(), additionals: Vec::new(), end, last_zone: None };
            }
            if names.len() > MAX_LINKS || names.iter().any(|name| **name == *target) {
                break End::Unanswered;
            }
            names.push(target);
        };

        let encloses = |name: &Name, zone: &Record| name::below(name, &Name::lower(&zone.owner)).is_some();
        // An answer is of use without these, so it is not lost for a fault in one.
        let is_sound = |record: &&Record| message.copy_data(record, &mut Vec::new()).is_some();
        let authorities: Vec<_> = section(Section::Authority)
            .filter(is_sound)
            .filter(|record| match message.covered_type(record) {
                Type::SOA | Type::NS => names.iter().any(|name| encloses(name, record)),
                kind => matches!(kind, Type::NSEC | Type::NSEC3),
            })
            .collect();
        let is_last_zone = |record: &&Record| record.kind == Type::SOA && encloses(&names[names.len() - 1], record);
        let last_zone = authorities.iter().copied().find(is_last_zone);

        let host = |record: &&Record| message.target(record).filter(|_| record.kind.names_a_host());
        let lower = |name: Name| Name::lower(&name).to_vec();
        let mut hosts: HashSet<_> = answers.iter().chain(&authorities).filter_map(host).map(lower).collect();
        // The target "." of SVCB and HTTPS stands for the record's own name.
        if matches!(question.kind, Type::SVCB | Type::HTTPS) {
            hosts.extend(names.last().map(|name| name.to_vec()));
        }
        let mut additionals = Vec::new();
        for record in section(Section::Additional).filter(is_sound) {
            let (kind, owner) = (message.covered_type(record), Name::lower(&record.owner));
            let is_useful = kind.is_address() || matches!(kind, Type::SRV | Type::SVCB | Type::HTTPS);
            if is_useful && hosts.contains(&*owner) && !is_cluster_name(&owner) {
                hosts.extend(host(&record).map(lower));
                additionals.push(record);
            }
        }
        Self { answers, authorities, additionals, end, last_zone }
    }
}

fn is_below(name: &[u8], ancestor: &[u8]) -> bool {
    name::below(name, &Name::lower(ancestor)).is_some_and(|front| !front.is_empty())
}
