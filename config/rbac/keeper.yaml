# The keeper has no access to the API.
apiVersion: v1
kind: ServiceAccount
metadata: {name: oarlock-keeper, namespace: oarlock-system}
automountServiceAccountToken: false
