//! The `strftime` codes that chat templates use to tell the model today's date. The zone is UTC.

use std::time::{SystemTime, UNIX_EPOCH};

use super::invalid;

const MONTHS: &str = "January February March April May June July August September October November December";
/// From the first day of 1970.
const WEEKDAYS: [&str; 7] = ["Thursday", "Friday", "Saturday", "Sunday", "Monday", "Tuesday", "Wednesday"];
const DAY_SECONDS: u64 = 86_400;

pub fn strftime(format: &str, time: SystemTime) -> Result<String, minijinja::Error> {
    let seconds = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    let (year, month, day) = date(seconds / DAY_SECONDS);
    let month_name = MONTHS.split(' ').nth(month - 1).expect("a year has twelve months");
    let weekday = WEEKDAYS[(seconds / DAY_SECONDS % 7) as usize];
    let mut out = String::new();
    let mut characters = format.chars();
    while let Some(character) = characters.next() {
        if character != '%' {
            out.push(character);
            continue;
        }
        out += &match characters.next() {
            Some('Y') => year.to_string(),
            Some('y') => format!("{:02}", year % 100),
            Some('m') => format!("{month:02}"),
            Some('B') => month_name.into(),
            Some('b') => month_name[..3].into(),
            Some('d') => format!("{day:02}"),
            Some('A') => weekday.into(),
            Some('a') => weekday[..3].into(),
            Some('H') => format!("{:02}", seconds / 3600 % 24),
            Some('M') => format!("{:02}", seconds / 60 % 60),
            Some('S') => format!("{:02}", seconds % 60),
            Some('%') => "%".into(),
            _ => return Err(invalid(format!("the date format {format:?} is not supported"))),
        };
    }
    Ok(out)
}

/// The year, month and day that lie `days` after the first day of 1970.
fn date(mut days: u64) -> (u64, usize, u64) {
    let (mut year, mut month) = (1970u64, 1);
    loop {
        let is_leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let month_days = match month {
            2 => 28 + u64::from(is_leap),
            4 | 6 | 9 | 11 => 30,
            _ => 31,
        };
        if days < month_days {
            return (year, month, days + 1);
        }
        days -= month_days;
        (year, month) = if month == 12 { (year + 1, 1) } else { (year, month + 1) };
    }
}
