//! The same program, under the name that makes it `kubectl oarlock`.

fn main() -> std::process::ExitCode {
    oarlock::main()
}
