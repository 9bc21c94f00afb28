# Two collectors on a Postgres of yours. Make the Secret first: see docs/operations.md.
#   kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [collector.yaml]
images:
  - name: spendfuse
    newName: spendfuse  # where you pushed the image of deploy/Dockerfile
    newTag: 0.1.0
configMapGenerator:
  - name: spendfuse-rules
    files: [budget.yaml]
    # With a fixed name an edit restarts nothing: the collectors see the file change.
    options: {disableNameSuffixHash: true}
