# Keeps snapshots of every process on each node. Record with the node's perf, then run
# `inject` as root on the node, with --store /var/lib/perfmap-gen.
# The namespace must allow the "privileged" Pod Security level, for hostPID and hostPath.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: perfmap-gen
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: perfmap-gen}
  template:
    metadata:
      labels: {app.kubernetes.io/name: perfmap-gen}
    spec:
      hostPID: true
      automountServiceAccountToken: false
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - {operator: Exists, effect: NoSchedule}
      containers:
        - name: perfmap-gen
          image: registry.example/perfmap-gen:0.2.0
          args: [watch, --all, --max-size, 5G, --metrics-file, /metrics/perfmap-gen.prom]
          env:
            # Makes /var/lib/perfmap-gen the store, for commands from `kubectl exec` too.
            - {name: XDG_STATE_HOME, value: /var/lib}
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              # The last two give each map to its process's user, whose runtime may need to replace it.
              add: [SYS_PTRACE, DAC_READ_SEARCH, CHECKPOINT_RESTORE, PERFMON, SYSLOG, CHOWN, FOWNER]
            # The default profile denies reading the /proc entries of processes outside it.
            # This field needs Kubernetes 1.30.
            appArmorProfile: {type: Unconfined}
          resources:
            requests: {cpu: 50m, memory: 256Mi}
          volumeMounts:
            - {name: store, mountPath: /var/lib/perfmap-gen}
            - {name: tmp, mountPath: /tmp}
            - {name: metrics, mountPath: /metrics}
      volumes:
        - name: store
          hostPath: {path: /var/lib/perfmap-gen, type: DirectoryOrCreate}
        # Where the node's perf looks for perf-PID.map.
        - name: tmp
          hostPath: {path: /tmp, type: Directory}
        # node_exporter's --collector.textfile.directory. Root must own it.
        - name: metrics
          hostPath: {path: /var/lib/node_exporter/textfile_collector, type: DirectoryOrCreate}
