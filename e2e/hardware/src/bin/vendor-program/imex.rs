//! `nvidia-imex` and `nvidia-imex-ctl`. The daemons connect to each other and compare their node maps.

use std::collections::HashMap;
use std::io::{Write, read_to_string};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{sleep, spawn};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use oarlock_hardware::{Fault, IMEX_CAPABILITY, NODE, Sim};
use serde_json::{Value, json};
use signal_hook::consts::{SIGTERM, SIGUSR1};

const START_TIME: Duration = Duration::from_millis(500);
const RELOAD_WINDOW: Duration = Duration::from_secs(5);
const ROUND: Duration = Duration::from_millis(250);

struct Config {
    settings: HashMap<String, String>,
    address: Ipv4Addr,
    root: PathBuf,
    hosts: PathBuf,
}

impl Config {
    fn read(sim: &Sim, path: &str) -> anyhow::Result<Self> {
        let text = std::fs::read_to_string(path).with_context(|| format!("cannot open {path}"))?;
        let settings = text
            .lines()
            .filter_map(|line| line.split_once('='))
            .map(|(key, value)| (key.into(), value.into()))
            .collect();
        let root: PathBuf = sim.0.ancestors().nth(2).context("no root")?.into();
        // Without root nothing can be mounted over /etc/hosts, so the file is read where the agent wrote it.
        let hosts = if root == Path::new("/") {
            "/etc/hosts".into()
        } else {
            Path::new(path).with_file_name("hosts")
        };
        Ok(Self {
            settings,
            address: sim.hardware()?.address,
            root,
            hosts,
        })
    }

    fn get(&self, key: &str) -> anyhow::Result<&str> {
        self.settings
            .get(key)
            .map(String::as_str)
            .with_context(|| format!("{key} is not set"))
    }

    /// Simulated nodes share one network, so each uses its own address where a real one has 127.0.0.1.
    fn command_address(&self) -> anyhow::Result<SocketAddr> {
        ensure!(
            self.get("IMEX_CMD_ENABLED")? == "1",
            "the command service is off"
        );
        let given = self
            .get("IMEX_CMD_BIND_INTERFACE_IP")?
            .parse()
            .unwrap_or(Ipv4Addr::UNSPECIFIED);
        Ok((
            if self.address.is_loopback() {
                self.address
            } else {
                given
            },
            self.get("IMEX_CMD_PORT")?.parse()?,
        )
            .into())
    }

    fn resolve(&self, names: &[&str]) -> Vec<Option<Ipv4Addr>> {
        let hosts = std::fs::read_to_string(&self.hosts).unwrap_or_default();
        let lookup = |name: &str| {
            hosts
                .lines()
                .filter_map(|line| line.split_once(' '))
                .find(|(_, known)| *known == name)?
                .0
                .parse()
                .ok()
        };
        names
            .iter()
            .map(|name| name.parse().ok().or_else(|| lookup(name)))
            .collect()
    }
}

fn serve(listener: TcpListener, reply: impl Fn() -> String + Send + 'static) {
    spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|mut stream| _ = stream.write_all(reply().as_bytes()));
    });
}

fn fetch(address: SocketAddr) -> std::io::Result<String> {
    let stream = TcpStream::connect_timeout(&address, ROUND)?;
    stream.set_read_timeout(Some(Duration::from_secs(2)))?;
    read_to_string(stream)
}

pub fn daemon(sim: &Sim, args: &[&str]) -> anyhow::Result<()> {
    let ["-c", path] = args else {
        bail!("usage: nvidia-imex -c <config>")
    };
    let config = Config::read(sim, path)?;
    ensure!(
        config.get("DAEMONIZE")? == "0",
        "the simulated daemon only runs in the foreground"
    );
    ensure!(
        !sim.has(NODE, Fault::ImexExits),
        "[ERROR] NvGpu Library version is not matching with current GPU driver version"
    );
    ensure!(
        config.root.join(IMEX_CAPABILITY).exists(),
        "[ERROR] cannot open /{IMEX_CAPABILITY}"
    );
    let map = std::fs::read_to_string(config.get("IMEX_NODE_CONFIG_FILE")?)?;
    let names: Vec<&str> = map.lines().collect();
    ensure!(
        !sim.has(NODE, Fault::OldDriver)
            || names.iter().all(|name| name.parse::<Ipv4Addr>().is_ok()),
        "[ERROR] invalid IP address in the nodes file"
    );
    let mut addresses = config.resolve(&names);
    let own = addresses
        .iter()
        .position(|address| *address == Some(config.address))
        .context("[ERROR] no line of the nodes file is this node")?;
    let port: u16 = config.get("SERVER_PORT")?.parse()?;
    let peers = TcpListener::bind((config.address, port))
        .with_context(|| format!("[ERROR] cannot bind port {port}"))?;
    println!("[INFO] Identified this node as ID {own}");

    // Until the handler is in place, SIGUSR1 kills the process.
    sleep(START_TIME);
    sim.stall(NODE, Fault::ImexStaysUnready);
    let reload = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGUSR1, Arc::clone(&reload))?;
    if sim.has(NODE, Fault::ImexIgnoresTerm) {
        signal_hook::flag::register(SIGTERM, Arc::default())?;
    }
    let (greeting, report) = (
        map.clone(),
        Arc::new(Mutex::new(json!({"status": "DEGRADED", "nodes": {}}))),
    );
    let latest = Arc::clone(&report);
    serve(peers, move || greeting.clone());
    sim.note("imex ready");
    serve(TcpListener::bind(config.command_address()?)?, move || {
        latest
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .to_string()
    });

    let mut reloaded: Option<Instant> = None;
    loop {
        if reload.swap(false, Ordering::Relaxed)
            && reloaded.is_none_or(|at| at.elapsed() >= RELOAD_WINDOW)
        {
            (addresses, reloaded) = (config.resolve(&names), Some(Instant::now()));
        }
        let reachable = |address: &Ipv4Addr| !sim.has(&address.to_string(), Fault::LinkCut);
        let status = |address: &Option<Ipv4Addr>| match address
            .filter(reachable)
            .and_then(|address| fetch((address, port).into()).ok())
        {
            Some(theirs) if theirs == map => "READY",
            Some(_) => "MAP_MISMATCH",
            None => "UNAVAILABLE",
        };
        let nodes: serde_json::Map<_, _> = addresses
            .iter()
            .enumerate()
            .map(|(id, at)| {
                (
                    id.to_string(),
                    json!({"host": names[id], "status": status(at)}),
                )
            })
            .collect();
        let up = nodes.values().all(|node| node["status"] == "READY");
        *report.lock().unwrap_or_else(PoisonError::into_inner) =
            json!({"status": if up { "UP" } else { "DEGRADED" }, "nodes": nodes});
        sleep(ROUND);
    }
}

pub fn control(sim: &Sim, args: &[&str]) -> anyhow::Result<()> {
    let ["-c", path, question @ ..] = args else {
        bail!("usage: nvidia-imex-ctl -c <config> -q | -N -j")
    };
    sim.stall(NODE, Fault::ImexCtlHangs);
    let report: Value = serde_json::from_str(
        &fetch(Config::read(sim, path)?.command_address()?)
            .context("cannot reach the IMEX daemon")?,
    )?;
    match question {
        ["-q"] => println!("READY"),
        ["-N", "-j"] => println!("{report}"),
        _ => bail!("unknown options {question:?}"),
    }
    Ok(())
}
