//! Which devices a request's selectors pick. CEL cannot be interrupted, so the allocator only looks verdicts up.

use std::sync::Arc;

use k8s_openapi::api::resource::v1::DeviceSelector;
use roaring::RoaringTreemap;

use super::cel::Expressions;
use super::pool::NumberedSlice;
use crate::model::Signature;

#[derive(Debug, PartialEq)]
pub struct Selectors {
    expressions: Vec<String>,
    signature: Signature,
}

/// A class's selectors, and those that a request adds.
#[derive(Clone, Debug)]
pub struct Selection {
    pub class: Arc<Selectors>,
    pub own: Option<Arc<Selectors>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SelectionId(Signature, Option<Signature>);

/// What a selection says of the devices, by their serial numbers.
#[derive(Debug, Default)]
pub struct Verdicts {
    /// The devices from this number on have not been judged.
    pub end: u64,
    pub matches: RoaringTreemap,
    /// The devices on which an expression failed.
    pub failures: RoaringTreemap,
    /// What it said on the last of those.
    pub failure: String,
    /// Why the selection can be used on no device.
    pub broken: Option<String>,
}

/// The devices that a selection has yet to be evaluated on.
#[derive(Clone, Debug)]
pub struct Evaluation {
    pub selection: Selection,
    pub slices: Vec<NumberedSlice>,
    pub end: u64,
}

impl Selectors {
    /// `None` when one is not in CEL.
    pub fn of(selectors: Option<Vec<DeviceSelector>>) -> Option<Self> {
        let each = selectors
            .into_iter()
            .flatten()
            .map(|own| Some(own.cel?.expression));
        let expressions: Vec<String> = each.collect::<Option<_>>()?;
        let signature = Signature::of(&expressions);
        Some(Self {
            expressions,
            signature,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.expressions.is_empty()
    }
}

impl Selection {
    pub fn id(&self) -> SelectionId {
        SelectionId(
            self.class.signature,
            self.own.as_ref().map(|own| own.signature),
        )
    }
}

impl Verdicts {
    pub fn broken(why: String) -> Self {
        Self {
            end: u64::MAX,
            broken: Some(why),
            ..Self::default()
        }
    }

    /// Takes in those on later devices.
    pub fn extend(&mut self, later: Self) {
        self.end = self.end.max(later.end);
        self.matches |= later.matches;
        self.matches.optimize();
        if !later.failures.is_empty() {
            self.failures |= later.failures;
            self.failure = later.failure;
        }
        self.broken = self.broken.take().or(later.broken);
    }
}

impl Evaluation {
    /// `is_overdue` is asked after each expression, with the number of devices that are done.
    pub fn run(&self, is_overdue: impl Fn(usize) -> bool) -> Verdicts {
        let Selection { class, own } = &self.selection;
        let texts = [class]
            .into_iter()
            .chain(own)
            .flat_map(|own| &own.expressions);
        let expressions = match Expressions::compile(texts) {
            Ok(expressions) => expressions,
            Err(why) => return Verdicts::broken(why),
        };
        let devices = self
            .slices
            .iter()
            .flat_map(|NumberedSlice { first, slice }| {
                (*first..)
                    .zip(&slice.devices)
                    .map(|(serial, device)| (serial, &slice.pool, device))
            });
        let mut verdicts = Verdicts {
            end: self.end,
            ..Verdicts::default()
        };
        for (done, (serial, pool, device)) in devices.enumerate() {
            let mut verdict = Ok(true);
            for result in expressions.evaluate(&pool.driver, &device.traits) {
                if is_overdue(done) {
                    return Verdicts::broken("takes too long to evaluate".into());
                }
                verdict = result;
                if verdict != Ok(true) {
                    break;
                }
            }
            match verdict {
                Ok(true) => _ = verdicts.matches.insert(serial),
                Ok(false) => {}
                Err(why) => {
                    verdicts.failures.insert(serial);
                    verdicts.failure = format!(
                        "fails on the device {} of the pool {}: {why}",
                        device.name, pool.name
                    );
                }
            }
        }
        verdicts
    }
}
