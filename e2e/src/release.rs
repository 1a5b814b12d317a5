//! The files of a release that name its registry or its downloads.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::rig::process::run as output;
use crate::rig::{source, tools};

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Options {
    /// It has `oarlock-VERSION-linux-ARCH.tar.gz` for each architecture.
    folder: PathBuf,
    /// Where the image is pushed, such as `registry.example.com/team`.
    #[arg(long)]
    registry: String,
    /// The address under which the folder's files will be served.
    #[arg(long)]
    downloads: String,
}

pub fn run(options: &Options) -> Result<()> {
    ensure!(
        !options.registry.is_empty() && !options.downloads.is_empty(),
        "set REGISTRY and DOWNLOADS"
    );
    let (out, work) = (&options.folder, tempfile::tempdir()?);
    let repository = format!("{}/oarlock", options.registry.trim_end_matches('/'));
    output(
        Command::new("cp")
            .arg("-r")
            .args(["config", "crds", "Cargo.lock"].map(source))
            .arg(work.path()),
    )?;
    let config = work.path().join("config");

    replace(
        &config.join("default/kustomization.yaml"),
        "  newTag:",
        &format!("  newName: {}\n  newTag:", json!(repository)),
    )?;
    let install = output(
        Command::new(tools::KUBECTL.main()?)
            .arg("kustomize")
            .arg(config.join("default")),
    )?;
    fs::write(out.join("install.yaml"), install)?;

    replace(
        &config.join("chart/values.yaml"),
        "repository: oarlock",
        &format!("repository: {}", json!(repository)),
    )?;
    let mut helm = Command::new(tools::HELM.main()?);
    output(
        helm.arg("package")
            .arg(config.join("chart"))
            .arg("--destination")
            .arg(out),
    )?;

    let csv = config.join("olm/bundle/manifests/oarlock.clusterserviceversion.yaml");
    replace(
        &csv,
        &format!(" oarlock:{VERSION}"),
        &format!(" {}", json!(format!("{repository}:{VERSION}"))),
    )?;
    let mut tar = Command::new("tar");
    tar.arg("-czf")
        .arg(out.join(format!("oarlock-bundle-{VERSION}.tar.gz")));
    output(
        tar.arg("-C")
            .arg(config.join("olm"))
            .args(["bundle", "bundle.Dockerfile"]),
    )?;

    let mut syft = Command::new(tools::SYFT.main()?);
    syft.arg("scan")
        .arg(work.path().join("Cargo.lock"))
        .env("SYFT_CHECK_FOR_APP_UPDATE", "false");
    syft.args(["--source-name=oarlock", "--source-version", VERSION]);
    output(syft.arg(format!(
        "--output=spdx-json={}",
        out.join("sbom.spdx.json").display()
    )))?;

    write_krew_manifest(options)?;
    let sums = output(
        Command::new("sh")
            .args(["-ec", "rm -f SHA256SUMS; sha256sum -- *"])
            .current_dir(out),
    )?;
    Ok(fs::write(out.join("SHA256SUMS"), sums)?)
}

fn replace(file: &Path, old: &str, new: &str) -> Result<()> {
    let text = fs::read_to_string(file)?;
    ensure!(text.contains(old), "{} has no {old:?}", file.display());
    Ok(fs::write(file, text.replace(old, new))?)
}

fn write_krew_manifest(
    Options {
        folder, downloads, ..
    }: &Options,
) -> Result<()> {
    let mut platforms = Vec::new();
    for arch in ["amd64", "arm64"] {
        let archive = format!("oarlock-{VERSION}-linux-{arch}.tar.gz");
        if !folder.join(&archive).exists() {
            continue;
        }
        let sum = output(Command::new("sha256sum").arg(&archive).current_dir(folder))?;
        platforms.push(json!({
            "selector": {"matchLabels": {"os": "linux", "arch": arch}},
            "uri": format!("{}/{archive}", downloads.trim_end_matches('/')),
            "sha256": sum.split(' ').next().context("there is no checksum")?,
            "bin": "kubectl-oarlock",
        }));
    }
    ensure!(
        !platforms.is_empty(),
        "{} has no archive: run `make release-archive`",
        folder.display()
    );
    let manifest = json!({
        "apiVersion": "krew.googlecontainertools.github.com/v1alpha2",
        "kind": "Plugin",
        "metadata": {"name": "oarlock"},
        "spec": {
            "version": format!("v{VERSION}"),
            "shortDescription": "Inspect Oarlock's GPUs, queues and gangs",
            "description": "Shows the fleet and the queues of a cluster that runs Oarlock, and explains why a job waits.",
            "platforms": platforms,
        },
    });
    Ok(fs::write(
        folder.join("krew.yaml"),
        serde_saphyr::to_string(&manifest)?,
    )?)
}
