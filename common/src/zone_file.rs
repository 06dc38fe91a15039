//! Reads zone files (RFC 1035), and the data of single records, into the form that they have on the wire.

use std::sync::LazyLock;

use hickory_proto::rr::{DNSClass, Name, RData, RecordType};
use hickory_proto::serialize::binary::{BinEncodable, BinEncoder, NameEncoding};
use hickory_proto::serialize::txt::{ParseError, Parser};
use regex::Regex;

/// The parser has no default TTL. This record, which is dropped, gives one to a file that states none.
const PREAMBLE: &str = "default-ttl.invalid. 30 A 0.0.0.0\n";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    /// In lower case.
    pub name: Box<[u8]>,
    pub kind: u16,
    pub ttl: u32,
    /// No name in it is compressed.
    pub data: Box<[u8]>,
}

/// A record or a directive, on one line.
struct Entry {
    line: usize,
    text: String,
}

/// The zone's records, among them its SOA. The error names the line, if one is to blame.
pub fn parse(text: &str, zone: &str) -> Result<Vec<Record>, String> {
    let origin = Name::from_ascii(format!("{}.", zone.trim_end_matches('.').to_ascii_lowercase()))
        .map_err(|error| error.to_string())?;
    let entries = entries(text)?;
    let read = |entries: &[Entry]| read(entries, &origin);
    let records = read(&entries).map_err(|cause| {
        // The parser does not say where it stopped.
        let counts: Vec<_> = (1..entries.len()).collect();
        let culprit = &entries[counts.partition_point(|count| read(&entries[..*count]).is_ok())];
        format!("line {}: {}", culprit.line, cause.escape_debug())
    })?;
    let apex = on_the_wire(&origin)?;
    if !records.iter().any(|record| record.kind == u16::from(RecordType::SOA) && record.name == apex) {
        return Err(format!("it has no SOA record for {zone}"));
    }
    Ok(records)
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

fn read(entries: &[Entry], origin: &Name) -> Result<Vec<Record>, String> {
    let text: String = [PREAMBLE].into_iter().chain(entries.iter().flat_map(|entry| [&entry.text, "\n"])).collect();
    let (_, sets) = Parser::new(text, None, Some(origin.clone())).parse().map_err(cause)?;
    let all = sets.values().flat_map(|set| set.records_without_rrsigs());
    all.filter(|record| !PREAMBLE.starts_with(&record.name.to_ascii()))
        .map(|record| {
            if !origin.zone_of(&record.name) || record.dns_class != DNSClass::IN {
                return Err(format!("{} {} is not in the zone {origin} IN", record.name, record.dns_class));
            }
            let (name, data) = (on_the_wire(&record.name.to_lowercase())?, on_the_wire(&record.data)?);
            Ok(Record { name, kind: record.record_type().into(), ttl: record.ttl, data })
        })
        .collect()
}

/// Joins the lines between parentheses, in which the parser would not see quotes. It takes `@` only as an owner, and
/// elsewhere reads an empty name as the origin.
fn entries(text: &str) -> Result<Vec<Entry>, String> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#""(?:[^"\\]|\\.)*"|;.*|(?:[^\s"();\\]|\\.)+|\S"#).expect("a valid regular expression")
    });
    let (mut entries, mut depth) = (Vec::<Entry>::new(), 0u32);
    for (line, written) in (1..).zip(text.lines()) {
        if depth == 0 {
            let has_owner = !written.starts_with(char::is_whitespace);
            entries.push(Entry { line, text: if has_owner { "" } else { " " }.into() });
        }
        let Some(Entry { text, .. }) = entries.last_mut() else { continue };
        let fault = |cause| Err(format!("line {line}: {cause}"));
        for token in TOKEN.find_iter(written).map(|token| token.as_str()).filter(|token| !token.starts_with(';')) {
            match token {
                "(" => depth += 1,
                ")" if depth == 0 => return fault("this `)` closes nothing"),
                ")" => depth -= 1,
                "\"" => return fault("a quote is not closed"),
                "@" if !text.is_empty() => text.push_str("\"\" "),
                "$TTL" | "$ORIGIN" => text.extend([token, " "]),
                _ if token.starts_with('$') => return fault("the only directives are $TTL and $ORIGIN"),
                _ => text.extend([token, " "]),
            }
        }
    }
    match entries.last() {
        Some(Entry { line, .. }) if depth > 0 => Err(format!("line {line}: a `(` is not closed")),
        _ => Ok(entries),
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
    let text = error.to_string();
    if text.contains("Label contains invalid characters") {
        return "a name may have only letters, digits and hyphens, and `_` at the start of a label".into();
    }
    text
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
            ("my_host A 192.0.2.1", "line 4: a name may have only"),
            ("$INCLUDE /etc/passwd", "line 4: the only directives"),
            ("a TXT \"open\nb A 192.0.2.1", "line 4: a quote is not closed"),
            ("a TXT ( x\nb A 192.0.2.1", "line 4: a `(` is not closed"),
            (SOA, "line 4: SOA is already specified"),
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
    }
}
