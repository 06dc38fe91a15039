//! CoreDNS searches a name, with its final dot, for a regular expression. Ours must match the whole name.

mod narrow;
mod steps;

use portolan_common::config::NamePattern;

pub use self::narrow::Narrowed;
use self::steps::Steps;
use super::zone::Zone;

/// A regular expression of a Corefile.
pub struct Search {
    written: String,
    /// The same matches, with the same groups.
    pub whole: NamePattern,
    steps: Steps,
}

impl Search {
    pub fn new(written: &str) -> Result<Self, String> {
        // Alone first, so that an error quotes what was written, and no parenthesis pairs with ours.
        written.parse::<NamePattern>()?;
        let steps = Steps::of(written)?;
        if steps.needs_a_capital() {
            return Err(format!("{written:?} never matched: CoreDNS compares names in lower case"));
        }
        let (front, back) = (steps.front(), steps.back());
        let whole: NamePattern = if front.is_empty() && back.is_empty() {
            written.parse()?
        } else {
            format!("{front}(?:{written}){back}").parse()?
        };
        let search = Self { written: written.into(), steps: Steps::of(&whole.to_string())?, whole };
        if !narrow::may_end_with(&search.steps, ".") {
            return Err(format!("{written:?} never matched: a name ends with a dot, so write \\.$"));
        }
        Ok(search)
    }

    /// Errs towards yes.
    pub fn may_match_in(&self, zone: &Zone) -> bool {
        self.whole.regex().is_match(&format!("{zone}.")) || narrow::may_end_with(&self.steps, &format!(".{zone}."))
    }

    /// Whether `to` puts a dot behind a group that holds the name's final one. CoreDNS ends every `to` with a dot.
    pub fn doubles_the_final_dot(&self, to: &str) -> bool {
        self.steps.last_groups().any(|number| format!("{to}.").contains(&format!("{{{number}}}.")))
    }

    /// The pattern for the names below a zone alone.
    pub fn below(&self, zone: &Zone) -> Narrowed {
        let end = format!(".{zone}.");
        match narrow::to_end(&self.steps, &end) {
            Narrowed::Unknown => self.up_to_the_end(&end).map_or(Narrowed::Unknown, Narrowed::Anchored),
            known => known,
        }
    }

    /// A pattern that closes with plain text, and no `$`, is written for the end of a name.
    fn up_to_the_end(&self, end: &str) -> Option<NamePattern> {
        let steps = Steps::of(&self.written).ok().filter(Steps::closes_with_text)?;
        ["", r"\."].into_iter().find_map(|dot| {
            let anchored = Steps::of(&format!("{}(?:{}){dot}", steps.front(), self.written)).ok()?;
            if let Narrowed::Exact(pattern) = narrow::to_end(&anchored, end) { Some(pattern) } else { None }
        })
    }
}
