//! The packing experiment of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023), on Alibaba's trace.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use serde::Deserialize;
use serde_json::{Value, json};

use super::fleet::{self, GPU, SHARED};
use super::read_csv;
use super::replay::Script;

/// The folder with the trace's two lists.
const TRACE: &str = "OARLOCK_E2E_TRACE";
/// Another list of pods in the same form.
const POD_LIST: &str = "OARLOCK_E2E_TRACE_PODS";
const SEEDS: u32 = 10;

#[derive(Clone, Deserialize)]
pub struct Machine {
    pub cpu_milli: u32,
    pub memory_mib: u32,
    pub gpu: u32,
    pub model: String,
}

#[derive(Clone, Deserialize)]
pub struct Task {
    pub cpu_milli: u32,
    pub memory_mib: u32,
    pub num_gpu: u32,
    pub gpu_milli: u32,
    #[serde(default)]
    pub gpu_spec: String,
}

/// What is left of a machine. This model shares nothing with the product's, and so checks it.
struct Left {
    machine: Machine,
    gpus: Vec<u32>,
}

impl Left {
    fn gpus_for(&self, task: &Task) -> Option<Vec<usize>> {
        let Machine {
            cpu_milli,
            memory_mib,
            model,
            ..
        } = &self.machine;
        let allowed = task.gpu_spec.is_empty() || task.gpu_spec.split('|').any(|own| own == model);
        if task.cpu_milli > *cpu_milli || task.memory_mib > *memory_mib || !allowed {
            return None;
        }
        Some(
            (0..self.gpus.len())
                .filter(|&gpu| self.gpus[gpu] >= task.gpu_milli)
                .collect::<Vec<_>>(),
        )
        .filter(|gpus| gpus.len() >= task.num_gpu as usize)
    }

    fn take(&mut self, task: &Task, gpus: &[usize]) -> Result<()> {
        let open = self
            .gpus_for(task)
            .context("a pod was put where it does not fit")?;
        ensure!(
            gpus.len() == task.num_gpu as usize && gpus.iter().all(|gpu| open.contains(gpu)),
            "a pod was given GPUs {gpus:?}"
        );
        self.machine.cpu_milli -= task.cpu_milli;
        self.machine.memory_mib -= task.memory_mib;
        for &gpu in gpus {
            self.gpus[gpu] -= task.gpu_milli;
        }
        Ok(())
    }
}

type Place = Option<(usize, Vec<usize>)>;

pub fn run() -> Result<()> {
    let Some(folder) = std::env::var_os(TRACE) else {
        println!("\nSKIPPED the packing benchmark, as {TRACE} is not set.");
        return Ok(());
    };
    let list = std::env::var_os(POD_LIST).map_or_else(
        || Path::new(&folder).join("openb_pod_list_default.csv"),
        Into::into,
    );
    let (machines, tasks): (Vec<Machine>, Vec<Task>) = (
        read_csv(&Path::new(&folder).join("openb_node_list_gpu_node.csv"))?,
        read_csv(&list)?,
    );
    let runs = (0..SEEDS)
        .map(|seed| experiment(machines.clone(), &tasks, seed.into()))
        .collect::<Result<Vec<_>>>()?;
    println!("\nGPU capacity allocated at 130% demand; means of {SEEDS} seeds");
    for (at, name) in ["random", "best fit", "Oarlock"].into_iter().enumerate() {
        let scores = || runs.iter().map(|run| run[at] * 100.0);
        let (least, most) = (scores().fold(100.0, f64::min), scores().fold(0.0, f64::max));
        println!(
            "  {name}: {:.2}% ({least:.2} to {most:.2})",
            scores().sum::<f64>() / f64::from(SEEDS)
        );
    }
    Ok(())
}

/// The scores of random, best fit and Oarlock. It fails if Oarlock overfills a node or leaves out a pod that fits.
pub fn experiment(mut machines: Vec<Machine>, list: &[Task], seed: u64) -> Result<[f64; 3]> {
    let (mut random, mut tasks) = (StdRng::seed_from_u64(seed), list.to_vec());
    machines.shuffle(&mut random);
    tasks.shuffle(&mut random);
    // A share is a hundredth of a GPU.
    let rounded = |task: &Task| Task {
        gpu_milli: task.gpu_milli.next_multiple_of(10),
        ..task.clone()
    };
    let target = machines
        .iter()
        .map(|machine| machine.gpu * 1300)
        .sum::<u32>();
    let more = std::iter::repeat_with(|| list.choose(&mut random).cloned()).map_while(|task| task);
    let within_target = |demand: &mut u32, task: Task| {
        *demand += task.num_gpu * task.gpu_milli;
        (*demand <= target).then(|| rounded(&task))
    };
    let tasks: Vec<Task> = tasks
        .into_iter()
        .chain(more)
        .scan(0, within_target)
        .collect();

    let at_random = score(&machines, &tasks, |nodes, task| {
        let open: Vec<_> = nodes
            .iter()
            .enumerate()
            .filter_map(|(at, node)| Some((at, node.gpus_for(task)?)))
            .collect();
        open.choose(&mut random).map(|(at, gpus)| {
            (
                *at,
                gpus.sample(&mut random, task.num_gpu as usize)
                    .copied()
                    .collect(),
            )
        })
    })?;
    let mut places = oarlock(&machines, &tasks)?.into_iter();
    Ok([
        at_random,
        score(&machines, &tasks, best_fit)?,
        score(&machines, &tasks, |_, _| places.next().flatten())?,
    ])
}

/// As the authors' simulator has it: the least CPU and GPU left, each against the largest node's, in whole percent.
fn best_fit(nodes: &[Left], task: &Task) -> Place {
    let open = nodes
        .iter()
        .enumerate()
        .filter_map(|(at, node)| Some((at, node.gpus_for(task)?)));
    let left = |node: &Left| {
        (node.machine.cpu_milli - task.cpu_milli
            + 16 * (node.gpus.iter().sum::<u32>() - task.num_gpu * task.gpu_milli))
            .div_ceil(2560)
    };
    let (at, mut gpus) = open.min_by_key(|(at, _)| left(&nodes[*at]))?;
    gpus.sort_by_key(|&gpu| nodes[at].gpus[gpu]);
    Some((at, gpus[..task.num_gpu as usize].into()))
}

fn score(
    machines: &[Machine],
    tasks: &[Task],
    mut place: impl FnMut(&[Left], &Task) -> Place,
) -> Result<f64> {
    let mut nodes: Vec<_> = machines
        .iter()
        .map(|machine| Left {
            machine: machine.clone(),
            gpus: vec![1000; machine.gpu as usize],
        })
        .collect();
    for task in tasks {
        match place(&nodes, task) {
            Some((at, gpus)) => nodes[at].take(task, &gpus)?,
            None => ensure!(
                nodes.iter().all(|node| node.gpus_for(task).is_none()),
                "a pod that fits was not placed"
            ),
        }
    }
    let (free, all): (u32, u32) = (
        nodes.iter().flat_map(|node| &node.gpus).sum(),
        machines.iter().map(|machine| machine.gpu * 1000).sum(),
    );
    Ok(1.0 - f64::from(free) / f64::from(all))
}

fn oarlock(machines: &[Machine], tasks: &[Task]) -> Result<Vec<Place>> {
    let mut script = Script::new()?;
    for (
        number,
        Machine {
            cpu_milli,
            memory_mib,
            gpu,
            model,
        },
    ) in machines.iter().enumerate()
    {
        let name = format!("{number:05}");
        let allocatable = json!({"cpu": format!("{cpu_milli}m"), "memory": format!("{memory_mib}Mi"), "pods": 1001, GPU: gpu, SHARED: gpu * 100});
        script.add(
            "node",
            &json!({"metadata": {"name": name, "labels": {"model": model}}, "status": {"allocatable": allocatable}}),
        )?;
        script.add("devices", &fleet::devices(&name, (*gpu).into(), true))?;
    }
    tasks
        .iter()
        .enumerate()
        .try_for_each(|(number, task)| script.plan(vec![pod(number, task)]))?;
    let place = |(_, node, note): &(String, String, std::collections::BTreeMap<String, String>)| {
        let gpus = note
            .values()
            .flat_map(|gpus| gpus.split('+'))
            .map(|gpu| gpu.rsplit('-').next().unwrap_or_default().parse());
        Ok((node.parse()?, gpus.collect::<Result<_, _>>()?))
    };
    script
        .run()?
        .iter()
        .map(|answer| answer.places.first().map(place).transpose())
        .collect()
}

fn pod(number: usize, task: &Task) -> Value {
    let mut requests =
        json!({"cpu": format!("{}m", task.cpu_milli), "memory": format!("{}Mi", task.memory_mib)});
    match (task.num_gpu, task.gpu_milli) {
        (0, _) => {}
        (1, milli @ ..1000) => requests[SHARED] = json!(milli / 10),
        (whole, _) => requests[GPU] = json!(whole),
    }
    let mut spec = json!({"schedulerName": "oarlock", "containers": [{"name": "c", "resources": {"requests": requests}}]});
    if !task.gpu_spec.is_empty() {
        let term = json!({"matchExpressions": [{"key": "model", "operator": "In", "values": task.gpu_spec.split('|').collect::<Vec<_>>()}]});
        spec["affinity"] = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
    }
    json!({"metadata": {"namespace": "default", "name": format!("p{number}")}, "spec": spec})
}
