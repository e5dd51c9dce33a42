# What `paddock serve --runtime kserve` needs. Apply it in the namespace of the models.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: paddock
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: paddock
rules:
  - apiGroups: [serving.kserve.io]
    resources: [inferenceservices]
    verbs: [list, create, delete]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, create, delete]
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: paddock
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: paddock
subjects:
  - kind: ServiceAccount
    name: paddock
