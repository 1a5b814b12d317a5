//! Runs each `sh` block of the tutorial. A `text` block after one is what it must come to print.

use std::process::Command;

use anyhow::{Result, ensure};

use crate::demo;
use crate::rig::kube::Kube;
use crate::rig::{process, source, until};

pub fn run(kube: &Kube) -> Result<()> {
    let page = std::fs::read_to_string(source("docs/tutorial.md"))?;
    let fenced = page.split("```").skip(1).step_by(2);
    let mut blocks = fenced.filter_map(|block| block.split_once('\n')).peekable();
    let mut compared = 0;
    while let Some((language, script)) = blocks.next() {
        ensure!(
            language != "text",
            "this output follows no command:\n{script}"
        );
        if language != "sh" {
            continue;
        }
        let whole = format!("{}\n{script}", demo::exports(kube)?);
        let run = || {
            process::run(
                Command::new("sh")
                    .args(["-ec", &whole])
                    .current_dir(source("")),
            )
        };
        let printed = match blocks.next_if(|(language, _)| *language == "text") {
            None => run()?,
            // A reader is slower than the cluster, so the test asks again where it was too early.
            Some((_, expected)) => {
                compared += 1;
                until(script, || {
                    let printed = run()?;
                    ensure!(shows(&printed, expected), "it printed:\n{printed}");
                    Ok(printed)
                })?
            }
        };
        println!("\n$ {script}{}", printed.trim_end());
    }
    ensure!(compared > 0, "the tutorial shows no output");
    Ok(())
}

/// Whether the output has each expected line, whatever its spacing. `…` stands for any text.
fn shows(printed: &str, expected: &str) -> bool {
    let squeeze = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    let has = |line: &str, pattern: &str| {
        let mut parts = pattern.split('…');
        parts
            .try_fold(line, |rest, part| Some(rest.split_once(part.trim())?.1))
            .is_some()
    };
    let mut patterns = expected.lines().map(squeeze);
    patterns.all(|pattern| printed.lines().any(|line| has(&squeeze(line), &pattern)))
}

#[cfg(test)]
mod tests {
    #[test]
    fn output_is_compared_line_by_line_but_for_spacing_and_gaps() {
        let shows = |expected| super::shows("NAME   PHASE\ntrain-1f   Running\n", expected);
        assert!(shows("NAME PHASE\ntrain-…  Running"));
        assert!(!shows("train-…  Pending") && !shows("NAME … Running"));
    }
}
