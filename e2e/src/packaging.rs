//! The crate's licences, and `cargo install` from a path, from git and from the packaged archive, each tried far from the checkout.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::rig::process::{outcome, run as output, run_with};
use crate::rig::{source, tools};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run() -> Result<()> {
    let (dir, checkout) = (tempfile::tempdir()?, source("").canonicalize()?);
    // One build folder for all, so that the libraries are compiled once.
    let target = std::env::current_exe()?
        .ancestors()
        .nth(2)
        .context("no target folder")?
        .to_owned();
    let cargo = |args: &[&str]| {
        let mut command = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
        command
            .args(args)
            .arg("--locked")
            .env("CARGO_TARGET_DIR", target.join("packaging"))
            // Two of the three sources are in a new folder each time, so their increments would never be used.
            .env("CARGO_INCREMENTAL", "0")
            .current_dir(&checkout);
        command
    };
    let shell = |script: &str| {
        output(
            Command::new("sh")
                .args(["-ec", script])
                .env("CHECKOUT", &checkout)
                .env("TARGET", &target)
                .current_dir(&dir),
        )
    };
    output(
        Command::new(tools::CARGO_DENY.main()?)
            .args(["--workspace", "--locked", "check", "licenses", "sources"])
            .current_dir(&checkout),
    )?;
    println!("licences and sources ... ok");
    // A repository of the files as they are now, committed or not.
    shell(
        r#"git init -q repository; git -C repository --work-tree="$CHECKOUT" add -A
           git -C repository -c user.name=test -c user.email=test@example.com commit -qm all"#,
    )?;
    output(&mut cargo(&[
        "package",
        "--package=oarlock",
        "--allow-dirty",
        "--no-verify",
    ]))?;
    shell(&format!(
        r#"tar -xzf "$TARGET/packaging/package/oarlock-{VERSION}.crate""#
    ))?;

    let (url, unpacked) = (
        format!("file://{}/repository", dir.path().display()),
        format!("{}/oarlock-{VERSION}", dir.path().display()),
    );
    for (name, from) in [
        ("path", &["--path", "."][..]),
        ("git", &["--git", &url, "oarlock"]),
        ("archive", &["--path", &unpacked]),
    ] {
        let root = dir.path().join(name);
        output(
            cargo(&["install", "--debug"])
                .args(from)
                .arg("--root")
                .arg(&root),
        )?;
        try_out(&root.join("bin")).with_context(|| format!("installed from the {name}"))?;
        // For `make installed`, by when the source that it was built from is gone.
        std::fs::copy(
            root.join("bin/oarlock"),
            target.join(format!("packaging/oarlock-from-{name}")),
        )?;
        println!("cargo install from the {name} ... ok");
    }
    Ok(())
}

fn try_out(bin: &Path) -> Result<()> {
    let version = output(
        Command::new(bin.join("oarlock"))
            .arg("--version")
            .current_dir("/"),
    )?;
    ensure!(
        version.trim() == format!("oarlock {VERSION}"),
        "--version printed {version:?}"
    );
    let mut kubectl = Command::new(tools::KUBECTL.main()?);
    kubectl
        .args(["oarlock", "capacity", "-f", "-"])
        .env("PATH", bin)
        .current_dir("/");
    let refusal = run_with(&mut kubectl, "kind: Pod\nspec: {containers: 3}\n")
        .err()
        .context("a bad manifest was taken")?;
    ensure!(
        refusal
            .to_string()
            .contains("standard input:2: spec.containers"),
        "{refusal}"
    );
    try_plugin_alone(bin)
}

/// In a folder of its own the plugin takes `oarlock` from PATH, and says so when it is not there either.
fn try_plugin_alone(bin: &Path) -> Result<()> {
    let elsewhere = tempfile::tempdir()?;
    let plugin = elsewhere.path().join("kubectl-oarlock");
    output(
        Command::new("cp")
            .arg(bin.join("kubectl-oarlock"))
            .arg(&plugin),
    )?;
    let version =
        |path: &Path| outcome(Command::new(&plugin).arg("--version").env("PATH", path), "");
    version(bin)?.expect(0, &[VERSION])?;
    version(elsewhere.path())?.expect(2, &["cannot run oarlock", "on PATH"])?;
    Ok(())
}
