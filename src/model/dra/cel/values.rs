//! The variable `device`, and the types that Kubernetes adds to CEL.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};

use cel::ExecutionError;
use cel::common::traits::{Container, Indexer, Iterable, Sizer};
use cel::common::types::{CelBool, CelInt, CelMap, CelMapKey, CelString, MAP_TYPE, Type};
use cel::common::value::{CowVal, StaticVal, Val};

use crate::model::dra::Nanos;
use crate::model::dra::device::{Attribute, Traits, qualify};

#[derive(Clone, Debug)]
pub struct Quantity(pub Nanos);

#[derive(Clone, Debug)]
pub struct Semver(pub semver::Version);

/// Makes a type a CEL value that has only equality.
macro_rules! opaque {
    ($type:ident, $name:literal, $equals:expr) => {
        impl StaticVal for $type {}

        impl Val for $type {
            fn get_type(&self) -> &Type {
                Self::cel_type()
            }

            fn cel_type() -> &'static Type {
                static TYPE: Type = Type::new_unspecified_type($name);
                &TYPE
            }

            fn equals(&self, other: &dyn Val) -> bool {
                let equals: fn(&Self, &Self) -> bool = $equals;
                other
                    .downcast_ref::<Self>()
                    .is_some_and(|other| equals(self, other))
            }

            fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
                Box::new(self.clone())
            }

            fn as_any(&self) -> Option<&dyn Any> {
                Some(self)
            }
        }
    };
}

opaque!(Quantity, "kubernetes.Quantity", |a, b| a.0 == b.0);
opaque!(Semver, "kubernetes.Semver", |a, b| a
    .0
    .cmp_precedence(&b.0)
    .is_eq());

/// A map in which an unknown domain is an empty map, and no error.
#[derive(Clone, Debug)]
struct Domains(CelMap<'static>);

impl Val for Domains {
    fn get_type(&self) -> &Type {
        Self::cel_type()
    }

    fn cel_type() -> &'static Type {
        &MAP_TYPE
    }

    fn as_container(&self) -> Option<&dyn Container> {
        self.0.as_container()
    }

    fn as_indexer<'b, 'v>(&'b self) -> Option<&'b (dyn Indexer + 'v)>
    where
        Self: 'v,
    {
        Some(self)
    }

    fn as_iterable<'b, 'v>(&'b self) -> Option<&'b (dyn Iterable + 'v)>
    where
        Self: 'v,
    {
        self.0.as_iterable()
    }

    fn as_sizer(&self) -> Option<&dyn Sizer> {
        self.0.as_sizer()
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
        Box::new(self.clone())
    }
}

impl Indexer for Domains {
    fn get<'b, 'v>(&'b self, domain: &dyn Val) -> Result<CowVal<'b, 'v>, ExecutionError>
    where
        Self: 'v,
    {
        match Indexer::get(&self.0, domain) {
            Err(ExecutionError::NoSuchKey(_)) => Ok(CowVal::owned(CelMap::default())),
            found => found,
        }
    }

    fn steal<'v>(self: Box<Self>, domain: &dyn Val) -> Result<Box<dyn Val + 'v>, ExecutionError>
    where
        Self: 'v,
    {
        Ok(self.get(domain)?.into_owned())
    }
}

fn text(text: &str) -> CelString<'static> {
    CelString::from(text.to_owned())
}

fn map<'a>(entries: impl IntoIterator<Item = (&'a str, Box<dyn Val>)>) -> CelMap<'static> {
    let entries = entries
        .into_iter()
        .map(|(key, value)| (CelMapKey::String(text(key)), value));
    CelMap::from(entries.collect::<HashMap<_, _>>())
}

fn domains<'a>(
    driver: &'a str,
    entries: impl Iterator<Item = (&'a str, Box<dyn Val>)>,
) -> Box<dyn Val> {
    let mut by_domain: BTreeMap<&str, Vec<_>> = BTreeMap::new();
    for (name, value) in entries {
        let (domain, name) = qualify(driver, name);
        by_domain.entry(domain).or_default().push((name, value));
    }
    let each = by_domain
        .into_iter()
        .map(|(domain, own)| (domain, Box::new(map(own)) as Box<dyn Val>));
    Box::new(Domains(map(each)))
}

fn attribute(attribute: &Attribute) -> Option<Box<dyn Val>> {
    Some(match attribute {
        Attribute::Int(number) => Box::new(CelInt::from(*number)),
        Attribute::Bool(flag) => Box::new(CelBool::from(*flag)),
        Attribute::String(own) => Box::new(text(own)),
        Attribute::Version(own) => Box::new(Semver(own.parse().ok()?)),
    })
}

pub fn device(driver: &str, traits: &Traits) -> Box<dyn Val> {
    let attributes = traits
        .attributes
        .iter()
        .filter_map(|(name, own)| Some((&**name, attribute(own)?)));
    let capacity = (traits.capacity.iter())
        .map(|(name, own)| (&**name, Box::new(Quantity(own.value)) as Box<dyn Val>));
    Box::new(map([
        ("driver", Box::new(text(driver)) as Box<dyn Val>),
        ("attributes", domains(driver, attributes)),
        ("capacity", domains(driver, capacity)),
        (
            "allowMultipleAllocations",
            Box::new(CelBool::from(traits.is_shareable)),
        ),
    ]))
}
