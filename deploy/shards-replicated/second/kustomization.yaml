# The StatefulSet of ../../shards once more. The first one's Service and budget select its pods too.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../shards
nameSuffix: -second
patches:
  # Not `labels`, which would also narrow the spreading over nodes to these pods.
  - target:
      kind: StatefulSet
    patch: |
      - op: replace
        path: /spec/selector/matchLabels/app.kubernetes.io~1instance
        value: second
      - op: replace
        path: /spec/template/metadata/labels/app.kubernetes.io~1instance
        value: second
  - patch: |
      $patch: delete
      apiVersion: v1
      kind: Service
      metadata:
        name: batchwire
  - patch: |
      $patch: delete
      apiVersion: policy/v1
      kind: PodDisruptionBudget
      metadata:
        name: batchwire
