# Generated from config/monitoring/rules.yaml by `make generate`.
# Each rule drops the labels of Oarlock's own pods, so that replacing one does not restart an alert.
groups:
- name: oarlock-operator
  rules:
  - alert: OarlockNoLeader
    expr: absent(oarlock_leader == 1)
    for: 5m
    labels: {severity: critical}
    annotations:
      summary: No Oarlock operator leads, so its pods are not scheduled. Look at the oarlock-operator pods.
  - alert: OarlockBindingsFailing
    expr: sum(rate(oarlock_bindings_total{result="error"}[5m])) / sum(rate(oarlock_bindings_total[5m])) > 0.1
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "{{ $value | humanizePercentage }} of Bindings fail. The gangs with the reason BindFailed say why."
  - alert: OarlockReconcilesFailing
    expr: sum by (kind) (rate(oarlock_reconciles_total{result="error"}[5m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: Reconciles of {{ $labels.kind }} keep failing. The leader's log says why.
  - alert: OarlockDomainDegraded
    expr: max(oarlock_degraded_domains) > 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "Degraded ComputeDomains: {{ $value }}. See `kubectl get cdom -A`."
  - alert: OarlockGangDegraded
    expr: max(oarlock_faulty_gangs + oarlock_recovering_gangs) > 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: Gangs have had a fault for ten minutes, and have not recovered. See `oarlock status`.
  - alert: OarlockGangIdle
    expr: max by (gang_namespace, gang) (oarlock_gang_idle_devices) > 0
    labels: {severity: warning}
    annotations:
      summary: The gang {{ $labels.gang_namespace }}/{{ $labels.gang }} holds {{ $value }} devices that do no work. It may have hung.
  - alert: OarlockGuaranteeUnmet
    expr: max by (queue) (oarlock_queue_unserved_gangs) > 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: Gangs within the guarantee of the Queue {{ $labels.queue }} do not start. See `oarlock queues {{ $labels.queue }}`.
  - alert: OarlockQueueStalled
    expr: max(oarlock_waiting_gangs) > 0 unless sum(rate(oarlock_bindings_total{result="ok"}[5m])) > 0
    for: 1h
    labels: {severity: info}
    annotations:
      summary: Gangs have waited for an hour in which no pod was bound. See `oarlock explain GANG`.
  - alert: OarlockKeeperUpgradePending
    expr: max(oarlock_pending_keepers) > 0
    for: 1d
    labels: {severity: info}
    annotations:
      summary: "Outdated keepers whose daemons are in use: {{ $value }}. `oarlock status` names the nodes."
- name: oarlock-agent
  rules:
  - alert: OarlockAgentDown
    expr: max by (node) (up{job="oarlock-agent"}) == 0
    for: 10m
    labels: {severity: warning}
    annotations:
      summary: The agent on {{ $labels.node }} does not answer. Without it, no new pod gets a device there.
  - alert: OarlockNodeNotReady
    expr: max by (node, reason) (oarlock_node_condition{condition="Ready", reason!="NoDevices"}) == 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.node }} offers no devices ({{ $labels.reason }}). See `kubectl describe ndev {{ $labels.node }}`."
  - alert: OarlockSharingNotApplied
    # A GPU drains for as long as its pods run.
    expr: max by (node, reason) (oarlock_node_condition{condition="Configured", reason!="Draining"}) == 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The SharingPolicy is not in force on {{ $labels.node }} ({{ $labels.reason }}). See `kubectl describe ndev {{ $labels.node }}`.
  - alert: OarlockNodeInconsistent
    expr: max by (node, reason) (oarlock_node_condition{condition="Consistent"}) == 0
    for: 15m
    labels: {severity: warning}
    annotations:
      summary: The agent on {{ $labels.node }} found what it cannot repair ({{ $labels.reason }}). See `oarlock audit`.
  - alert: OarlockDeviceUnhealthy
    expr: max by (node, device, reason) (oarlock_device_healthy) == 0
    for: 5m
    labels: {severity: warning}
    annotations:
      summary: "{{ $labels.device }} on {{ $labels.node }} is out of service ({{ $labels.reason }})."
  - alert: OarlockDaemonRestarting
    expr: sum by (node, daemon, device) (increase(oarlock_daemon_restarts_total[15m])) > 3
    labels: {severity: warning}
    annotations:
      summary: An {{ $labels.daemon }} daemon on {{ $labels.node }} keeps restarting. The keeper's log has its output.
