//! A regular expression as the parts that match one after another, whatever groups they are in.

use std::ops::Range;

use regex::Regex;
use regex_syntax::ast::{self, AssertionKind, Ast, RepetitionKind, RepetitionRange};

/// A name has no more characters. The limit bounds the work of comparing steps with a zone.
const MAX_STEPS: usize = 256;

pub struct Steps {
    text: String,
    pub list: Vec<Step>,
    /// The number of each group that captures, and where it is in the text.
    groups: Vec<(u32, Range<usize>)>,
}

pub struct Step {
    /// Where it is in the text.
    span: Range<usize>,
    pub kind: Kind,
}

pub enum Kind {
    Start,
    End,
    Literal(char),
    /// Any one character of a class.
    One(Regex),
    /// At least `min` characters of the class that is written at `class`.
    Run {
        one: Regex,
        class: Range<usize>,
        min: usize,
        is_greedy: bool,
    },
    /// A part with no group that matches within one label, such as `dev|qa`, or one character at most, such as `\.?`.
    Short(Regex),
    /// Anything else. It is taken to match whatever it is asked about.
    Opaque,
}

impl Steps {
    pub fn of(text: &str) -> Result<Self, String> {
        let tree = ast::parse::Parser::new().parse(text).map_err(|error| format!("{text:?}: {}", error.kind()))?;
        let mut steps = Self { text: text.into(), list: Vec::new(), groups: Vec::new() };
        steps.add(&tree);
        // A flag changes what the steps after it mean. Ours always ignore case.
        if steps.list.len() > MAX_STEPS || has_flags(&text.replace("(?i)", "").replace("(?i:", "(?:")) {
            steps.list = vec![Step { span: 0..text.len(), kind: Kind::Opaque }];
            steps.groups.clear();
        }
        Ok(steps)
    }

    fn add(&mut self, tree: &Ast) {
        let kind = match tree {
            _ if self.list.len() > MAX_STEPS => return,
            Ast::Empty(_) | Ast::Flags(_) => return,
            Ast::Concat(concat) => return concat.asts.iter().for_each(|part| self.add(part)),
            Ast::Group(group) => {
                self.groups.extend(group.capture_index().map(|number| (number, span(tree))));
                return self.add(&group.ast);
            }
            Ast::Assertion(assertion) => match assertion.kind {
                AssertionKind::StartLine | AssertionKind::StartText => Some(Kind::Start),
                AssertionKind::EndLine | AssertionKind::EndText => Some(Kind::End),
                _ => None,
            },
            Ast::Literal(literal) => Some(Kind::Literal(literal.c)),
            _ if is_one_character(tree) => self.matcher(tree).map(Kind::One),
            Ast::Repetition(repeat) if is_one_character(&repeat.ast) && at_least(&repeat.op.kind).is_some() => {
                let (class, is_greedy) = (span(&repeat.ast), repeat.greedy);
                let run = self.matcher(&repeat.ast).zip(at_least(&repeat.op.kind));
                run.map(|(one, min)| Kind::Run { one, class, min, is_greedy })
            }
            _ if self.is_within_label(tree) || is_optional_character(tree) => self.matcher(tree).map(Kind::Short),
            _ => None,
        };
        self.list.push(Step { span: span(tree), kind: kind.unwrap_or(Kind::Opaque) });
    }

    fn matcher(&self, tree: &Ast) -> Option<Regex> {
        Regex::new(&format!("(?i)^(?:{})$", &self.text[span(tree)])).ok()
    }

    fn is_within_label(&self, tree: &Ast) -> bool {
        match tree {
            Ast::Empty(_) => true,
            Ast::Literal(literal) => literal.c != '.',
            Ast::Concat(concat) => concat.asts.iter().all(|part| self.is_within_label(part)),
            Ast::Alternation(choice) => choice.asts.iter().all(|part| self.is_within_label(part)),
            Ast::Repetition(repeat) => self.is_within_label(&repeat.ast),
            Ast::Group(group) => !group.is_capturing() && self.is_within_label(&group.ast),
            _ => is_one_character(tree) && self.matcher(tree).is_some_and(|one| !one.is_match(".")),
        }
    }

    /// What must come before the text, so that it matches from the start of a name as a search would.
    pub fn front(&self) -> &'static str {
        let reaches = |step: &Step| matches!(step.kind, Kind::Start) || self.is_wildcard(step);
        if self.list.first().is_some_and(reaches) { "" } else { ".*?" }
    }

    /// The same for the end of a name.
    pub fn back(&self) -> &'static str {
        let reaches = |step: &Step| match step.kind {
            Kind::End => true,
            Kind::Run { is_greedy, .. } => is_greedy && self.is_wildcard(step),
            _ => false,
        };
        if self.list.last().is_some_and(reaches) { "" } else { ".*" }
    }

    fn is_wildcard(&self, step: &Step) -> bool {
        matches!(&step.kind, Kind::Run { class, .. } if self.text[class.clone()] == *".")
    }

    /// The groups that hold the last character, if the text is matched against a whole name.
    pub fn last_groups(&self) -> impl Iterator<Item = u32> {
        let last = self.list.iter().rfind(|step| !matches!(step.kind, Kind::End));
        let holds_last = move |span: &Range<usize>| last.is_some_and(|step| span.contains(&step.span.start));
        self.groups.iter().filter(move |(_, span)| holds_last(span)).map(|(number, _)| *number)
    }

    pub fn closes_with_a_dot(&self) -> bool {
        let last = self.list.iter().rfind(|step| !matches!(step.kind, Kind::End));
        matches!(last, Some(Step { kind: Kind::Literal('.'), .. }))
    }

    pub fn needs_a_capital(&self) -> bool {
        !has_flags(&self.text) && self.list.iter().any(|step| matches!(step.kind, Kind::Literal('A'..='Z')))
    }
}

fn has_flags(text: &str) -> bool {
    text.split("(?").skip(1).any(|rest| !rest.starts_with([':', 'P', '<']))
}

fn span(tree: &Ast) -> Range<usize> {
    tree.span().start.offset..tree.span().end.offset
}

fn is_one_character(tree: &Ast) -> bool {
    matches!(tree, Ast::Literal(_) | Ast::Dot(_) | Ast::ClassPerl(_) | Ast::ClassUnicode(_) | Ast::ClassBracketed(_))
}

fn is_optional_character(tree: &Ast) -> bool {
    matches!(tree, Ast::Repetition(it) if it.op.kind == RepetitionKind::ZeroOrOne && is_one_character(&it.ast))
}

/// The least count of a repetition that has no greatest.
fn at_least(kind: &RepetitionKind) -> Option<usize> {
    match kind {
        RepetitionKind::ZeroOrMore => Some(0),
        RepetitionKind::OneOrMore => Some(1),
        RepetitionKind::Range(RepetitionRange::AtLeast(min)) => Some(*min as usize),
        _ => None,
    }
}
