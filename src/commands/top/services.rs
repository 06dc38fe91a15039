//! A page of `top services`.

use std::fmt::{self, Write};

use portolan_proxy::Traffic;

use super::{height, rate};
use crate::admin::report::TopServices;
use crate::commands::table::Column::{Name, Number};
use crate::commands::table::Table;

/// The heading, the table's, and the line that says what is left out.
const FIXED_LINES: usize = 4;
/// That each Service may show, however many Services there are.
const FEWEST_BACKENDS: usize = 3;

pub fn as_text(f: &mut String, page: &TopServices, lines: usize) -> fmt::Result {
    let TopServices { node, seconds, counts_bytes, service_count, services, notes } = page;
    writeln!(f, "Services on {}, for each second of the last {seconds:.1} s", node.escape_debug())?;
    notes.iter().try_for_each(|note| writeln!(f, "Note: {note}"))?;
    if services.is_empty() {
        return writeln!(f, "\nNo Service had any traffic.");
    }
    let columns = [
        Name("SERVICE AND BACKEND"),
        Number("CONNECTIONS"),
        Number("FAILURES"),
        Number("BYTES SENT"),
        Number("RECEIVED"),
    ];
    let columns = &columns[..if *counts_bytes { 5 } else { 3 }];
    let row = |name: String, it: &Traffic| {
        let rates = [it.connections, it.failures, it.bytes_sent, it.bytes_received].map(|count| rate(count, *seconds));
        [name].into_iter().chain(rates).take(columns.len())
    };
    let (mut table, mut room, mut shown) =
        (Table::new(columns), lines.saturating_sub(FIXED_LINES + height(notes)).max(2), 0);
    let share = (room / services.len()).saturating_sub(1).max(FEWEST_BACKENDS);
    for service in services {
        let backends = service.backends.len().min(share).min(room.saturating_sub(1));
        if backends == 0 {
            break;
        }
        let of = if backends < service.backend_count {
            format!(" ({backends} of {})", service.backend_count)
        } else {
            String::new()
        };
        table.row(row(format!("{}{of}", service.service), &service.traffic));
        for backend in &service.backends[..backends] {
            table.row(row(
                backend.address.map_or("  no backend".into(), |address| format!("  {address}")),
                &backend.traffic,
            ));
        }
        (room, shown) = (room - 1 - backends, shown + 1);
    }
    write!(f, "\n{table}")?;
    match service_count - shown {
        0 => Ok(()),
        more => writeln!(f, "and {more} more: see --output json"),
    }
}
