//! The files under `config/` that are generated from the others, and the checks on all of them that need no cluster.

mod bundle;
mod catalog;
mod chart;
mod generated;
mod monitoring;
mod objects;
mod validators;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use libtest_mimic::{Arguments, Trial};

pub use self::bundle::{as_olm_would, csv, examples};

pub use self::monitoring::expressions;
use crate::rig::{process, source, tools};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(Clone)]
pub struct Programs {
    pub kubectl: PathBuf,
    pub helm: PathBuf,
    pub promtool: PathBuf,
}

type Check = fn(&Programs) -> Result<()>;

const CHECKS: &[(&str, Check)] = &[
    ("generated_files_are_current", generated::are_current),
    ("every_install_has_the_crates_version", versions_agree),
    (
        "the_chart_installs_what_kustomize_does",
        chart::equals_kustomize,
    ),
    ("each_chart_value_lands_where_it_should", chart::values_land),
    ("the_chart_refuses_bad_values", chart::refuses_bad_values),
    (
        "the_chart_keeps_to_its_release_namespace",
        chart::keeps_to_its_namespace,
    ),
    ("the_chart_passes_helm_lint", chart::lints),
    ("the_bundle_keeps_the_validators_rules", validators::hold),
    (
        "each_validator_rule_catches_a_broken_bundle",
        validators::catch_breakage,
    ),
    (
        "the_bundles_annotations_equal_its_images_labels",
        bundle::labels_agree,
    ),
    (
        "the_catalog_agrees_with_the_bundle",
        catalog::agrees_with_the_bundle,
    ),
    ("the_workflows_pass_actionlint", workflows_lint),
    ("the_manual_builds", manual_builds),
    ("the_alert_rules_pass_their_tests", monitoring::rules_pass),
    (
        "every_alert_is_tested_both_ways_and_documented",
        monitoring::alerts_are_covered,
    ),
];

pub fn run(write: bool) -> Result<bool> {
    let programs = Programs {
        kubectl: tools::KUBECTL.main()?,
        helm: tools::HELM.main()?,
        promtool: tools::PROMTOOL.main()?,
    };
    if write {
        return generated::generate(&programs).map(|()| true);
    }
    let trial = |&(name, check): &(&str, Check)| {
        let programs = programs.clone();
        Trial::test(name, move || {
            Ok(check(&programs).map_err(|error| format!("{error:#}"))?)
        })
    };
    Ok(!libtest_mimic::run(&Arguments::default(), CHECKS.iter().map(trial).collect()).has_failed())
}

fn workflows_lint(_: &Programs) -> Result<()> {
    let workflows = objects::files_in(".github/workflows")?;
    ensure!(!workflows.is_empty(), "there is no workflow");
    process::run(
        Command::new(tools::ACTIONLINT.main()?)
            .args(workflows)
            .current_dir(source("")),
    )
    .map(drop)
}

fn manual_builds(_: &Programs) -> Result<()> {
    let (book, mut mdbook) = (tempfile::tempdir()?, Command::new(tools::MDBOOK.main()?));
    mdbook.args(["build", "--dest-dir"]).arg(book.path());
    process::run(mdbook.current_dir(source(""))).map(drop)
}

fn versions_agree(programs: &Programs) -> Result<()> {
    let chart = objects::read_one("config/chart/Chart.yaml")?;
    let default = objects::kustomize(programs, "config/default")?;
    let image = objects::text(
        objects::find(&default, "Deployment", "oarlock-operator")?,
        objects::IMAGE,
    )?;
    let csv = csv()?;
    let versions = [
        ("the chart's version", objects::text(&chart, "/version")?),
        (
            "the chart's appVersion",
            objects::text(&chart, "/appVersion")?,
        ),
        (
            "the image tag in config/default",
            objects::split_image(image).1,
        ),
        (
            "the bundle's version",
            objects::text(&csv, "/spec/version")?,
        ),
    ];
    for (what, version) in versions {
        ensure!(
            version == VERSION,
            "{what} is {version:?}, and the crate's is {VERSION}"
        );
    }
    Ok(())
}
