//! Bar charts in SVG: a bar for each median, and a line over its range.

use std::collections::BTreeMap;
use std::path::Path;

use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::figures::{Figure, Subject};
use super::results::{Results, Spread};
use super::table::heading;
use crate::output::figure;

const CHARTS: [(&str, &[Figure]); 7] = [
    ("dns.svg", &[Figure::ClusterDns, Figure::PodDns, Figure::OutsideDns, Figure::UncachedDns]),
    ("ipvs.svg", &[Figure::IpvsColdStart, Figure::IpvsUpdate, Figure::IpvsMemory]),
    ("lookups.svg", &[Figure::GlibcExternal, Figure::MuslExternal, Figure::GlibcOtherNamespace]),
    ("control.svg", &[Figure::ColdStart, Figure::Update, Figure::Memory]),
    ("traffic.svg", &[Figure::Connections, Figure::RelayConnections, Figure::RelayThroughput]),
    ("dead-backend.svg", &[Figure::DeadBackendFailures, Figure::DeadBackendDelays, Figure::DeadBackendReturn]),
    ("api-server.svg", &[Figure::ApiStartBytes, Figure::ApiRestartBytes, Figure::ApiStartCpu, Figure::ApiWriteBytes]),
];
const WIDTH: u32 = 760;
const ROW: i32 = 26;
const BARS_START: i32 = 270;
const LONGEST_BAR: f64 = 410.0;
const OURS: RGBColor = RGBColor(0, 114, 178);
const THEIRS: RGBColor = RGBColor(176, 176, 176);

type Panel<'a> = (Figure, &'a BTreeMap<Subject, Spread>);

pub fn draw_all(results: &Results, folder: &Path) -> anyhow::Result<()> {
    let figures = results.figures();
    for (name, shown) in CHARTS {
        let panels: Vec<_> = shown.iter().filter_map(|figure| Some((*figure, figures.get(figure)?))).collect();
        let file = folder.join(name);
        if !panels.is_empty() {
            draw(&file, &panels, results.services)?;
        } else if file.exists() {
            std::fs::remove_file(file)?;
        }
    }
    Ok(())
}

fn draw(file: &Path, panels: &[Panel], services: u32) -> anyhow::Result<()> {
    let rows: usize = panels.iter().map(|(_, bars)| bars.len() + 2).sum::<usize>() + 1;
    let area = SVGBackend::new(file, (WIDTH, rows as u32 * ROW as u32)).into_drawing_area();
    area.fill(&WHITE)?;
    let text = |size, side| TextStyle::from(("sans-serif", size)).pos(Pos::new(side, VPos::Center));
    let mut middle = ROW;
    for (measured, bars) in panels {
        area.draw_text(&heading(*measured), &text(18, HPos::Left), (12, middle))?;
        let most = bars.values().map(|spread| spread.most).fold(f64::MIN_POSITIVE, f64::max);
        let at = |value: f64| BARS_START + (value / most * LONGEST_BAR).ceil() as i32;
        for (subject, spread) in *bars {
            middle += ROW;
            let colour =
                if matches!(subject, Subject::Portolan | Subject::PortolanWithAutopath | Subject::PortolanUserspace) {
                    OURS
                } else {
                    THEIRS
                };
            area.draw_text(subject.name(), &text(16, HPos::Right), (BARS_START - 10, middle))?;
            area.draw(&Rectangle::new([(BARS_START, middle - 9), (at(spread.median), middle + 9)], colour.filled()))?;
            area.draw(&PathElement::new([(at(spread.least), middle), (at(spread.most), middle)], BLACK))?;
            area.draw_text(&figure(spread.median), &text(16, HPos::Left), (at(spread.most) + 8, middle))?;
        }
        middle += 2 * ROW;
    }
    let caption =
        format!("{} Services with 5 endpoints each. Bars are medians, and lines ranges.", figure(services.into()));
    area.draw_text(&caption, &text(15, HPos::Left), (12, middle - ROW / 2))?;
    Ok(area.present()?)
}
