//! The watches of `resource.k8s.io`, which a cluster before 1.34 does not serve.

use std::num::NonZeroUsize;
use std::sync::Arc;

use k8s_openapi::api::resource::{v1, v1alpha3, v1beta2};
use lru::LruCache;

use super::optional::OptionalKinds;
use super::{Feed, Message};
use crate::api::nvidia_domain::NvidiaDomain;
use crate::model::dra::claim::{ClaimSpec, Class};
use crate::model::dra::device::{Slice, Taint, TaintRule};
use crate::model::dra::status::Claim;
use crate::scheduler::cache::Update;
use crate::scheduler::cache::dra::DraUpdate;

/// The claims of one template come together, and share one copy of their spec.
const SPECS_KEPT: NonZeroUsize = NonZeroUsize::new(64).unwrap();

/// The kind has the same fields in each version.
macro_rules! taint_rules {
    ($optional:ident, $version:ident) => {
        $optional.add_vital::<$version::DeviceTaintRule>(|feed| {
            feed.kind(|_, rule: Option<$version::DeviceTaintRule>| {
                let rule = rule.and_then(|rule| {
                    let (selector, taint) = (rule.spec.device_selector?, rule.spec.taint);
                    Some(TaintRule {
                        driver: selector.driver,
                        pool: selector.pool,
                        device: selector.device,
                        taint: Taint::of(taint.key, taint.value, &taint.effect)?,
                    })
                });
                Update::Dra(DraUpdate::TaintRule(stringify!($version), rule))
            });
        });
    };
}

pub(super) fn add_kinds<M: Message>(optional: &mut OptionalKinds<M>) {
    taint_rules!(optional, v1);
    taint_rules!(optional, v1beta2);
    taint_rules!(optional, v1alpha3);
    optional.add::<v1::DeviceClass>(|feed| {
        feed.kind(|_, class| Update::Dra(DraUpdate::Class(Option::map(class, Class::of))));
    });
    optional.add::<v1::ResourceSlice>(|feed| {
        feed.kind(|_, slice| {
            Update::Dra(DraUpdate::Slice(Option::map(slice, |own| {
                Slice::of(own).into()
            })))
        });
    });
    optional.add::<v1::ResourceClaimTemplate>(|feed| {
        feed.kind(|_, template| {
            Update::Dra(DraUpdate::Template(Option::map(template, spec_of_template)))
        });
    });
    optional.add::<v1::ResourceClaim>(claims);
    optional.add::<NvidiaDomain>(|feed| {
        let read = |_: &_, domain| {
            vec![Update::Dra(DraUpdate::NvidiaDomain(Option::map(
                domain,
                Arc::new,
            )))]
        };
        feed.kind_with_several(read, Some(Update::Dra(DraUpdate::NvidiaDomainsListed)));
    });
}

pub fn spec_of_template(template: v1::ResourceClaimTemplate) -> Arc<ClaimSpec> {
    ClaimSpec::of(template.spec.and_then(|own| own.spec)).into()
}

fn claims<M: Message>(feed: &mut Feed<M>) {
    let mut specs = LruCache::new(SPECS_KEPT);
    let read = move |_: &_, claim: Option<v1::ResourceClaim>| {
        let claim = claim.map(Claim::of).map(|mut claim| {
            claim.spec = Arc::clone(specs.get_or_insert(claim.spec.signature, || claim.spec));
            Box::new(claim)
        });
        vec![Update::Dra(DraUpdate::Claim(claim))]
    };
    feed.kind_with_several(read, Some(Update::Dra(DraUpdate::ClaimsListed)));
}
