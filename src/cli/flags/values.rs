//! Reads the values of flags that are more than a number or a word.

use crate::Normalization;

pub fn parse_range(text: &str) -> Result<[f32; 2], &'static str> {
    const ADVICE: &str = "write it as LOW,HIGH";
    let number = |text: &str| text.trim().parse().map_err(|_| ADVICE);
    let (low, high) = text.split_once(',').ok_or(ADVICE)?;
    Ok([number(low)?, number(high)?])
}

pub fn parse_named_range(text: &str) -> Result<(String, [f32; 2]), &'static str> {
    let (name, range) = text.rsplit_once('=').unwrap_or(("", text));
    Ok((name.into(), parse_range(range)?))
}

pub fn parse_normalization(text: &str) -> Result<Normalization, &'static str> {
    const ADVICE: &str = "write it as MEAN/STD, such as 127.5/127.5 or 124,116,104/58,57,57";
    let numbers = |list: &str| -> Result<Vec<f32>, _> {
        list.split(',')
            .map(|number| number.trim().parse().map_err(|_| ADVICE))
            .collect()
    };
    let (mean, std) = text.split_once('/').ok_or(ADVICE)?;
    Ok(Normalization {
        mean: numbers(mean)?,
        std: numbers(std)?,
    })
}

/// A number above 1 can only be meant in percent.
pub fn parse_share(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse::<f64>();
    let number = number.map_err(|_| "write it as 0.99 or 99%")?;
    Ok(if text.ends_with('%') || number > 1.0 {
        number / 100.0
    } else {
        number
    })
}

pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    const ADVICE: &str = "write it in bytes, or with kB, MB, GB, KiB, MiB or GiB";
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit: u32 = match text[digits.len()..].to_lowercase().as_str() {
        "" | "b" => 1,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        "kib" => 1 << 10,
        "mib" => 1 << 20,
        "gib" => 1 << 30,
        _ => return Err(ADVICE),
    };
    let number = digits
        .trim()
        .parse::<f64>()
        .ok()
        .filter(|&number| number > 0.0);
    Ok((number.ok_or(ADVICE)? * f64::from(unit)).round() as u64)
}

pub fn parse_percent(text: &str) -> Result<f64, &'static str> {
    text.trim_end_matches('%')
        .parse()
        .map_err(|_| "write it as 1.5 or 1.5%")
}
