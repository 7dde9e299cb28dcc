- id: torchwise
  name: torchwise
  description: Finds PyTorch pitfalls in scripts and notebooks.
  entry: torchwise check --force-exclude
  language: python
  types_or: [python, jupyter]
  require_serial: true
