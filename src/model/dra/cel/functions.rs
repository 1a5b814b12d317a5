//! The functions that selectors have beyond CEL's own.

use std::cell::RefCell;
use std::cmp::Ordering;
use std::num::NonZeroUsize;

use cel::common::functions::Function;
use cel::common::types::{
    BOOL_TYPE, CelBool, CelDouble, CelInt, CelString, INT_TYPE, STRING_TYPE, Type,
};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError, extensions};
use itertools::Itertools;
use lru::LruCache;
use regex_lite::{Regex, RegexBuilder};

use super::values::{Quantity, Semver};
use super::{macros, meter};
use crate::model::dra::{Nanos, UNIT};
use crate::model::quantity;

type Args<'a, 'b, 'v> = &'a [CowVal<'b, 'v>];
type Outcome<'b, 'v> = Result<CowVal<'b, 'v>, ExecutionError>;

const KEPT_PATTERNS: NonZeroUsize = NonZeroUsize::new(32).unwrap();
/// A search takes memory by the product of a pattern's compiled size and its groups.
const LARGEST_PATTERN: usize = 128 << 10;
const MOST_GROUPS: usize = 32;

pub fn environment() -> Result<Env, DeclarationError> {
    let mut env = Env::stdlib();
    env.add_extension(extensions::strings)?;
    env.add_extension(extensions::lists)?;
    macros::add(&mut env)?;
    meter::add_functions(&mut env)?;

    let (quantity, semver) = (Quantity::cel_type, Semver::cel_type);
    let [text, flag, int] = [&STRING_TYPE, &BOOL_TYPE, &INT_TYPE];
    let globals: [(&str, &[&Type], Function); 8] = [
        ("matches", &[text, text], |args| matches(&args)),
        ("quantity", &[text], |args| {
            Ok(CowVal::owned(parse_quantity(&args)?))
        }),
        ("isQuantity", &[text], |args| {
            yes(parse_quantity(&args).is_ok())
        }),
        ("sign", &[quantity()], |args| {
            order(amount(&args, 0)?.cmp(&0))
        }),
        ("semver", &[text], |args| {
            Ok(CowVal::owned(parse_semver(&args)?))
        }),
        ("semver", &[text, flag], |args| {
            Ok(CowVal::owned(parse_semver(&args)?))
        }),
        ("isSemver", &[text], |args| yes(parse_semver(&args).is_ok())),
        ("isSemver", &[text, flag], |args| {
            yes(parse_semver(&args).is_ok())
        }),
    ];
    let mut methods: Vec<(&str, Vec<&Type>, Function)> = vec![
        ("matches", vec![text, text], |args| matches(&args)),
        ("sign", vec![quantity()], |args| {
            order(amount(&args, 0)?.cmp(&0))
        }),
        ("isInteger", vec![quantity()], |args| {
            yes(integer(amount(&args, 0)?).is_ok())
        }),
        ("asInteger", vec![quantity()], |args| {
            number(integer(amount(&args, 0)?)?)
        }),
        ("asApproximateFloat", vec![quantity()], |args| {
            approximate(&args)
        }),
        ("major", vec![semver()], |args| {
            number(version(&args, 0)?.major)
        }),
        ("minor", vec![semver()], |args| {
            number(version(&args, 0)?.minor)
        }),
        ("patch", vec![semver()], |args| {
            number(version(&args, 0)?.patch)
        }),
    ];
    for other in [quantity(), int] {
        methods.push(("add", vec![quantity(), other], |args| {
            combine(&args, Nanos::checked_add)
        }));
        methods.push(("sub", vec![quantity(), other], |args| {
            combine(&args, Nanos::checked_sub)
        }));
    }
    for own in [quantity(), semver()] {
        methods.push(("compareTo", vec![own, own], |args| order(compare(&args)?)));
        methods.push(("isGreaterThan", vec![own, own], |args| {
            yes(compare(&args)?.is_gt())
        }));
        methods.push(("isLessThan", vec![own, own], |args| {
            yes(compare(&args)?.is_lt())
        }));
    }

    let id = |name: &str, types: &[&Type]| {
        format!("{name}({})", types.iter().map(|own| own.name()).join(","))
    };
    let owned = |types: &[&Type]| types.iter().map(|&own| own.to_owned()).collect();
    for (name, types, function) in globals {
        env.add_overload(name, &id(name, types), owned(types), function)?;
    }
    for (name, types, function) in methods {
        let id = format!(".{}", id(name, &types));
        env.add_member_overload(name, &id, types[0].to_owned(), owned(&types[1..]), function)?;
    }
    Ok(env)
}

fn failure(function: &str, why: &str) -> ExecutionError {
    ExecutionError::function_error(function, why)
}

#[allow(clippy::unnecessary_wraps, reason = "it is what a function returns")]
fn yes<'b, 'v>(flag: bool) -> Outcome<'b, 'v> {
    Ok(CowVal::owned(CelBool::from(flag)))
}

fn number<'b, 'v>(number: impl TryInto<i64>) -> Outcome<'b, 'v> {
    let number = number
        .try_into()
        .map_err(|_| failure("int", "it is too large"))?;
    Ok(CowVal::owned(CelInt::from(number)))
}

fn order<'b, 'v>(order: Ordering) -> Outcome<'b, 'v> {
    number(order as i8)
}

fn text<'a>(args: Args<'a, '_, '_>, at: usize) -> Result<&'a str, ExecutionError> {
    let own = args.get(at).and_then(|own| own.downcast_ref::<CelString>());
    Ok(own.ok_or(ExecutionError::MissingArgumentOrTarget)?.inner())
}

/// A Quantity, or an int.
fn amount(args: Args, at: usize) -> Result<Nanos, ExecutionError> {
    let own = args
        .get(at)
        .ok_or(ExecutionError::MissingArgumentOrTarget)?;
    let whole = own
        .downcast_ref::<CelInt>()
        .map(|own| Nanos::from(*own.inner()) * UNIT);
    let quantity = own.downcast_ref::<Quantity>().map(|own| own.0);
    quantity
        .or(whole)
        .ok_or(ExecutionError::MissingArgumentOrTarget)
}

fn version<'a>(args: Args<'a, '_, '_>, at: usize) -> Result<&'a semver::Version, ExecutionError> {
    let own = args.get(at).and_then(|own| own.downcast_ref::<Semver>());
    Ok(&own.ok_or(ExecutionError::MissingArgumentOrTarget)?.0)
}

fn compare(args: Args) -> Result<Ordering, ExecutionError> {
    match version(args, 0) {
        Ok(own) => Ok(own.cmp_precedence(version(args, 1)?)),
        Err(_) => Ok(amount(args, 0)?.cmp(&amount(args, 1)?)),
    }
}

fn combine<'b, 'v>(args: Args, with: fn(Nanos, Nanos) -> Option<Nanos>) -> Outcome<'b, 'v> {
    let result = with(amount(args, 0)?, amount(args, 1)?);
    Ok(CowVal::owned(Quantity(
        result.ok_or_else(|| failure("quantity", "it is too large"))?,
    )))
}

fn integer(amount: Nanos) -> Result<i64, ExecutionError> {
    let whole = i64::try_from(amount / UNIT)
        .ok()
        .filter(|_| amount % UNIT == 0);
    whole.ok_or_else(|| failure("asInteger", "the quantity is no int"))
}

#[allow(clippy::cast_precision_loss, reason = "the function says so")]
fn approximate<'b, 'v>(args: Args) -> Outcome<'b, 'v> {
    let amount = amount(args, 0)?;
    let [whole, part] = [amount / UNIT, amount % UNIT].map(|own| own as f64);
    Ok(CowVal::owned(CelDouble::from(whole + part / 1e9)))
}

fn parse_quantity(args: Args) -> Result<Quantity, ExecutionError> {
    let text = text(args, 0)?;
    let amount = quantity::nanos(text)
        .ok_or_else(|| failure("quantity", &format!("{text:?} is no quantity")));
    Ok(Quantity(amount?))
}

/// A second argument of `true` allows a leading v, missing numbers and leading zeros.
fn parse_semver(args: Args) -> Result<Semver, ExecutionError> {
    let mut text = text(args, 0)?.to_owned();
    if args
        .get(1)
        .is_some_and(|flag| flag.equals(&CelBool::from(true)))
    {
        let bare = text.strip_prefix('v').unwrap_or(&text);
        let (numbers, rest) = bare.split_at(bare.find(['-', '+']).unwrap_or(bare.len()));
        // Only a version with all three numbers may have more after them.
        let least = if rest.is_empty() { 3 } else { 0 };
        let numbers = numbers.split('.').pad_using(least, |_| "0");
        let mut numbers =
            numbers.map(|own| own.parse::<u64>().map_or(own.into(), |own| own.to_string()));
        text = numbers.join(".") + rest;
    }
    let version = text
        .parse()
        .map_err(|_| failure("semver", &format!("{text:?} is no version")));
    Ok(Semver(version?))
}

/// The crate's own would compile its pattern again for each device.
fn matches<'b, 'v>(args: Args) -> Outcome<'b, 'v> {
    thread_local! {
        static PATTERNS: RefCell<LruCache<String, Regex>> = RefCell::new(LruCache::new(KEPT_PATTERNS));
    }
    let (subject, pattern) = (text(args, 0)?, text(args, 1)?);
    PATTERNS.with_borrow_mut(|patterns| {
        let compiled = patterns.try_get_or_insert_ref(pattern, || compile(pattern))?;
        yes(compiled.is_match(subject))
    })
}

fn compile(pattern: &str) -> Result<Regex, ExecutionError> {
    match RegexBuilder::new(pattern)
        .size_limit(LARGEST_PATTERN)
        .build()
    {
        Ok(compiled) if compiled.captures_len() <= MOST_GROUPS => Ok(compiled),
        Ok(_) => Err(failure("matches", "the pattern has too many groups")),
        Err(error) => Err(failure("matches", &error.to_string())),
    }
}
