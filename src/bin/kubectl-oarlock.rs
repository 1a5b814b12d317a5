//! Runs `oarlock`, under the name that makes it `kubectl oarlock`. It uses nothing of the library, so that a release
//! build links the program once.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

const PROGRAM: &str = "oarlock";

/// The program in the folder of this one's real path.
fn beside() -> Option<PathBuf> {
    let own = std::env::current_exe().ok()?.canonicalize().ok()?;
    Some(own.with_file_name(PROGRAM)).filter(|program| program.is_file())
}

fn main() -> ExitCode {
    let mut args = std::env::args_os();
    let called_as = PathBuf::from(args.next().unwrap_or_default());
    // A link or a copy under that name would start itself for ever.
    if called_as.ends_with(PROGRAM) {
        eprintln!("kubectl-oarlock: this only starts {PROGRAM}, and cannot take its place");
        return ExitCode::from(2);
    }
    let program = beside().unwrap_or_else(|| PROGRAM.into());
    let error = Command::new(&program).arg0(PROGRAM).args(args).exec();
    eprintln!(
        "kubectl-oarlock: cannot run {}: {error}; install {PROGRAM} in the same folder, or on PATH",
        program.display()
    );
    ExitCode::from(2)
}
