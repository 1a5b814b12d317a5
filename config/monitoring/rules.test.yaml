# promtool test rules rules.test.yaml
rule_files: [rules.yaml]
evaluation_interval: 1m
tests:
- name: a failover is quiet, and standbys alone or no operator at all are not
  interval: 1m
  input_series:
  - {series: 'oarlock_leader{pod="a"}', values: 1x9 0x19 stale}
  - {series: 'oarlock_leader{pod="b"}', values: 0x11 1x7 0x9 stale}
  alert_rule_test:
  - {alertname: OarlockNoLeader, eval_time: 11m}
  - {alertname: OarlockNoLeader, eval_time: 18m}
  - alertname: OarlockNoLeader
    eval_time: 26m
    exp_alerts: &no-leader
    - exp_labels: {severity: critical}
      exp_annotations: {summary: "No Oarlock operator leads, so its pods are not scheduled. Look at the oarlock-operator pods."}
  - {alertname: OarlockNoLeader, eval_time: 45m, exp_alerts: *no-leader}

- name: a few failed Bindings are quiet, and half of them are not
  interval: 1m
  input_series:
  - {series: 'oarlock_bindings_total{result="ok"}', values: 0+20x60}
  - {series: 'oarlock_bindings_total{result="error"}', values: 0+1x30 50+20x29}
  alert_rule_test:
  - {alertname: OarlockBindingsFailing, eval_time: 30m}
  - alertname: OarlockBindingsFailing
    eval_time: 55m
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations: {summary: 50% of Bindings fail. The gangs with the reason BindFailed say why.}

- name: only lasting errors count, not stale writes or one burst
  interval: 1m
  input_series:
  - {series: 'oarlock_reconciles_total{kind="PodGroup", result="error"}', values: 0+1x30}
  - {series: 'oarlock_reconciles_total{kind="ComputeDomain", result="error"}', values: 0 50x29}
  - {series: 'oarlock_reconciles_total{kind="NodeDevices", result="stale"}', values: 0+5x30}
  alert_rule_test:
  - {alertname: OarlockReconcilesFailing, eval_time: 10m}
  - alertname: OarlockReconcilesFailing
    eval_time: 20m
    exp_alerts:
    - exp_labels: {severity: warning, kind: PodGroup}
      exp_annotations: {summary: Reconciles of PodGroup keep failing. The leader's log says why.}

- name: the standby's zero does not hide a degraded domain
  interval: 1m
  input_series:
  - {series: 'oarlock_degraded_domains{pod="a"}', values: 0x9 2x10}
  - {series: 'oarlock_degraded_domains{pod="b"}', values: 0x20}
  alert_rule_test:
  - {alertname: OarlockDomainDegraded, eval_time: 9m}
  - alertname: OarlockDomainDegraded
    eval_time: 16m
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations: {summary: "Degraded ComputeDomains: 2. See `kubectl get cdom -A`."}

- name: a queue that moves or is empty is quiet, and one that stands still is not
  interval: 1m
  input_series:
  - {series: oarlock_waiting_gangs, values: 3x160 0x80}
  - {series: 'oarlock_bindings_total{result="ok"}', values: 0+1x80 80x160}
  alert_rule_test:
  - {alertname: OarlockQueueStalled, eval_time: 80m}
  - alertname: OarlockQueueStalled
    eval_time: 150m
    exp_alerts:
    - exp_labels: {severity: info}
      exp_annotations: {summary: Gangs have waited for an hour in which no pod was bound. See `oarlock explain GANG`.}
  - {alertname: OarlockQueueStalled, eval_time: 240m}

- name: a keeper may wait a day for its upgrade
  interval: 1m
  input_series:
  - {series: oarlock_pending_keepers, values: 0x60 2x1500}
  alert_rule_test:
  - {alertname: OarlockKeeperUpgradePending, eval_time: 24h30m}
  - alertname: OarlockKeeperUpgradePending
    eval_time: 25h30m
    exp_alerts:
    - exp_labels: {severity: info}
      exp_annotations: {summary: "Outdated keepers whose daemons are in use: 2. `oarlock status` names the nodes."}

- name: an agent that restarts is quiet, and one that stays away is not
  interval: 1m
  input_series:
  - {series: 'up{job="oarlock-agent", node="n1"}', values: 1 0x19}
  - {series: 'up{job="oarlock-agent", node="n2"}', values: 1 0 0 1x17}
  - {series: 'up{job="other", node="n3"}', values: 0x20}
  alert_rule_test:
  - {alertname: OarlockAgentDown, eval_time: 2m}
  - alertname: OarlockAgentDown
    eval_time: 15m
    exp_alerts:
    - exp_labels: {severity: warning, node: n1}
      exp_annotations: {summary: "The agent on n1 does not answer. Without it, no new pod gets a device there."}

- name: each false condition has its alert, except for a node with no devices and a GPU that drains
  interval: 1m
  input_series:
  - {series: 'oarlock_node_condition{node="n1", condition="Ready", reason="RivalPlugin"}', values: 0x20}
  - {series: 'oarlock_node_condition{node="n2", condition="Ready", reason="NoDevices"}', values: 0x20}
  - {series: 'oarlock_node_condition{node="n3", condition="Configured", reason="ApplyFailed"}', values: 0x20}
  - {series: 'oarlock_node_condition{node="n4", condition="Configured", reason="Draining"}', values: 0x20}
  - {series: 'oarlock_node_condition{node="n5", condition="Consistent", reason="DeviceVanished"}', values: 0x20}
  - {series: 'oarlock_node_condition{node="n6", condition="Ready"}', values: 1x20}
  - {series: 'oarlock_node_condition{node="n6", condition="Configured"}', values: 1x20}
  - {series: 'oarlock_node_condition{node="n6", condition="Consistent"}', values: 1x20}
  alert_rule_test:
  - {alertname: OarlockNodeNotReady, eval_time: 10m}
  - {alertname: OarlockSharingNotApplied, eval_time: 10m}
  - {alertname: OarlockNodeInconsistent, eval_time: 10m}
  - alertname: OarlockNodeNotReady
    eval_time: 20m
    exp_alerts:
    - exp_labels: {severity: warning, node: n1, reason: RivalPlugin}
      exp_annotations: {summary: n1 offers no devices (RivalPlugin). See `kubectl describe ndev n1`.}
  - alertname: OarlockSharingNotApplied
    eval_time: 20m
    exp_alerts:
    - exp_labels: {severity: warning, node: n3, reason: ApplyFailed}
      exp_annotations: {summary: The SharingPolicy is not in force on n3 (ApplyFailed). See `kubectl describe ndev n3`.}
  - alertname: OarlockNodeInconsistent
    eval_time: 20m
    exp_alerts:
    - exp_labels: {severity: warning, node: n5, reason: DeviceVanished}
      exp_annotations: {summary: The agent on n5 found what it cannot repair (DeviceVanished). See `oarlock audit`.}

- name: a new agent pod does not restart the alert for a broken device
  interval: 1m
  input_series:
  - {series: 'oarlock_device_healthy{node="n1", pod="old", device="GPU-a", reason="Xid79"}', values: 0x3 stale}
  - {series: 'oarlock_device_healthy{node="n1", pod="new", device="GPU-a", reason="Xid79"}', values: _x4 0x6}
  - {series: 'oarlock_device_healthy{node="n1", pod="new", device="GPU-b"}', values: 1x10}
  alert_rule_test:
  - {alertname: OarlockDeviceUnhealthy, eval_time: 3m}
  - alertname: OarlockDeviceUnhealthy
    eval_time: 6m
    exp_alerts:
    - exp_labels: {severity: warning, node: n1, device: GPU-a, reason: Xid79}
      exp_annotations: {summary: GPU-a on n1 is out of service (Xid79).}

- name: one restart of a daemon is quiet, and a loop is not
  interval: 1m
  input_series:
  - {series: 'oarlock_daemon_restarts_total{node="n1", daemon="mps", device="GPU-a"}', values: 0x10 1x19}
  - {series: 'oarlock_daemon_restarts_total{node="n1", daemon="imex"}', values: 0x20 1+1x9}
  alert_rule_test:
  - {alertname: OarlockDaemonRestarting, eval_time: 15m}
  - alertname: OarlockDaemonRestarting
    eval_time: 26m
    exp_alerts:
    - exp_labels: {severity: warning, node: n1, daemon: imex}
      exp_annotations: {summary: An imex daemon on n1 keeps restarting. The keeper's log has its output.}

- name: a reclaim that is under way is quiet, and a guarantee that stays unmet is not
  interval: 1m
  input_series:
  - {series: 'oarlock_queue_unserved_gangs{queue="speech"}', values: 1x5 0x24}
  - {series: 'oarlock_queue_unserved_gangs{queue="vision"}', values: 0x4 2x25}
  alert_rule_test:
  - {alertname: OarlockGuaranteeUnmet, eval_time: 16m}
  - alertname: OarlockGuaranteeUnmet
    eval_time: 21m
    exp_alerts:
    - exp_labels: {severity: warning, queue: vision}
      exp_annotations: {summary: Gangs within the guarantee of the Queue vision do not start. See `oarlock queues vision`.}

- name: a gang that heals is quiet, and one that stays degraded or idle is not
  interval: 1m
  input_series:
  - {series: oarlock_faulty_gangs, values: 1x2 0x12 1x4 0x9}
  - {series: oarlock_recovering_gangs, values: 0x20 1x9}
  - {series: 'oarlock_gang_idle_devices{gang_namespace="ml", gang="train"}', values: _x20 8x9}
  alert_rule_test:
  - {alertname: OarlockGangDegraded, eval_time: 12m}
  - {alertname: OarlockGangIdle, eval_time: 12m}
  - alertname: OarlockGangDegraded
    eval_time: 28m
    exp_alerts:
    - exp_labels: {severity: warning}
      exp_annotations: {summary: "Gangs have had a fault for ten minutes, and have not recovered. See `oarlock status`."}
  - alertname: OarlockGangIdle
    eval_time: 28m
    exp_alerts:
    - exp_labels: {severity: warning, gang_namespace: ml, gang: train}
      exp_annotations: {summary: The gang ml/train holds 8 devices that do no work. It may have hung.}
