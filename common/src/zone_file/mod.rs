//! Reads zone files (RFC 1035), and the data of single records, into the form that they have on the wire.

mod entries;

use std::collections::HashMap;

use hickory_proto::rr::{DNSClass, Name, RData, RecordType};
use hickory_proto::serialize::binary::{BinEncodable, BinEncoder, NameEncoding};
use hickory_proto::serialize::txt::{ParseError, Parser};

use self::entries::{Entry, entries};

/// For a file that states none.
const DEFAULT_TTL: u32 = 30;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// In lower case.
    pub name: Box<[u8]>,
    pub kind: u16,
    pub ttl: u32,
    /// No name in it is compressed.
    pub data: Box<[u8]>,
}

/// What earlier entries leave to the next. The parser gets one at a time, since it does not say where it stops, and
/// lets one record replace another in silence.
struct Reader {
    zone: Name,
    origin: Name,
    owner: Option<Name>,
    /// The argument of `$TTL`.
    default_ttl: Option<String>,
    last_ttl: u32,
    has_soa: bool,
    /// Whether each name so far is an alias.
    names: HashMap<Box<[u8]>, bool>,
}

/// The zone's records, among them its SOA. The error names the line, if one is to blame.
pub fn parse(text: &str, zone: &str) -> Result<Vec<Record>, String> {
    let apex = Name::from_ascii(format!("{}.", zone.trim_end_matches('.'))).map_err(|error| error.to_string())?;
    let apex = apex.to_lowercase();
    let mut reader = Reader {
        zone: apex.clone(),
        origin: apex,
        owner: None,
        default_ttl: None,
        last_ttl: DEFAULT_TTL,
        has_soa: false,
        names: HashMap::new(),
    };
    let mut records = Vec::new();
    for (line, entry) in entries(text) {
        let record = entry.and_then(|entry| reader.read(&entry));
        records.extend(record.map_err(|cause| format!("line {line}: {}", cause.replace(char::is_control, " ")))?);
    }
    if reader.has_soa { Ok(records) } else { Err(format!("it has no SOA record for {zone}")) }
}

/// The data of a record as a zone file writes it, with every name in full. Text is taken as it is, with no quotes.
pub fn data(kind: u16, value: &str) -> Result<Box<[u8]>, String> {
    match RecordType::from(kind) {
        RecordType::TXT if value.is_empty() => Ok([0].into()),
        RecordType::TXT => {
            let strings = value.as_bytes().chunks(u8::MAX.into());
            Ok(strings.flat_map(|string| [&[string.len() as u8], string].concat()).collect())
        }
        kind => on_the_wire(&RData::try_from_str(kind, value).map_err(cause)?),
    }
}

/// How many words the data of this type has, where that is fixed. The parser would pass over further ones.
pub fn words_of(kind: u16) -> Option<usize> {
    match RecordType::from(kind) {
        RecordType::A | RecordType::AAAA | RecordType::CNAME | RecordType::NS | RecordType::PTR => Some(1),
        RecordType::MX => Some(2),
        RecordType::SRV => Some(4),
        RecordType::SOA => Some(7),
        _ => None,
    }
}

impl Reader {
    fn read(&mut self, Entry { first, rest }: &Entry) -> Result<Option<Record>, String> {
        let parse = |text: String| Parser::new(text + "\n", None, Some(self.origin.clone())).parse().map_err(cause);
        match (first.as_deref().map(str::to_ascii_lowercase).as_deref(), &rest[..]) {
            (Some("$origin"), [name]) => {
                self.origin = self.name(name)?;
                return Ok(None);
            }
            (Some("$ttl"), [ttl]) => {
                self.default_ttl = parse(format!("$TTL {ttl}")).map(|_| Some(ttl.clone()))?;
                return Ok(None);
            }
            (Some(word), _) if word.starts_with('$') => {
                return Err("the only directives are $TTL and $ORIGIN, each with one value".into());
            }
            (Some(name), _) => self.owner = Some(self.name(name)?),
            (None, _) => {}
        }
        let owner = self.owner.as_ref().ok_or("the first record needs a name, at the start of its line")?;

        // It takes `@` only as an owner, and elsewhere reads an empty name as the origin.
        let words: Vec<_> = rest.iter().map(|word| if word == "@" { "\"\"" } else { word }).collect();
        let ttl = self.default_ttl.clone().unwrap_or_else(|| self.last_ttl.to_string());
        let (_, sets) = parse(format!("$TTL {ttl}\n@ {}", words.join(" ")))?;
        let record = sets.values().flat_map(|set| set.records_without_rrsigs()).next().ok_or("expected a record")?;
        let (kind, name) = (record.record_type(), on_the_wire(&owner.to_lowercase())?);

        let values = words.iter().skip_while(|word| !word.eq_ignore_ascii_case(kind.into())).count().saturating_sub(1);
        let is_alias = kind == RecordType::CNAME;
        if !self.zone.zone_of(owner) || record.dns_class != DNSClass::IN {
            return Err(format!("{owner} {} is not in the zone {} IN", record.dns_class, self.zone));
        } else if words_of(kind.into()).is_some_and(|expected| values > expected) {
            return Err(format!("too many values for a record of type {kind}"));
        } else if kind == RecordType::SOA && (*owner != self.zone || std::mem::replace(&mut self.has_soa, true)) {
            return Err("a zone has one SOA record, at its own name".into());
        } else if self.names.insert(name.clone(), is_alias).is_some_and(|was| was || is_alias) {
            return Err(format!("{owner} has a CNAME, and so can have no other record"));
        }
        self.last_ttl = record.ttl;
        Ok(Some(Record { name, kind: kind.into(), ttl: record.ttl, data: on_the_wire(&record.data)? }))
    }

    /// Unlike the parser's own, this takes `_` anywhere.
    fn name(&self, written: &str) -> Result<Name, String> {
        let name = Name::from_ascii(if written == "@" { "" } else { written });
        let name = name.and_then(|name| if name.is_fqdn() { Ok(name) } else { name.append_domain(&self.origin) });
        name.map_err(|error| format!("{written:?} is not a name: {error}"))
    }
}

fn on_the_wire(value: &impl BinEncodable) -> Result<Box<[u8]>, String> {
    let mut bytes = Vec::new();
    let mut encoder = BinEncoder::new(&mut bytes);
    encoder.set_name_encoding(NameEncoding::Uncompressed);
    value.emit(&mut encoder).map_err(|error| error.to_string())?;
    Ok(bytes.into())
}

fn cause(error: ParseError) -> String {
    match error.to_string() {
        text if text.contains("Label contains invalid characters") => {
            "a name in a record's data may have only letters, digits and hyphens, and `_` at the start of a label"
                .into()
        }
        text if text.contains("dynamically generated") => "DNSSEC records are not served".into(),
        text => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SOA: &str = "@ IN SOA ns admin (\n  1 ; serial\n  2h 1h 1w 60 )\n";

    fn zone(rest: &str) -> Result<Vec<Record>, String> {
        parse(&format!("{SOA}{rest}"), "Corp.Test.")
    }

    #[test]
    fn records_are_read_as_zone_files_write_them() {
        for (written, ttl, data) in [
            ("x A 192.0.2.1", 30, &b"\xc0\0\x02\x01"[..]),
            ("$TTL 1h\nX IN CNAME @", 3600, b"\x04corp\x04test\0"),
            ("$ORIGIN x.corp.test.\n@ 5 MX 1 @", 5, b"\0\x01\x01x\x04corp\x04test\0"),
            ("x TXT ( \"v=1; k=(a b)\"\n  \"@\" ) ; a key", 30, b"\x0cv=1; k=(a b)\x01@"),
            ("$ttl 7\nx TXT \"a\\059 \\195\\169\\\"\\\\\"", 7, b"\x07a; \xc3\xa9\"\\"),
            ("my_host A 192.0.2.2\nx A 192.0.2.1", 30, b"\xc0\0\x02\x01"),
            ("x 9 A 192.0.2.1\n\n; and\n\tSRV 0 0 1 x", 9, b"\0\0\0\0\0\x01\x01x\x04corp\x04test\0"),
        ] {
            let last = zone(written).unwrap().pop().unwrap();
            assert_eq!((&*last.name, last.ttl, &*last.data), (&b"\x01x\x04corp\x04test\0"[..], ttl, data), "{written}");
        }
    }

    #[test]
    fn a_fault_is_named_with_its_line() {
        for (written, expected) in [
            ("a A 192.0.2.1\nb A 192.0.2\nc A 192.0.2.3", "line 5: "),
            ("a ALIAS b", "line 4: "),
            ("a.other.test. A 192.0.2.1", "line 4: a.other.test. IN is not in the zone"),
            ("a CNAME my_host", "line 4: a name in a record's data may have only"),
            ("a A 192.0.2.1 192.0.2.2", "line 4: too many values"),
            ("a CNAME b\nA CNAME c", "line 5: a.corp.test. has a CNAME"),
            ("a A 192.0.2.1\n  CNAME c", "line 5: a.corp.test. has a CNAME"),
            ("a DS 1 8 2 abcd", "line 4: DNSSEC records are not served"),
            ("a TXT \"\\200\"", "line 4: these escapes give no UTF-8"),
            ("a TXT b\\ c", "line 4: put text with escapes in quotes"),
            ("$INCLUDE /etc/passwd", "line 4: the only directives"),
            ("a TXT \"open\nb A 192.0.2.1", "line 4: a quote is not closed"),
            ("a TXT ( x\nb A 192.0.2.1", "line 4: a `(` is not closed"),
            (SOA, "line 4: a zone has one SOA"),
        ] {
            let fault = zone(written).unwrap_err();
            assert!(fault.starts_with(expected), "{written:?} gave {fault}");
        }
        for text in ["", "a A 192.0.2.1"] {
            assert_eq!(parse(text, "corp.test").unwrap_err(), "it has no SOA record for corp.test");
        }
    }

    #[test]
    fn long_text_is_split_into_strings() {
        let data = data(RecordType::TXT.into(), &"a".repeat(300)).unwrap();
        assert_eq!((data.len(), data[0], data[256]), (302, 255, 45));
        assert_eq!(zone(&format!("x TXT \"{}\"", "a".repeat(300))).unwrap().pop().unwrap().data, data);
    }
}
