//! `make bench`.

mod agent;
mod throughput;

pub fn run(dir: &std::path::Path) -> anyhow::Result<()> {
    agent::run(&dir.join("agent"))?;
    throughput::run(dir)
}
