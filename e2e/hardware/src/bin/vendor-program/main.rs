//! Every simulated vendor program. The name that it is called by says which.

mod cuda;
mod imex;
mod mps;
mod smi;
mod toolkit;

use std::path::PathBuf;
use std::process::ExitCode;

use oarlock_hardware::Sim;

fn main() -> ExitCode {
    let mut args = std::env::args();
    let path = PathBuf::from(args.next().unwrap_or_default());
    let args: Vec<String> = args.collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    let sim = || Sim::near(&path).or_else(|_| Sim::near("/usr/bin".as_ref()));
    let result = match path
        .file_name()
        .and_then(|name| name.to_str())
        .unwrap_or_default()
    {
        "nvidia-cuda-mps-control" if args.is_empty() => mps::control(),
        "nvidia-cuda-mps-control" => sim().and_then(|sim| mps::daemon(&sim, &args)),
        "cuda-app" if args == ["--open"] => cuda::init().map(|()| println!("opened")),
        "cuda-app" => mps::application(),
        "nvidia-imex" => sim().and_then(|sim| imex::daemon(&sim, &args)),
        "nvidia-imex-ctl" => sim().and_then(|sim| imex::control(&sim, &args)),
        "nvidia-ctk" => sim().and_then(|sim| toolkit::ctk(&sim, &args)),
        "nvidia-smi" => sim().and_then(|sim| smi::run(&sim, &args)),
        "nvidia-cdi-hook" => Ok(()),
        "nvidia-container-runtime" => toolkit::runtime(&args),
        "habana-container-hook" => sim().and_then(|sim| toolkit::gaudi_hook(&sim, &args)),
        other => Err(anyhow::anyhow!("{other} is not a simulated program")),
    };
    result.map_or_else(
        |error| {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
