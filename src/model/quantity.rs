//! Kubernetes quantities as exact integers. The crates that read them go through floating point.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a quantity of zero or more, such as 512Mi")]
pub struct BadQuantity(String);

/// Whole units, rounded up as Kubernetes rounds them.
pub fn units(text: &str) -> Result<u64, BadQuantity> {
    saturated(text, 0).ok_or_else(|| BadQuantity(text.into()))
}

/// Thousandths, rounded up.
pub fn millis(text: &str) -> Result<u64, BadQuantity> {
    saturated(text, 3).ok_or_else(|| BadQuantity(text.into()))
}

/// Billionths, with their sign.
pub fn nanos(text: &str) -> Option<i128> {
    let negated = text.strip_prefix('-').filter(|rest| !rest.starts_with('+'));
    let amount = i128::try_from(scaled(negated.unwrap_or(text), 9)?).unwrap_or(i128::MAX);
    Some(if negated.is_some() { -amount } else { amount })
}

fn saturated(text: &str, scale: i64) -> Option<u64> {
    Some(u64::try_from(scaled(text, scale)?).unwrap_or(u64::MAX))
}

/// The value times ten to the `scale`. Too large a value saturates.
fn scaled(text: &str, scale: i64) -> Option<u128> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, suffix) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if (whole.is_empty() && fraction.is_empty()) || fraction.contains('.') {
        return None;
    }
    let fraction = fraction.trim_end_matches('0');
    let digits = whole.bytes().chain(fraction.bytes());
    let mantissa = digits.fold(0_u128, |sum, digit| {
        sum.saturating_mul(10)
            .saturating_add(u128::from(digit - b'0'))
    });
    let (bits, tens) = multiplier(suffix)?;
    let value = mantissa.saturating_mul(1 << bits);
    let tens = tens + scale - i64::try_from(fraction.len()).ok()?;
    let power = 10_u128.saturating_pow(u32::try_from(tens.unsigned_abs()).unwrap_or(u32::MAX));
    Some(if tens < 0 {
        value.div_ceil(power)
    } else {
        value.saturating_mul(power)
    })
}

/// A suffix as powers of two and of ten.
fn multiplier(suffix: &str) -> Option<(u32, i64)> {
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]
        .into_iter()
        .zip((10..).step_by(10))
        .map(|(s, bits)| (s, (bits, 0)));
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]
        .into_iter()
        .zip((-9..).step_by(3));
    let named = binary
        .chain(decimal.map(|(s, tens)| (s, (0, tens))))
        .find(|(name, _)| *name == suffix);
    match named {
        Some((_, powers)) => Some(powers),
        None => Some((
            0,
            suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?.into(),
        )),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn every_form_is_exact() {
        let cases = [
            ("1.5Gi", 1_610_612_736),
            ("1k", 1000),
            ("1E", 10_u64.pow(18)),
            ("12e2", 1200),
            (".5Ki", 512),
            ("100m", 1),
            ("0", 0),
            ("9007199254740993", 9_007_199_254_740_993),
            ("1e99", u64::MAX),
        ];
        for (text, value) in cases {
            assert_eq!(units(text), Ok(value), "{text}");
        }
        assert_eq!(
            (millis("4.1"), millis("250m"), millis("1n")),
            (Ok(4100), Ok(250), Ok(1))
        );
    }

    #[test]
    fn what_is_no_quantity_is_refused() {
        for text in ["", "-1", "Gi", "1GB", "1.2.3", ".", "1e", "1 Gi", "1K"] {
            assert!(units(text).is_err(), "{text}");
        }
    }

    proptest! {
        #[test]
        fn thousandths_and_units_agree_on_any_text(text in "[-+0-9.]{0,45}[eEKMGinmé-]{0,2}[0-9]{0,11}") {
            match (units(&text), millis(&text)) {
                (Ok(units), Ok(millis)) if millis < u64::MAX => prop_assert_eq!(units, millis.div_ceil(1000)),
                (units, millis) => prop_assert_eq!(units.is_ok(), millis.is_ok()),
            }
        }
    }

    crate::fuzz::fuzz! {
        fn only_the_apis_own_characters_make_a_quantity(text in ["1.5Gi", "250m", "12e3"]) {
            assert!(units(&text).is_err() || text.chars().all(|c| c.is_ascii_digit() || "+-.eEinumkKMGTP".contains(c)), "{text:?}");
        }
    }
}
