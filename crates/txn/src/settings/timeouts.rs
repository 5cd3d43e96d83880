//! The client's timeouts that no single shard can measure, since each sees only part of what the client does.

use std::time::Duration;

pub const NAMES: [&str; 3] = ["statement_timeout", "idle_in_transaction_session_timeout", "idle_session_timeout"];

/// `None` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timeouts {
    pub statement: Option<Duration>,
    pub idle_in_transaction: Option<Duration>,
    pub idle_session: Option<Duration>,
}

impl Timeouts {
    /// `value` gives a setting as Postgres shows it.
    pub(super) fn read<'a>(value: impl Fn(&str) -> Option<&'a str>) -> Self {
        let [statement, idle_in_transaction, idle_session] = NAMES.map(|name| duration(value(name)?));
        Self { statement, idle_in_transaction, idle_session }
    }
}

fn duration(shown: &str) -> Option<Duration> {
    let (number, unit) = shown.split_at(shown.find(|c: char| !c.is_ascii_digit()).unwrap_or(shown.len()));
    let milliseconds: u64 = match unit {
        "" | "ms" => 1,
        "s" => 1_000,
        "min" => 60_000,
        "h" => 3_600_000,
        "d" => 86_400_000,
        _ => return None,
    };
    Some(Duration::from_millis(milliseconds * u64::from(number.parse::<u32>().ok().filter(|&number| number > 0)?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_postgres_shows_them() {
        let read = ["0", "450ms", "2s", "3min", "1h", "1d"].map(|shown| duration(shown).map(|it| it.as_millis()));
        assert_eq!(read, [None, Some(450), Some(2_000), Some(180_000), Some(3_600_000), Some(86_400_000)]);
    }
}
