//! Domain names in wire format: each label behind its length, then a zero. Slices here are never compressed.

use std::fmt;
use std::ops::Deref;

use portolan_common::config::Domain;

pub const MAX_NAME: usize = 255;
const MAX_LABEL: usize = 63;
pub const ROOT: &[u8] = &[0];
/// The bits of a length byte that make it the start of a pointer.
pub const POINTER: u8 = 0xc0;

/// A name on the stack.
#[derive(Clone)]
pub struct Name {
    len: u8,
    bytes: [u8; MAX_NAME],
}

impl Name {
    const EMPTY: Self = Self { len: 0, bytes: [0; MAX_NAME] };

    /// `labels`, then `rest`, which is in wire format. `None` if that is no valid name.
    pub fn join<'a>(labels: impl IntoIterator<Item = &'a [u8]>, rest: &[u8]) -> Option<Self> {
        let mut name = Self::EMPTY;
        for label in labels {
            if !(1..=MAX_LABEL).contains(&label.len()) {
                return None;
            }
            name.push(&[label.len() as u8])?;
            name.push(label)?;
        }
        name.push(rest)?;
        Some(name)
    }

    /// A lower-case copy. No length is high enough to be taken for a letter.
    pub fn lower(name: &[u8]) -> Self {
        let mut copy = Self::EMPTY;
        copy.len = name.len().min(MAX_NAME) as u8;
        copy.bytes.iter_mut().zip(name).for_each(|(to, from)| *to = from.to_ascii_lowercase());
        copy
    }

    /// Reads dotted text, in which no character is special, into lower case.
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.strip_suffix('.').unwrap_or(text);
        let mut name = Self::join(text.split('.').filter(|_| !text.is_empty()).map(str::as_bytes), ROOT)?;
        name.bytes[..usize::from(name.len)].make_ascii_lowercase();
        Some(name)
    }

    /// Reads the name at `at` in a message, through its pointers. Also gives the position behind it.
    pub fn read(message: &[u8], mut at: usize) -> Option<(Self, usize)> {
        let (mut name, mut end, mut earliest) = (Self::EMPTY, None, at);
        loop {
            let len = *message.get(at)?;
            if len >= POINTER {
                end.get_or_insert(at + 2);
                at = usize::from(super::u16_at(message, at)? & 0x3fff);
                // Only backwards, so that no chain of pointers is endless.
                earliest = (at < earliest).then_some(at)?;
            } else if usize::from(len) > MAX_LABEL {
                return None;
            } else {
                name.push(message.get(at..=at + usize::from(len))?)?;
                at += 1 + usize::from(len);
                if len == 0 {
                    return Some((name, end.unwrap_or(at)));
                }
            }
        }
    }

    fn push(&mut self, bytes: &[u8]) -> Option<()> {
        let start = usize::from(self.len);
        self.bytes.get_mut(start..start + bytes.len())?.copy_from_slice(bytes);
        self.len += bytes.len() as u8;
        Some(())
    }
}

impl Deref for Name {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..usize::from(self.len)]
    }
}

/// A configured name, in lower case.
pub fn of(domain: &Domain) -> Box<[u8]> {
    Name::parse(&domain.canonical()).as_deref().unwrap_or(ROOT).into()
}

/// The length of the name that `bytes` start with. `None` if it is compressed or invalid.
pub fn measure(bytes: &[u8]) -> Option<usize> {
    let mut at = 0;
    while at < MAX_NAME {
        match usize::from(*bytes.get(at)?) {
            0 => return Some(at + 1),
            len @ ..=MAX_LABEL => at += 1 + len,
            _ => return None,
        }
    }
    None
}

/// The first label and what follows it. `None` for the root, and at the end of what [`below`] returns.
pub fn split(name: &[u8]) -> Option<(&[u8], &[u8])> {
    let (&len, rest) = name.split_first().filter(|(len, _)| **len != 0)?;
    rest.split_at_checked(len.into())
}

pub fn labels(mut name: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let label;
        (label, name) = split(name)?;
        Some(label)
    })
}

/// The name itself, its parent, and so on to the root.
pub fn ancestry(name: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::successors(Some(name), |name| Some(split(name)?.1))
}

/// The labels in front of `zone`, if `name` is that zone or lies in it. Both are in lower case.
pub fn below<'a>(name: &'a [u8], zone: &[u8]) -> Option<&'a [u8]> {
    let front = name.strip_suffix(zone)?;
    // The same bytes might also be the end of a longer label.
    ancestry(name).any(|ancestor| ancestor.len() == zone.len()).then_some(front)
}

/// Whether a setting with these `zones` applies to `name`. One that lists none applies to every name.
pub fn is_covered(name: &[u8], zones: &[Box<[u8]>]) -> bool {
    zones.is_empty() || zones.iter().any(|zone| below(name, zone).is_some())
}

/// Prints a name with its final dot, and with escapes for whatever could mislead a reader.
pub struct Text<'a>(pub &'a [u8]);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for label in labels(self.0) {
            for &byte in label {
                if is_plain(byte) { write!(f, "{}", char::from(byte)) } else { write!(f, "\\{byte:03}") }?;
            }
            f.write_str(".")?;
        }
        if self.0 == ROOT { f.write_str(".") } else { Ok(()) }
    }
}

/// Whether a byte of a label needs no escape in text.
pub fn is_plain(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_/*".contains(&byte)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_zone_matches_whole_labels_only() {
        assert_eq!(below(b"\x01a\x04test\0", b"\x04test\0"), Some(&b"\x01a"[..]));
        assert_eq!(below(b"\x06a\x04test\0", b"\x04test\0"), None);
    }

    #[test]
    fn pointers_are_followed_but_never_in_circles() {
        let (name, end) = Name::read(b"\x04test\0\x01a\xc0\x00", 6).unwrap();
        assert_eq!((&*name, end), (&b"\x01a\x04test\0"[..], 10));
        assert!(Name::read(b"\x01a\xc0\x00", 0).is_none());
    }

    #[test]
    fn text_from_a_query_cannot_forge_a_log_line() {
        assert_eq!(Text(b"\x05a\n.\"b\x04test\0").to_string(), r"a\010\046\034b.test.");
    }
}
