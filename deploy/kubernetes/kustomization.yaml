# The namespace must already hold the Secret batchwire-token and the claim batchwire-data.
# docs/operating/deploy.md shows how to make them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - disruption-budget.yaml
images:
  # Where you pushed the image.
  - name: batchwire
    newName: batchwire
    newTag: latest
