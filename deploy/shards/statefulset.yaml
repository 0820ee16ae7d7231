# Turns the Deployment into a StatefulSet, whose pod I is shard I.

# N. Change it here: `kubectl scale` would not tell the pods.
- op: add
  path: /spec/replicas
  value: 4
- op: replace
  path: /kind
  value: StatefulSet
- op: remove
  path: /spec/strategy
- op: remove
  path: /spec/progressDeadlineSeconds
- op: add
  path: /spec/serviceName
  value: batchwire
# All shards prepare at once.
- op: add
  path: /spec/podManagementPolicy
  value: Parallel
# Tells these pods from those that ../shards-replicated adds.
- op: add
  path: /spec/selector/matchLabels/app.kubernetes.io~1instance
  value: first
- op: add
  path: /spec/template/metadata/labels/app.kubernetes.io~1instance
  value: first

# Kubernetes sets this label from 1.28 on.
- op: add
  path: /spec/template/spec/containers/0/env/-
  value:
    name: POD_INDEX
    valueFrom:
      fieldRef:
        fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
# Kustomize puts `replicas` in place of N.
- op: add
  path: /spec/template/spec/containers/0/env/-
  value:
    name: BATCHWIRE_SHARD
    value: $(POD_INDEX)/N

# The cache outlives its pod, since training waits for a shard that has to prepare again.
- op: test
  path: /spec/template/spec/volumes/1/name
  value: cache
- op: remove
  path: /spec/template/spec/volumes/1
- op: remove
  path: /spec/template/spec/containers/0/resources/requests/ephemeral-storage
- op: add
  path: /spec/volumeClaimTemplates
  value:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            # Above BATCHWIRE_CACHE_LIMIT in ../kubernetes/deployment.yaml.
            storage: 50Gi
# A new volume belongs to root.
- op: add
  path: /spec/template/spec/securityContext/fsGroup
  value: 10001
- op: add
  path: /spec/template/spec/securityContext/fsGroupChangePolicy
  value: OnRootMismatch
