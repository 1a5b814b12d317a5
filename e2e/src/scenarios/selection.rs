//! Which scenarios to run.

use anyhow::{Result, ensure};

use super::Scenario;

#[derive(Default, clap::Args)]
pub struct Selection {
    /// Only the scenarios whose names contain one of these.
    filters: Vec<String>,
    /// Leave out the scenarios whose names contain this. It may be repeated.
    #[arg(long, value_name = "FILTER")]
    skip: Vec<String>,
    /// Print their names, and start no cluster.
    #[arg(long)]
    pub list: bool,
}

impl Selection {
    fn includes(&self, name: &str) -> bool {
        let matches = |filter: &String| name.contains(filter);
        let wanted = self.filters.is_empty() || self.filters.iter().any(matches);
        wanted && !self.skip.iter().any(matches)
    }

    /// The chosen scenarios, under their short names. A mistyped filter must not pass as a run with no failure.
    pub fn choose<C>(&self, modules: &[&[Scenario<C>]]) -> Result<Vec<Scenario<C>>> {
        let mut chosen = Vec::new();
        for (path, scenario) in modules.concat() {
            let name = path.trim_start_matches("oarlock_e2e::scenarios::");
            if self.includes(name) {
                chosen.push((name, scenario));
            }
        }
        ensure!(!chosen.is_empty(), "no scenario matches the filters");
        Ok(chosen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_filter_includes_and_any_skip_excludes() {
        assert!(Selection::default().includes("gangs::a"));
        let selection = Selection {
            filters: vec!["gangs::".into(), "queue::".into()],
            skip: vec!["slow".into()],
            list: false,
        };
        let names = ["gangs::a", "queue::b", "queue::slow", "cli::c"];
        assert_eq!(
            names.map(|name| selection.includes(name)),
            [true, true, false, false]
        );
    }
}
