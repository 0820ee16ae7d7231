# The servers of ../kubernetes as shards. Apply it in place of that folder, not beside it.
# N is `replicas` in statefulset.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  # Its disruption budget stays: a drain takes one pod at a time, so never both replicas of a shard.
  - ../kubernetes
patches:
  - path: statefulset.yaml
    target:
      kind: Deployment
    options:
      allowKindChange: true
  - path: service.yaml
    target:
      kind: Service
  - path: no-autoscaler.yaml
replacements:
  - source:
      kind: StatefulSet
      fieldPath: spec.replicas
    targets:
      - select:
          kind: StatefulSet
        fieldPaths:
          - spec.template.spec.containers.[name=server].env.[name=BATCHWIRE_SHARD].value
        options:
          delimiter: /
          index: 1
