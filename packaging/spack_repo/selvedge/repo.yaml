repo:
  namespace: selvedge
  api: v2.0
