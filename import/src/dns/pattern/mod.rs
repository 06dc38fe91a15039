//! CoreDNS searches a name, with its final dot, for a regular expression. Ours must match the whole name.

mod ending;
mod steps;

use portolan_common::config::NamePattern;

use self::steps::Steps;
use super::zone::Zone;

/// A regular expression of a Corefile.
pub struct Search {
    /// The same matches, with the same groups.
    pub whole: NamePattern,
    steps: Steps,
    /// It may match the final dot, and may match without it too.
    may_take_the_final_dot: bool,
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
        let may_take_the_final_dot =
            ending::may_end_with(&steps, ".") && !(back.is_empty() && steps.closes_with_a_dot());
        let search = Self { may_take_the_final_dot, steps: Steps::of(&whole.to_string())?, whole };
        if !ending::may_end_with(&search.steps, ".") {
            return Err(format!("{written:?} never matched: a name ends with a dot, so write \\.$"));
        }
        Ok(search)
    }

    /// The pattern for a rewrite to `to`. Ours is tried first without the final dot, which could give other groups.
    pub fn for_rewrite(&self, to: &str) -> NamePattern {
        // After the last letter of a name there is the boundary of a word, and after its final dot there is none.
        let with_the_dot = || format!(r"(?:{})\B", self.whole).parse().ok();
        let matters = self.may_take_the_final_dot && !self.doubles_the_final_dot(to);
        matters.then(with_the_dot).flatten().unwrap_or_else(|| self.whole.clone())
    }

    /// Errs towards yes.
    pub fn may_match_in(&self, zone: &Zone) -> bool {
        self.whole.regex().is_match(&format!("{zone}.")) || ending::may_end_with(&self.steps, &format!(".{zone}."))
    }

    /// Whether `to` puts a dot behind a group that holds the name's final one. CoreDNS ends every `to` with a dot.
    pub fn doubles_the_final_dot(&self, to: &str) -> bool {
        self.steps.last_groups().any(|number| format!("{to}.").contains(&format!("{{{number}}}.")))
    }
}
