# repo2docker reads this file instead of the root one. postBuild then installs nbkit and the rest of what it needs.
name: nbkit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  - ipywidgets>=7.7
  - jupyterlab>=4.2
  - matplotlib-base>=3.8
  - numcodecs>=0.16
  - numpy>=2.0
  - zarr>=3.1,<4
