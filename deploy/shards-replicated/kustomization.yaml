# Two replicas of each shard, behind one Service. For a third, copy second/ under another name,
# change its suffix and label, and list it here.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../shards
  - second
