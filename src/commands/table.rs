//! Tables that fit the terminal.

use std::fmt;

use comfy_table::{CellAlignment, ColumnConstraint, ContentArrangement, Row, presets};

use super::output::one_line;

/// In less, no name could be told from another. A terminal that narrow breaks the lines itself.
const NARROWEST: u16 = 64;

/// Its columns and lines. `None` where the output goes to a pipe or a file.
pub fn terminal() -> Option<(u16, usize)> {
    let size = rustix::termios::tcgetwinsize(rustix::stdio::stdout()).ok().filter(|size| size.ws_col > 0)?;
    Some((size.ws_col, size.ws_row.into()))
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Column {
    /// Never cut, as the next.
    Word(&'static str),
    Number(&'static str),
    /// It gets the width that is left, and goes on in further lines.
    Text(&'static str),
    /// The same, but it is cut.
    Name(&'static str),
}

pub struct Table {
    table: comfy_table::Table,
    is_cut: bool,
}

impl Table {
    pub fn new(columns: &[Column]) -> Self {
        use Column::{Name, Number, Text, Word};
        let mut table = comfy_table::Table::new();
        let headings = columns.iter().map(|(Word(it) | Number(it) | Text(it) | Name(it))| it);
        table.load_preset(presets::NOTHING).set_header(headings);
        if let Some((width, _)) = terminal() {
            table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width.max(NARROWEST));
        }
        for (index, (column, kind)) in table.column_iter_mut().zip(columns).enumerate() {
            column.set_padding((if index == 0 { 0 } else { 2 }, 0));
            if matches!(kind, Word(_) | Number(_)) {
                column.set_constraint(ColumnConstraint::ContentWidth);
            }
            if matches!(kind, Number(_)) {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        Self { table, is_cut: columns.iter().any(|column| matches!(column, Name(_))) }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        let mut row = Row::from(cells.into_iter().map(|cell| one_line(&cell)));
        if self.is_cut {
            row.max_height(1);
        }
        self.table.add_row(row);
    }
}

/// With its last line break.
impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.table.trim_fmt())
    }
}
