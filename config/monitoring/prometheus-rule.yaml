# Generated from config/monitoring/rules.yaml by `make generate`.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: oarlock
spec:
  groups:
  - name: oarlock-operator
    rules:
    - alert: OarlockNoLeader
      annotations:
        summary: >-
          No Oarlock operator leads, so its pods are not scheduled. Look at the
          oarlock-operator pods.
      expr: absent(oarlock_leader == 1)
      for: 5m
      labels:
        severity: critical
    - alert: OarlockBindingsFailing
      annotations:
        summary: "{{ $value | humanizePercentage }} of Bindings fail. The gangs with the reason BindFailed say why."
      expr: >-
        sum(rate(oarlock_bindings_total{result="error"}[5m])) /
        sum(rate(oarlock_bindings_total[5m])) > 0.1
      for: 15m
      labels:
        severity: warning
    - alert: OarlockReconcilesFailing
      annotations:
        summary: Reconciles of {{ $labels.kind }} keep failing. The leader's log says why.
      expr: sum by (kind) (rate(oarlock_reconciles_total{result="error"}[5m])) > 0
      for: 15m
      labels:
        severity: warning
    - alert: OarlockDomainDegraded
      annotations:
        summary: "Degraded ComputeDomains: {{ $value }}. See `kubectl get cdom -A`."
      expr: max(oarlock_degraded_domains) > 0
      for: 5m
      labels:
        severity: warning
    - alert: OarlockGangDegraded
      annotations:
        summary: >-
          Gangs have had a fault for ten minutes, and have not recovered. See `oarlock
          status`.
      expr: max(oarlock_faulty_gangs + oarlock_recovering_gangs) > 0
      for: 10m
      labels:
        severity: warning
    - alert: OarlockGangIdle
      annotations:
        summary: >-
          The gang {{ $labels.gang_namespace }}/{{ $labels.gang }} holds {{ $value }}
          devices that do no work. It may have hung.
      expr: max by (gang_namespace, gang) (oarlock_gang_idle_devices) > 0
      labels:
        severity: warning
    - alert: OarlockGuaranteeUnmet
      annotations:
        summary: >-
          Gangs within the guarantee of the Queue {{ $labels.queue }} do not start. See
          `oarlock queues {{ $labels.queue }}`.
      expr: max by (queue) (oarlock_queue_unserved_gangs) > 0
      for: 15m
      labels:
        severity: warning
    - alert: OarlockQueueStalled
      annotations:
        summary: >-
          Gangs have waited for an hour in which no pod was bound. See `oarlock explain
          GANG`.
      expr: >-
        max(oarlock_waiting_gangs) > 0 unless
        sum(rate(oarlock_bindings_total{result="ok"}[5m])) > 0
      for: 1h
      labels:
        severity: info
    - alert: OarlockKeeperUpgradePending
      annotations:
        summary: "Outdated keepers whose daemons are in use: {{ $value }}. `oarlock status` names the nodes."
      expr: max(oarlock_pending_keepers) > 0
      for: 1d
      labels:
        severity: info
  - name: oarlock-agent
    rules:
    - alert: OarlockAgentDown
      annotations:
        summary: >-
          The agent on {{ $labels.node }} does not answer. Without it, no new pod gets a
          device there.
      expr: max by (node) (up{job="oarlock-agent"}) == 0
      for: 10m
      labels:
        severity: warning
    - alert: OarlockNodeNotReady
      annotations:
        summary: "{{ $labels.node }} offers no devices ({{ $labels.reason }}). See `kubectl describe ndev {{ $labels.node }}`."
      expr: >-
        max by (node, reason) (oarlock_node_condition{condition="Ready",
        reason!="NoDevices"}) == 0
      for: 15m
      labels:
        severity: warning
    - alert: OarlockSharingNotApplied
      annotations:
        summary: >-
          The SharingPolicy is not in force on {{ $labels.node }} ({{ $labels.reason }}).
          See `kubectl describe ndev {{ $labels.node }}`.
      expr: >-
        max by (node, reason) (oarlock_node_condition{condition="Configured",
        reason!="Draining"}) == 0
      for: 15m
      labels:
        severity: warning
    - alert: OarlockNodeInconsistent
      annotations:
        summary: >-
          The agent on {{ $labels.node }} found what it cannot repair ({{ $labels.reason
          }}). See `oarlock audit`.
      expr: max by (node, reason) (oarlock_node_condition{condition="Consistent"}) == 0
      for: 15m
      labels:
        severity: warning
    - alert: OarlockDeviceUnhealthy
      annotations:
        summary: "{{ $labels.device }} on {{ $labels.node }} is out of service ({{ $labels.reason }})."
      expr: max by (node, device, reason) (oarlock_device_healthy) == 0
      for: 5m
      labels:
        severity: warning
    - alert: OarlockDaemonRestarting
      annotations:
        summary: >-
          An {{ $labels.daemon }} daemon on {{ $labels.node }} keeps restarting. The
          keeper's log has its output.
      expr: sum by (node, daemon, device) (increase(oarlock_daemon_restarts_total[15m])) > 3
      labels:
        severity: warning
