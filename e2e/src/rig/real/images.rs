//! The nodes' images, built with no registry: a local base, and Oarlock's own Dockerfile on top of it.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;

use crate::rig::machine::place;
use crate::rig::process::run;
use crate::rig::{built, source, tools};

pub const WORKLOAD: &str = "workload:local";

/// Leaves an archive of each image in `out`, with one of the `previous` release's program if there is one.
pub fn build(out: &Path, previous: Option<&Path>) -> Result<()> {
    let (work, buildah) = (out.join("work"), tools::BUILDAH.main()?);
    fs::create_dir_all(&work)?;
    fs::write(
        work.join("policy.json"),
        r#"{"default": [{"type": "insecureAcceptAnything"}]}"#,
    )?;
    // buildah looks for its network helper even when, as here, no build has a network.
    std::os::unix::fs::symlink("/bin/false", work.join("netavark"))?;
    let config = format!(
        "[engine]\nhelper_binaries_dir = [\"{0}\"]\n[network]\nnetwork_config_dir = \"{0}\"\n",
        work.display()
    );
    fs::write(work.join("containers.conf"), config)?;
    let buildah = |verb: &str| {
        let mut command = Command::new(&buildah);
        command
            .args([
                "--storage-driver=vfs",
                "--root=storage",
                "--runroot=run",
                verb,
                "--signature-policy=policy.json",
            ])
            .current_dir(&work)
            .env("CONTAINERS_CONF", work.join("containers.conf"))
            .env("TMPDIR", &work);
        command
    };
    let image = |tag: &str, context: &str, dockerfile: &str| {
        fs::create_dir_all(work.join(context))?;
        fs::write(work.join("Dockerfile"), dockerfile)?;
        run(buildah("build").args([
            "--pull=never",
            "--isolation=chroot",
            "--file=Dockerfile",
            "--tag",
            tag,
            context,
        ]))
    };

    fill_base(&work.join("base"))?;
    image(
        "localhost/base",
        "base",
        "FROM scratch\nCOPY . /\nENV PATH=/usr/local/bin:/usr/bin:/bin\n",
    )?;
    image(
        "pause:local",
        "empty",
        "FROM localhost/base\nENTRYPOINT [\"sh\", \"-c\", \"trap exit TERM; sleep 9999999 & wait\"]\n",
    )?;
    // On real hardware NVIDIA's runtime puts the MPS client in the container.
    place("vendor-program", &work.join("workload/cuda-app"))?;
    std::os::unix::fs::symlink("cuda-app", work.join("workload/nvidia-cuda-mps-control"))?;
    image(
        WORKLOAD,
        "workload",
        // CUDA's images have this search path.
        "FROM localhost/base\nCOPY . /usr/local/bin/\nENV LD_LIBRARY_PATH=/usr/local/nvidia/lib:/usr/local/nvidia/lib64\n",
    )?;
    let mut all = vec![
        ("pause", "pause:local".to_owned()),
        ("workload", WORKLOAD.into()),
    ];
    let programs = [("oarlock", built("oarlock")?)]
        .into_iter()
        .chain(previous.map(|own| ("previous", own.into())));
    for (name, program) in programs {
        let tag = run(Command::new(&program).arg("--version"))?
            .trim()
            .replace(' ', ":");
        fs::create_dir_all(work.join(name))?;
        run(Command::new("cp")
            .arg(program)
            .arg(work.join(name).join("oarlock")))?;
        image(
            "localhost/binary",
            name,
            "FROM scratch\nCOPY oarlock /oarlock\n",
        )?;
        let bases = [
            "BUILD_IMAGE=localhost/base",
            "BASE_IMAGE=localhost/base",
            "BINARY_IMAGE=localhost/binary",
        ];
        run(buildah("build")
            .args(["--pull=never", "--isolation=chroot", "--tag", &tag])
            .args(bases.map(|base| format!("--build-arg={base}")))
            .arg("--file")
            .arg(source("Dockerfile"))
            .arg("empty"))?;
        all.push((name, tag));
    }
    for (name, tag) in &all {
        run(buildah("push")
            .arg(tag)
            .arg(format!("docker-archive:{}/{name}.tar:{tag}", out.display())))?;
    }
    Ok(fs::remove_dir_all(work)?)
}

/// busybox, and the libraries of this machine that the programs need.
fn fill_base(root: &Path) -> Result<()> {
    let busybox = tools::BUSYBOX.main()?;
    for folder in ["bin", "tmp", "etc", "run", "var"] {
        fs::create_dir_all(root.join(folder))?;
    }
    std::os::unix::fs::symlink("/run", root.join("var/run"))?;
    fs::copy(&busybox, root.join("bin/busybox"))?;
    for applet in run(Command::new(&busybox).arg("--list"))?
        .lines()
        .filter(|applet| *applet != "busybox")
    {
        std::os::unix::fs::symlink("busybox", root.join("bin").join(applet))?;
    }
    // ldd fails on a static busybox, which needs nothing.
    let needs = [built("oarlock")?, built("vendor-program")?, busybox]
        .map(|program| run(Command::new("ldd").arg(program)).unwrap_or_default());
    for library in needs
        .concat()
        .split_whitespace()
        .filter_map(|word| word.strip_prefix('/'))
    {
        let copy = root.join(library);
        fs::create_dir_all(copy.parent().unwrap_or(root))?;
        fs::copy(Path::new("/").join(library), copy)?;
    }
    Ok(())
}
