# A setting left null or "" keeps Oarlock's own default, which its comment gives.

# One image serves the operator, the agents and the keepers.
image:
  repository: oarlock
  # The chart's appVersion.
  tag: ""
  # sha256:..., which wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
# As in a pod: [{name: my-secret}].
imagePullSecrets: []

operator:
  # One leads, and the others stand by.
  replicas: 2
  resources:
    requests: {cpu: 100m, memory: 64Mi}
  # These two also place the Job that runs on uninstall.
  nodeSelector: {}
  tolerations: []

agents:
  # false installs the scheduler alone, with nothing privileged.
  enabled: true
  # The nodes labelled oarlock.dev/agent=true. {} is every node.
  nodeSelector: null
  # Every taint is tolerated. [] tolerates none.
  tolerations: null
  # Where NVIDIA's driver is on the host: /run/nvidia/driver if it is there, else /.
  driverRoot: ""
  # /var/lib/kubelet
  kubeletDir: ""
  # /var/lib/oarlock
  stateDir: ""
  # How devices reach a container: auto, or else env or cdi.
  injection: ""
  # The cluster's default runtime, for the agent's and the keeper's pods.
  runtimeClass: ""

# The values of schedulerName that Oarlock answers to: [oarlock].
schedulerNames: null

log:
  # text, or else json.
  format: ""
  # info, or else error, warn, debug or trace.
  level: ""

# More environment variables for all three processes, such as OARLOCK_PREEMPTION: false. They win over the above.
settings: {}

monitoring:
  # PodMonitors, alert rules and a Grafana dashboard. Needs the Prometheus operator's CRDs.
  enabled: false
  # For the monitors and the rules, if your Prometheus selects them by label.
  labels: {}

uninstall:
  # The --timeout-seconds of `oarlock uninstall`. Keep helm's --timeout above it.
  timeoutSeconds: 120
