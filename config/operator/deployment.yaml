apiVersion: apps/v1
kind: Deployment
metadata:
  name: oarlock-operator
  namespace: oarlock-system
  labels: &labels
    app.kubernetes.io/name: oarlock
    app.kubernetes.io/component: operator
spec:
  replicas: 2
  selector:
    matchLabels: *labels
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: oarlock-operator
      priorityClassName: system-cluster-critical
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: *labels
      containers:
      - name: operator
        image: oarlock
        imagePullPolicy: IfNotPresent
        args: [operator, "--metrics-addr=[::]:8080"]
        env:
        - name: OARLOCK_NAMESPACE
          valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
        envFrom:
        - configMapRef: {name: oarlock-settings, optional: true}
        ports:
        - {name: metrics, containerPort: 8080}
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /readyz, port: metrics}
          periodSeconds: 5
          timeoutSeconds: 5
        resources:
          requests: {cpu: 100m, memory: 64Mi}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
