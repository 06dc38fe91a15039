//! A time as an operator writes it.

use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

const DAY: SignedDuration = SignedDuration::from_hours(24);

#[derive(Clone, Copy, Debug)]
pub struct Moment {
    /// For a time of day, the last one that has passed.
    pub time: Timestamp,
    is_time_of_day: bool,
}

impl Moment {
    /// A time of day that ends a span may be yet to come.
    pub fn after(self, start: Option<Timestamp>) -> Timestamp {
        if self.is_time_of_day && start.is_some_and(|start| self.time < start) { self.time + DAY } else { self.time }
    }
}

pub fn parse(text: &str) -> Result<Moment, &'static str> {
    before(text.trim(), Timestamp::now()).ok_or(
        "expected a time such as 03:12 or 2026-01-31 03:12, which are in UTC, 2026-01-31T03:12:00+01:00, or 2h for \
         two hours ago",
    )
}

fn before(text: &str, now: Timestamp) -> Option<Moment> {
    let in_utc = |time: DateTime| TimeZone::UTC.to_timestamp(time).ok();
    if let Ok(time) = Time::strptime("%H:%M:%S", text).or_else(|_| Time::strptime("%H:%M", text)) {
        let today = in_utc(TimeZone::UTC.to_datetime(now).date().to_datetime(time))?;
        return Some(Moment { time: if today > now { today - DAY } else { today }, is_time_of_day: true });
    }
    let ago = || now.checked_sub(humantime::parse_duration(text.trim_end_matches(" ago")).ok()?).ok();
    let time = text.parse().ok().or_else(|| in_utc(text.parse().ok()?)).or_else(ago)?;
    Some(Moment { time, is_time_of_day: false })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_to_write_a_time_is_read() {
        let now = "2026-03-01T09:00:00Z".parse().unwrap();
        for (text, expected) in [
            ("03:12", Some("2026-03-01T03:12:00Z")),
            ("3:12:30", Some("2026-03-01T03:12:30Z")),
            ("23:00", Some("2026-02-28T23:00:00Z")),
            ("2026-01-31 03:12", Some("2026-01-31T03:12:00Z")),
            ("2026-01-31T03:12:00+01:00", Some("2026-01-31T02:12:00Z")),
            ("90m ago", Some("2026-03-01T07:30:00Z")),
            ("12", None),
            ("25:00", None),
            ("03:12+01:00", None),
        ] {
            assert_eq!(before(text, now).map(|it| it.time.to_string()).as_deref(), expected, "{text}");
        }
        let [since, until] = ["08:00", "11:00"].map(|text| before(text, now).unwrap());
        assert_eq!(until.after(Some(since.time)).to_string(), "2026-03-01T11:00:00Z");
    }
}
