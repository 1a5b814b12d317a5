//! `oarlock top`, in a terminal.

use anyhow::Result;
use oarlock_hardware::Event;
use serde_json::json;

use super::fixtures::same;
use super::steps::gpu_pod;
use super::{Test, scenarios};
use crate::rig::simulated::Simulated;
use crate::rig::terminal::Terminal;

scenarios! { Simulated: top_follows_the_cluster_and_gives_the_terminal_back }

fn top_follows_the_cluster_and_gives_the_terminal_back(test: &Test<Simulated>) -> Result<()> {
    test.alone(|test| {
        test.kube
            .oarlock("top", "")?
            .expect(2, &["top needs a terminal"])?;
        let (user, account) = test.viewer()?;
        let terminal = Terminal::open(&user.kubeconfig)?;
        let command = [
            "RUST_BACKTRACE=0 oarlock top -A; echo ended with $?",
            "Enter",
        ];
        terminal.press(&command)?;
        terminal.expect(
            &[
                "top needs the ClusterRole oarlock-fleet-view",
                "ended with 2",
            ],
            &[],
        )?;
        test.grant_fleet_view(&account)?;
        crate::rig::until("the role", || user.kubectl(&["get", "nodes"]))?;
        terminal.press(&command)?;
        terminal.expect(&["No operator leads", "No node has accelerators"], &[])?;

        let _operator = test.cluster.operator()?;
        let node = test.node("n", None)?;
        test.add_queue(&test.kube.namespace, json!({"guaranteed": 3}))?;
        test.add(gpu_pod("runs", 1))?;
        test.add(gpu_pod("huge", 5))?;
        test.add(
            gpu_pod("odd", 1)
                .gang("odd")
                .min_member("1")
                .annotation("oarlock.dev/topology-required", "\u{1b}[2J"),
        )?;
        terminal.expect(
            &[
                "4 devices: 1 in use, 3 idle, 0 unhealthy. 2 gangs wait",
                node.name(),
                "████",
            ],
            &["No operator"],
        )?;
        node.machine.sim.emit(node.machine.gpu(3), Event::Xid(79))?;
        terminal.expect(&["1 unhealthy", "Xid79 on 3"], &[])?;

        terminal.press(&["Tab"])?;
        terminal.expect(&["GUARANTEED", "nvidia.com/gpu"], &["Xid79"])?;
        terminal.press(&["Tab", "End"])?;
        terminal.expect(&["/huge", "2 of 2", "\\u001b[2J"], &[])?;
        terminal.press(&["/", "HUGE", "Enter"])?;
        terminal.expect(&["can never fit", "1 of 1"], &["/odd"])?;
        test.remove("huge")?;
        terminal.expect(&["No row passes the filter", "1 gang waits"], &[])?;

        for (columns, lines, parts) in [("3", "2", &[][..]), ("100", "20", &["1 gang waits"])] {
            terminal.tmux(&["resize-window", "-x", columns, "-y", lines])?;
            terminal.expect(parts, &["ended with"])?;
        }
        terminal.press(&["q"])?;
        terminal.expect(&["ended with 0"], &["gang waits"])?;
        // The shell echoes again, on the main screen.
        terminal.press(&["typed"])?;
        terminal.expect(&["typed"], &[])?;
        same(
            terminal
                .tmux(&["display", "-p", "#{alternate_on} #{cursor_flag}"])?
                .trim(),
            "0 1",
        )
    })
}
