# Profiles the other containers of one pod. The image has no shell and no perf, so:
#   kubectl exec app -c perfmap-gen -- /perfmap-gen record -g --name app --duration 3s -o /tmp/perf.data
#   kubectl exec app -c perfmap-gen -- /perfmap-gen report -i /tmp/perf.data
#   kubectl exec app -c perfmap-gen -- /perfmap-gen pack -i /tmp/perf.data -o - > profile.tar
# A gVisor pod has no perf events: profile it from the node, with daemonset.yaml.
apiVersion: v1
kind: Pod
metadata:
  name: app
spec:
  shareProcessNamespace: true
  containers:
    - name: app
      image: registry.example/app:1.0
    - name: perfmap-gen
      image: registry.example/perfmap-gen:0.2.0
      # No maps, because no perf reads this container's /tmp.
      args: [watch, --all, --no-map, --max-size, 1G]
      env:
        # The store is a directory inside the volume. The emptyDir itself would be refused, because
        # anyone can write to it. Commands from `kubectl exec` inherit this.
        - {name: XDG_STATE_HOME, value: /state}
        - {name: HOME, value: /state}
      securityContext:
        runAsUser: 0
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop: [ALL]
          add: [SYS_PTRACE, DAC_READ_SEARCH, CHECKPOINT_RESTORE, PERFMON, SYSLOG]
      resources:
        requests: {cpu: 10m, memory: 64Mi}
      volumeMounts:
        - {name: state, mountPath: /state}
        - {name: tmp, mountPath: /tmp}
  volumes:
    - name: state
      emptyDir: {sizeLimit: 2Gi}
    - name: tmp
      emptyDir: {}
