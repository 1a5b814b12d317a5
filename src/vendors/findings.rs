//! What `oarlock doctor` has found, and what it advises.

use std::fmt::Display;

#[derive(Default)]
pub struct Findings {
    lines: Vec<String>,
    fixes: Vec<String>,
}

impl Findings {
    pub fn found(&mut self, topic: &str, what: impl Display) {
        self.lines.push(format!("{topic:<14}{what}"));
    }

    pub fn fix(&mut self, what: impl Into<String>) {
        self.fixes.push(what.into());
    }

    pub fn is_clean(&self) -> bool {
        self.fixes.is_empty()
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        writeln!(
            f,
            "{}\n\n{}",
            self.lines.join("\n"),
            if self.is_clean() {
                "Nothing to fix."
            } else {
                "To fix:"
            }
        )?;
        self.fixes.iter().try_for_each(|fix| writeln!(f, "- {fix}"))
    }
}
