//! Mutation fuzzing for the parsers' tests. `PROPTEST_CASES` sets how long it goes on.

use proptest::prelude::*;
use proptest::sample::{Index, select};

const AWKWARD: [&str; 24] = [
    "",
    "\n",
    "\r\n",
    "\0",
    " ",
    ",",
    "=",
    ":",
    "::",
    "+",
    "-",
    ".",
    "/",
    "../",
    "\"",
    "{",
    "]",
    "é",
    "\u{1b}[2J",
    "0",
    "-1",
    "18446744073709551616",
    "1e999",
    "null",
];

/// One of the samples, with a few parts cut out, doubled, or replaced by something awkward.
pub fn mutated(samples: &'static [&'static str]) -> impl Strategy<Value = String> {
    let edits = prop::collection::vec(
        (
            any::<Index>(),
            0..12_usize,
            prop::option::weighted(0.8, select(&AWKWARD[..])),
        ),
        0..5,
    );
    (select(samples), edits).prop_map(|(sample, edits)| {
        edits
            .into_iter()
            .fold(sample.to_owned(), |mut text, (at, length, with)| {
                let start = text.floor_char_boundary(at.index(text.len() + 1));
                let end = text.floor_char_boundary(start + length);
                let doubled = text[start..end].repeat(2);
                text.replace_range(start..end, with.unwrap_or(&doubled));
                text
            })
    })
}

/// Property tests whose arguments are mutations of the samples given for each.
macro_rules! fuzz {
    ($(fn $name:ident($($argument:ident in $samples:expr),+) $body:block)+) => {
        proptest::proptest! {$(
            #[test]
            fn $name($($argument in crate::fuzz::mutated(&$samples)),+) $body
        )+}
    };
}
pub(crate) use fuzz;
