//! Reads the text files that operators write, however their editor saved them.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

/// Reads UTF-8, or UTF-16 with a byte-order mark (as PowerShell writes), of at most `limit` bytes. A byte that is
/// neither becomes U+FFFD. Every line then ends in `\n`, and no-break spaces are plain ones.
pub fn read(path: &Path, limit: u64) -> io::Result<String> {
    read_from(File::open(path)?, limit)
}

/// [`read`], for what is open already.
pub fn read_from(source: impl Read, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!("it is larger than the limit of {} MiB", limit >> 20)));
    }
    bytes.shrink_to_fit();
    // The usual file needs no change, and is never copied.
    let mut text = match String::from_utf8(bytes) {
        Ok(text) => text,
        Err(error) => encoding_rs::UTF_8.decode(error.as_bytes()).0.into_owned(),
    };
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    // A crash can zero the end of a file. Its readers would take what is left for the whole, and drop the rest.
    if text.contains('\0') {
        let cause = "it holds zero bytes, as a damaged file does, or UTF-16 with no byte-order mark: save it as UTF-8";
        return Err(io::Error::new(io::ErrorKind::InvalidData, cause));
    }
    for (odd, plain) in [("\r\n", "\n"), ("\r", "\n"), ("\u{a0}", " ")] {
        if text.contains(odd) {
            text = text.replace(odd, plain);
        }
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::read_from;

    #[test]
    fn line_ends_and_pasted_spaces_read_as_plain_ones() {
        for text in ["a: 1\r\nb: 2\r\n", "a: 1\rb: 2\r", "a: 1\r\nb:\u{a0}2\n"] {
            assert_eq!(read_from(text.as_bytes(), 100).unwrap(), "a: 1\nb: 2\n");
        }
    }

    #[test]
    fn byte_order_marks_are_understood() {
        for bytes in [&b"a: 1"[..], b"\xef\xbb\xbfa: 1", b"\xff\xfea\0:\0 \x001\0", b"\xfe\xff\0a\0:\0 \x001"] {
            assert_eq!(read_from(bytes, 100).unwrap(), "a: 1");
        }
    }

    #[test]
    fn a_file_with_zero_bytes_is_refused_whole() {
        for text in ["a: 1\n\0\0\0", "a\0:\0 \x001\0"] {
            assert!(read_from(text.as_bytes(), 100).unwrap_err().to_string().contains("zero bytes"));
        }
    }

    #[test]
    fn a_byte_of_another_encoding_costs_only_itself() {
        assert_eq!(read_from(&b"# caf\xe9\na: 1\n"[..], 100).unwrap(), "# caf\u{fffd}\na: 1\n");
    }
}
