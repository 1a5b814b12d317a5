# Generated from config/olm/base by `make generate`.
apiVersion: v1
automountServiceAccountToken: false
kind: ServiceAccount
metadata:
  name: oarlock-keeper
