//! What each XID says of the GPU, by the action that NVIDIA's catalog gives for it.

use crate::vendors::options::HealthOptions;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Severity {
    Harmless,
    Passing,
    Fatal,
}

/// A list that the admin has given replaces the catalog's, and wins over the catalog's other list.
pub fn severity(xid: u64, options: &HealthOptions) -> Severity {
    let lists = |list: &Option<Vec<u64>>| list.as_ref().map(|list| list.contains(&xid));
    match (lists(&options.ignored_xids), lists(&options.fatal_xids)) {
        (Some(true), _) => Severity::Harmless,
        (_, Some(true)) => Severity::Fatal,
        (None, _) if is_the_applications(xid) || needs_no_action(xid) => Severity::Harmless,
        (_, None) if needs_a_reset(xid) => Severity::Fatal,
        _ => Severity::Passing,
    }
}

/// NVIDIA's device plugin ignores 45 and 109 too.
fn is_the_applications(xid: u64) -> bool {
    matches!(xid, 8 | 11 | 13 | 25 | 31 | 32 | 39..=41 | 45 | 60 | 68..=72 | 75..=77 | 80 | 82..=86 | 88 | 89 | 94 | 96..=105 | 109 | 126..=135 | 139)
}

fn needs_no_action(xid: u64) -> bool {
    matches!(
        xid,
        14 | 37 | 38 | 43 | 44 | 63 | 66 | 67 | 92 | 93 | 106
            ..=108 | 121 | 137 | 141 | 152 | 153 | 157 | 160 | 161
    )
}

/// The NVLink XIDs, 74 and 144 to 150, need one only sometimes. The driver then asks for it as its recovery action.
pub fn needs_a_reset(xid: u64) -> bool {
    matches!(
        xid,
        46 | 48 | 62 | 64 | 79 | 95 | 110 | 119 | 120 | 136 | 140 | 143 | 151 | 155 | 156 | 158
    )
}

#[cfg(test)]
mod tests {
    use super::Severity::{Fatal, Harmless, Passing};
    use super::*;

    #[test]
    fn an_admins_list_replaces_the_catalogs_and_wins_over_its_other_one() {
        let severities = |ignored_xids, fatal_xids| {
            let options = HealthOptions {
                ignored_xids,
                fatal_xids,
                recovery_seconds: 0,
                flap_limit: 0,
                driver_timeout_seconds: 2,
            };
            [8, 13, 74, 79, 110].map(|xid| severity(xid, &options))
        };
        assert_eq!(
            severities(None, None),
            [Harmless, Harmless, Passing, Fatal, Fatal]
        );
        assert_eq!(
            severities(Some(vec![13, 110]), None),
            [Passing, Harmless, Passing, Fatal, Harmless]
        );
        assert_eq!(
            severities(None, Some(vec![8, 79])),
            [Fatal, Harmless, Passing, Fatal, Passing]
        );
    }
}
