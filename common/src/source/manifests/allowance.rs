//! How much of one file may be decoded. An object or a value can cost a hundred times the `{}` that it is written as,
//! so their number is tied to the size of the file.

use std::io;

use super::json;

/// In one object. The largest EndpointSlice that an API server takes has about a tenth of it.
const MAX_VALUES: usize = 250_000;
const OBJECTS: Share = Share { what: "objects", in_any_file: 20_000, bytes_for_one_more: 64 };
const VALUES: Share = Share { what: "values", in_any_file: 500_000, bytes_for_one_more: 6 };

struct Share {
    what: &'static str,
    in_any_file: usize,
    /// Fewer than an object or a value that says anything useful takes.
    bytes_for_one_more: usize,
}

pub struct Allowance {
    file_size: usize,
    objects: usize,
    values: usize,
}

impl Allowance {
    pub fn of_file(text: &str) -> Self {
        Self { file_size: text.len(), objects: 0, values: 0 }
    }

    /// Counts an object that is about to be decoded.
    pub fn admit(&mut self, kind: &str, object: &str) -> io::Result<()> {
        let values = json::count_values(object);
        if values > MAX_VALUES {
            return Err(beyond_limit(format!("one {kind} has more than the limit of {MAX_VALUES} values: split it")));
        }
        (self.objects, self.values) = (self.objects + 1, self.values + values);
        for (Share { what, in_any_file, bytes_for_one_more }, count) in [(OBJECTS, self.objects), (VALUES, self.values)]
        {
            let limit = in_any_file + self.file_size / bytes_for_one_more;
            if count > limit {
                let cause = format!("it has more {what} than the limit for a file of its size, {limit}: split it");
                return Err(beyond_limit(cause));
            }
        }
        Ok(())
    }
}

pub fn beyond_limit(cause: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}
